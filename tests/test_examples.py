import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["nnx_loop", "linen_loop"])
def test_the_layers_learn_inside_a_users_loop(name):
    losses = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]()
    # The targets have variance 1, which is the best that a model without memory can do.
    assert losses[0] > 0.8
    assert losses[-1] < 0.3
