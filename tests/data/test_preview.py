"""A sample as text, with what gets loss marked."""

import numpy as np

from jaxmodel.data.preview import marked_sample
from jaxmodel.formats.stored import Assets
from tests.data.chats import answer, user
from tests.data.helpers import bpe_assets, load, write_lines


def test_answers_are_marked_and_control_characters_escaped(tmp_path):
    talk = [user("\x1b[2J\r\x9b\u202e«é"), answer("the\n🙂")]
    path = write_lines(tmp_path / "a.jsonl", [{"messages": talk}] * 2)
    data = load(path, seq_len=128, vocab_size=300, assets=bpe_assets(), split=(1, 0, 0))
    shown = (
        "<|im_start|>user\n\\x1b[2J\\r\\x9b\\u202e\\xabé<|im_end|>\n"
        "<|im_start|>assistant\n«the\n🙂<|im_end|>»\n"
    )
    padding = (~data.train[0]["mask"]).sum()
    assert marked_sample(data.train[0], data.assets) == f"{shown * 2}({padding} tokens of padding)"


def test_ids_stand_for_what_no_tokenizer_knows():
    ids, weights = np.array([1, 2, 999, 0]), np.array([1.0, 1, 0])
    example = {"tokens": ids[:-1], "targets": ids[1:], "weights": weights}
    assert marked_sample(example, Assets()) == "1« 2 999» 0"
    assert marked_sample(example, bpe_assets()) == "<|im_start|>«<|im_end|><id 999>»<s>"
