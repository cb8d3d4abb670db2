"""int8 weights pass against float32, and faults of quantisation do not."""

import json

import numpy as np
import pytest
import torch

import parity
from jaxmodel.config import ModelConfig
from jaxmodel.support.errors import InputError
from parity.cli import main
from tests.helpers import random_stored
from tests.parity.models import (
    MODEL,
    RECORDING,
    failures,
    model,
    recorded_by_the_bridge,
    recording,
    twin,
    with_weights,
)
from tests.parity.test_faults import FAULTS

CONFIG = ModelConfig(
    pattern="*-*-", hidden_size=32, vocab_size=29, attention={"heads": 4}, mlp={"width": 32}
)
DOWN = "layers.1.mlp.down"


@pytest.fixture(scope="module")
def uneven():
    """A model with a square matrix whose outputs differ in size, and its recording."""
    sizes = np.geomspace(0.05, 2, 32, dtype=np.float32)
    stored = with_weights(random_stored(CONFIG), {DOWN: lambda weight: weight * sizes})
    return stored, recorded_by_the_bridge(stored, np.arange(24).reshape(2, 12))


def test_the_command_passes_honest_int8(capsys):
    assert main([str(MODEL), "--replay", str(RECORDING), "--quantize", "int8", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert "int8 weights" in report["candidate"]
    assert {weight["rounded_to"] for weight in report["weights"]} == {"int8"}
    assert max(point["errors"]["alone"] for point in report["points"]) > 1e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_live_model_passes_with_no_option(uneven, dtype):
    stored, made = uneven
    report = parity.replay(made, twin(stored, quantize="int8", dtype=dtype))
    assert report.passed, str(report)


def test_jax_stays_in_float32(uneven):
    report = parity.compare(uneven[0], quantize="int8", dtype="bfloat16", tokens=[[3, 1]])
    assert report.passed, str(report)
    assert report.reference.endswith("float32")
    assert "bfloat16, int8" in report.candidate


def test_a_kernel_that_scales_the_wrong_axis(uneven):
    stored, made = uneven
    faulty = twin(stored, quantize="int8")
    scales, sound = faulty.weights()[f"{DOWN}_int8_scale"], faulty.ops.int8_matmul

    def matmul(x, weight, given):
        if given.shape == scales.shape and torch.equal(given, scales):
            return sound(x * given, weight, torch.ones_like(given))
        return sound(x, weight, given)

    faulty.ops.int8_matmul = matmul
    report = parity.replay(made, faulty)
    assert report.first_fault[1:3] == ("layers.1.mlp", "alone")
    assert failures(report, "alone") == ["layers.1.mlp", "layers.1"]


def test_rounding_with_a_scale_for_each_input_shows_in_the_weights(uneven):
    """Its outputs are within the tolerance."""
    stored, made = uneven

    def by_input(weight):
        steps = np.abs(weight).max(1, keepdims=True) / 127
        return (weight / steps).round() * steps

    report = parity.replay(made, twin(with_weights(stored, {DOWN: by_input}), quantize="int8"))
    assert report.first_fault[1:3] == (DOWN, "weights")
    assert not failures(report, "alone")


def test_scales_that_are_two_percent_off(uneven):
    stored, made = uneven
    faulty = twin(stored, quantize="int8")
    faulty.weights()["layers.2.attention.v_proj_int8_scale"].mul_(1.02)
    assert parity.replay(made, faulty).first_fault[:3] == (
        2,
        "layers.2.attention.v_proj",
        "weights",
    )


def test_a_folders_floats_are_still_compared_exactly(uneven):
    stored, made = uneven
    damaged = with_weights(stored, {DOWN: lambda weight: weight * 1.0001})
    assert parity.replay(made, damaged, quantize="int8").first_fault.name == DOWN


@pytest.mark.parametrize("name", ["rotary layout", "reversed conv", "swapped experts"])
def test_other_faults_show_in_the_outputs(name):
    plant, place = FAULTS[name]
    report = parity.replay(recording(), plant(model()), quantize="int8")
    assert failures(report, "alone")[0] == place


def test_bad_options():
    for models, options, message in [
        ((model(),), {"quantize": "int4"}, "quantize cannot be"),
        ((model(),), {"dtype": "int8"}, "dtype cannot be"),
        ((model(),), {"quantize": "int8", "grads": True}, "no gradients"),
        ((model(),), {"quantize": "int8", "against": "transformers"}, "quantize has no effect"),
        ((model(), twin()), {"quantize": "int8"}, "runs as it is"),
        ((twin(quantize="int8"),), {}, "its original"),
    ]:
        with pytest.raises(InputError, match=message):
            parity.compare(*models, **options)


@pytest.mark.slow
def test_smollm2_passes():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    report = parity.compare(name, quantize="int8", device="cpu", batch_size=1, seq_len=12)
    assert report.passed, str(report)
