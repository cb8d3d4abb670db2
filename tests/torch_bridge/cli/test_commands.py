"""`torch-bridge generate` and `perplexity`, and the prompt handling that JAX's command shares."""

import argparse
import json
import math
import re

import numpy as np
import pytest
import torch

import torch_bridge
from jaxmodel import formats
from jaxmodel.formats.stored import Assets
from jaxmodel.formats.tokenizer import Tokenizer, byte_assets
from jaxmodel.support.errors import InputError
from jaxmodel.terminal import generating
from tests.helpers import random_stored
from tests.torch_bridge.models import CONFIGS
from torch_bridge.cli.main import main


@pytest.fixture
def replies(folder, capsys):
    def run(*words):
        assert main(["generate", folder, "--json", "--max-new-tokens", "6", *words]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_the_stream_is_the_prompt_and_the_models_tokens(folder, capsys):
    assert main(["generate", folder, "--prompt", "[b]é", "--ignore-eos", "--report-ops"]) == 0
    out, err = capsys.readouterr()
    tokens = torch_bridge.load(folder).generate([list("[b]é".encode())])[0].tolist()
    assert out == Tokenizer(byte_assets()).decode(tokens) + "\n"
    for fact in (
        "device: cpu",
        "5 prompt tokens",
        "32 new tokens at",
        "tokens/s",
        "decode_attention",
    ):
        assert fact in err


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("prompts.txt", "a\r\n\r\nlonger one\r\nmid", "utf-16"),
        ("prompts.jsonl", '"a"\n{"prompt": "longer one"}\n"mid"\n', "utf-8-sig"),
    ],
)
def test_prompts_of_a_file_equal_each_alone(replies, tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    alone = [replies("--prompt", prompt)[0] for prompt in ("a", "longer one", "mid")]
    words = "--prompt-file", str(tmp_path / name), "--batch-size", "2", "--prefill-chunk", "4"
    assert replies(*words) == alone


def test_a_stop_token_ends_the_reply(replies):
    tokens = replies("--prompt", "abc")[0]["tokens"]
    (reply,) = replies("--prompt", "abc", "--stop-token", str(tokens[2]))
    assert (reply["tokens"], reply["stopped"]) == (tokens[: tokens.index(tokens[2]) + 1], True)


def test_sampling_follows_the_seed_and_batches_differ(replies):
    words = "--prompt", "a", "--prompt", "a", "--batch-size", "1", "--temperature", "1", "--seed"
    first = replies(*words, "3")
    assert first == replies(*words, "3") != replies(*words, "9")
    assert first[0] != first[1]
    assert replies(*words, "3", "--top-k", "1")[:1] == replies("--prompt", "a")


def test_chat_goes_through_the_template_and_prints_only_the_reply(folder, capsys):
    template = b"{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    template += b"{% if add_generation_prompt %}>{% endif %}"
    files = dict(byte_assets().files) | {"chat_template.jinja": template}
    parser = argparse.ArgumentParser()
    generating.add_arguments(parser)

    def generate(replies):
        assert bytes(replies[0].prompt.tolist()) == b"system:Hush;user:{{ 1 }};>"
        for token in (*b"ok", *replies[0].sampling.stop_tokens):
            replies[0].add(np.int32([token]), "float32")
            yield replies

    args = parser.parse_args([folder, "--prompt", "{{ 1 }}", "--system", "Hush"])
    generating.Request(args, formats.open_model(folder).config, Assets(tuple(files.items()))).run(
        generate
    )
    assert capsys.readouterr().out == "ok\n"


def test_what_has_no_effect_gets_a_note(folder, tmp_path, capsys):
    (tmp_path / "p.ndjson").write_text('{"prompt": "a", "system": "Hush"}')
    words = "--prompt-file", str(tmp_path / "p.ndjson"), "--seed", "1", "--rope-length", "9"
    assert main(["generate", folder, "--max-new-tokens", "1", *words]) == 0
    notes = [line for line in capsys.readouterr().err.splitlines() if ": note: " in line]
    for note, word in zip(notes, ("'system'", "--rope-length", "--seed"), strict=True):
        assert word in note


def test_ranks_cannot_share_one_device(folder, monkeypatch, capsys):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert main(["generate", folder, "--prompt", "a", "--device", "npu:0"]) == 2
    assert "give --device npu" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "fix"), [("__init__", "16-bit dtype"), ("project", "--prefill-chunk")]
)
def test_running_out_of_memory_gets_one_line(method, fix, folder, monkeypatch, capsys):
    monkeypatch.setattr(torch_bridge.Model, method, lambda *_: torch.empty(2**58))
    assert main(["generate", folder, "--prompt", "a"]) == 2
    assert re.search(f"cpu has no memory for .*{fix}", capsys.readouterr().err)


