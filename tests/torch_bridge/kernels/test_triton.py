"""The Triton kernels with no device. The first run downloads two Tritons and Ascend's compiler."""

import json
import platform
import sys
from pathlib import Path

import pytest

from tests.torch_bridge.kernels import tools
from torch_bridge.ops.table import FUSABLE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.system() != "Linux", reason="Triton's wheels are for Linux"),
]
HAS_ASCEND_WHEELS = sys.version_info < (3, 12)


def test_in_the_interpreter():
    """In a process of its own, since Triton decides to interpret when it is imported."""
    inner = Path(__file__).with_name("in_interpreter.py")
    options = ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
    kind = "ascend" if HAS_ASCEND_WHEELS else "cuda"
    tools.python(kind, "-m", "pytest", *options, inner, TRITON_INTERPRET="1")


@pytest.mark.parametrize(("kind", "chip"), [("ascend", "Ascend910B3"), ("cuda", "sm_90")])
def test_every_kernel_compiles_within_the_chips_memory(kind, chip):
    if kind == "ascend" and not HAS_ASCEND_WHEELS:
        pytest.skip("triton-ascend 3.2.0 is for Python 3.11 at most")
    problems = json.loads(tools.python(kind, "-m", f"{__package__}.compiling", chip))
    assert {key.split()[0] for key in problems} == {n for n, op in FUSABLE.items() if op.in_triton}
    assert not {key: problem for key, problem in problems.items() if problem}


@pytest.mark.skipif(not HAS_ASCEND_WHEELS, reason="triton-ascend 3.2.0 is for Python 3.11 at most")
def test_tiles_that_are_too_large_are_noticed():
    script = f"""
from {__package__} import compiling, shapes
from torch_bridge.kernels import norm
norm._TILE, shapes.FEW = 2**16, [("Nemotron-H-8B", shapes.F32, True)]
compiling.main("Ascend910B3", "gated_rms_norm")
"""
    assert "overflow" in tools.python("ascend", "-c", script)


@pytest.mark.skipif(not HAS_ASCEND_WHEELS, reason="triton-ascend 3.2.0 is for Python 3.11 at most")
def test_a_triton_serves_only_its_own_device():
    script = """
import torch
from torch_bridge.ops.backends import find_triton
print(find_triton(torch.device("cuda")))
"""
    assert "no backend for the device; install triton" in tools.python("ascend", "-c", script)
    assert tools.python("cuda", "-c", script) == "(3, 7, 1)\n"
