import dataclasses

import pytest

from jaxmodel import formats
from jaxmodel.formats.tokenizer import byte_assets
from tests.bridge.models import CONFIGS
from tests.support import random_stored


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A model folder with byte tokens, five experts with biases, and a limit of 64 tokens."""
    moe = CONFIGS["hybrid"].moe.replace(experts=5, expert={"width": 10, "bias": True})
    config = CONFIGS["hybrid"].replace(vocab_size=260, max_length=64, tied_head=False, moe=moe)
    path = tmp_path_factory.mktemp("bridge") / "model"
    formats.write_model(dataclasses.replace(random_stored(config), assets=byte_assets()), path)
    return str(path)
