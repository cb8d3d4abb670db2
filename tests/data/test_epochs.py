"""How many samples make one pass over the data."""

import collections

import numpy as np
import pytest

from jaxmodel.config.data import DataConfig
from jaxmodel.data.blend import Blend, samples_covering
from jaxmodel.data.loader import open_samples
from jaxmodel.support.errors import InputError, Notice
from tests.data.chats import answer, user
from tests.data.helpers import bpe_assets, column, write_lines, write_pair


def opened(*paths, split=(1, 0, 0), validate=False):
    config = DataConfig(paths=tuple(map(str, paths)), split=split)
    options = {"seq_len": 32, "vocab_size": 300, "seed": 1, "cache_dir": None}
    return open_samples(config, assets=bpe_assets(), validate=validate, **options)


def chats(path, count, reply="a"):
    talks = [[user(f"{path.stem}{n}"), answer(reply + "z" * 9)] for n in range(count)]
    return write_lines(path, [{"messages": talk} for talk in talks])


def repeats(samples):
    """For each number of times that a row is seen in an epoch, how many such rows there are."""
    rows = column(samples.ordered(samples.epoch, 0, samples.epoch).train, "tokens")
    return collections.Counter(collections.Counter(map(tuple, rows)).values())


def test_without_weights_each_row_is_seen_once(tmp_path):
    pair = write_pair(tmp_path / "pair", [range(3, 180)])
    samples = opened(chats(tmp_path / "a.jsonl", 7), chats(tmp_path / "b.jsonl", 4), pair)
    assert repeats(samples) == {1: 7 + 4 + 5}


def test_with_weights_it_lasts_until_every_source_is_read(tmp_path):
    first, second = chats(tmp_path / "a.jsonl", 8), chats(tmp_path / "b.jsonl", 4)
    assert repeats(opened(2, first, 1, second)) == {1: 12}
    assert repeats(opened(1, first, 1, second)) == {1: 8, 2: 4}


def test_no_source_of_a_blend_falls_short():
    random = np.random.default_rng(0)
    for _ in range(20):
        weights, sizes = random.random(5) + 0.05, random.integers(1, 99, 5)
        blend = Blend(weights, samples_covering(weights, sizes.tolist()))
        spare = np.bincount([blend[i][0] for i in range(len(blend))]) - sizes
        assert 0 <= spare.min() <= 1


def test_text_counts_its_last_partial_row(tmp_path):
    pair = write_pair(tmp_path / "pair", [range(3, 84)])
    assert opened(pair).epoch == 2.5
    with pytest.raises(InputError, match="leaves none for training"):
        _ = opened(pair, split=(1, 9, 0)).epoch


def test_chats_are_packed_once(tmp_path):
    samples = opened(chats(tmp_path / "a.jsonl", 3, reply="z" * 40))
    with pytest.warns(Notice, match="are cut") as caught:
        repeats(samples)
    assert len(caught) == 1


def test_a_validation_ends_once_every_held_out_chat_is_read(tmp_path):
    samples = opened(chats(tmp_path / "a.jsonl", 10), split=(1, 1, 0), validate=True)
    assert [samples.validation_samples(steps, 2) for steps in (2, 3, 8)] == [4, 6, 6]
    assert len(set(map(tuple, column(samples.ordered(1, 6, 1).valid, "tokens")))) == 5
    pair = write_pair(tmp_path / "pair", [range(3, 84)] * 2)
    assert opened(pair, split=(1, 1, 0), validate=True).validation_samples(8, 2) == 16
