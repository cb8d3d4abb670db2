"""The kernels in Triton's interpreter, on CPU tensors. `test_triton.py` starts these."""

import dataclasses
import json

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from jaxmodel.config import Mamba2Config
from tests.helpers import assert_close, random_stored
from tests.torch_bridge.kernels import recurrences
from tests.torch_bridge.kernels.counting import Launches, launches, layer_call
from tests.torch_bridge.npu.models import CONFIGS, LAYOUTS, MIXERS, fused_operators, logits
from torch_bridge import Model
from torch_bridge.cli.main import main
from torch_bridge.kernels import launch
from torch_bridge.ops import backends, comparing
from torch_bridge.ops.table import FUSABLE
from torch_bridge.selfcheck import checks
from torch_bridge.selfcheck.samples import samples

IN_TRITON = {name for name, operator in FUSABLE.items() if operator.in_triton}


@pytest.fixture(autouse=True)
def _cpu_as_a_device(monkeypatch):
    """It has three cores, so that programs take several jobs each, as on an NPU."""
    monkeypatch.setattr(backends, "find_triton", lambda device: (3, 2, 0))
    monkeypatch.setattr(launch, "_programs", lambda jobs, *_: min(jobs, 3))
    # The interpreter's matmuls are exact at any precision, and its list lacks Ascend's.
    known = (*interpreter_builder.options.allowed_dot_input_precisions, "hf32")
    options = dataclasses.replace(interpreter_builder.options, allowed_dot_input_precisions=known)
    monkeypatch.setattr(interpreter_builder, "options", options)


@pytest.mark.parametrize("dtype", recurrences.TOLERANCES, ids=str)
@pytest.mark.parametrize("case", recurrences.CASES)
def test_a_kernel_gives_the_float64_result(case, dtype):
    recurrences.check(case, dtype, lambda name: FUSABLE[name].fused)


def twins(dtype):
    stored = random_stored(MIXERS)
    return [Model.from_stored(stored, device="cpu", dtype=dtype, plain=p) for p in ((), "all")]


@pytest.mark.parametrize(
    ("layout", "dtype", "tolerance"),
    [("padded", "float32", 1e-4), ("packed", "float32", 1e-4), ("whole", "float16", 16 * 2**-10)],
)
def test_a_model_gives_the_plain_logits(layout, dtype, tolerance, proven):
    fused, plain = twins(dtype)
    assert_close(logits(fused, LAYOUTS[layout]), logits(plain, LAYOUTS[layout]), tolerance)
    assert fused_operators(fused) >= {name for name in IN_TRITON if "step" not in name}
    assert layout != "whole" or fused_operators(fused) == IN_TRITON


def test_each_kernel_passes_its_trial_in_the_midst_of_generating(monkeypatch):
    def seconds(call, *_):
        """The interpreter is slow, so this is a clock on which the kernels win."""
        call()
        return 1.0 if call.func.__name__ == "fused" else 2.0

    monkeypatch.setattr(comparing, "seconds", seconds)
    fused, plain = twins("float32")
    tokens = [model.generate([[5, 9, 2, 40, 7]], max_new_tokens=6) for model in (fused, plain)]
    assert tokens[0].tolist() == tokens[1].tolist()
    assert fused_operators(fused) == IN_TRITON


def test_selfcheck(monkeypatch, capsys):
    def in_triton(dtype):
        return (sample for sample in samples(dtype) if sample.operator in IN_TRITON)

    monkeypatch.setattr(checks, "samples", in_triton)
    monkeypatch.setattr(comparing, "seconds", lambda *_: 1.0)
    assert main(["selfcheck", "--device", "cpu", "--dtype", "bfloat16", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert {check["operator"] for check in report["checks"] if check["fused"]} == IN_TRITON
    assert any(name.startswith("triton") for name in report["versions"])


def test_the_bytes_that_a_mamba2_layer_writes_in_prefill(proven, monkeypatch):
    """A kernel fills the tensors that it is given new, so those count."""
    monkeypatch.setattr(InterpretedFunction, "__getitem__", lambda *_: lambda *_, **__: None)
    counted = launches(layer_call(Mamba2Config(d_inner=1536), "bfloat16", 2048))
    assert 5 < (sum(counted.sizes) + counted.allocated) / (2048 * 1536 * 2) < 6


def test_a_mamba2_layer_decodes_in_six_launches(ascend, monkeypatch):
    run = layer_call(CONFIGS["hybrid"].mamba2, "bfloat16", 1, device="cpu")
    counted = Launches()

    def count(*args, **constants):
        counted.names.append("triton")

    monkeypatch.setattr(InterpretedFunction, "__getitem__", lambda kernel, grid: count)
    with torch.no_grad(), counted:
        run()
    assert counted.names == ["npu_add_rms_norm", "mm", "triton", "triton", "triton", "mm"]
