"""The stored format: every later release must open and replay these two fixtures."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmodel.errors import InputError
from parity import Recording
from tests.parity.models import MODEL, RECORDING, model, recording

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
    with pytest.raises(InputError, match="damaged or is no parity recording"):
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
