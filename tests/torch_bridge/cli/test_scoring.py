"""`torch-bridge perplexity` reads a file for what it is."""

import dataclasses
import gzip
import json
import math
import os

import numpy as np
import pytest

import torch_bridge
from jaxmodel import formats
from torch_bridge.cli.main import main

TEXTS = ["The quick brown fox.", "x", "Jumps over a dog, é", "The quick brown cat."]
LINES = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS).encode()


def scored(folder, path, capsys):
    flags = ["--json", "--window", "8", "--stride", "3", "--batch-size", "2"]
    assert main(["perplexity", folder, str(path), *flags]) == 0
    return json.loads(capsys.readouterr().out)


def test_each_line_is_scored_on_its_own(folder, tmp_path, capsys):
    model = torch_bridge.load(folder)
    scores = [
        torch_bridge.perplexity(model, list(text.encode()), window=8, stride=3)
        for text in TEXTS
        if len(text) > 1
    ]
    tokens = sum(score.tokens for score in scores)
    loss = sum(score.loss * score.tokens for score in scores) / tokens
    expected = {"perplexity": math.exp(loss), "loss": loss, "tokens": tokens}
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES))
    (tmp_path / "a.jsonl").write_bytes(LINES)
    reader, writer = os.pipe()
    os.write(writer, LINES)
    os.close(writer)
    for path in (tmp_path / "a.jsonl", tmp_path / "a.jsonl.gz", f"/dev/fd/{reader}"):
        found = scored(folder, path, capsys)
        assert found == pytest.approx(expected | {"bits_per_byte": loss / math.log(2)}, rel=1e-5)
    os.close(reader)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,completion\nq,a\n", "line 2: perplexity scores text, not a chat"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "content": "a"}]}', "not a chat"),
    ],
    ids=range(3),
)
def test_what_is_no_text_is_refused(name, content, message, folder, tmp_path, capsys):
    (tmp_path / name).write_text(content)
    assert main(["perplexity", folder, str(tmp_path / name)]) == 2
    assert message in capsys.readouterr().err


def test_an_overflow_is_an_error(folder, tmp_path, capsys):
    stored = formats.open_model(folder)
    huge = dataclasses.replace(stored, read=lambda name: stored.read(name) * np.float32(300))
    formats.write_model(huge, tmp_path / "huge")
    (tmp_path / "a.txt").write_text(TEXTS[0])
    assert (
        main(["perplexity", str(tmp_path / "huge"), str(tmp_path / "a.txt"), "--dtype", "float16"])
        == 2
    )
    assert "not finite" in capsys.readouterr().err
