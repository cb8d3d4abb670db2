import dataclasses
import functools

import pytest

from jaxmodel import formats
from jaxmodel.formats.tokenizer import byte_assets
from tests.helpers import random_stored
from tests.torch_bridge.models import CONFIGS
from torch_bridge.switches import PLAIN_VARIABLE


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A model folder with byte tokens, five experts with biases, and a limit of 64 tokens."""
    moe = CONFIGS["hybrid"].moe.replace(experts=5, expert={"width": 10, "bias": True})
    config = CONFIGS["hybrid"].replace(vocab_size=260, max_length=64, tied_head=False, moe=moe)
    path = tmp_path_factory.mktemp("bridge") / "model"
    formats.write_model(dataclasses.replace(random_stored(config), assets=byte_assets()), path)
    return str(path)


@pytest.fixture(autouse=True)
def _no_switches(monkeypatch):
    monkeypatch.delenv(PLAIN_VARIABLE, raising=False)


@pytest.fixture
def ascend(monkeypatch, proven):
    """CPU tensors take the fused path, through the real schemas to the reference kernels."""
    from tests.torch_bridge.npu import kernels, models
    from torch_bridge.ops import backends

    kernels.register()
    monkeypatch.setattr(backends, "find_ascend", lambda device: models.A2)


@pytest.fixture
def proven(monkeypatch):
    """Every kernel counts as having passed its trial, which a reference is too slow to do."""
    from torch_bridge.ops.proofs import Proofs

    monkeypatch.setattr(Proofs, "objection", lambda *args: None)


@pytest.fixture(autouse=True)
def _own_trials(monkeypatch, tmp_path_factory):
    """No test reads or writes the user's record of trials."""
    from torch_bridge.ops import proofs

    proofs.proofs_on.cache_clear()
    path = functools.cache(lambda: tmp_path_factory.mktemp("trials") / "trials.json")
    monkeypatch.setattr(proofs, "measurements_path", lambda device: path())
