"""Any `nn.Module` against a stored recording, so that little compiles."""

import itertools
import json

import numpy as np
import pytest
import torch
from torch import nn

import parity
from jaxmodel.config import ModelConfig
from jaxmodel.support.errors import InputError
from parity import Submodule
from parity.taps import branch_taps
from tests.helpers import random_stored
from tests.parity.models import (
    failures,
    model,
    nudged,
    recorded_by_the_bridge,
    recording,
    twin,
    with_layouts,
    with_weights,
)
from tests.parity.ports import AWKWARD, TAPS, Block, InPlace, Port, SeqFirst

ISOLATED = ("alone", "padded", "packed")
FAULTY = with_weights(model(), {"layers.1.attention.out_proj": nudged})


def replay(port, **options):
    """With a tolerance, a fault needs no runs with noise."""
    return parity.replay(with_layouts(), port, **{"taps": TAPS, "tolerance": 1e-4} | options)


@pytest.mark.parametrize("block", AWKWARD)
def test_a_sound_port_passes_and_a_fault_stays_in_its_layer(block):
    report = replay(Port(block))
    assert report.passed, str(report)
    assert report.inputs == ["plain", "padded", "packed"]
    report = replay(Port(block, FAULTY))
    assert report.first_fault[:3] == (1, "layers.1", "alone")
    assert failures(report, *ISOLATED) == ["layers.1"]


def test_branches_by_pattern_and_the_measured_limits():
    taps = TAPS | {f"layers.*.{kind}": f"blocks.*.layer.{kind}" for kind in ("mamba2", "attention")}
    report = replay(Port(stored=FAULTY), taps=taps, tolerance=None)
    assert failures(report, *ISOLATED) == ["layers.1.attention"]
    assert report.not_compared == ["layers.2.moe", "layers.3.mamba1", "layers.3.mlp"]
    assert "Not compared: layers.2.moe, layers.3.mamba1, layers.3.mlp." in report.notes


def test_a_sparse_map_does_not_blame_the_layer_that_it_happens_to_see():
    port = Port(stored=FAULTY)
    report = replay(port, taps={"layers.0": port.blocks[0], "layers.4": "blocks.4"})
    assert report.first_fault.name == "layers.4"
    assert "the cause is here or in layers.1 to layers.3 (not compared)" in report.verdict
    assert "identical input" not in report.verdict
    assert [point.tolerance for point in report.points[:2]] == [1e-4, 2e-4]


def test_with_no_map_the_logits_are_compared():
    assert replay(Port(), taps=None).verdict == "PASS: the two agree at 1 of 14 tap points."
    assert replay(Port(stored=FAULTY), taps=None).first_fault.name == "logits"


def test_a_report_without_logits_in_every_form():
    report = replay(Port(), call=lambda port, tokens: port(tokens).sum())
    assert report.passed
    assert "Logits:    not compared" in str(report)
    assert json.loads(report.to_json())["logits"] is None
    assert "not run padded or packed" in report.to_html()


@pytest.mark.parametrize(("dropped", "check"), [("mask", "padded"), ("segment_ids", "packed")])
def test_a_layer_that_ignores_padding_or_documents(dropped, check):
    port = Port()
    port.blocks[3].register_forward_pre_hook(
        lambda _, args, layout: (args, layout | {dropped: None}), with_kwargs=True
    )
    report = replay(port, tolerance=None)
    assert report.first_fault[:3] == (3, "layers.3", check)
    assert not failures(report, "accumulated", *set(ISOLATED) - {check})
    assert failures(report, check) == ["layers.3"]


def test_other_argument_names_and_none():
    class Renamed(Port):
        def forward(self, input_ids, src_key_padding_mask, *, seq_idx=None):
            return super().forward(input_ids, ~src_key_padding_mask, seq_idx)

    class Swallowing(Port):
        def forward(self, x, **_):
            return super().forward(x)

    assert replay(Renamed()).verdict == "PASS: the two agree at 8 of 14 tap points."
    report = replay(Swallowing())
    assert report.verdict.endswith("; not run padded or packed.")
    assert "no argument named mask" in report.not_given["padded"]
    assert any("The packed input was not compared with Swallowing" in note for note in report.notes)
    report = replay(Swallowing(), call=lambda port, x, mask: Port.forward(port, x, mask))
    assert (report.passed, report.inputs) == (True, ["plain", "padded"])


