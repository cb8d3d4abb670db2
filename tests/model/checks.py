"""What must hold for every config. JAX's full pass over packed rows is what the rest must equal."""

import itertools

import jax
import numpy as np
import pytest

import jaxmodel
from jaxmodel.config import MoEConfig
from tests.helpers import assert_close, random_stored
from tests.model.support import build, some_tokens

ROWS, LENGTH, BOUNDARY = 4, 12, 5
TOKENS = some_tokens(ROWS, LENGTH, vocab=19)
SLOTS = np.arange(LENGTH)
PACKED = np.stack([SLOTS >= BOUNDARY, SLOTS * 0, SLOTS // 4, SLOTS > 0]).astype(np.int32)
# Each row is cut into calls at its own places: in a document, at its end, or not at all.
CUTS = np.array([[0, 0, 0, 0], [3, 0, 4, 1], [9, 12, 5, 1], [12, 12, 12, 12]])


def full_pass(config):
    return build(config)(TOKENS, segment_ids=PACKED).logits


def as_on_a_cache(config):
    """A cache drops no token, and rotates every document as one of the cache's own length."""

    def dropless(branch):
        if not isinstance(branch, MoEConfig):
            return branch
        return branch.replace(router=branch.router.replace(capacity_factor=None))

    layers = [x.replace(branches=list(map(dropless, x.branches))) for x in config.layers]
    pinned = LENGTH if config.rope_seq_len is None else config.rope_length
    return config.replace(layers=layers, rope_length=pinned)


def check_cache(model, to_array=np.asarray):
    """Padded pieces of packed rows, and one document alone with a decoding step."""

    def call(tokens=TOKENS, *, cache, **arrays):
        out = model(to_array(tokens), cache=cache, **{k: to_array(x) for k, x in arrays.items()})
        return np.asarray(out.logits), out.cache

    want = full_pass(as_on_a_cache(model.config))
    logits, cache = 0, model.init_cache(ROWS, LENGTH)
    for start, stop in itertools.pairwise(CUTS):
        mask = (start[:, None] <= SLOTS) & (stop[:, None] > SLOTS)
        piece, cache = call(mask=mask, segment_ids=PACKED, cache=cache)
        logits += np.where(mask[..., None], piece, 0)
    assert_close(logits, want, what="in pieces")

    mask = np.broadcast_to((SLOTS >= BOUNDARY) & (SLOTS < LENGTH - 1), TOKENS.shape)
    prompt, cache = call(mask=mask, segment_ids=PACKED * 0, cache=model.init_cache(ROWS, LENGTH))
    alone = np.concatenate([prompt[0, BOUNDARY:-1], call(TOKENS[:, -1:], cache=cache)[0][0]])
    assert_close(alone, want[0, BOUNDARY:], what="one document alone")


def check_bridge(config):
    torch = pytest.importorskip("torch")
    import torch_bridge

    twin = torch_bridge.Model.from_stored(random_stored(config), device="cpu")
    logits = twin(torch.tensor(TOKENS), segment_ids=torch.tensor(PACKED)).logits
    assert_close(logits, full_pass(config), what="a full pass")
    check_cache(twin, torch.tensor)


def check_mesh(config):
    """The training loss and every gradient, on a mesh that cuts the sequence, batch and heads."""
    batch = {"tokens": TOKENS, "segment_ids": PACKED, "mask": CUTS[2, :, None] + 2 > SLOTS}
    step = jax.jit(jax.value_and_grad(jaxmodel.loss, has_aux=True))
    results = []
    for mesh in (None, jaxmodel.make_mesh(cp=2, ep=2, tp=2)):
        (loss, _), grads = step(build(config, mesh=mesh), batch, jax.random.key(0))
        results.append({"loss": loss} | dict(jax.device_get(grads).weights()))
    want, got = results
    assert np.isfinite(want["loss"])
    for name in want:
        assert_close(got[name], want[name], what=name)


def check_parity(config):
    pytest.importorskip("torch")
    import parity

    report = parity.compare(random_stored(config), tokens=TOKENS, device="cpu")
    assert report.passed, report
    kinds = {f"layers.{i}.{b.kind}" for i, x in enumerate(config.stack) for b in x.branches}
    assert kinds <= {point.name for point in report.points}
