"""MindSpeed's instruction files: their rows, their order and their weights."""

import numpy as np
import pytest

from jaxmodel.config.data import InstructionConfig
from jaxmodel.data import instruction_order
from jaxmodel.data.instruction_order import EpochOrder
from jaxmodel.support.errors import InputError, Notice
from tests.data.helpers import bpe_assets, column, load, write_lines, write_pair
from tests.data.instruction_files import NO_LOSS, packed, sample, write_instructions

pytestmark = pytest.mark.filterwarnings("ignore::jaxmodel.support.errors.Notice")


def read(tmp_path, samples, *, instructions=(), **options):
    options = {"split": (1, 0, 0), "train": len(samples), "vocab_size": 200} | options
    prefix = write_instructions(tmp_path / "set", samples)
    return load(prefix, instructions={"shuffle": False} | dict(instructions), **options)


def numbered(count):
    return [sample([n], [1]) for n in range(count)]


def firsts(dataset):
    return [tokens[0] for tokens in column(dataset, "tokens")]


def test_a_label_is_the_target_of_the_input_before_it(tmp_path):
    ids, labels, mask = sample([5, 6], [7], [8, 9], [10, 11])
    labels[3] = 2  # Some templates put the end of an answer in the labels alone.
    row = read(tmp_path, [(ids, labels, mask)]).train[0]
    assert row["tokens"].tolist() == [5, 6, 7, 8, 9, 10, 0, 0]
    assert row["targets"].tolist() == [6, 7, 2, 9, 10, 11, 0, 0]
    assert row["weights"].tolist() == [0, 1, 1, 0, 1, 1, 0, 0]
    assert row["mask"].tolist() == [True] * 6 + [False] * 2


@pytest.mark.parametrize(
    ("ends", "segments", "positions"),
    [
        ("attention_mask", [0, 0, 0, 0, 0, 1, 1], [0, 1, 2, 3, 4, 0, 1]),
        ("eod", [0, 0, 1, 1, 1, 2, 2], [0, 1, 0, 1, 2, 0, 1]),
    ],
)
def test_a_packed_row_keeps_its_samples_apart(tmp_path, ends, segments, positions):
    chats = [sample([5], [2], [6], [7, 2]), sample([8], [9, 2])]
    row = packed(chats, 10, neat=ends != "eod")
    example = read(tmp_path, [row], seq_len=10, eod_id=2, instructions={"ends": ends}).train[0]
    assert example["mask"].sum() == 7
    assert example["segment_ids"][:7].tolist() == segments
    assert example["positions"][:7].tolist() == positions
    assert example["weights"].tolist() == [1, 0, 1, 1, 0, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("lengths", "cut", "kept"),
    [
        ((12, 3), "turns", [*range(7), 12, 13, 14]),
        ((3, 12), "turns", range(10)),
        ((9, 7), "turns", [*range(6), *range(9, 13)]),
        ((2, 2, 9, 2, 3, 3), "turns", [*range(8), 13, 14]),
        ((0, 4, 9, 2), "turns", [*range(8), 13, 14]),
        ((12, 3), "turns_and_eos", [*range(5), 11, 12, 13, 14, 14]),
        ((3, 12), "turns_and_eos", [*range(9), 14]),
        ((9, 7), "end", range(10)),
    ],
)
def test_a_long_sample_is_cut_as_mindspeed_cuts_it(tmp_path, lengths, cut, kept):
    turns = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    ids, labels, mask = sample(*turns)
    with pytest.warns(Notice, match="1 of 1 samples are cut to 10"):
        row = read(tmp_path, [(ids, labels, mask)], seq_len=10, instructions={"cut": cut}).train[0]
    assert [row["tokens"][0], *row["targets"][:9]] == list(kept)
    assert row["weights"].tolist() == [*(labels[at] != NO_LOSS for at in kept[1:]), 0]


def test_the_split_rounds_the_size_of_each_part(tmp_path):
    # Sizes of 4.5, 2.5 and 3 become 4, 2 and 3, and training gets what is left over.
    data = read(tmp_path, numbered(10), split=(45, 25, 30), train=6, valid=3)
    assert (firsts(data.train), firsts(data.valid)) == ([0, 1, 2, 3, 4, 0], [5, 6, 5])


