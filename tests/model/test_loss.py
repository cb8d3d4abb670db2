import functools
import re

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmodel
from tests.helpers import assert_close
from tests.model.support import HYBRID, build, some_tokens

BATCH = {
    "tokens": some_tokens(4, 12),
    "segment_ids": np.cumsum(some_tokens(4, 12) % 5 == 0, axis=1, dtype=np.int32),
}


def compiled_gradients(model, **options):
    step = jax.value_and_grad(lambda model: jaxmodel.loss(model, BATCH, **options)[0])
    return jax.jit(step).lower(model).compile()


@functools.cache
def on_one_device():
    return compiled_gradients(build())(build())


def assert_same_as_one_device(result):
    (loss, gradients), (want, wanted) = result, on_one_device()
    assert_close(loss, want, 1e-6)
    gradients = dict(jax.device_get(gradients).weights())
    for name, gradient in jax.device_get(wanted).weights().items():
        assert_close(gradients[name], gradient, 1e-4, name)


def test_tp_extend_ep_gives_one_devices_gradients_and_gathers_no_expert():
    model = build(mesh=jaxmodel.make_mesh(tp=2, ep=2))
    experts = model.stack.blocks[0][1].moe.experts_up[...]
    assert {shard.data.shape for shard in experts.addressable_shards} == {(2, 2, 24, 12)}
    step = compiled_gradients(model)
    assert_same_as_one_device(step(model))
    text = step.as_text()
    assert " all-to-all(" in text
    assert re.search(r"f32\[(2,)?2,24,12\]", text)
    assert not re.search(r"f32\[(2,|1,)?[48],(24,12|12,24)\]", text)


def test_a_mixed_mesh_with_remat_gives_one_devices_gradients():
    model = build(mesh=jaxmodel.make_mesh(fsdp=2, cp=2, tp=2))
    assert_same_as_one_device(compiled_gradients(model, remat="full")(model))


def test_chunked_cross_entropy_equals_optax_on_all_logits(monkeypatch):
    monkeypatch.setattr("jaxmodel.model.cross_entropy._CHUNK", 500)
    model = build(HYBRID.replace(pattern="-", head_bias=True, logit_scale=0.7))
    tokens, ids = BATCH["tokens"], BATCH["segment_ids"]
    weights = np.random.default_rng(0).random(tokens.shape, np.float32)

    def whole(model):
        logits = model(tokens).logits[:, :-1]
        counted = weights[:, :-1] * (ids[:, :-1] == ids[:, 1:])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return (losses * counted).sum() / counted.sum()

    def chunked(model):
        return jaxmodel.loss(model, BATCH | {"weights": weights}, remat="selective")[0]

    assert "f32[4,12,44]" not in str(jax.make_jaxpr(jax.grad(chunked))(model))
    got, want = (jax.tree.leaves(jax.jit(jax.value_and_grad(f))(model)) for f in (chunked, whole))
    for a, b in zip(got, want, strict=True):
        assert_close(a, b, 1e-5)


def test_padding_adds_no_loss():
    model, tokens = build(HYBRID.replace(pattern="*")), some_tokens(1, 6)
    mask = np.array([[0, 1, 1, 0, 1, 0]], bool)
    padded, metrics = jaxmodel.loss(model, {"tokens": tokens, "mask": mask})
    assert metrics["tokens"] == 2
    assert_close(padded, jaxmodel.loss(model, {"tokens": tokens[mask][None]})[0], 1e-6)


def test_a_callers_explicit_mesh():
    config, mesh = HYBRID.replace(pattern="*E"), jax.make_mesh((2, 2), ("ep", "tp"))
    want = jaxmodel.loss(jaxmodel.Model(config, rngs=nnx.Rngs(0)), BATCH)[0]
    with jax.set_mesh(mesh):
        model = jaxmodel.Model(config, rngs=nnx.Rngs(0), mesh=mesh)
        batch = jax.device_put(BATCH, jax.P("ep"))
        loss, gradients = jax.jit(jax.value_and_grad(lambda m, b: jaxmodel.loss(m, b)[0]))(
            model, batch
        )
    assert_close(loss, want, 1e-6)
    assert np.abs(gradients.embedding.get_value()).max() > 0


