import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmodel
from tests.helpers import assert_close
from tests.model.support import HYBRID, build, some_tokens

SMALL = HYBRID.replace(pattern="M*M*")


@pytest.mark.parametrize("mesh", [None, {"tp": 2, "ep": 2}, {"tp": 4}])
def test_decoding_equals_the_full_pass(mesh):
    tokens = some_tokens(1, 10)
    want = build()(tokens).logits
    model = build(mesh=mesh and jaxmodel.make_mesh(**mesh))
    for prompt in (1, 7):
        cache, logits = model.init_cache(1, 10), []
        for piece in np.split(tokens, range(prompt, 10), axis=1):
            out = model(piece, cache=cache)
            cache = out.cache
            logits.append(out.logits)
        assert_close(np.concatenate(logits, axis=1), want, 1e-5)


def test_an_overrun_raises_eagerly_and_gives_nan_under_jit():
    model = build(SMALL)
    cache = model.init_cache(1, 3)
    with pytest.raises(jaxmodel.InputError, match="holds 3 tokens, and this call needs 4"):
        model(some_tokens(1, 4), cache=cache)
    step = jax.jit(lambda model, tokens, cache: model(tokens, cache=cache))
    fits = step(model, some_tokens(1, 2), cache)
    over = step(model, some_tokens(1, 2), fits.cache)
    assert np.isfinite(fits.logits).all()
    assert not fits.cache.overflowed
    assert np.isnan(over.logits).all()
    assert over.cache.overflowed


def test_generation_is_greedy_for_each_padded_row_and_stops():
    model, prompts = build(SMALL), some_tokens(3, 9)
    mask = np.array([[1] * 9, [0] * 6 + [1] * 3, [1] * 2 + [0] * 7], bool)
    out = np.asarray(model.generate(prompts, mask=mask, max_new_tokens=6, prefill_chunk=4))
    np.testing.assert_array_equal(out[:, :9], prompts)
    for row, real in zip(out, mask, strict=True):
        alone = np.concatenate([row[:9][real], row[9:]])
        likeliest = model(np.resize(alone, (1, 15))).logits[0].argmax(-1)
        np.testing.assert_array_equal(likeliest[len(alone) - 7 : len(alone) - 1], row[9:])

    stop, streamed = int(out[0, 10]), []
    options = {"mask": mask, "max_new_tokens": 6, "prefill_chunk": 4, "stop_tokens": [stop]}
    new = np.asarray(model.generate(prompts, on_token=streamed.append, **options))[:, 9:]
    expected = np.where(np.cumsum(out[:, 9:] == stop, axis=1) > 0, stop, out[:, 9:])
    np.testing.assert_array_equal(new, expected[:, : new.shape[1]])
    np.testing.assert_array_equal(np.stack(streamed, axis=1), new)


def test_a_seed_repeats_and_new_lengths_compile_nothing(caplog):
    model, tokens = build(HYBRID.replace(pattern="*")), np.asarray(some_tokens(1, 40))

    def sample(length, seed):
        caplog.clear()
        with jax.log_compiles():
            new = model.generate(tokens[:, :length], temperature=1.5, top_k=9, seed=seed)
        return np.asarray(new)

    first = sample(3, 0)
    assert "XLA compilation" in caplog.text
    np.testing.assert_array_equal(sample(3, 0), first)
    assert (sample(3, 1) != first).any()
    assert sample(29, 0).shape == (1, 61)
    assert "XLA compilation" not in caplog.text


def test_bfloat16_keeps_states_in_float32_and_stays_close():
    tokens, model = some_tokens(2, 9), build(SMALL, dtype="bfloat16")
    out = model(tokens, cache=model.init_cache(2, 9))
    scan_states = [x for x in jax.tree.leaves(out.cache.states) if x.shape == (2, 2, 8, 6, 5)]
    assert [x.dtype for x in scan_states] == [jnp.float32]
    assert (out.hidden.dtype, out.logits.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(out.logits, build(SMALL)(tokens).logits, 0.1)