def test_sequence_first_where_the_shape_does_not_tell():
    class Transposed(Port):
        def forward(self, tokens, mask=None):
            return super().forward(tokens.T, mask).transpose(0, 1)

    made = recorded_by_the_bridge(model(), np.arange(16).reshape(4, 4))
    assert parity.replay(made, Transposed(SeqFirst), taps=TAPS, seq_first=True).passed
    report = parity.replay(made, Transposed(SeqFirst, FAULTY), taps=TAPS, seq_first=True)
    assert failures(report, *ISOLATED) == ["layers.1"]


def test_the_input_of_a_submodule():
    taps = {f"layers.{i}": Submodule(f"blocks.{i + 1}", input=True) for i in range(4)}
    taps["layers.4"] = Submodule("norm", input=True, item=0)
    assert failures(replay(Port(stored=FAULTY), taps=taps), *ISOLATED) == ["layers.1"]


class Shared(Port):
    """Every layer's output passes through one submodule."""

    def __init__(self, **options):
        super().__init__(**options)
        self.after = nn.Identity()
        for block in self.blocks:
            block.register_forward_hook(lambda _, __, y: self.after(y))


def test_a_submodule_that_runs_several_times():
    report = replay(Shared(stored=FAULTY), taps={"layers.*": "after"})
    assert failures(report, *ISOLATED) == ["layers.1"]
    assert replay(Shared(), taps={"layers.3": Submodule("after", call=3)}).passed
    assert not replay(Shared(), taps={"layers.3": Submodule("after", call=2)}).passed
    with pytest.raises(InputError, match=r"runs 5 times.*Submodule\('after', call=0\)"):
        replay(Shared(), taps={"layers.3": "after"})


@pytest.mark.parametrize("in_pieces", [lambda x: x.split(4, 1), lambda x: x.unbind(1), list])
def test_a_submodule_that_runs_on_pieces(in_pieces):
    def port(stored=None):
        made = Port(stored=stored)
        made.piece = nn.Identity()
        made.blocks[1].register_forward_hook(
            lambda _, __, y: [*map(made.piece, in_pieces(y)), y][-1]
        )
        return made

    assert replay(port(), taps={"layers.1": "piece"}).passed
    assert replay(port(FAULTY), taps={"layers.1": "piece"}).first_fault.name == "layers.1"


def test_a_submodule_that_never_runs_does_not_pass():
    port = Port()
    port.unused = nn.Identity()
    report = replay(port, taps={"layers.2": "unused"})
    assert "layers.2: its output was not captured" in report.verdict
    alone = replay(port, taps={"layers.2": "unused"}, call=lambda port, tokens: None)
    assert not alone.passed
    assert "missing!" in str(alone)
    assert "FAIL" in alone.to_html()


class Stateful(Block):
    def __init__(self, layer):
        super().__init__(layer)
        self.dropout, self.seen = nn.Dropout(0.5), []
        self.register_buffer("calls", torch.zeros(()))
        self.cache = torch.zeros(())

    def forward(self, x, **layout):
        self.seen.append(len(x))
        self.last = y = self.dropout(self.layer(x, **layout)) + self.calls + self.cache
        self.cache += 1
        self.calls += 1 + torch.rand(())
        return y


@pytest.mark.parametrize("crashes", [False, True])
def test_the_module_is_left_as_it_was_found(crashes):
    def state():
        held = [
            (m.training, *map(len, (m._forward_hooks, m._forward_pre_hooks, vars(m))))
            for m in port.modules()
        ]
        values = [x.tolist() for x in (*port.state_dict().values(), torch.get_rng_state())]
        return held, values, [[*block.seen, block.cache.item()] for block in port.blocks]

    port = Port(Stateful, FAULTY).train()
    port.blocks[2].eval()
    port.norm.register_forward_hook(lambda _, __, y: y / 0.5 / 2 if not crashes else 1 / 0)
    before = state()
    if crashes:
        with pytest.raises(ZeroDivisionError) as error:
            replay(port)
        assert "give call=" in error.value.__notes__[0]
    else:
        assert failures(replay(port, tolerance=None), *ISOLATED) == ["layers.1"]
    assert state() == before


