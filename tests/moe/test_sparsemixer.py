"""Phi's router in training, and DeepSeek-V2's losses over groups."""

import jax
import numpy as np
import pytest

from jaxmodel.config import RouterConfig
from jaxmodel.moe.router import route
from jaxmodel.moe.sparsemixer import sparsemixer
from tests.helpers import assert_close


def test_sampled_gates_and_their_gradients_are_distributed_as_in_transformers():
    torch = pytest.importorskip("torch")
    from transformers.models.phimoe.modeling_phimoe import sparsemixer as theirs

    logits = np.tile(np.float32([2.0, 1.7, -0.5, 1.2, 0.9]), (40_000, 1))
    values = np.float32([1, -2, 3, 0.5, 4])  # What each expert would add.

    def mean_output(logits):
        experts, gates = sparsemixer(logits, 2, 0.25, jax.random.key(0))
        return (gates * jax.numpy.asarray(values)[experts]).sum(1).mean(), (experts, gates)

    gradient, (experts, gates) = jax.grad(mean_output, has_aux=True)(logits)
    torch.manual_seed(0)
    scores = torch.tensor(logits, requires_grad=True)
    want_gates, want_experts = theirs(scores, 0.25, training=True)
    (want_gates * torch.tensor(values)[want_experts]).sum(1).mean().backward()
    assert_close(np.bincount(experts.ravel()), np.bincount(want_experts.ravel()), 0.02)
    assert_close(gates.mean(0), want_gates.detach().mean(0), 0.02)
    assert_close(gradient.sum(0), scores.grad.sum(0), 0.03)


def test_the_losses_over_groups_are_those_of_the_paper():
    logits = np.random.default_rng(0).normal(size=(1, 30, 12)).astype(np.float32)
    config = RouterConfig(
        top_k=4,
        score="pre_softmax",
        groups=4,
        top_groups=3,
        group_best=1,
        group_weight=0.3,
        traffic_weight=0.7,
    ).resolve(12)
    routing = route(logits, config, train=True)
    chosen, mass = np.asarray(routing.experts[0]), np.asarray(jax.nn.softmax(logits[0])).mean(0)
    load = np.bincount(chosen.ravel(), minlength=12) * 12 / (4 * 30)
    want = 0.0
    for group in range(4):
        own, sent = slice(3 * group, 3 * group + 3), (chosen // 3 == group).any(1).sum()
        want += (0.3 * load[own].mean() + 0.7 * sent * 4 / (3 * 30)) * mass[own].sum()
    assert_close(routing.aux.losses["loss"][0], want, 1e-5)
