"""Planted faults, each of which must be traced to its own layer."""

import dataclasses

import numpy as np
import pytest
import torch

import parity
from jaxmodel.config import NormConfig
from jaxmodel.config.rope import RopeConfig
from tests.parity.models import model, nudged, recording, twin, with_branch, with_weights


def weights(prefix, **changes):
    return lambda stored: with_weights(stored, {prefix + k: v for k, v in changes.items()})


def branch(index, **changes):
    return lambda stored: with_branch(stored, index, **changes)


def config(**changes):
    return lambda stored: dataclasses.replace(stored, config=stored.config.replace(**changes))


def swapped(weight):
    return weight[[1, 0, 2, 3]]


def top_k_scaled(stored):
    router = stored.config.stack[2].branches[0].router
    return with_branch(stored, 2, router=router.replace(score="pre_softmax", normalize=False))


FAULTS = {
    "corrupted weight": (weights("layers.4.mamba2.", out_proj=nudged), "layers.4.mamba2"),
    "transposed weight": (weights("layers.3.mlp.", up=np.transpose), "layers.3.mlp"),
    "epsilon": (branch(4, norm_eps=1e-3), "layers.4.mamba2"),
    "rotary layout": (branch(1, rope=RopeConfig(interleaved=True)), "layers.1.attention"),
    "rotary base": (branch(1, rope=RopeConfig(base=5e5)), "layers.1.attention"),
    "attention scale": (branch(1, scale=0.25), "layers.1.attention"),
    "dt_limit": (branch(0, dt_limit=(0.001, 0.1)), "layers.0.mamba2"),
    "norm group": (branch(4, norm_group_size=16), "layers.4.mamba2"),
    "norm before gate": (branch(0, norm_before_gate=True), "layers.0.mamba2"),
    "reversed conv": (weights("layers.3.mamba1.", x_conv=lambda w: w[::-1]), "layers.3.mamba1"),
    "swapped experts": (
        weights("layers.2.moe.", experts_gate=swapped, experts_up=swapped, experts_down=swapped),
        "layers.2.moe",
    ),
    "unnormalised gates": (top_k_scaled, "layers.2.moe"),
    "not a number": (
        weights("layers.1.attention.", v_proj=lambda w: w * np.nan),
        "layers.1.attention",
    ),
    "embedding scale": (config(embedding_scale=1.001), "embedding"),
    "final epsilon": (config(final_norm=NormConfig(eps=1e-2)), "final_norm"),
    "logit scale": (config(logit_scale=0.5), "logits"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_traced_by_its_output(name):
    plant, place = FAULTS[name]
    report = parity.replay(recording(), plant(model()))
    fault = report.first_fault
    assert (fault.name, fault.check) == (place, "alone")
    guilty = {point.name for point in report.points if point.fails("alone")}
    assert guilty <= {place, f"layers.{fault.layer}"}
    assert report.points[-1].fails("accumulated")
    assert report.weights or report.settings


def test_of_two_faults_both_show_and_the_first_is_named():
    stored = FAULTS["rotary base"][0](FAULTS["epsilon"][0](model()))
    report = parity.replay(recording(), stored)
    assert report.first_fault.layer == 1
    assert {point.name for point in report.points if point.fails("alone")} >= {"layers.4.mamba2"}
    assert [(s.name, s.reference, s.candidate) for s in report.settings] == [
        ("layers.1.attention.rope.base", 1e4, 5e5),
        ("layers.4.mamba2.norm_eps", 1e-5, 1e-3),
    ]


def test_a_wrong_router_is_a_fault_and_no_tie():
    report = parity.replay(recording(), weights("layers.2.moe.", router=lambda w: -w)(model()))
    assert report.first_fault[:3] == (2, "layers.2.moe", "experts")
    assert (report.experts[0].faults, report.experts[0].near_ties) == (26, 0)


def test_a_weight_that_the_input_never_reaches():
    unused = min(set(range(23)) - set(recording().tokens.flat))
    factors = np.where(np.arange(23) == unused, 1.01, 1).astype(np.float32)[:, None]
    report = parity.replay(recording(), weights("", embedding=lambda w: w * factors)(model()))
    assert report.first_fault[:3] == (None, "embedding", "weights")
    assert not any(point.fails(check) for point in report.points for check in point.errors)


def test_a_fault_of_the_cache_alone():
    faulty = twin()

    def forget(module, args):
        _, call, state, _ = args
        if state and call.seq == 1:
            for tensor in state.values():
                tensor.zero_()

    faulty.layers[3].mamba1.register_forward_pre_hook(forget)
    report = parity.replay(recording(), faulty)
    assert report.first_fault[:3] == (3, "layers.3.mamba1", "cached")
    assert report.points[-1].fails("decoding")
    assert not report.points[-1].fails("accumulated")


@pytest.mark.parametrize("run", ["decoding", "associative", "sequential"])
def test_a_fault_in_one_of_jaxs_other_paths(run):
    runs = recording().runs
    wrong = runs[run] | {name: 1.01 * runs[run][name] for name in ("layers.4.mamba2", "layers.4")}
    report = parity.replay(dataclasses.replace(recording(), runs=runs | {run: wrong}), model())
    assert report.first_fault[:3] == (4, "layers.4.mamba2", f"jax {run}")


def test_a_fault_of_the_backward_pass_alone():
    faulty = twin()
    faulty.layers[2].moe.register_forward_hook(lambda _, __, y: 1.5 * y - 0.5 * y.detach())
    report = parity.replay(recording(grads=True), faulty)
    assert (report.first_fault.layer, report.first_fault.check) == (2, "gradients")
    assert not any(weight.requires_grad or weight.grad for weight in faulty.parameters())
    assert not faulty.ops.plain


def test_gradients_work_where_the_caller_switched_them_off():
    with torch.no_grad():
        assert parity.replay(recording(grads=True), model()).passed


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bits_pass_at_their_own_tolerance_and_still_find_a_fault(dtype):
    report = parity.replay(recording(), twin(dtype=dtype))
    assert report.passed, str(report)
    assert not parity.replay(recording(), model(), dtype=dtype, tolerance=1e-4).passed
    faulty = FAULTS["rotary layout"][0](model())
    assert parity.replay(recording(), faulty, dtype=dtype).first_fault.layer == 1
