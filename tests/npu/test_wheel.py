"""The real torch_npu wheel, with no NPU. The first run downloads it (44 MB)."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.npu import kernels, wheel
from torch_bridge.switches import KERNELS

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform != "linux" or not (shutil.which("cc") and shutil.which("nm")),
        reason="the wheel needs Linux, and its null runtime a C compiler",
    ),
]


def python(*words, runtime=None):
    command = [sys.executable, *words]
    return subprocess.run(command, env=wheel.environment(runtime), capture_output=True, text=True)


def test_the_stored_schemas_are_the_wheels():
    used = set(KERNELS.values())
    found = {text for text in wheel.strings() if ") -> " in text}
    assert set(kernels.SCHEMAS) == {s for s in found if s.split("(")[0].split(".")[0] in used}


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


def test_on_the_null_runtime(tmp_path):
    """In a process of its own, since torch_npu claims PyTorch's one slot for a backend."""
    wheel.build_runtime(tmp_path)
    inner = Path(__file__).with_name("on_null_runtime.py")
    done = python("-m", "pytest", "-q", "-p", "no:cacheprovider", inner, runtime=tmp_path)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
