"""Sliding windows and latent attention: what they skip, and what their caches hold."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmodel
from jaxmodel.attention import splash
from jaxmodel.attention.api import causal_attention
from jaxmodel.config import ModelConfig
from tests.attention.square import check_against_square
from tests.helpers import assert_close, random_stored
from tests.model.support import abstract_model, build, some_tokens

LATENT = {"latent": {"kv_rank": 20, "q_rank": 9, "rope_dim": 4, "value_dim": 5}, "head_dim": 10}


def config(**attention):
    return ModelConfig(pattern="**", hidden_size=24, vocab_size=44, attention=attention)


@pytest.mark.parametrize(
    ("length", "window", "mesh"),
    [(9, 1, None), (300, 200, None), (900, 130, None), (700, 37, {"cp": 2, "tp": 2})],
)
def test_a_window_equals_the_masked_square(length, window, mesh):
    attention = functools.partial(causal_attention, mesh=mesh and jaxmodel.make_mesh(**mesh))
    check_against_square(attention, length, 5, window=window, value_width=3)


def test_blocks_outside_the_window_are_not_read():
    """A key that is scored and then masked would still spread its NaN, by `0 * value`."""
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 2, 1024, 4)).astype(np.float32)
    attend = jax.jit(lambda v: causal_attention(q, k, v, window=100)[:, :, 384:])
    assert_close(attend(np.where(np.arange(1024)[:, None] < 128, np.nan, v)), attend(v), 1e-6)


def test_splash_visits_a_constant_number_of_blocks_for_each_query_block():
    def visited(length):
        kernel = splash.causal_kernel(length, 1, 1, 128, False, window=200)
        return np.count_nonzero(np.asarray(kernel.fwd_mask_info.block_mask))

    assert visited(4096) - visited(2048) == 3 * 2048 // 128


def test_the_gradient_of_a_window_needs_memory_linear_in_the_length():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((1, 2, length, 16), jnp.float32)
        gradient = jax.grad(lambda *qkv: causal_attention(*qkv, window=512).sum(), (0, 1, 2))
        memory = jax.jit(gradient).lower(x, x, x).compile().memory_analysis()
        return memory.temp_size_in_bytes / (2 * length * 16 * 4)

    assert temporary_bytes(40960) < 20


@pytest.mark.parametrize(
    ("attention", "values"), [({"window": 7}, 7 * 2 * 24), (LATENT, 1000 * (20 + 4))]
)
def test_the_cache_holds_only_the_window_or_the_latents(attention, values):
    cache = jax.eval_shape(lambda: abstract_model(config(**attention)).init_cache(1, 1000))
    assert sum(leaf.size for leaf in jax.tree.leaves(cache.states)) == 2 * values
    torch_bridge = pytest.importorskip("torch_bridge")
    twin = torch_bridge.Model.from_stored(random_stored(config(**attention)), device="cpu")
    (state,) = twin.init_cache(1, 1000).states[0].values()
    assert sum(x[:, :-1].numel() for x in state.values()) == values  # One slot is a spare.


def test_the_bridge_makes_a_windowed_cache_of_any_length():
    torch_bridge = pytest.importorskip("torch_bridge")
    twin = torch_bridge.Model.from_stored(random_stored(config(window=7)), device="cpu")
    assert twin.init_cache(1000, 2**30).max_length == 2**30


@pytest.mark.parametrize("side", ["jax", "mesh", "bridge"])
@pytest.mark.parametrize("attention", [{"window": 7}, LATENT, LATENT | {"window": 300}], ids=str)
def test_long_and_short_calls_on_a_cache_equal_the_full_pass(attention, side):
    """The ring wraps, rows are at different places, and latents are both absorbed and expanded."""
    own, tokens = config(**attention), some_tokens(2, 640)
    mask = np.random.default_rng(0).random(tokens.shape) < [[1.0], [0.8]]
    ids = np.cumsum(np.arange(640) == [[-1], [335]], axis=1)
    want = build(own.with_branches(type(own.attention), implementation="reference"))
    want = want(tokens, mask=mask, segment_ids=ids).logits
    if side == "bridge":
        torch_bridge = pytest.importorskip("torch_bridge")
        model = torch_bridge.Model.from_stored(random_stored(own), device="cpu")
        assert_close(model(tokens, mask=mask, segment_ids=ids).logits[mask], want[mask])
    else:
        model = build(own, mesh=jaxmodel.make_mesh(tp=2, cp=2) if side == "mesh" else None)
    cache, logits = model.init_cache(2, 640), []
    for part in np.split(np.arange(640), np.cumsum([314, 1, 1, 4, 314, 4, 1])):
        out = model(tokens[:, part], mask=mask[:, part], segment_ids=ids[:, part], cache=cache)
        cache = out.cache
        logits.append(np.asarray(out.logits))
    assert_close(np.concatenate(logits, axis=1)[mask], want[mask])


@pytest.mark.parametrize("attention", [{"window": 5}, LATENT], ids=str)
def test_both_frameworks_generate_what_full_passes_choose(attention):
    torch_bridge = pytest.importorskip("torch_bridge")
    model, prompt = build(config(**attention)), some_tokens(2, 9)
    text = np.asarray(model.generate(prompt, max_new_tokens=12, prefill_chunk=4))
    np.testing.assert_array_equal(text[:, 9:], model(text).logits.argmax(-1)[:, 8:-1])
    twin = torch_bridge.Model.from_stored(random_stored(model.config), device="cpu")
    np.testing.assert_array_equal(twin.generate(prompt, max_new_tokens=12, prefill_chunk=4), text)
