"""What the real TPU compiler makes of the Mamba2 scan. Nothing here runs on a TPU."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.tpu_compiler


def compile_for(topology, task):
    command = [sys.executable, "-m", "tests.ssm.compile_for_tpu", topology, task]
    environment = os.environ | {"XLA_FLAGS": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("topology", ["v5e-4", "v5p-8", "v6e-4"])
def test_mosaic_compiles_both_kernels_alone_and_on_a_mesh(topology):
    assert compile_for(topology, "kernels") == [["ssd_backward", "ssd_forward"]] * 2


def test_the_default_scan_keeps_little_but_the_chunks_states():
    states = 2 * (4096 // 256) * 64 * 64 * 128 * 4
    assert compile_for("v6e-4", "memory") < 3 * states
