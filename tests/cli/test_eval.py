"""`jaxmodel eval` against transformers, and the bytes that it counts."""

import dataclasses
import functools
import itertools
import json
import math
from pathlib import Path

import numpy as np
import pytest
import tokenizers

import jaxmodel
from jaxmodel.checkpoint import sources
from jaxmodel.checkpoint.errors import CheckpointRemoved
from jaxmodel.cli.main import main
from jaxmodel.config import DataConfig, preset
from jaxmodel.data.scoring import open_scored
from jaxmodel.formats.assets import write_assets
from jaxmodel.formats.tokenizer import Tokenizer
from tests.data.chats import answer, samples, user, with_template
from tests.data.helpers import bpe_assets, write_lines, write_pair, write_table

TEXTS = ["the user asks " * 9, "naïve 🙂", "and the assistant answers the question. " * 5]
TALKS = [[user("the " * n), answer("naïve " * n), user("and?"), answer("🙂")] for n in (1, 9, 2)]
TINY = preset("tiny").model
RUN = Path(__file__).parents[1] / "fixtures" / "stored" / "run-v1"


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """A model folder, and the log-probability of each of some tokens but the first."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=400, num_hidden_layers=1, initializer_range=0.4, **sizes)
    model, folder = LlamaForCausalLM(config), tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    write_assets(bpe_assets(), folder)
    model.double()

    def log_probabilities(ids):
        with torch.no_grad():
            scores = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1).numpy()
        return scores[np.arange(len(ids) - 1), ids[1:]]

    return folder, log_probabilities


def scored(capsys, model, data, flags=""):
    assert main(["eval", str(model), "--data", str(data), "--json", *flags.split()]) == 0
    out, notes = capsys.readouterr()
    return json.loads(out) | {"notes": notes}


def assert_score(found, log_probabilities, text):
    loss = -np.mean(log_probabilities)
    assert (found["tokens"], found["bytes"]) == (len(log_probabilities), len(text.encode()))
    assert found["loss"] == pytest.approx(loss, abs=1e-5)
    assert found["perplexity"] == pytest.approx(math.exp(loss), rel=1e-5)
    bits = loss * found["tokens"] / math.log(2) / found["bytes"]
    assert found["bits_per_byte"] == pytest.approx(bits, rel=1e-5)


def test_text_and_token_files_on_any_mesh(theirs, tmp_path, capsys):
    folder, score = theirs
    documents = [[*Tokenizer(bpe_assets()).encode(text), 2] for text in TEXTS]
    stream = [token for ids in documents for token in ids]
    cuts = sorted({*range(0, len(stream), 16), *np.cumsum([len(ids) for ids in documents])})
    expected = np.concatenate([score(stream[a : b + 1]) for a, b in itertools.pairwise(cuts)])
    text = write_table(tmp_path / "a.parquet", [{"text": text} for text in TEXTS])
    for data, flags in (
        (text, "--batch-size 5"),
        (text, "--mesh dp=2,tp=2"),
        (write_pair(tmp_path / "pair", documents), "--batch-size 5"),
    ):
        found = scored(capsys, folder, data, f"--seq-len 16 {flags}")
        assert_score(found, expected, "".join(TEXTS))


def test_chats_whole_and_in_windows(theirs, tmp_path, capsys):
    folder, score = theirs
    path = write_lines(tmp_path / "chats.jsonl", [{"messages": talk} for talk in TALKS])
    replies = "".join(m["content"] for talk in TALKS for m in talk if m["role"] == "assistant")
    whole, windowed = [], []
    for talk in TALKS:
        ((ids, weights),) = samples(tmp_path, bpe_assets(), talk)
        whole += list(score(ids)[np.flatnonzero(weights) - 1])
        for target in np.flatnonzero(weights):
            start = max(math.ceil((target - 16) / 8), 0) * 8
            windowed.append(score(ids[start : target + 1])[-1])
    assert_score(scored(capsys, folder, path), whole, replies)
    found = scored(capsys, folder, path, "--seq-len 16 --batch-size 5")
    assert_score(found, windowed, replies)
    assert "3 of 3 conversations are longer than 16" in found["notes"]


def test_a_routers_capacity_does_not_depend_on_the_batch(tmp_path, capsys):
    from flax import nnx

    keys = TINY.to_dict() | {"pattern": "E", "hidden_size": 16}
    keys["moe"]["router"] |= {"capacity_factor": 0.5, "micro_batch": 2}
    jaxmodel.save(jaxmodel.Model(type(TINY).from_dict(keys), rngs=nnx.Rngs(0)), tmp_path / "m")
    (tmp_path / "a.txt").write_text(TEXTS[0][:70])
    run = functools.partial(scored, capsys, tmp_path / "m", tmp_path / "a.txt")
    one, other = run("--seq-len 16 --batch-size 1"), run("--seq-len 16 --batch-size 5")
    assert one["loss"] == pytest.approx(other["loss"], abs=1e-6)
    assert (one["tokens"], one["bytes"]) == (70, 69)


def test_a_run_is_scored_at_the_length_that_it_trained_on(tmp_path, capsys):
    (tmp_path / "a.txt").write_text(TEXTS[0])
    found = scored(capsys, RUN, tmp_path / "a.txt")
    length = json.loads((RUN / "run.json").read_text())["config"]["train"]["seq_len"]
    assert (found["seq_len"], found["tokens"]) == (length, len(TEXTS[0]))


@pytest.mark.parametrize("words", ["describe", "eval --data a.txt"])
def test_a_source_is_opened_once(words, tmp_path, monkeypatch):
    opened, open_run = [], sources.open_run
    monkeypatch.setattr(sources, "open_run", lambda *a, **k: opened.append(a) or open_run(*a, **k))
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text(TEXTS[0])
    command, *flags = words.split()
    assert main([command, str(RUN), *flags]) == 0
    assert len(opened) == 1


def test_a_checkpoint_that_a_live_run_deletes_is_given_up(tmp_path, monkeypatch, capsys):
    stored = sources.open_run(RUN)

    def removed(name):
        raise CheckpointRemoved("checkpoints/1")

    checkpoints = [dataclasses.replace(stored, read=removed), stored]
    monkeypatch.setattr(sources, "open_run", lambda *_, **__: checkpoints.pop(0))
    (tmp_path / "a.txt").write_text(TEXTS[0])
    assert "the newest is taken" in scored(capsys, RUN, tmp_path / "a.txt")["notes"]


def test_of_a_data_set_the_held_out_split_is_scored(theirs, tmp_path, capsys):
    for name in ("train", "test", "validation"):
        path = write_table(tmp_path / f"{name}.parquet", [{"text": TEXTS[2]}])
        found = scored(capsys, theirs[0], tmp_path, "--seq-len 16 --batch-size 5")
        assert found["files"] == [str(path)]
        assert (f"only {path} is scored" in found["notes"]) == (name != "train")


def test_bytes_are_those_of_the_text_for_any_tokenizer(tmp_path):
    pieces = ["<s>", "▁", "▁a", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {piece: number for number, piece in enumerate(pieces)}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    library.normalizer = tokenizers.normalizers.NFC()
    library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    decoders = tokenizers.decoders
    library.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    library.add_special_tokens(["<s>"])
    template = "{% for m in messages %}{{ m.content }}<s>{% endfor %}"
    assets = with_template(library, template, stops=("<s>",))

    def counted(path):
        config = DataConfig(paths=(str(path),), eod_id=0)
        return open_scored(config, TINY.replace(vocab_size=300), assets).text_bytes

    texts = ["ab a 🙂", "b e\u0301"]
    size = len("".join(texts).encode()) - len("a")  # Nothing predicts the first token.
    assert counted(write_lines(tmp_path / "a.jsonl", [{"text": t} for t in texts])) == size
    documents = [[*library.encode(text).ids, 0] for text in texts]
    assert counted(write_pair(tmp_path / "pair", documents)) == size - 1  # The accent is composed.
    talk = [user("a"), answer(texts[0]), user("b"), answer(f"{texts[1]}<s>")]
    assert counted(write_lines(tmp_path / "b.jsonl", [{"messages": talk}])) == size + len("a<s>")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data 2 a.txt", "takes no weights"),
        ("--data absent.txt", "there is no file"),
        ("--data a.txt --step 3", "a step needs a run folder"),
        ("--data a.txt --eod-id 400", "must be below vocab_size"),
        ("--data one", "too few tokens"),
        ("--data large", "token id 400"),
    ],
)
def test_bad_input_is_named(theirs, tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("a")
    write_pair(tmp_path / "one", [[5]])
    write_pair(tmp_path / "large", [[5, 400]])
    assert main(["eval", str(theirs[0]), *flags.split()]) == 2
    assert message in capsys.readouterr().err
