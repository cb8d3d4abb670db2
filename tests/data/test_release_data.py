"""Data that reads as it did for a run folder of version 1 keeps its fingerprint and its samples."""

import hashlib
import json
from pathlib import Path

import pytest

from jaxmodel.config.data import DataConfig
from jaxmodel.data import sources
from tests.data.helpers import CHATML, bpe_assets, column, load, write_lines, write_pair

pytestmark = pytest.mark.filterwarnings("ignore::jaxmodel.support.errors.Notice")
# Nothing follows an answer's end mark, so the loss has always been right.
TIGHT = bpe_assets(CHATML.replace("<|im_end|>\n", "<|im_end|>"))
STORED = Path(__file__).parents[1] / "fixtures" / "stored" / "data-v1.json"
SAME = {
    "text": (["corp/a.txt"], {}),
    "long text": (["long.txt"], {"assets": TIGHT}),
    "folder": (["corp"], {"assets": TIGHT, "mask_eod_loss": True}),
    "token files": (["pair"], {"assets": TIGHT}),
    "unknown tokenizer": (["pair.idx", "pair"], {}),
    "blend": (["3", "lines.jsonl", "1", "pair"], {"assets": TIGHT, "eod_id": 1}),
    "validation": (["corp"], {"valid_paths": ("lines.jsonl",), "reset_attention": False}),
    "chats": (["chats.jsonl"], {"assets": TIGHT}),
}
CORRECTED = {
    "chats now": (["chats.jsonl"], {}),
    "validated on": (["corp"], {"valid_paths": ("corp/a.txt",)}),
    "validation and test files": (["set"], {}),
    "card": (["carded"], {}),
    "tables": (["tables"], {}),
    "under another name": (["lines.txt"], {}),
    "named twice": (["corp", "corp/a.txt"], {}),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [
        "corp/a.txt",
        "corp/README.md",
        "set/train.txt",
        "set/test.txt",
        "carded/README.md",
    ]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"the user asks about {name}\n" * 9)
    Path("tables").mkdir()
    for name in ("lines.jsonl", "lines.txt", "carded/a.jsonl", "tables/a.csv", "tables/b.jsonl"):
        write_lines(Path(name), [{"text": f"question {n} " * n} for n in range(40)])
    Path("long.txt").write_text("".join(f"the answer is {n}\n" for n in range(15_000)))
    write_pair(Path("pair"), [range(n, 2 * n + 9) for n in range(99)])
    roles = ["user", "assistant"] * 2
    chats = [[{"role": role, "content": "the " * (n % 7)} for role in roles] for n in range(40)]
    write_lines(Path("chats.jsonl"), [{"messages": messages} for messages in chats])


def identity(paths, options):
    data = load(*paths, seq_len=90, vocab_size=300, train=30, **options)
    columns = [column(data.train, key) for key in ("tokens", "targets", "weights", "positions")]
    return [data.fingerprint, hashlib.sha256(json.dumps(columns).encode()).hexdigest()[:16]]


def opened(paths, options):
    config = DataConfig(paths=tuple(paths), **{k: v for k, v in options.items() if k != "assets"})
    return sources.open_data(config, bpe_assets(), 300, validate=False, cache_dir=None)


@pytest.mark.parametrize("name", SAME)
def test_the_same_data_gives_the_same_samples(name):
    assert identity(*SAME[name]) == json.loads(STORED.read_text())[name]
    assert name == "chats" or not opened(*SAME[name]).corrections


@pytest.mark.parametrize("reason", CORRECTED)
def test_data_that_reads_otherwise_says_why(reason):
    data = opened(*CORRECTED[reason])
    assert data.fingerprint != json.loads(STORED.read_text())[reason][0]
    assert [reason in correction for correction in data.corrections] == [True]
