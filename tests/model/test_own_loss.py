"""What a loss of a user's own needs of a model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from flax import nnx

import jaxmodel
from jaxmodel.config import LayerConfig, Mamba1Config
from jaxmodel.model import cross_entropy
from tests.helpers import assert_close
from tests.model.support import HYBRID, abstract_model, build, some_tokens

TOKENS = some_tokens(2, 7)
DENSE = HYBRID.replace(pattern="--")


def temporaries(function, *args):
    return jax.jit(jax.grad(function)).lower(*args).compile().memory_analysis().temp_size_in_bytes


def test_an_own_loss_needs_no_more_memory_than_ours():
    config = HYBRID.replace(pattern="-" * 8, vocab_size=32768, mlp={"width": 512})
    model, tokens = abstract_model(config), jax.ShapeDtypeStruct((4, 1024), jnp.int32)

    def own(remat):
        return lambda m, x: m.log_probs(m(x, logits="none", remat=remat).hidden, x).mean()

    ours = temporaries(lambda m, x: jaxmodel.loss(m, {"tokens": x}, remat="full")[0], model, tokens)
    recomputed = temporaries(own("full"), model, tokens)
    assert recomputed < 1.25 * ours < 4 * 4 * 1024 * 32768 / 4
    assert temporaries(own("none"), model, tokens) > 2 * recomputed


@pytest.mark.parametrize("part", ["stack", "branch"])
def test_remat_keeps_the_gradients(part):
    model, x = build(DENSE), jax.random.normal(jax.random.key(0), (2, 7, 24))
    module = model.stack if part == "stack" else model.layers[0].mlp
    gradients = {
        r: jax.grad(lambda x, r=r: jnp.sin(module(x, remat=r)).sum()) for r in ("none", "full")
    }
    assert_close(gradients["full"](x), gradients["none"](x), 1e-5)
    assert str(jax.make_jaxpr(gradients["full"])(x)).count("dot_general") > str(
        jax.make_jaxpr(gradients["none"])(x)
    ).count("dot_general")
    with pytest.raises(jaxmodel.InputError, match="remat cannot be True"):
        module(x, remat=True)


@pytest.mark.parametrize("sizes", [None, {"dp": 2, "tp": 2}])
def test_log_probs_in_chunks_are_those_of_the_logits(monkeypatch, sizes):
    monkeypatch.setattr(cross_entropy, "_CHUNK", 1)
    config = DENSE.replace(head_bias=True, logit_scale=0.7)
    model = build(config, mesh=sizes and jaxmodel.make_mesh(**sizes))
    rng = np.random.default_rng(0)
    hidden, weights = rng.normal(size=(4, 26, 24)).astype(np.float32), rng.normal(size=(4, 26))
    targets = np.where(weights > 1, -100, some_tokens(4, 26))
    head, bias = (np.float64(model.weights()[name]) for name in ("head", "head_bias"))
    log_probs = scipy.special.log_softmax(0.7 * (hidden @ head.T + bias), -1)
    hot = np.arange(44) == targets[..., None]
    assert_close(model.log_probs(hidden, targets), (log_probs * hot).sum(-1), 1e-5)

    total = jax.grad(lambda m, h: (m.log_probs(h, targets) * weights).sum(), (0, 1))
    by_model, by_hidden = total(model, hidden)
    by_logits = 0.7 * (weights * (targets >= 0))[..., None] * (hot - np.exp(log_probs))
    assert_close(by_hidden, by_logits @ head, 1e-5)
    assert_close(by_model.weights()["head"], np.einsum("bsv,bsh->vh", by_logits, hidden), 1e-5)
    with pytest.raises(jaxmodel.InputError, match="target 44 is outside"):
        model.log_probs(hidden, np.full_like(targets, 44))
    assert np.isnan(jax.jit(model.log_probs)(hidden, np.full_like(targets, 44))).all()


def test_embeddings_stand_in_for_tokens():
    model = build(
        HYBRID.replace(pattern="*", embedding_scale=3.0, learned_positions=True, max_length=7)
    )
    mask = np.arange(7) >= np.array([[0], [3]])
    rows = np.asarray(model.weights()["embedding"])[TOKENS]
    np.testing.assert_array_equal(model.embed(TOKENS), rows)
    got = model(None, inputs_embeds=np.where(mask[..., None], rows, np.nan), mask=mask).logits
    assert_close(got[mask], model(TOKENS, mask=mask).logits[mask], 1e-6)
    for arguments, message in [
        ({}, "either tokens or inputs_embeds"),
        ({"tokens": TOKENS, "inputs_embeds": rows}, "either tokens or inputs_embeds"),
        ({"inputs_embeds": rows[..., 1:]}, r"\(batch, seq, 24\)"),
        ({"inputs_embeds": np.zeros((1, 8, 24))}, "position 7 is outside"),
    ]:
        with pytest.raises(jaxmodel.InputError, match=message):
            model(**arguments)


def test_weights_are_written_by_name_and_copied():
    model, other = (
        build(DENSE, dtype="bfloat16"),
        build(DENSE.replace(pattern="-"), dtype="bfloat16"),
    )
    before, weights = dict(model.weights()), model.weights()
    weights["layers.1.mlp.up"] = np.ones((24, 28))
    weights["head"] = other.weights()["embedding"]
    other.weights()["embedding"].delete()
    wanted = before | {"layers.1.mlp.up": np.ones((24, 28)), "head": before["embedding"]}
    for name, weight in model.weights().items():
        assert weight.dtype == jnp.bfloat16
        np.testing.assert_array_equal(np.float32(weight), np.float32(wanted[name]))
    for bad, message in [
        ({"heads": 0}, "no weight 'heads'.*head"),
        ({"head": np.ones(24)}, "shape"),
    ]:
        with pytest.raises(jaxmodel.InputError, match=message):
            weights.update({"embedding": np.zeros((44, 24))} | bad)
    assert weights["embedding"].any()


def test_one_call_updates_every_expert_bias():
    router = HYBRID.moe.router.replace(score="sigmoid", expert_bias=True, expert_bias_rate=0.25)
    model = build(HYBRID.replace(pattern="EE-E", moe=HYBRID.moe.replace(router=router)))
    before, aux = dict(model.weights()), model(TOKENS, train=True).aux
    nnx.jit(lambda model: model.update_expert_biases(aux))(model)
    for layer in (0, 1, 3):
        name, load = f"layers.{layer}.moe.expert_bias", np.asarray(aux[f"layers.{layer}.moe.load"])
        assert_close(model.weights()[name] - before[name], 0.25 * np.sign(load.mean() - load), 1e-5)
    model.layers[1].update_expert_biases({"moe.load": -aux["layers.1.moe.load"]})
    assert_close(
        model.weights()["layers.1.moe.expert_bias"], before["layers.1.moe.expert_bias"], 1e-6
    )
    with pytest.raises(jaxmodel.InputError, match="routers' loads"):
        model.update_expert_biases({"loss": aux["loss"]})


def test_load_keeps_float32_weights_and_raises_max_length(tmp_path):
    stored = build(DENSE.replace(max_length=8))
    jaxmodel.save(stored, tmp_path / "model")
    model = jaxmodel.load(
        tmp_path / "model", dtype="bfloat16", weight_dtype="float32", max_length=12
    )
    np.testing.assert_array_equal(model.weights()["head"], stored.weights()["head"])
    assert model(TOKENS).hidden.dtype == jnp.bfloat16
    assert model.generate(TOKENS, max_new_tokens=5).shape == (2, 12)

    jaxmodel.save(build(stored.config.replace(learned_positions=True)), tmp_path / "learned")
    with pytest.raises(jaxmodel.InputError, match="learned 8 positions"):
        jaxmodel.load(tmp_path / "learned", max_length=12)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [None, {"ep": 2, "tp": 2}])
def test_forward_mode_and_second_derivatives_with_the_reference_kernels(tmp_path, sizes):
    delta = {"heads": 2, "key_heads": 2, "head_dim": 4, "key_dim": 6}
    layers = HYBRID.replace(pattern="MG*E", delta=delta).stack
    layers += (LayerConfig(branches=(Mamba1Config(d_state=3),)),)
    fast = build(jaxmodel.ModelConfig(layers=layers, hidden_size=24, vocab_size=44))
    jaxmodel.save(fast, tmp_path / "model")
    mesh = sizes and jaxmodel.make_mesh(**sizes)
    model = jaxmodel.load(tmp_path / "model", kernels="reference", mesh=mesh)
    rng = np.random.default_rng(0)
    directions = [
        rng.normal(size=x.shape).astype(np.float32) * x.std()
        for x in jax.device_get(jax.tree.leaves(fast))
    ]
    batch = {"tokens": some_tokens(2, 8), "segment_ids": np.arange(16).reshape(2, 8) // 5}

    def along(model, t):
        leaves, tree = jax.tree.flatten(model)
        moved = [x + t * d for x, d in zip(leaves, directions, strict=True)]
        return jaxmodel.loss(jax.tree.unflatten(tree, moved), batch)[0]

    def forward(model, t):
        return jax.jvp(lambda t: along(model, t), (t,), (1.0,))[1]

    # The fast kernels' hand-written gradients give the slope, and their differences the curvature.
    slope, step = jax.jit(jax.grad(along, 1)), 2e-4
    first, second = jax.jit(jax.value_and_grad(forward, 1))(model, 0.0)
    assert_close(first, slope(fast, 0.0))
    assert_close(second, (slope(fast, step) - slope(fast, -step)) / (2 * step), 1e-2)
    assert_close(jax.jit(jax.hessian(along, 1))(model, 0.0), second, 1e-3)