def test_a_dropout_that_ignores_the_mode_does_not_pass_for_rounding():
    port = Port()
    port.blocks[0].register_forward_hook(lambda _, __, y: y + 1e-3 * torch.randn_like(y))
    assert not replay(port, taps=None, tolerance=None).passed


class Drifting(Block):
    """Its state is where parity cannot put it back."""

    def __init__(self, layer):
        super().__init__(layer)
        self.calls = itertools.count()

    def forward(self, x, **layout):
        return self.layer(x, **layout) + 0.05 * next(self.calls)


@pytest.mark.parametrize("block", [InPlace, Drifting])
def test_a_change_between_runs_does_not_pass_for_rounding(block):
    report = replay(Port(block, FAULTY), taps={"layers.4": "blocks.4"}, tolerance=None)
    assert report.first_fault[:3] == (4, "layers.4", "alone")
    assert "No limits were measured" in str(report)


def test_a_port_that_repeats_itself_has_its_limits_measured():
    report = replay(Port(stored=FAULTY), tolerance=None)
    assert "No limits were measured" not in str(report)


def test_logits_of_another_shape_are_not_dropped_in_silence():
    report = replay(Port(), call=lambda port, x: nn.functional.pad(port(x), (0, 9)))
    assert "no logits of the shape (2, 21, 23), but (2, 21, 32)" in str(report)
    with pytest.raises(InputError, match="in the padded run, Port returns no logits"):
        replay(Port(), call=lambda port, x, mask=None: port(x) if mask is None else port(x)[mask])


def test_a_router_is_not_blamed_for_an_unmapped_layer():
    port = Port(stored=FAULTY)
    port.router = nn.Identity()
    other = torch.tensor((with_layouts().runs["full"]["layers.2.moe.experts"] + 2) % 4)

    def call(port, tokens):
        port.router(other)
        return port(tokens)

    taps = {"layers.2.moe.experts": "router", "layers.4": "blocks.4"}
    assert "here or in embedding to layers.3" in replay(port, taps=taps, call=call).verdict
    report = replay(port, taps=taps | {"layers.1": "blocks.1"}, call=call)
    assert (report.first_fault.name, bool(report.experts[0].faults)) == ("layers.1", True)


def test_the_tolerance_follows_the_modules_type():
    report = replay(Port(dtype="bfloat16"), tolerance=None)
    assert report.points[0].tolerance == 6e-2
    assert "bfloat16" in report.candidate


@pytest.mark.parametrize("layer", ["layers.1", "layers.3"])
def test_a_single_layer(layer):
    report = replay(twin().get_submodule(layer), taps=None, layer=layer)
    assert report.verdict == "PASS: the two agree at 1 of 14 tap points."
    assert report.inputs == ["plain", "padded", "packed"]
    taps = {"layers.1.attention": "attention"}
    report = replay(twin(FAULTY).layers[1], taps=taps, layer="layers.1")
    assert failures(report, *ISOLATED) == ["layers.1.attention"]
    assert "on identical input" in report.verdict


def test_a_block_of_two_layers():
    def block(stored):
        return nn.Sequential(*twin(stored).layers[:2])

    options = {"layer": "layers.0", "taps": {"layers.1": ""}}
    assert replay(block(model()), **options).passed
    assert "here or in layers.0 " in replay(block(FAULTY), **options).verdict
    for taps in (
        {"layers.1": "1"},
        {"layers.0.mamba2": "0.mamba2", "layers.1.attention": "1.attention"},
    ):
        report = replay(block(model()), layer="layers.0", taps=taps)
        assert (report.passed, report.points[-1].name) == (True, "layers.1")


class Mlp(nn.Module):
    def __init__(self, stored, name, activation=nn.functional.silu):
        super().__init__()
        self.activation = activation
        self.w = nn.ParameterList(
            torch.tensor(stored.read(f"{name}.{part}")) for part in ("gate", "up", "down")
        )

    def forward(self, x):
        return (self.activation(x @ self.w[0]) * (x @ self.w[1])) @ self.w[2]


