"""What one layer launches and writes on an accelerator's plain path. They are counts, not times."""

import pytest

from jaxmodel.config import Mamba2Config
from tests.torch_bridge.kernels.counting import launches, layer_call

MIXER = Mamba2Config(d_inner=1536)  # That of mamba2-130m.


@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_mamba2_layer_decodes_in_32_launches(dtype, groups):
    names = launches(layer_call(MIXER.replace(groups=groups), dtype, 1)).names
    assert names.count("mm") == 2
    assert len(names) <= 32, names


@pytest.mark.parametrize(("dtype", "size", "most"), [("float32", 4, 30), ("bfloat16", 2, 49)])
def test_the_bytes_that_a_mamba2_layer_writes_in_prefill(dtype, size, most):
    written = sum(launches(layer_call(MIXER, dtype, 2048)).sizes)
    assert 4 < written / (2048 * MIXER.d_inner * size) <= most
