"""Every pickle protocol gives the same contents, and none runs code."""

import argparse
import collections
import pickle
import shutil
import signal
import zipfile

import numpy as np
import pytest
import torch

from jaxmodel import InputError
from jaxmodel.formats import pickles
from tests.formats.test_pickles import Toucher

_ZIPPED = pytest.mark.parametrize("zipped", [True, False])


def saved(path, contents, protocol=2, zipped=True):
    torch.save(contents, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return path


@_ZIPPED
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_tensors_and_plain_data_come_back(tmp_path, protocol, zipped):
    whole = torch.arange(60.0).reshape(3, 4, 5)
    marked = whole[2].clone()
    marked.allreduce = True
    tensors = {
        "strided": whole[1:, ::2].transpose(0, 2),
        "parameter": torch.nn.Parameter(whole[0].bfloat16()),
        "marked": marked,
        "empty": whole[3:],
        "scalar": torch.tensor(7),
        "mask": whole > 9,
    }
    contents = {
        "model": collections.defaultdict(dict, tensors),
        "module": torch.nn.Linear(2, 3).state_dict(),
        "args": argparse.Namespace(noop={1, 2}, dtype=torch.bfloat16, stop=signal.SIGTERM),
        "rng": [torch.Generator(), np.random.RandomState(0).get_state(), b"\xff\x00"],
    }
    loaded = pickles.load(saved(tmp_path / "a.pt", contents, protocol, zipped))
    for key, tensor in tensors.items():
        assert loaded["model"][key].dtype.name == str(tensor.dtype).removeprefix("torch.")
        assert loaded["model"][key].shape == tensor.shape
        assert loaded["model"][key].astype(float).tolist() == tensor.double().tolist()
    assert loaded["module"]["weight"].tolist() == contents["module"]["weight"].tolist()
    assert loaded["args"].noop == {1, 2}
    assert isinstance(loaded["rng"][0], pickles.Inert)
    assert loaded["rng"][2] == b"\xff\x00"


@_ZIPPED
@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_code_never_runs(tmp_path, protocol, zipped):
    path = saved(tmp_path / "a.pt", [Toucher(tmp_path / "ran")], protocol, zipped)
    with pytest.raises(InputError, match=r"a\.pt holds a pickled _?io\.open"):
        pickles.load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("function", [eval, getattr, torch.load, shutil.rmtree, torch.nn.Linear])
def test_what_is_not_on_the_list_is_named(tmp_path, function):
    with pytest.raises(InputError, match=rf"pickled .*\.{function.__name__},"):
        pickles.load(saved(tmp_path / "a.pt", function, 4))


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(name, data))
    return path


def test_a_tensor_saved_on_an_npu_is_read(tmp_path):
    names = b"torch._utils\n_rebuild_tensor_v2", b"torch_npu.utils.storage\n_rebuild_npu_tensor"
    path = saved(tmp_path / "a.pt", torch.arange(3.0))
    assert pickles.load(rewritten(path, lambda _, d: d.replace(*names))).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "change",
    [
        lambda name, data: data[:-4] if name.endswith("data/0") else data,
        lambda name, data: data.replace(b"K\x03\x85", b"K\x04\x85"),  # The shape grows to (4,).
        lambda name, data: b"big" if name.endswith("byteorder") else data,
    ],
)
def test_a_tensor_is_never_read_from_the_wrong_bytes(tmp_path, change):
    with pytest.raises(InputError, match="damaged"):
        pickles.load(rewritten(saved(tmp_path / "a.pt", torch.arange(3.0)), change))