def test_a_single_branch_gets_its_input_after_the_norm():
    name = "layers.3.mlp"
    assert replay(Mlp(model(), name), taps=None, layer=name).passed
    report = replay(Mlp(model(), name, nn.functional.gelu), taps=None, layer=name)
    assert report.first_fault[:3] == (3, name, "alone")
    with pytest.raises(InputError, match="record again"):
        parity.replay(recording(), Mlp(model(), name), layer=name)


def test_a_result_that_is_a_buffer():
    mlp = Mlp(model(), "layers.3.mlp")
    mlp.register_buffer("out", torch.zeros(2, 21, 8))
    assert replay(mlp, taps=None, layer="layers.3.mlp", call=lambda m, x: m.out.copy_(m(x))).passed


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module():
    scripted = torch.jit.script(nn.Linear(8, 8))
    assert not replay(scripted, taps=None, layer="layers.1", tolerance=None).passed
    assert scripted.training
    with pytest.raises(InputError, match="takes no hooks"):
        replay(nn.Sequential(scripted), taps={"layers.1": "0"}, layer="layers.1")


def test_a_branch_with_scales_behind_a_zero_centred_layer_norm():
    config = ModelConfig(
        pattern="-",
        hidden_size=8,
        vocab_size=11,
        norm={"type": "layer", "zero_centered": True},
        mlp={"input_scale": 1.7, "output_scale": 0.4},
    )
    stored, (name,) = random_stored(config), branch_taps(config)
    report = parity.compare(stored, Mlp(stored, name), layer=name, tokens=[[3, 1, 4]])
    assert report.passed, str(report)
    assert "lacks the model's constant" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"taps": {"layer.1": "blocks.1"}}, "did you mean 'layers.1'"),
        ({"taps": {"layers.0.attention": "blocks.0"}}, "layers.0 has layers.0.mamba2"),
        ({"taps": {"layers.*.atention": "blocks.*"}}, r"did you mean 'layers.\*.attention'"),
        ({"taps": {"layers.1": "block.1"}}, "no submodule 'block.1'; did you mean 'blocks.1'"),
        ({"taps": {"layers.*": "block.*"}}, r"did you mean 'blocks.\*'"),
        ({"taps": {"layers.*.*": "blocks.*"}}, "6 tap points.* 5 submodules"),
        ({"taps": {"layers.1": nn.Identity()}}, "must be a submodule"),
        ({"taps": {"layers.1": Submodule("blocks.1", item=2)}}, "has no item 2"),
        ({"taps": {"logits": "norm"}}, r"needs floats of the shape \(2, 21, 23\)"),
        ({"taps": {"layers.1": Submodule("blocks.1", call=-1)}}, "whole number from 0"),
        ({"taps": {"layers.1": Submodule(nn.Identity())}}, "give Submodule a name"),
        ({"taps": {}}, "taps is empty"),
        ({"taps": ["layers.1"]}, "taps must map"),
        ({"taps": None, "call": lambda port, x: port.embed(x)}, "nothing can be compared"),
        ({"layer": "layers.9"}, "layer cannot be"),
        ({"layer": "layers.2"}, "'embedding' is not computed from the input of"),
        ({"device": "cuda"}, "device has no effect"),
        ({"against": "transformers"}, "against has no effect"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        replay(Port(), **options)


def test_bad_pairs_are_refused_before_jax_runs(monkeypatch):
    monkeypatch.delattr("parity.api._record")
    for models, options, message in [
        ((Port(), model()), {}, "a port goes second"),
        ((model(), Port), {}, "is a class"),
        ((model(), nn.Linear(8, 8, device="meta")), {}, "meta device"),
        ((model(), Port()), {"grads": True}, "bridge only"),
        ((model(), Port()), {"taps": {"layers.7": "norm"}}, "no tap point"),
        ((model(),), {"taps": TAPS}, "taps has no effect"),
        ((model(), {"layer.1": 0}), {}, "no tap point"),
    ]:
        with pytest.raises(InputError, match=message):
            parity.compare(*models, **options)
