"""What the TPU compiler makes of the mixture. Nothing here runs on a TPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.moe.tpu_programs import HIDDEN, TOKENS, WIDTH

pytestmark = pytest.mark.tpu_compiler


@pytest.fixture(scope="module")
def compiled():
    command = [sys.executable, "-m", "tests.moe.tpu_programs"]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


@pytest.mark.parametrize("placement", ["tp_extend_ep", "cut"])
def test_kernels_do_the_matmuls_and_only_tokens_travel(compiled, placement):
    program = compiled[placement]
    assert sorted(program["kernels"]) == ["gmm"] * 6 + ["tgmm"] * 3
    assert program["collectives"].count("ragged-all-to-all") == 4
    assert not {WIDTH, WIDTH // 2} & set(program["sizes"])


def test_tp_extend_ep_moves_about_half_the_bytes(compiled):
    extended, cut = (compiled[placement]["bytes"] for placement in ("tp_extend_ep", "cut"))
    # A quarter of the tokens, two choices, three of four peers; there and back, in both passes.
    assert extended == pytest.approx(TOKENS / 4 * 2 * 3 / 4 * 4 * HIDDEN * 2, rel=0.05)
    assert extended <= 0.6 * cut


def test_decoding_copies_no_layer_of_experts(compiled):
    assert compiled["decoding"] < 1 / 64
