"""The gated delta rule and its gradients against a float64 recurrence."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmodel
from jaxmodel.ops.kernels import TUNING
from jaxmodel.ssm import gated_delta_rule
from tests.helpers import assert_close

torch = pytest.importorskip("torch")
from torch_bridge.ops.delta import delta_scan  # noqa: E402

NAMES = ("y", "state", "dq", "dk", "dv", "dlog_decay", "dbeta", "dstate")


def draw(length, *, alike=False, seed=0):
    """q, k, v, log_decay, beta and the state, and then the cotangents of the two results."""
    rng = np.random.default_rng([seed, length])
    q, k = rng.normal(size=(2, 2, length, 2, 7))
    v, dy = rng.normal(size=(2, 2, length, 6, 5))
    state, dstate = rng.normal(size=(2, 2, 6, 7, 5))
    decay, beta = -rng.exponential(0.1, v.shape[:3]), rng.uniform(size=v.shape[:3])
    if alike:
        k, decay, beta = k[:, :1] + 1e-3 * k, 0 * decay, 0.9 + 0 * beta
    return [x.astype(np.float32) for x in (q, k, v, decay, beta, state, dy, dstate)]


def recurrence(q, k, v, log_decay, beta, state, ids):
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    outputs = []
    for t in range(v.shape[1]):
        goes_on = (ids[:, t] == ids[:, max(t - 1, 0)])[:, None, None, None]
        state = state * log_decay[:, t, :, None, None].exp() * goes_on
        error = v[:, t] - torch.einsum("bhn,bhnp->bhp", k[:, t], state)
        state = state + torch.einsum("bhn,bh,bhp->bhnp", k[:, t], beta[:, t], error)
        outputs.append(torch.einsum("bhn,bhnp->bhp", q[:, t], state) / q.shape[-1] ** 0.5)
    return torch.stack(outputs, 1), state


def in_torch(rule, arrays, ids, dtype):
    *inputs, dy, dstate = (torch.tensor(x, dtype=dtype, requires_grad=True) for x in arrays)
    outputs = rule(*inputs, torch.tensor(ids))
    return [x.detach() for x in (*outputs, *torch.autograd.grad(outputs, inputs, (dy, dstate)))]


def in_jax(arrays, ids, **options):
    def rule(*inputs):
        return gated_delta_rule(*inputs[:5], initial_state=inputs[5], segment_ids=ids, **options)

    @jax.jit
    def run(*arrays):
        outputs, pull_back = jax.vjp(rule, *arrays[:6])
        return *outputs, *pull_back(arrays[6:])

    return run(*arrays)


def in_bridge(arrays, ids, chunk_size):
    def rule(*inputs):
        options = {"initial_state": inputs[5], "segment_ids": inputs[6], "chunk_size": chunk_size}
        return delta_scan(*inputs[:5], **options)

    return in_torch(rule, arrays, ids, torch.float32)


def check(got, arrays, ids, tolerance=2e-5):
    for name, a, b in zip(
        NAMES, got, in_torch(recurrence, arrays, ids, torch.float64), strict=True
    ):
        assert_close(a, b, tolerance, name)


def documents(length, *starts):
    return np.stack([np.digitize(np.arange(length), starts), np.zeros(length, int)])


@pytest.mark.parametrize("name", ["sequential", "associative", "reference", "bridge"])
@pytest.mark.parametrize(("alike", "chunk"), [(False, 12), (True, 64)], ids=["random", "alike"])
def test_values_and_gradients_across_documents(name, alike, chunk):
    arrays, ids = draw(200, alike=alike), documents(200, 5, 128, 129, 191)
    if name == "bridge":
        check(in_bridge(arrays, ids, chunk), arrays, ids)
    else:
        check(in_jax(arrays, ids, implementation=name, chunk_size=chunk), arrays, ids)


@pytest.mark.parametrize("alike", [False, True])
def test_shards_of_the_sequence_and_of_the_heads(alike):
    arrays, ids = draw(96, alike=alike), documents(96, 24, 55)
    check(in_jax(arrays, ids, chunk_size=16, mesh=jaxmodel.make_mesh(cp=4, tp=2)), arrays, ids)


def test_context_parallelism_moves_only_states():
    def crossing(length):
        mesh, inputs = jaxmodel.make_mesh(cp=4), draw(length)[:5]
        gradient = jax.grad(lambda x: gated_delta_rule(*x, mesh=mesh)[0].sum())
        lines = str(jax.make_jaxpr(gradient)(inputs))
        return re.findall(r"\[([\d,]*)\] = (?:all_gather|psum|ppermute|reduce_scatter)", lines)

    assert crossing(64)
    assert crossing(64) == crossing(128)


@pytest.mark.parametrize(("name", "tile"), [("sequential", 40), ("associative", 500)])
def test_tiles_of_rows_and_heads_change_nothing(monkeypatch, name, tile):
    monkeypatch.setitem(TUNING, "cpu", TUNING["cpu"]._replace(delta_tile=tile))
    arrays, ids = draw(43), documents(43, 9)
    check(in_jax(arrays, ids, implementation=name, chunk_size=4), arrays, ids)


def test_a_huge_decay_costs_later_tokens_no_accuracy():
    arrays, ids = draw(40), documents(40)
    arrays[3][:, 3] = -1e6
    check(in_jax(arrays, ids), arrays, ids)
    check(in_bridge(arrays, ids, 64), arrays, ids)


@pytest.mark.parametrize("alike", [False, True])
def test_bfloat16_costs_only_a_few_roundings(alike):
    arrays, ids = draw(128, alike=alike), documents(128)
    rounded = [x.astype(jnp.bfloat16) if i in (0, 1, 2, 6) else x for i, x in enumerate(arrays)]
    want = in_torch(recurrence, [x.astype(np.float32) for x in rounded], ids, torch.float64)
    for name, a, b in zip(NAMES, in_jax(rounded, ids), want, strict=True):
        assert_close(a, b, 4 * 2**-8, name)


@settings(max_examples=15)
@given(st.integers(1, 40), st.integers(1, 17), st.lists(st.integers(1, 39), max_size=3))
def test_the_bridge_at_any_length_chunk_and_borders(length, chunk, starts):
    arrays, ids = draw(length), documents(length, *sorted(starts))
    check(in_bridge(arrays, ids, chunk), arrays, ids)


def test_the_gradient_keeps_the_inputs_and_one_state_for_each_chunk():
    def kept(length):
        shapes = [(1, length, 2, 32)] * 2 + [(1, length, 4, 16)] + [(1, length, 4)] * 2
        inputs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        residuals = jax.eval_shape(
            lambda *x: jax.vjp(functools.partial(gated_delta_rule, chunk_size=64), *x)[1], *inputs
        )
        return sum(leaf.size for leaf in jax.tree.leaves(residuals))

    # q and k before and after their norm, v, and a few values for each head.
    assert kept(128) - kept(64) <= 64 * (4 * 64 + 64 + 4 * 5) + 4 * 32 * 16


def test_key_heads_must_divide_the_heads():
    q, k, v, decay, beta = draw(4)[:5]
    with pytest.raises(jaxmodel.InputError, match="2 key heads must divide v's 5"):
        gated_delta_rule(q, k, v[:, :, :5], decay[..., :5], beta[..., :5])
