"""Chats in rows: no conversation is spread over two, and padding reaches no router."""

import numpy as np
import pytest

from jaxmodel.config.data import DataConfig
from jaxmodel.data.chat.conversations import read_conversation
from jaxmodel.data.chat.packing import ChatRows
from jaxmodel.data.chat.samples import chat_samples
from jaxmodel.data.rows import to_example
from jaxmodel.data.sources import open_data
from jaxmodel.formats.chat.format import ChatFormat
from jaxmodel.formats.encoder import Encoder
from jaxmodel.support.errors import InputError, Notice
from tests.data.helpers import CHATML, bpe_assets, load, write_lines


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


def encode_chat(messages):
    conversation = read_conversation({"messages": messages})
    (sample,) = chat_samples(ChatFormat(Encoder(bpe_assets())), conversation)
    return sample


def load_chats(path, chats, **options):
    write_lines(path, [{"messages": messages} for messages in chats])
    return load(path, **{"vocab_size": 300, "assets": bpe_assets(), **options})


def test_mask_is_that_of_transformers(tmp_path):
    from transformers import PreTrainedTokenizerFast

    marked = CHATML.replace(
        "{{ m.content }}<|im_end|>\n",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>"
        "{% endgeneration %}{{ '\n' }}{% else %}{{ m.content }}<|im_end|>\n{% endif %}",
    )
    (tmp_path / "tokenizer.json").write_bytes(bpe_assets().get("tokenizer.json"))
    theirs = PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"))
    messages = [{"role": "system", "content": "be brief"}, *chat("the", "the user", "asks", "no")]
    expected = theirs.apply_chat_template(
        messages, chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
    )
    ids, answers = encode_chat(messages)
    # The sample ends with the last stop token, before the template's line end.
    assert ids.tolist() == expected["input_ids"][:-1]
    assert answers.tolist() == expected["assistant_masks"][:-1]


@pytest.mark.filterwarnings("ignore:a chat has an empty answer")
def test_rows_hold_whole_conversations_once_an_epoch(tmp_path):
    chats = [chat(f"{i}?", "z" * (i * 7 % 23)) for i in range(20)]
    options = {"seq_len": 70, "train": 40, "valid": 2, "cache": tmp_path / "cache"}
    load_chats(tmp_path / "a.jsonl", chats, **options)
    data = load_chats(tmp_path / "a.jsonl", chats, **options)
    known = {}
    for number, messages in enumerate(chats):
        ids, answers = encode_chat(messages)
        known[tuple(ids[:-1])] = number, ids[1:].tolist(), answers[1:].tolist()

    def conversations(dataset):
        for row in (dataset[i] for i in range(len(dataset))):
            for segment in np.unique(row["segment_ids"]):
                part = {key: values[row["segment_ids"] == segment] for key, values in row.items()}
                assert part["positions"].tolist() == list(range(len(part["tokens"])))
                if part["weights"].any():
                    number, targets, weights = known[tuple(part["tokens"])]
                    assert (part["targets"].tolist(), part["weights"].tolist()) == (
                        targets,
                        weights,
                    )
                    yield number

    seen = list(conversations(data.train))
    assert sorted(seen[:19]) == sorted(seen[19:38]) == list(range(19))
    assert seen[:19] != seen[19:38]
    assert len(seen) > 2 * 40
    assert set(conversations(data.valid)) == {19}


def test_long_conversations_are_cut_or_dropped_aloud(tmp_path):
    chats = [chat("q", "z" * 99), chat("z" * 99, "a"), chat("q", "a")]
    with pytest.warns(Notice, match="2 of 3 conversations are cut at 30 tokens, and 1 of"):
        data = load_chats(tmp_path / "a.jsonl", chats, seq_len=30, split=(1, 0, 0))
    assert all(data.train[i]["weights"].any() for i in range(10))
    with pytest.raises(InputError, match="no answer begins within 4 tokens"):
        load_chats(tmp_path / "a.jsonl", chats, seq_len=4)


def test_chats_need_a_template(tmp_path):
    with pytest.raises(InputError, match="line 1: the model has no chat template"):
        load_chats(tmp_path / "a.jsonl", [chat("q", "a")], assets=None)


def test_chats_blend_with_text(tmp_path):
    chats = write_lines(tmp_path / "a.jsonl", [{"messages": chat("q", "a")}])
    (tmp_path / "b.txt").write_text("the user asks")
    data = load(
        1, chats, 3, tmp_path / "b.txt", seq_len=32, train=8, vocab_size=300, assets=bpe_assets()
    )
    assert sum(data.train[i]["weights"].all() for i in range(8)) == 6


def test_a_row_knows_its_padding(tmp_path):
    config = DataConfig(
        paths=(str(write_lines(tmp_path / "a.jsonl", [{"messages": chat("q", "a")}])),)
    )
    (source,) = open_data(config, bpe_assets(), 300, validate=False, cache_dir=None).train
    row = ChatRows(source.corpus, seq_len=32, seed=0)[0]
    mask = to_example(row, config, masked=source.is_padded)["mask"]
    assert row.tokens[mask].tolist() == encode_chat(chat("q", "a")).ids[:-1].tolist()


def test_padding_is_masked_and_text_is_not(tmp_path):
    chats = write_lines(tmp_path / "a.jsonl", [{"messages": chat("q", "a")}])
    (tmp_path / "b.txt").write_text("the user asks")
    options = {"seq_len": 32, "vocab_size": 300, "assets": bpe_assets(), "train": 4}
    blend = load(1, chats, 1, tmp_path / "b.txt", **options).train
    real = len(encode_chat(chat("q", "a")).ids) - 1
    masks = sorted(blend[i]["mask"].tolist() for i in range(4))
    assert masks == [[at < real for at in range(32)]] * 2 + [[True] * 32] * 2
    assert "mask" not in load(tmp_path / "b.txt", **options).train[0]
