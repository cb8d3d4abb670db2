"""A new kernel is used only where it has been right and faster, and its trial harms nothing."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

from jaxmodel.support.errors import Notice
from jaxmodel.support.measurements import measurements_path
from tests.torch_bridge.npu import kernels, models
from torch_bridge.ops import Operators, backends, comparing, proofs
from torch_bridge.ops.table import FUSABLE

CPU, STEP = torch.device("cpu"), FUSABLE["conv_step"]
FIXTURE = Path(__file__).parents[2] / "fixtures" / "stored" / "trials-v1.json"


class Device:
    """Has a kernel for `conv_step`, and a clock on which the plain path takes a second."""

    def __init__(self):
        self.kernel, self.seconds, self.launches = STEP.plain, 0.5, 0

    def launch(self, *args):
        self.launches += 1
        return self.kernel(*args)

    def clock(self, call, *_):
        call()
        return self.seconds if call.func == self.launch else 1.0


@pytest.fixture
def device(monkeypatch):
    fake = Device()
    monkeypatch.setattr(backends, "find_triton", lambda device: (3, 2, 0))
    monkeypatch.setattr(STEP, "fused", fake.launch)
    monkeypatch.setattr(comparing, "seconds", fake.clock)
    return fake


def step(batch=3, channels=5, dtype=torch.float32, state=torch.randn, ops=None):
    """Why one call was plain, or "" if it was fused. Its result and state must be right."""
    x, weight = torch.randn(batch, 1, channels).to(dtype), torch.randn(4, channels).to(dtype)
    ops, live = ops or Operators(), state(batch, 3, channels).to(dtype)
    twin, random = live.clone(), torch.get_rng_state()
    assert torch.equal(
        ops.conv_step(x, weight, None, live, dtype), STEP.plain(x, weight, None, twin, dtype)
    )
    assert torch.equal(live, twin)
    assert torch.equal(random, torch.get_rng_state())
    return ops.paths()[-1].reason


def restart():
    proofs.proofs_on.cache_clear()


def stored():
    path = proofs.proofs_on(CPU).path
    return json.loads(path.read_text())["trials"] if path.exists() else {}


def test_a_right_and_faster_kernel_is_used_and_never_tried_again(device):
    assert step() == ""
    assert device.launches > 1
    for _ in range(2):
        device.launches = 0
        assert (step(), device.launches) == ("", 1)
        restart()


def test_a_slower_kernel_is_not_used(device):
    device.seconds = 1.5
    assert step() == "the kernel was slower here"
    restart()
    device.launches = 0
    assert (step(), device.launches) == ("the kernel was slower here", 0)


def forgets_the_state(x, weight, bias, state, dtype):
    return STEP.plain(x, weight, bias, state.zero_(), dtype)


FAULTS = {
    "a wrong result": lambda *args: 1.001 * STEP.plain(*args),
    "NaN": lambda *args: STEP.plain(*args) * torch.nan,
    "a wrong shape": lambda *args: STEP.plain(*args)[:1],
    "an unwritten state": lambda x, w, b, state, dtype: STEP.plain(x, w, b, state.clone(), dtype),
    "an ignored state": forgets_the_state,
}


@pytest.mark.parametrize("state", [torch.randn, torch.zeros])
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_wrong_kernel_is_refused_for_good(fault, state, device):
    device.kernel = fault
    with pytest.warns(Notice, match="triton_conv_step failed its trial"):
        assert "failed its trial" in step(state=state)
    restart()
    assert "failed its trial" in step()
    assert device.launches == 1


def test_a_16_bit_step_must_decay_its_float32_state(device, monkeypatch):
    operator = FUSABLE["mamba1_step"]

    def no_decay(x, dt, A_log, *others):
        return operator.plain(x, dt, A_log - 99, *others)

    monkeypatch.setattr(operator, "fused", no_decay)
    x, B = torch.ones(1, 3).bfloat16(), torch.ones(1, 2).bfloat16()
    with pytest.warns(Notice, match="exceeds 1.0e-04"):
        Operators().mamba1_step(x, x / 500, torch.zeros(3, 2), B, B, torch.ones(1, 3, 2))


def test_an_error_holds_only_for_this_process(device):
    def refuse(*args):
        raise OSError("no compiler\nand a stack")

    device.kernel = refuse
    with pytest.warns(Notice, match="TORCH_BRIDGE_PLAIN_OPS=conv_step"):
        assert step().endswith("OSError: no compiler")
    assert (step().endswith("no compiler"), device.launches, stored()) == (True, 1, {})
    restart()
    device.kernel = STEP.plain
    assert step() == ""


def test_inputs_that_are_not_finite_condemn_no_kernel(device):
    x = torch.full((3, 1, 5), torch.nan)
    with pytest.warns(Notice, match="shows nothing"):
        Operators().conv_step(x, torch.ones(4, 5), None, torch.ones(3, 3, 5), x.dtype)
    assert not stored()


def test_there_is_no_trial_during_a_capture_or_behind_a_switch(device, monkeypatch):
    step(channels=6)
    device.launches = 0
    assert step(ops=Operators(plain="conv_step")) == "switched off"
    monkeypatch.setattr(backends, "is_capturing", lambda device: True)
    assert "graph capture" in step()
    assert (device.launches, step(channels=6)) == (0, "")
    monkeypatch.setattr(backends, "is_capturing", lambda device: False)
    assert step() == ""


def test_a_verdict_is_for_one_shape_and_type(device):
    for options, trials in (
        ({}, 1),
        ({"batch": 4}, 1),
        ({"batch": 5}, 2),
        ({"channels": 6}, 3),
        ({"dtype": torch.bfloat16}, 4),
    ):
        step(**options)
        assert len(stored()) == trials


def test_a_verdict_is_for_one_chip_and_its_versions(device, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(proofs, "measurements_path", measurements_path)
    assert step() == ""
    restart()
    device.seconds = 2.0
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    assert "slower" in step()
    assert len(list(tmp_path.glob("jaxmodel/kernels/*.json"))) == 2


def test_two_processes_keep_each_others_trials(device):
    first = proofs.proofs_on(CPU)
    restart()
    step()
    args = torch.ones(1, 1, 2), torch.ones(2, 2), None, torch.ones(1, 1, 2), torch.float32
    first.objection(STEP, STEP.plain, args, {})
    assert len(stored()) == 2


@pytest.mark.parametrize(
    "text",
    [
        "{",
        '{"version": 2, "device": {}, "trials": {}}',
        '{"version": 1, "device": {}, "trials": []}',
        '{"version": 1, "device": {}, "trials": {"a": {"fused_seconds": "1"}}}',
    ],
)
def test_a_damaged_record_is_replaced(text, device):
    proofs.proofs_on(CPU).path.write_text(text)
    restart()
    with pytest.warns(Notice, match="cannot be read"):
        assert step() == ""
    assert len(stored()) == 1


def test_the_first_stored_format_is_followed(monkeypatch):
    kernels.register()
    monkeypatch.setattr(backends, "find_ascend", lambda device: models.A2)
    shutil.copy(FIXTURE, proofs.proofs_on(CPU).path)
    restart()
    ops = Operators()
    for k in (2, 3, 4):
        ops.sigmoid_top_k(torch.randn(3, 12), torch.randn(12), k, None)
    assert [path.reason for path in ops.paths()] == [
        "",
        "the kernel was slower here",
        "the kernel failed its trial: the error exceeds 1.0e-04",
    ]


def test_without_triton_a_gpu_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert backends.find_triton.__wrapped__(torch.device("cuda")) == "triton is not installed"
