"""The stored formats: every later release replays these recordings, and keeps a report's keys."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import parity
from jaxmodel.config import LongRopeScaling, ModelConfig
from jaxmodel.formats.folders import cast
from jaxmodel.support.errors import InputError
from parity import Recording
from tests.helpers import random_stored
from tests.parity.models import (
    MODEL,
    RECORDING,
    STORED,
    model,
    nudged,
    recording,
    with_branch,
    with_weights,
    with_words,
)

CONTENT = RECORDING.read_bytes()


def test_version_1_replays_without_jax():
    program = (
        "import runpy, sys\n"
        "sys.modules.update(dict.fromkeys(['jax', 'jaxlib', 'flax', 'optax', 'orbax', 'grain']))\n"
        "runpy.run_module('parity', run_name='__main__')"
    )
    words = [sys.executable, "-c", program, MODEL, "--replay", RECORDING, "--json"]
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["passed"]
    assert report["gradients"]
    assert not report["weights"]


def test_version_2_holds_the_tokenizer_and_the_rounded_weights():
    path, sound = STORED / "recording-v2.safetensors", with_words(model())
    report = parity.replay(path, cast(sound, "bfloat16"))
    assert report.passed
    assert report.gradients
    assert {(weight.rounded_to, weight.tolerance) for weight in report.weights} == {
        ("bfloat16", 1e-6)
    }
    assert parity.replay(path, with_words(sound, "ba")).first_fault.name == "tokenizer.vocabulary.0"


def test_version_3_holds_padding_documents_and_the_branches_inputs():
    made = Recording.load(STORED / "recording-v3.safetensors")
    report = parity.replay(made, with_words(model()))
    assert (report.passed, report.inputs) == (True, ["plain", "padded", "packed"])
    assert made.input_of("layers.3.mlp", "padded").shape == (2, 21, 8)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_saving_again_keeps_every_array(tmp_path, version):
    path = STORED / f"recording-v{version}.safetensors"
    Recording.load(path).save(tmp_path / "r")
    np.testing.assert_equal(load_file(tmp_path / "r"), load_file(path))


def test_version_1_keeps_the_rotary_tables_that_it_ran_with():
    """Then `max_length` chose the long factors, and today these few tokens would not."""
    factors = {"short_factors": (1.0, 1.5), "long_factors": (2.0, 7.0)}
    rope = {"scaling": LongRopeScaling(**factors, original_length=16)}
    config = ModelConfig(
        pattern="*",
        hidden_size=8,
        vocab_size=7,
        max_length=64,
        attention={"heads": 2, "rope": rope},
    )
    assert parity.replay(STORED / "recording-v1-longrope.safetensors", random_stored(config)).passed


def key_paths(value, path=""):
    if isinstance(value, dict):
        return set().union(*(key_paths(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return set().union(*(key_paths(item, f"{path}[]") for item in value))
    return {path}


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_report_keeps_the_keys_and_the_verdict_of_each_version(version):
    stored = json.loads((STORED / f"report-v{version}.json").read_text())
    faulty = with_weights(with_branch(model(), 4, norm_eps=1e-3), {"layers.3.mlp.up": nudged})
    report = json.loads(parity.replay(recording(grads=True), faulty).to_json())
    assert (stored["version"], report["version"]) == (version, 3)
    assert key_paths(stored) <= key_paths(report)
    assert report["first_fault"] == stored["first_fault"]


def test_the_fixture_has_every_kind_of_branch_and_two_different_scans():
    kinds = {branch.kind for layer in model().config.stack for branch in layer.branches}
    assert kinds == {"mamba2", "mamba1", "attention", "mlp", "moe"}
    runs = recording().runs
    assert not np.array_equal(runs["associative"]["layers.4"], runs["sequential"]["layers.4"])


def test_a_newer_version_says_so(tmp_path):
    (tmp_path / "r").write_bytes(CONTENT.replace(b'version\\": 1', b'version\\": 9'))
    with pytest.raises(InputError, match=r"format version 9.*upgrade"):
        Recording.load(tmp_path / "r")


@pytest.mark.parametrize(
    "content",
    [
        b"",
        CONTENT[:-1],
        CONTENT[:-900] + b"\x55" + CONTENT[-899:],
        (MODEL / "model.safetensors").read_bytes(),
    ],
    ids=["empty", "cut", "one byte", "a model"],
)
def test_damage_is_no_mismatch(tmp_path, content):
    (tmp_path / "r").write_bytes(content)
    with pytest.raises(InputError, match="damaged or is not a parity recording"):
        Recording.load(tmp_path / "r")


@settings(max_examples=150)
@given(at=st.integers(0, 20_000), value=st.sampled_from(b'0189"[{,.\\FI\xff'))
def test_fuzzed_header_gives_the_recording_or_an_input_error(tmp_path, at, value):
    (tmp_path / "r").write_bytes(CONTENT[:at] + bytes([value]) + CONTENT[at + 1 :])
    with contextlib.suppress(InputError):
        assert Recording.load(tmp_path / "r").config == recording().config


def test_saving_replaces_only_a_recording(tmp_path):
    for _ in range(2):
        recording().save(tmp_path / "r")
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="exists"):
        recording().save(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "mine"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes", "r"]
