"""The flags for the keys of `[data]`."""

import argparse

import pytest

from jaxmodel.cli.data_flags import add_data_arguments, with_data_flags
from jaxmodel.config.data import DataConfig
from jaxmodel.support.errors import InputError


def with_flags(config, words):
    parser = argparse.ArgumentParser()
    add_data_arguments(parser)
    return with_data_flags(config, parser.parse_args(words.split()))


def test_every_key_has_a_flag():
    configs = [
        with_flags(DataConfig(), words)
        for words in (
            "--data a b --valid-data c --tokenizer t --chat-template f --columns text=x",
            "--split 9,1 --eod-id 0 --segment-length 8 --mask-eod-loss --no-pack",
            "--no-reset-attention --no-reset-positions --instructions shuffle=false",
        )
    ]
    defaults = vars(DataConfig())
    unchanged = [key for key, x in defaults.items() if all(getattr(c, key) == x for c in configs)]
    assert not unchanged
    assert [with_flags(config, "") for config in configs] == configs


def test_a_split_cannot_go_with_validation_data():
    with pytest.raises(InputError, match="drop --split"):
        with_flags(DataConfig(valid_paths=("a",)), "--split 9,1")