def test_weights_that_cannot_fit_are_refused_before_one_is_read():
    config = CONFIGS["hybrid"].replace(moe={"experts": 4096, "expert": {"width": 2**20}})
    with pytest.raises(InputError, match=r"the weights would take 1,237\.0 GB"):
        torch_bridge.Model.from_stored(formats.StoredModel(config, pytest.fail), device="cpu")


def test_perplexity(folder, tmp_path, capsys):
    text = "The quick brown fox. " * 5
    (tmp_path / "text").write_text(text)
    assert main(["perplexity", folder, str(tmp_path / "text"), "--json", "--stride", "16"]) == 0
    score = torch_bridge.perplexity(torch_bridge.load(folder), list(text.encode()), stride=16)
    want = score._asdict() | {"bits_per_byte": score.loss / math.log(2)}
    assert json.loads(capsys.readouterr().out) == pytest.approx(want)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("generate MODEL", "--prompt"),
        ("generate MODEL --prompt=", "the text is empty"),
        ("generate MODEL --prompt \udcff", "not valid UTF-8"),
        ("generate MODEL --prompt a --prompt " + "b" * 64, "prompt 2: a prompt of 64 tokens"),
        ("generate MODEL --prompt-file empty", "empty is empty"),
        ("generate MODEL --prompt-file absent", "cannot read absent"),
        ("generate MODEL --prompt-file bad.jsonl", "bad.jsonl, line 2"),
        ("generate MODEL --prompt-file table.CSV", "is a .csv file"),
        ("generate MODEL --prompt a --temperature -1", "--temperature"),
        ("generate MODEL --prompt a --top-p 1.5", "--top-p"),
        ("generate MODEL --prompt a --top-k few", "--top-k"),
        ("generate MODEL --prompt a --stop-token ab", "is 2 tokens"),
        ("generate MODEL --prompt a --stop-token 260", "outside the vocabulary"),
        ("generate MODEL --prompt a --chat", "template"),
        ("generate MODEL --prompt a --device npu", "npu is not available"),
        ("generate MODEL --prompt a --plain-ops rotery", "did you mean 'rotary'"),
        ("generate bare --prompt a", "--tokenizer"),
        ("generate bare --prompt a --tokenizer bytes", "outside the model's vocabulary"),
        ("generate . --prompt a", "not a model folder"),
        ("perplexity MODEL empty", "needs at least 2"),
        ("perplexity MODEL bad.jsonl --window 65", "limit of 64"),
        ("perplexity MODEL bad.jsonl --window 4 --stride 5", "stride (5)"),
    ],
)
def test_bad_input_gets_one_line(words, message, folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").write_text("\n")
    (tmp_path / "bad.jsonl").write_text('"fine"\n{"text": "a"}\n')
    formats.write_model(random_stored(CONFIGS["hybrid"]), "bare")
    assert main([folder if word == "MODEL" else word for word in words.split()]) == 2
    out, err = capsys.readouterr()
    (line,) = (line for line in err.splitlines() if not line.startswith("device:"))
    assert message in line
    assert not out
