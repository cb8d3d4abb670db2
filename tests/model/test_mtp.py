"""Multi-token prediction: its loss, its caches, and its place in a run."""

import itertools

import jax
import numpy as np
import pytest

import jaxmodel
from jaxmodel import formats, train
from jaxmodel.config import ModelConfig, RunConfig, count_parameters
from tests.helpers import assert_close, random_stored
from tests.model.support import build, some_tokens

CONFIG = ModelConfig(
    pattern="*-",
    hidden_size=16,
    vocab_size=44,
    attention={"heads": 2},
    mlp={"width": 12},
    mtp={"depth": 2, "loss_weight": 0.3},
)
TOKENS = some_tokens(4, 10)


def with_mtp(**changes):
    return CONFIG.replace(mtp=CONFIG.mtp.replace(**changes))


@pytest.mark.parametrize("shared", [False, True])
def test_the_loss_is_that_of_each_document_drafted_alone(shared):
    model, tokens = build(with_mtp(shared=shared)), TOKENS[:1]
    mask, ids = np.arange(10) != 2, (np.arange(10) >= 6).astype(int)
    weights = np.linspace(0.5, 2, 10)
    terms = [[], [], []]
    for document in (0, 1):
        own = mask & (ids == document)
        text, scales = tokens[:, own], weights[own]
        out = model(text)
        for depth in range(3):
            if depth:
                out = model.draft(out.aux["mtp_input"][:, :-1], text[:, depth:], depth=depth)
            scores = np.asarray(jax.nn.log_softmax(out.logits[0, :-1]))
            losses = -scores[np.arange(len(scores)), text[0, depth + 1 :]]
            terms[depth] += zip(losses, scales[depth:-1], strict=True)
    means = [np.average(np.array(x)[:, 0], weights=np.array(x)[:, 1]) for x in terms]
    batch = {
        "tokens": tokens,
        "mask": mask[None],
        "segment_ids": ids[None],
        "weights": weights[None],
    }
    value, metrics = jaxmodel.loss(model, batch)
    assert_close(metrics["mtp_loss"], np.mean(means[1:]), 1e-5)
    assert_close(value, means[0] + 0.3 * np.mean(means[1:]), 1e-5)
    assert_close(jaxmodel.loss(model, batch, train=False)[0], means[0], 1e-5)


def test_detached_blocks_leave_the_models_gradients_alone():
    def gradients(config):
        return dict(
            jax.grad(lambda m: jaxmodel.loss(m, {"tokens": TOKENS})[0])(build(config)).weights()
        )

    plain, joined, detached = map(
        gradients, (CONFIG.replace(mtp=None), CONFIG, with_mtp(detach=True))
    )
    for name, gradient in detached.items():
        assert_close(gradient, plain.get(name, joined[name]), 1e-5, name)
    assert not np.allclose(joined["head"], plain["head"], rtol=1e-2)


@pytest.mark.parametrize("after_norm", [True, False])
@pytest.mark.parametrize("side", ["jax", "bridge"])
def test_drafts_on_a_cache_with_padding_and_documents(side, after_norm):
    config = with_mtp(after_norm=after_norm)
    model = reference = build(config)
    if side == "bridge":
        torch_bridge = pytest.importorskip("torch_bridge")
        model = torch_bridge.Model.from_stored(random_stored(config), device="cpu")
    layout = {"mask": TOKENS % 5 > 0, "segment_ids": np.cumsum(TOKENS % 7 == 0, axis=1)}
    full = reference(TOKENS, **layout, taps=True).aux
    assert_close(full["mtp_input"], full["final_norm" if after_norm else "layers.1"], 0)
    ahead, mask = np.roll(TOKENS, -1, 1), layout["mask"]
    want = reference.draft(full["mtp_input"], ahead, depth=2, **layout).logits
    cache, own, logits = model.init_cache(4, 10), model.init_draft_cache(4, 10), []
    for start, stop in itertools.pairwise([0, 4, 5, 9, 10]):
        part = {name: x[:, start:stop] for name, x in layout.items()}
        out = model(TOKENS[:, start:stop], cache=cache, **part)
        draft = model.draft(out.aux["mtp_input"], ahead[:, start:stop], depth=2, cache=own, **part)
        cache, own = out.cache, draft.cache
        logits.append(np.asarray(draft.logits))
    assert_close(np.concatenate(logits, 1)[mask], want[mask])


def test_a_depth_that_the_model_lacks_is_refused():
    hidden = np.zeros((4, 10, 16))
    with pytest.raises(jaxmodel.InputError, match="depth must be from 1 to 2, not 3"):
        build(CONFIG).draft(hidden, TOKENS, depth=3)
    with pytest.raises(jaxmodel.InputError, match="no multi-token prediction"):
        build(CONFIG.replace(mtp=None)).draft(hidden, TOKENS)


def test_microbatches_change_neither_the_step_nor_a_shared_routers_bias():
    router = {"score": "sigmoid", "expert_bias": True, "balance": "none"}
    model = with_mtp(pattern="*E", shared=True).replace(
        moe={"expert": {"width": 8}, "router": router}
    )
    batch = {"tokens": TOKENS, "weights": np.float32(np.arange(10) < [[10], [9], [2], [4]])}
    results = []
    for parts in (1, 2):
        run = RunConfig(model=model, train={"batch_size": 4, "seq_len": 10, "accumulation": parts})
        state, metrics = train.make_train_step(run)(train.init_state(run), batch)
        results.append(metrics | {"bias": state.model.weights()["mtp.0.layers.1.moe.expert_bias"]})
    for name in ("mtp_loss", "grad_norm", "bias"):
        assert_close(results[1][name], results[0][name], 1e-5, name)
    assert results[0]["bias"].any()
    assert results[0]["mtp.0.layers.1.moe.load"].sum() == 2 * TOKENS.size * 2


def test_parameters_leave_the_blocks_out_unless_asked():
    assert count_parameters(CONFIG) == count_parameters(CONFIG.replace(mtp=None))
    block = 4 * 16 * 16 + 3 * 16 * 12 + 2 * 16 * 16 + 5 * 16
    assert count_parameters(CONFIG, mtp=True) == count_parameters(CONFIG) + 2 * block


def test_a_format_with_no_place_for_them_names_the_way_out(tmp_path):
    with pytest.raises(jaxmodel.InputError, match="--drop-mtp"):
        jaxmodel.save(build(CONFIG), tmp_path / "hf", format="hf", family="llama")
    jaxmodel.save(build(CONFIG), tmp_path / "hf", format="hf", drop_mtp=True)
    assert formats.open_model(tmp_path / "hf").config.mtp is None


def test_parity_names_a_mistake_in_a_block():
    torch_bridge, parity = pytest.importorskip("torch_bridge"), pytest.importorskip("parity")
    twin = torch_bridge.Model.from_stored(random_stored(CONFIG), device="cpu")
    twin.mtp[1].layers[0].attention.register_forward_hook(lambda module, inputs, y: 1.01 * y)
    report = parity.compare(random_stored(CONFIG), twin, tokens=TOKENS, tolerance=1e-4)
    assert report.first_fault.name == "mtp.1.layers.0.attention"