@pytest.mark.parametrize("multiple", [1, 4])
def test_one_generator_shuffles_each_epoch_in_turn(tmp_path, multiple):
    random, expected = np.random.RandomState(1234), []
    for _ in range(3):
        epoch = np.array([*range(10), 0, 1] if multiple > 1 else range(10))
        random.shuffle(epoch)
        expected += epoch.tolist()
    keys = {"shuffle": True, "epoch_multiple": multiple}
    data = read(tmp_path, numbered(10), train=len(expected), instructions=keys)
    assert firsts(data.train) == expected


def test_a_sample_does_not_depend_on_those_read_before(monkeypatch):
    whole = EpochOrder(7, InstructionConfig(), seed=3)
    monkeypatch.setattr(instruction_order, "_BLOCK_SAMPLES", 10)
    in_blocks = EpochOrder(7, InstructionConfig(), seed=3)
    indices = np.random.default_rng(0).permutation(200).tolist()
    assert [in_blocks[i] for i in indices] == [whole[i] for i in indices]


def test_each_micro_batch_counts_alike_in_training(tmp_path):
    samples = [sample([1], [2] * length) for length in (1, 3, 2, 6)] * 2
    data = read(tmp_path, samples, split=(1, 1, 0), train=4, valid=4, instructions={"mean_over": 2})
    assert np.sum(column(data.train, "weights"), 1) == pytest.approx([1 / 4, 3 / 4] * 2)
    assert np.sum(column(data.valid, "weights"), 1).tolist() == [1, 3, 2, 6]


def test_the_files_are_known_without_a_setting(tmp_path):
    prefix = write_instructions(tmp_path / "set", numbered(4))
    data = load(prefix, train=4, vocab_size=200, split=(1, 0, 0))
    assert sorted(firsts(data.train)) == [0, 1, 2, 3]
    assert not data.assets.files


def test_the_fingerprint_follows_the_labels_and_the_order(tmp_path):
    prints = [
        read(tmp_path, [sample([1, 2], [3])]).fingerprint,
        read(tmp_path, [sample([1], [2, 3])]).fingerprint,
        read(tmp_path, [sample([1], [2, 3])], instructions={"shuffle": True}).fingerprint,
    ]
    assert len(set(prints)) == 3


@pytest.mark.parametrize("instructions", [None, {"shuffle": False}])
def test_chats_get_a_row_each_without_packing(tmp_path, instructions):
    lengths = [1, 4, 2, 3]
    chats = [[("user", "q"), ("assistant", "z" * length)] for length in lengths]
    records = [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in chats]
    options = {"seq_len": 128, "vocab_size": 300, "assets": bpe_assets(), "split": (1, 0, 0)}
    path = write_lines(tmp_path / "chats.jsonl", records)

    def labels(pack):
        data = load(path, train=4, pack=pack, instructions=instructions, **options)
        return (np.sum(column(data.train, "weights"), 1) - 1).tolist()

    assert labels(False) == lengths if instructions else sorted(labels(False)) == sorted(lengths)
    assert labels(True) == [sum(lengths) + 3] * 4


@pytest.mark.parametrize(
    ("field", "sequences", "dtype", "message"),
    [
        ("labels", None, None, "set_packed_labels_document.idx"),
        ("labels", [[1, 2, 3]], "int32", "labels_document.bin has other sequences"),
        ("attention_mask", [[1], [1, 1, 1]], "int32", "mask_document.bin has other sequences"),
        ("labels", [[1, 2]] * 2, "uint16", "cannot be -100"),
        ("labels", [[NO_LOSS, -1]] * 2, "int32", "labels_document.bin holds token id -1"),
        ("input_ids", [[1, 200]] * 2, "int32", "ids_document.bin holds token id 200"),
        ("chosen_labels", [[1, 2]], "int32", "DPO"),
    ],
)
def test_files_that_do_not_belong_together_are_named(tmp_path, field, sequences, dtype, message):
    prefix = write_instructions(tmp_path / "set", numbered(2))
    other = tmp_path / f"set_packed_{field}_document"
    if sequences:
        write_pair(other, sequences, dtype)
    else:
        other.with_suffix(".idx").unlink()
    with pytest.raises(InputError, match=message):
        load(prefix, vocab_size=200)


def test_other_data_is_not_taken_for_instructions(tmp_path):
    write_instructions(tmp_path / "set", numbered(20))
    with pytest.raises(InputError, match="before _packed_"):
        load(tmp_path / "set_packed_input_ids_document", instructions={}, vocab_size=200)
    with pytest.raises(InputError, match="--eod-id"):
        read(tmp_path, numbered(2), instructions={"ends": "eod"})
    with pytest.raises(InputError, match="none for validation"):
        read(tmp_path, numbered(2), split=(99, 1, 0), valid=1)
