"""The hooks into every transformers family. The bridge stands in for JAX, so nothing compiles."""

import math

import numpy as np
import pytest
import torch

import parity
from jaxmodel import formats
from jaxmodel.support.errors import InputError
from parity.sides import hugging_face
from parity.taps import routers
from tests.formats.families import FAMILIES, TOKENS, build
from tests.parity.models import failures, recorded_by_the_bridge, with_weights


def against_transformers(folder, changes=None):
    stored = with_weights(formats.open_model(folder), changes or {})
    made = recorded_by_the_bridge(stored, TOKENS)
    return parity.replay(made, folder, against="transformers", tolerance=1e-4 if changes else None)


def sound(family, **changes):
    """Without the settings on which transformers itself is at fault."""
    faults = {"time_step_limit": (0.0, math.inf), "mamba_proj_bias": False, "use_bias": False}
    return build(family, **{k: x for k, x in faults.items() if k in FAMILIES[family]} | changes)


def live(folder, model):
    model.save_pretrained(folder)
    return recorded_by_the_bridge(formats.open_model(folder), TOKENS), model


@pytest.mark.parametrize("family", FAMILIES)
def test_every_tap_point_is_found_and_isolated(family, tmp_path):
    sound(family).save_pretrained(tmp_path)
    report = against_transformers(tmp_path)
    assert report.passed, str(report)
    assert all({"alone", "cached", "padded"} <= point.errors.keys() for point in report.points)
    assert all("decoding" in point.errors for point in report.points)
    kinds = {point.name.split(".")[-1] for point in report.points}
    assert list(report.not_given) == ["packed"] * bool(kinds & {"mamba1", "mamba2", "delta"})
    assert [r.name for r in report.experts] == list(routers(formats.open_model(tmp_path).config))

    report = against_transformers(tmp_path, {"layers.0.norm_scale": lambda w: 1.1 * w})
    guilty = {point.name.split(".")[1] for point in report.points if point.fails("alone")}
    assert guilty == {"0"}


def test_a_real_fault_transformers_decodes_without_dt_limit(tmp_path):
    build("mamba2").save_pretrained(tmp_path)
    report = against_transformers(tmp_path)
    assert report.first_fault[:3] == (0, "layers.0.mamba2", "cached")
    assert "dt_limit" in report.notes[0]


def test_a_branch_that_no_hook_finds_does_not_pass(tmp_path, monkeypatch):
    build("llama").save_pretrained(tmp_path)
    monkeypatch.delitem(hugging_face._BRANCHES, "self_attn")
    report = against_transformers(tmp_path)
    assert report.verdict.startswith("FAIL: the first fault is at layers.0.attention: its output")
    assert "not captured" in report.verdict
    assert "not compared at layers.0.attention, layers.2.attention" in report.notes[0]
    assert "missing!" in str(report)
    assert ">missing<" in report.to_html()

    wrong = against_transformers(tmp_path, {"layers.3.mlp.down": lambda w: 1.1 * w})
    assert wrong.first_fault.layer == 3


def test_a_real_fault_transformers_lets_a_bias_in_from_the_padding(tmp_path):
    report = parity.replay(*live(tmp_path, sound("mamba2", use_bias=True)))
    assert report.first_fault[:3] == (0, "layers.0.mamba2", "padded")
    assert "whose bias then enters the conv" in str(report)


def test_lengths_that_need_two_rotary_tables_are_not_given(tmp_path):
    model = sound("phi3")
    model.save_pretrained(tmp_path)
    made = recorded_by_the_bridge(formats.open_model(tmp_path), np.arange(40).reshape(2, 20))
    report = parity.replay(made, model)
    assert report.passed, str(report)
    assert "one rotary table" in report.not_given["padded"]


def test_a_live_model_needs_no_map_and_is_left_as_it_was(tmp_path):
    made, model = live(tmp_path, sound("llama", attention_dropout=0.5).train())
    assert parity.replay(made, model).verdict == "PASS: the two agree."
    with torch.no_grad():
        model.model.layers[1].self_attn.k_proj.weight[0] += 0.3
    assert failures(parity.replay(made, model), "alone") == ["layers.2.attention", "layers.2"]
    assert all(module.training for module in model.modules())
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.parametrize("family", ["llama", "granite"])
def test_a_live_model_with_a_map(tmp_path, family):
    made, model = live(tmp_path, sound(family))
    taps = {
        "embedding": "model.embed_tokens",
        "layers.*.attention": "model.layers.*.self_attn",
        "layers.*.mlp": "model.layers.*.mlp",
        "layers.*": "model.layers.*",
    }
    report = parity.replay(made, model, taps=taps)
    assert report.verdict == "PASS: the two agree at 8 of 11 tap points."
    assert report.not_compared == ["layers.0", "layers.2", "final_norm"]

    def attend_to_everything_before(_, args, kwargs):
        return args, kwargs | {"attention_mask": None}

    attention = model.model.layers[1].self_attn
    attention.register_forward_pre_hook(attend_to_everything_before, with_kwargs=True)
    for report in (parity.replay(made, model, taps=taps), parity.replay(made, model)):
        assert report.first_fault[1:3] == ("layers.2.attention", "padded")
        assert failures(report, "packed")[0] == "layers.2.attention"
        assert not failures(report, "alone")


def test_patterns_pair_by_number_and_a_routers_choices_can_be_mapped(tmp_path):
    made, model = live(tmp_path, sound("nemotron_h"))
    taps = {
        "layers.*.attention": "model.layers.*.mixer",
        "layers.*.moe": "model.layers.*.mixer",
        "layers.*.moe.experts": "model.layers.*.mixer.gate",
    }
    report = parity.replay(made, model, taps=taps)
    assert report.passed, str(report)
    assert [router.name for router in report.experts] == ["layers.1.moe"]
    assert "mamba2 layers" in report.not_given["packed"]


def test_a_subclass_that_passes_its_arguments_on(tmp_path):
    made, model = live(tmp_path, sound("llama"))

    class Wrapped(type(model)):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    model.__class__ = Wrapped
    for taps in (None, {"layers.*": "model.layers.*"}):
        report = parity.replay(made, model, taps=taps)
        assert (report.passed, report.not_given) == (True, {})
    with pytest.raises(InputError, match="differ in vocab_size"):
        parity.replay(made, sound("llama", vocab_size=60))
