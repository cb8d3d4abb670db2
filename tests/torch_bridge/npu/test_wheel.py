"""The real torch_npu wheel, with no NPU. The first run downloads two releases of it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.torch_bridge.npu import kernels, wheel
from tests.torch_bridge.npu.models import HYBRID_FUSED, LAYOUTS
from tests.torch_bridge.ops.test_fused import compare
from torch_bridge.ops.limits import OLDEST
from torch_bridge.switches import KERNELS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform != "linux" or not (shutil.which("cc") and shutil.which("nm")),
        reason="the wheel needs Linux, and its null runtime a C compiler",
    ),
]


def python(*words):
    command = [sys.executable, *words]
    return subprocess.run(command, env=wheel.environment(), capture_output=True, text=True)


def test_the_stored_schemas_are_the_wheels():
    assert wheel.schemas(KERNELS.values()) == kernels.SCHEMAS


def test_the_calls_fit_the_schemas_of_the_oldest_supported_release(ascend, monkeypatch):
    oldest = wheel.schemas(KERNELS.values(), ".".join(map(str, OLDEST)))
    kernels.register("oldest_npu", frozenset(oldest))
    monkeypatch.setattr(torch.ops, "npu", torch.ops.oldest_npu)
    for layout in LAYOUTS:
        assert compare("hybrid", "float16", layout) >= HYBRID_FUSED - {"write_cache"}


def test_without_cann_the_cpu_still_works():
    assert "Failed to load the backend extension" in python("-c", "import torch").stderr
    script = """
import sys, torch_bridge
from torch_bridge.cli.main import main
from torch_bridge.device import choose_device
torch_bridge.Model
print(*choose_device())
sys.exit(main(["selfcheck", "--device", "npu"]))
"""
    done = python("-c", script)
    assert done.stdout.startswith("cpu torch_npu is installed but does not load"), done.stderr
    assert done.returncode == 2
    assert "set_env.sh" in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_on_the_null_runtime():
    assert wheel.run_tests(*sorted(Path(__file__).parent.glob("on_null_runtime*.py"))) == 0
