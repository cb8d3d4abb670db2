"""`origin.json`, which takes an imported model back to its Hugging Face family."""

import dataclasses
import json
from pathlib import Path

import pytest

from jaxmodel import InputError, ModelConfig, formats
from jaxmodel.formats.assets import read_origin, with_origin, with_tokenizer
from jaxmodel.formats.stored import Assets
from jaxmodel.formats.tokenizer import byte_assets
from tests.support import random_stored

STORED = Path(__file__).parents[1] / "data" / "stored" / "origin-v1.json"
ORIGIN = {"model_type": "qwen2", "eos_token_id": 5}

pytestmark = pytest.mark.filterwarnings("ignore::jaxmodel.errors.Notice")


def export(assets, folder):
    stored = random_stored(ModelConfig(pattern="*-", hidden_size=8, vocab_size=260))
    formats.write_model(dataclasses.replace(stored, assets=assets), folder, format="hf")
    return json.loads((folder / "config.json").read_text())


def test_version_1_is_read_and_a_newer_one_refused(tmp_path):
    assets = Assets((("origin.json", STORED.read_bytes()),))
    assert export(assets, tmp_path / "old").items() >= ORIGIN.items()
    with pytest.raises(InputError, match=r"origin\.json has format version 2"):
        export(Assets((("origin.json", b'{"version": 2}'),)), tmp_path / "new")


def test_another_tokenizer_keeps_the_family_and_drops_the_token_ids():
    bare = with_origin(Assets(), ORIGIN)
    assert read_origin(with_tokenizer(bare, byte_assets())) == ORIGIN
    other = with_origin(Assets((("tokenizer.json", b"{}"),)), ORIGIN)
    assert read_origin(with_tokenizer(other, byte_assets())) == {"model_type": "qwen2"}