def test_a_misspelt_batch_key_is_refused():
    with pytest.raises(jaxmodel.InputError, match="segment_ids"):
        jaxmodel.loss(build(), {"tokens": BATCH["tokens"], "segment_id": BATCH["segment_ids"]})


def test_the_training_step_averages_over_the_targets_that_it_derives():
    run = jaxmodel.config.RunConfig(model=HYBRID.replace(pattern="-"))
    model = build(run.model)
    want = jaxmodel.loss(model, BATCH)[0]
    step = jaxmodel.train.make_train_step(run)
    assert_close(step(jaxmodel.train.init_state(run, model=model), BATCH)[1]["loss"], want, 1e-6)


def test_with_cp_and_tp_together_no_device_holds_the_whole_sequence():
    config = HYBRID.replace(pattern="M-").with_branches(
        jaxmodel.config.Mamba2Config, chunk_size=None
    )
    model = build(config, mesh=jaxmodel.make_mesh(fsdp=2, cp=2, tp=2))
    gradient = jax.grad(lambda model, x: jaxmodel.loss(model, {"tokens": x, "targets": x})[0])
    text = jax.jit(gradient).lower(model, some_tokens(2, 4000)).compile().as_text()
    assert "f32[1,2000,24]" in text
    assert not re.search(r"f32\[([12],)?4000,\d\d", text)


@pytest.mark.parametrize(
    ("vocab", "mesh"), [(22, None), (22, {"fsdp": 2, "tp": 2}), (21, {"tp": 2})]
)
def test_chunks_of_logits_give_the_plain_loss_and_both_its_derivatives(vocab, mesh, monkeypatch):
    monkeypatch.setattr("jaxmodel.model.cross_entropy._CHUNK", 1)
    config = jaxmodel.ModelConfig(
        pattern="-", hidden_size=6, vocab_size=vocab, head_bias=True, logit_scale=0.7
    )
    tokens, targets = np.random.default_rng(0).integers(vocab, size=(2, 2, 26))

    def plain(model):
        scores = jax.nn.log_softmax(model(tokens).logits)
        return -jax.numpy.take_along_axis(scores, targets[..., None], 2).mean()

    def chunked(model):
        return jaxmodel.loss(model, {"tokens": tokens, "targets": targets})[0]

    def derivatives(loss, model):
        both = jax.jit(lambda model: (jax.jvp(loss, (model,), (model,)), jax.grad(loss)(model)))
        return jax.tree.leaves(both(model))

    got = derivatives(chunked, build(config, mesh=mesh and jaxmodel.make_mesh(**mesh)))
    for ours, expected in zip(got, derivatives(plain, build(config)), strict=True):
        assert_close(ours, expected)


@pytest.mark.parametrize("mesh", [None, {"tp": 2}])
def test_tokens_of_a_narrow_type_give_the_same_loss(mesh):
    config = jaxmodel.ModelConfig(pattern="-", hidden_size=6, vocab_size=260)
    model = build(config, mesh=mesh and jaxmodel.make_mesh(**mesh))
    tokens = np.frombuffer(b"hello, \xff", np.uint8)[None]
    narrow, wide = (jaxmodel.loss(model, {"tokens": x})[0] for x in (tokens, tokens.astype(int)))
    assert_close(narrow, wide)
    assert np.isfinite(narrow)


def test_many_chunks_cost_the_heads_gradient_no_accuracy_in_bfloat16(monkeypatch):
    monkeypatch.setattr("jaxmodel.model.cross_entropy._CHUNK", 1)
    config = jaxmodel.ModelConfig(pattern="-", hidden_size=8, vocab_size=3, tied_head=False)
    batch = {"tokens": np.zeros((1, 4097), int)}  # Every chunk adds the same, 512 times.
    narrow, wide = (
        jax.grad(jaxmodel.loss, has_aux=True)(build(config, dtype=dtype), batch)[0].head[...]
        for dtype in ("bfloat16", "float32")
    )
    assert_close(narrow, wide, 2**-5)
