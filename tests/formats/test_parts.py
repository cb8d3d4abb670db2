"""Reading a part of a weight."""

import tracemalloc

import numpy as np
import pytest

from jaxmodel import ModelConfig, formats
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.stored import PartReader
from tests.helpers import random_stored

SIZES = {"hidden_size": 64, "vocab_size": 128}
MOE = {"experts": 8, "expert": {"width": 128}, "shared": {"width": 12}, "shared_gate": True}
ATTENTION = {"heads": 8, "kv_heads": 4, "head_dim": 64}
# Qwen3-Next interleaves its projections by head, and has a tensor for each expert.
QWEN3_NEXT = ModelConfig(
    pattern="GE*E",
    delta={"heads": 8, "key_heads": 4, "head_dim": 64, "key_dim": 6},
    attention=ATTENTION | {"gate": True, "qk_norm": {"zero_centered": True, "eps": 1e-6}},
    norm={"zero_centered": True, "eps": 1e-6},
    moe=MOE,
    **SIZES,
)
MAMBA2 = ModelConfig(pattern="MM", mamba2={"head_dim": 16, "d_state": 5, "groups": 2}, **SIZES)
LLAMA = ModelConfig(pattern="*-", attention=ATTENTION, **SIZES)


def opened(config, format, folder):
    formats.write_model(random_stored(config), folder / "model", format=format)
    stored = formats.open_model(folder / "model")
    assert isinstance(stored.read, PartReader)
    return stored


@pytest.mark.parametrize(
    ("config", "format"),
    [(QWEN3_NEXT, "native"), (QWEN3_NEXT, "hf"), (MAMBA2, "hf"), (LLAMA, "hf")],
)
def test_any_part_is_that_slice_of_the_whole(config, format, tmp_path):
    stored, random = opened(config, format, tmp_path), np.random.default_rng(0)
    for name, spec in weight_specs(stored.config).items():
        for _ in range(3):
            ends = (sorted(random.choice(size + 1, 2, replace=False)) for size in spec.shape)
            slices = tuple(slice(*pair) for pair in ends)
            want = stored.read(name)[slices]
            np.testing.assert_array_equal(stored.read_part(name, slices), want, name, strict=True)


@pytest.mark.parametrize("format", ["native", "hf"])
@pytest.mark.parametrize(
    ("name", "axis"), [("0.delta.v_proj", 1), ("1.moe.experts_up", 0), ("2.attention.out_proj", 0)]
)
def test_a_quarter_is_read_without_copying_the_rest(name, axis, format, tmp_path):
    stored, name = opened(QWEN3_NEXT, format, tmp_path), f"layers.{name}"
    slices = tuple(slice(2, 4) if dim == axis else slice(None) for dim in range(3))
    tracemalloc.start()
    stored.read_part(name, slices)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 0.5 * stored.read(name).nbytes
