"""`torch-bridge selfcheck` passes sound kernels, and names the switch for unsound ones."""

import json

import pytest
import torch

from tests.torch_bridge.ops.test_fused import changed, plant
from torch_bridge.cli.main import main
from torch_bridge.ops import Operators
from torch_bridge.ops.paths import Dispatcher
from torch_bridge.ops.table import FUSABLE
from torch_bridge.selfcheck import checks
from torch_bridge.selfcheck.samples import samples
from torch_bridge.switches import KERNELS, PLAIN_VARIABLE


def run(capsys, *words):
    status = main(["selfcheck", "--device", "cpu", "--repeats", "1", *words])
    return status, capsys.readouterr().out


@pytest.fixture
def only(monkeypatch):
    def restrict(*operators):
        def few(dtype):
            return (sample for sample in samples(dtype) if sample.operator in operators)

        monkeypatch.setattr(checks, "samples", few)

    return restrict


def test_every_operator_passes_and_is_timed(ascend, capsys):
    status, text = run(capsys, "--dtype", "float32", "--dtype", "bfloat16", "--json")
    report = json.loads(text)
    assert (status, report["passed"], report["switch_off"]) == (0, True, [])
    assert report["versions"]["torch"] == torch.__version__
    fused = [check for check in report["checks"] if check["fused"]]
    assert {check["operator"] for check in fused} == {
        n for n in KERNELS if not FUSABLE[n].in_triton
    }
    assert all(check[path]["seconds"] > 0 for check in fused for path in ("plain", "fused"))


def test_without_an_npu_it_claims_nothing_about_fused_operators(only, capsys):
    only("gelu", "mamba2_scan")
    status, text = run(capsys)
    assert status == 0
    assert "No fused operator ran" in text
    assert "float32" not in text


def refuse(options):
    raise RuntimeError("call aclnnSwiGlu failed, error code is 561103\nand a stack")


@pytest.mark.parametrize(
    ("operator", "dtype", "fault"),
    [
        ("gelu", "float32", changed(approximate=lambda _: "tanh")),
        ("swiglu", "float16", refuse),
        ("rms_norm", "float16", changed(epsilon=lambda _: float("nan"))),
        (
            "decode_attention",
            "bfloat16",
            changed(atten_mask=lambda mask: mask & (torch.arange(mask.shape[-1]) < 512)),
        ),
    ],
    ids=["always the tanh form", "an error", "NaN", "a mask ignored past 512 keys"],
)
def test_a_faulty_kernel_gets_its_switch(operator, dtype, fault, ascend, only, capsys, monkeypatch):
    only(operator, "rotary")
    plant(monkeypatch, operator, fault)
    status, text = run(capsys, "--dtype", dtype)
    assert status == 1
    assert text.endswith(f"export {PLAIN_VARIABLE}={operator}\n")


def test_a_faulty_plain_operator_gets_no_switch(ascend, only, capsys, monkeypatch):
    only("swiglu", "layer_norm")
    norm = Operators.layer_norm
    monkeypatch.setattr(FUSABLE["swiglu"], "plain", lambda gate, up: gate * gate.element_size())
    monkeypatch.setattr(
        Operators, "layer_norm", lambda _, x, *rest: norm(x[: x.itemsize - 1], *rest)
    )
    status, text = run(capsys, "--dtype", "float16")
    assert status == 1
    assert text.endswith("no switch avoids: layer_norm, swiglu\n")


def test_every_operator_has_a_sample_and_a_switch():
    found = samples(torch.float32) + samples(torch.bfloat16)
    methods = {name for name in {*dir(Operators)} - {*dir(Dispatcher)} if not name.startswith("_")}
    methods.remove("attention")  # It counts as its prefill and decoding forms.
    assert {sample.operator for sample in found} == methods | set(FUSABLE)
    assert FUSABLE.keys() == KERNELS.keys()


def test_a_missing_npu_is_bad_input(capsys):
    assert main(["selfcheck", "--device", "npu"]) == 2
    assert "torch_npu is not installed" in capsys.readouterr().err
