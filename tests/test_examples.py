import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["nnx_loop", "linen_loop"])
def test_the_layers_learn_inside_a_users_loop(name):
    losses = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()
    # The targets have variance 1, which is the best that a model without memory can do.
    assert losses[0] > 0.8
    assert losses[-1] < 0.3


def test_dpo_raises_the_preference_margin():
    margins = runpy.run_path(str(EXAMPLES / "dpo.py"))["main"]()
    assert margins[0] == pytest.approx(0, abs=1e-6)
    assert min(margins[-5:]) > 1


def test_distillation_lowers_the_divergence():
    losses = runpy.run_path(str(EXAMPLES / "distill.py"))["main"]()
    assert 0 < max(losses[-5:]) < losses[0] / 2
