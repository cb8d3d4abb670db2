"""Pickles give up their tensors and run nothing."""

import argparse
import io
import pathlib

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmodel import InputError
from jaxmodel.formats import pickles


class Toucher:
    """Unpickling this would create a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return io.open, (str(self.path), "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_pickle_never_runs(zipped, tmp_path):
    path, mark = tmp_path / "a.pt", tmp_path / "ran"
    torch.save({"w": Toucher(mark)}, path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match=r"pickled _?io\.open|more than tensors"):
        pickles.load(path)
    assert not mark.exists()


def test_a_trainers_objects_come_back_inert(tmp_path):
    arguments = argparse.Namespace(layers=3, save=pathlib.PosixPath("a/b"))
    contents = {"args": arguments, "rng": np.random.RandomState(0).get_state(), "x": io.BytesIO()}
    torch.save(contents | {"model": {"w": torch.arange(3.0).bfloat16()}}, tmp_path / "a.pt")
    loaded = pickles.load(tmp_path / "a.pt")
    assert loaded["args"].layers == 3
    for value in (loaded["args"].save, loaded["rng"][1], loaded["x"]):
        assert isinstance(value, pickles.Inert)
    expected = np.arange(3).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(loaded["model"]["w"], expected, strict=True)


def test_a_strided_view_is_saved_as_its_values_alone(tmp_path):
    array = np.arange(20000).astype(ml_dtypes.bfloat16).reshape(100, 200)[:3, :2].T
    pickles.save({"w": [array]}, tmp_path / "a.pt")
    saved = torch.load(tmp_path / "a.pt", weights_only=True)["w"][0]
    assert (saved.dtype, saved.untyped_storage().nbytes()) == (torch.bfloat16, 12)
    assert saved.tolist() == array.astype(float).tolist()


@pytest.mark.filterwarnings("ignore")
def test_damaged_files_raise_only_our_error(tmp_path):
    path = tmp_path / "a.pt"
    torch.save({"w": torch.ones(4)}, path)
    whole = path.read_bytes()

    @settings(max_examples=80)
    @given(st.integers(0, len(whole) - 1), st.binary(max_size=3))
    def check(start, patch):
        path.unlink()
        path.write_bytes(whole[:start] + patch + (whole[start + len(patch) :] if patch else b""))
        try:
            pickles.load(path)
        except InputError as error:
            assert str(path) in str(error)  # noqa: PT017 - some changes are harmless

    check()
