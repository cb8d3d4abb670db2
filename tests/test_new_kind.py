"""A kind from outside the source: three classes, and an entry in each of three tables."""

from typing import ClassVar

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxmodel
import parity
import torch_bridge
import torch_bridge.layers.base
import torch_bridge.layers.kinds
from jaxmodel.cli.main import main
from jaxmodel.config import ModelConfig
from jaxmodel.config.branches import KINDS, BranchConfig
from jaxmodel.config.specs import ONES
from jaxmodel.layers.branch import Branch
from jaxmodel.layers.context import LayerOutput, StateSpec
from jaxmodel.layers.linear import linear
from jaxmodel.model.kinds import MODULES
from tests.helpers import assert_close, random_stored
from tests.model import checks
from tests.model.options import model_of
from tests.model.support import build
from tests.torch_bridge.gloo import on_ranks
from tests.train.support import metrics, run_config, write_documents
from torch_bridge.layers.linear import Linear


class ShiftConfig(BranchConfig):
    """`tanh((x + mix * previous token's x) @ up) @ down`."""

    kind: ClassVar[str] = "shift"
    mixes_tokens: ClassVar[bool] = True
    width: int = 12

    def resolve(self, hidden_size):
        return self

    def declare_weights(self, table):
        table.vector("mix", table.embed, ONES)
        table.linear("up", table.embed, {"mlp": self.width}, bias=True)
        table.linear("down", {"mlp": self.width}, table.embed)

    def mixing_flops(self, seq_len):
        return 0

    def check_mesh(self, mesh):
        pass

    def local(self, shard):
        return self.replace(width=shard.cut("mlp", self.width))

    def summary(self):
        return f"a shift, {self.width} wide"


class Shift(Branch[ShiftConfig]):
    config_type = ShiftConfig

    def forward(self, x, context, state):
        weights, ids = self.arrays(), context.segment_ids
        window = jnp.concatenate([state["last"] if state else 0 * x[:, :1], x], 1)
        previous = window[:, :-1]
        if ids is not None:
            previous *= (jnp.diff(ids, prepend=ids[:, :1]) == 0)[..., None]
        y = jnp.tanh(linear(weights, "up", x + weights["mix"] * previous, context))
        ends = jnp.full(len(x), x.shape[1]) if context.lengths is None else context.lengths
        last = jnp.take_along_axis(window, ends[:, None, None], 1)
        return LayerOutput(linear(weights, "down", y, context), state and {"last": last})

    def state_specs(self, max_length):
        return {"last": StateSpec((1, self.mix.shape[-1]), (None, None), self.dtype)}


class TorchShift(torch_bridge.layers.base.Branch[ShiftConfig]):
    def __init__(self, source, config):
        super().__init__(source, config)
        self.up_linear, self.down_linear = Linear(self, "up"), Linear(self, "down")

    def forward(self, x, call, state, aux):
        window = torch.cat([state["last"] if state else 0 * x[:, :1], x], 1)
        previous = window[:, :-1]
        if (ids := call.segment_ids) is not None:
            previous = previous * (ids.diff(prepend=ids[:, :1]) == 0)[..., None]
        if state:
            ends = call.seq if call.lengths is None else call.lengths
            state["last"].copy_(window[torch.arange(call.batch), ends][:, None])
        return self.down_linear(self.up_linear(x + self.params["mix"] * previous).tanh())

    def empty_state(self, batch_size, max_length):
        return {"last": self.params["mix"].new_zeros(batch_size, 1, self.hidden_size)}


LAYERS = [{"branches": [{"kind": "shift"}]}, {"branches": [{"kind": "mlp", "width": 8}]}] * 2


@pytest.fixture(autouse=True)
def _three_entries(monkeypatch):
    monkeypatch.setitem(KINDS, "shift", ShiftConfig)
    monkeypatch.setitem(MODULES, "shift", Shift)
    monkeypatch.setitem(torch_bridge.layers.kinds.MODULES, "shift", TorchShift)


def test_it_trains_saves_runs_in_the_bridge_and_passes_parity(tmp_path, capsys):
    config = ModelConfig(layers=LAYERS, hidden_size=16, vocab_size=260)
    data, run, folder = write_documents(tmp_path / "a.jsonl"), tmp_path / "run", tmp_path / "model"
    jaxmodel.train.run(run_config(data, config, mesh={"tp": 2}, steps=20, save_every=20), run)
    losses = [record["loss"] for record in metrics(run)]
    assert losses[-1] < losses[0] - 1

    assert main(["convert", str(run), str(folder)]) == 0
    assert main(["describe", str(folder)]) == 0
    assert "a shift, 12 wide" in capsys.readouterr().out
    tokens = np.array([list(b"the state of the scan")])
    twin = torch_bridge.load(folder, device="cpu")
    assert_close(twin(torch.tensor(tokens)).logits, jaxmodel.load(folder)(tokens).logits)
    report = parity.compare(folder, tokens=tokens, device="cpu")
    assert report.passed, report
    assert "layers.2.shift" in [point.name for point in report.points]


def test_it_passes_the_checks_of_every_kind():
    config = model_of(LAYERS)
    checks.check_cache(build(config))
    checks.check_bridge(config)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_bridge_cuts_and_quantises_it(quantize):
    stored = random_stored(model_of(LAYERS).replace(vocab_size=20))

    def run(group=None):
        twin = torch_bridge.Model.from_stored(stored, device="cpu", quantize=quantize, group=group)
        return twin.layers[0].shift.up, twin(checks.TOKENS).logits

    for up, logits in on_ranks(2, run):
        assert (up.shape, up.element_size()) == ((12, 6), 1 if quantize else 4)
        assert_close(logits, run()[1])


def test_parity_finds_a_mistake_in_it(monkeypatch):
    class Unshifted(TorchShift):
        def forward(self, x, call, state, aux):
            return self.down_linear(self.up_linear(x + self.params["mix"] * x).tanh())

    monkeypatch.setitem(torch_bridge.layers.kinds.MODULES, "shift", Unshifted)
    report = parity.compare(random_stored(model_of(LAYERS)), tokens=checks.TOKENS, device="cpu")
    assert not report.passed
    assert report.first_fault.name == "layers.0.shift"
