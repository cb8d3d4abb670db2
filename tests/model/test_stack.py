import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxmodel
from jaxmodel.config import AttentionConfig, ModelConfig, preset
from jaxmodel.config.weights import weight_specs
from jaxmodel.layers.mlp import MLP
from jaxmodel.layers.module import weight_locations
from jaxmodel.model.groups import group_layers
from tests.helpers import assert_close
from tests.model.support import HYBRID, abstract_model, build, some_tokens


def test_a_pattern_gives_its_layers_and_keeps_the_shape():
    config = ModelConfig(pattern="M*-", hidden_size=256, attention=AttentionConfig(heads=4))
    stack = jaxmodel.Stack(config, rngs=nnx.Rngs(0))
    y = stack(jnp.ones((2, 32, 256)), mask=np.ones((2, 32), bool))
    assert (y.shape, y.dtype) == ((2, 32, 256), jnp.float32)
    kinds = [type(getattr(layer, layer.kind)) for layer in stack.layers]
    assert kinds == [jaxmodel.ssm.Mamba2, jaxmodel.attention.Attention, MLP]


@given(st.text("ME*", min_size=1, max_size=30))
def test_runs_spell_the_pattern(pattern):
    runs = group_layers(pattern)
    assert "".join(pattern[r.start : r.start + r.period] * r.repeats for r in runs) == pattern


def test_repeats_are_stored_stacked_and_named_singly():
    model = abstract_model(HYBRID.replace(pattern="*" + "ME" * 24))
    assert [len(block) for block in model.stack.blocks] == [1, 2]
    assert model.stack.blocks[1][0].mamba2.A_log.shape == (24, 8)
    assert set(weight_locations(model)) == set(weight_specs(model.config))


def test_the_scan_over_repeats_equals_single_layers():
    model = build()
    taps = model(some_tokens(2, 7), taps=True).aux
    hidden = taps["embedding"]
    for index, layer in enumerate(model.layers):
        hidden = layer(hidden)
        assert_close(taps[f"layers.{index}"], hidden, 1e-5, f"layer {index}")


def test_initial_weights_follow_megatron_on_any_mesh():
    config = ModelConfig(pattern="MMMM", hidden_size=64, mamba2={"head_dim": 2, "d_state": 4})
    weights = dict(jaxmodel.Model(config, rngs=nnx.Rngs(3)).weights())
    first = {name.split(".")[-1]: w for name, w in weights.items() if name.startswith("layers.0")}
    assert first["x_proj"].std() == pytest.approx(0.02, rel=0.05)
    assert first["out_proj"].std() == pytest.approx(0.02 / 2, rel=0.05)
    step, decay = jax.nn.softplus(first["dt_bias"]), jnp.exp(first["A_log"])
    assert 0.001 <= step.min() < 0.003 < 0.03 < step.max() <= 0.1
    assert 1 <= decay.min() < 3 < 14 < decay.max() <= 16
    assert 0.45 < abs(first["x_conv"]).max() <= 0.5
    assert not np.array_equal(first["x_proj"], weights["layers.1.mamba2.x_proj"])
    assert not np.array_equal(first["x_proj"], first["z_proj"])
    sharded = jaxmodel.Model(config, rngs=nnx.Rngs(3), mesh=jaxmodel.make_mesh(fsdp=2, tp=2))
    projection = sharded.stack.blocks[0][0].mamba2.x_proj[...]
    assert projection.addressable_shards[0].data.shape == (4, 32, 32, 2)
    np.testing.assert_array_equal(projection[0], first["x_proj"])


def test_a_model_too_large_is_refused_but_its_shapes_are_not():
    config = preset("hybrid-moe-30b").model.replace(hidden_size=2**20)
    with pytest.raises(jaxmodel.InputError, match="GB"):
        jaxmodel.Model(config, rngs=nnx.Rngs(0))
    shapes = nnx.eval_shape(lambda: jaxmodel.Model(config, rngs=nnx.Rngs(0)))
    assert shapes.embedding.shape == (131072, 2**20)


def test_dropout_needs_a_key_and_acts_only_in_training():
    config = HYBRID.replace(pattern="*-", dropout=0.25).with_branches(AttentionConfig, dropout=0.5)
    model, tokens = build(config), some_tokens(8, 32)
    with pytest.raises(jaxmodel.InputError, match="key="):
        model(tokens, train=True)
    plain = model(tokens, taps=True).aux["embedding"]
    one, other = (model(tokens, train=True, key=jax.random.key(n), taps=True).aux for n in (0, 1))
    kept = one["embedding"] != 0
    assert (plain != 0).all()
    assert kept.mean() == pytest.approx(0.75, abs=0.02)
    assert_close(one["embedding"], plain * kept / 0.75, 1e-6)
    assert (kept != (other["embedding"] != 0)).any()
    # The first token attends to itself alone, so a head's weight is dropped whole or doubled.
    attention = jaxmodel.attention.Attention(config, rngs=nnx.Rngs(0))
    x = jnp.broadcast_to(plain[:1, :1], (4000, 1, 24))
    dropped = attention(x, train=True, key=jax.random.key(0))
    assert (dropped == 0).all(-1).mean() == pytest.approx(0.5**4, abs=0.015)
    assert_close(dropped.mean(0), attention(x)[0], 0.06)


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        ([[1, 44]], {}, "token id 44"),
        ([1, 2], {}, "shape"),
        ([[1.5]], {}, "integers"),
        ([[]], {}, "empty"),
        ([[1, 2]], {"mask": np.ones((1, 1, 2, 2))}, "mask must have the shape"),
        ([[1, 2]], {"logits": "first"}, "logits"),
    ],
)
def test_bad_arguments_are_named(tokens, options, message):
    with pytest.raises(jaxmodel.InputError, match=message):
        abstract_model(HYBRID)(tokens, **options)
