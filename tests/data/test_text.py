"""Training straight from text, JSON Lines and folders."""

import codecs
import contextlib
import gzip
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxmodel.data.documents import RECORD_READERS, find_files, read_documents
from jaxmodel.data.readers.detect import UNREADABLE, FileFormat
from jaxmodel.formats.tokenizer import Tokenizer, byte_assets
from jaxmodel.support.errors import InputError, Notice
from tests.data.helpers import bpe_assets, column, load, rows, without, write_lines

SAVED = {
    "clean": str.encode,
    "mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


def contents(path):
    return [
        document.content for file in find_files([str(path)]) for document in read_documents(file)
    ]


@pytest.mark.parametrize("saved", SAVED)
def test_every_way_of_saving_reads_the_same(tmp_path, saved):
    text = "naïve\u2028line 🙂\n\nsecond\n"
    lines = '\n{"text": "naïve\u2028🙂"}\n  \n\ufeff{"text": ""}\n{"text": "b\\r\\n"}'
    (tmp_path / "a.txt").write_bytes(SAVED[saved](text))
    (tmp_path / "b.JSONL").write_bytes(SAVED[saved](lines))
    assert contents(tmp_path) == [text, "naïve\u2028🙂", "b\r\n"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (b'{"text": "a\0"}', "has a NUL"),
        (b'{"text": "a"', "not JSON"),
        (b'"text"', "not a JSON object"),
        (b"[", "a JSON array"),
        (b'{"body": "a"}', r"has neither .*\['body'\]"),
        (b'{"text": 3}', '"text" must be a string, not 3'),
        (b'{"text": "\\ud83d"}', "holds half of a surrogate"),
        (b'{"messages": [{"role": "user"}]}', "message 1 needs"),
        (b'{"messages": [{"role": "User", "content": "a"}]}', "message 1 has the role 'User'"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no message has the role"),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "a chat cannot join"),
        (b'{"a":' * 100_000, "not JSON"),
    ],
    ids=range(13),
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\r\n\r\n' * 600 + line)
    with pytest.raises(InputError, match=rf"a\.jsonl, line 1201: {message}"):
        load(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8, "is empty"),
        (b"PAR1\0\0\x15\x04", "has a NUL"),
        (gzip.compress(bytes(range(32, 127)) * 99)[:-20], "damaged gzip"),
        ("abc".encode("utf-16")[:-1], "not valid UTF-16"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_named(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.txt.*{message}"):
        load(tmp_path / "a.txt", cache=tmp_path / "cache")
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("encoding", ["utf-32", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["b.txt", "b.jsonl"])
def test_text_with_nuls_is_refused_and_not_skipped(tmp_path, name, encoding):
    (tmp_path / "a.txt").write_text("readable")
    (tmp_path / name).write_bytes('{"text": "b"}'.encode(encoding))
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(InputError, match=f"{name}: .*save it as UTF-8"):
            load(path)


def test_a_late_nul_is_named_and_nothing_is_cached(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"a line\n" * 400_000 + b"\0")
    with pytest.raises(InputError, match=r"a\.txt, line 400001: has a NUL"):
        load(tmp_path / "a.txt", cache=tmp_path / "cache")
    assert not list(tmp_path.glob("cache/*"))


def test_json_lines_may_be_long_and_hold_escaped_nuls(tmp_path):
    texts = ["a\0b", "é" * 200_000, "c"]
    assert contents(write_lines(tmp_path / "a.jsonl", [{"text": t} for t in texts])) == texts


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_large_file_is_streamed(tmp_path, name):
    line = b'%s"%s"}\n' % (b'{"text": ' if name == "a.jsonl" else b"", b"x" * 4000)
    size = (tmp_path / name).write_bytes(line * 8000)
    tracemalloc.start()
    try:
        total = sum(len(document.content) for document in read_documents(tmp_path / name))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total >= 8000 * 4000
    assert peak < size / 4


def test_every_format_has_a_reader_or_is_refused():
    assert {FileFormat.TEXT, *RECORD_READERS} == set(FileFormat) - set(UNREADABLE)


def test_bad_paths(tmp_path):
    with pytest.raises(InputError, match="no data was named"):
        load()
    with pytest.raises(InputError, match="there is no file"):
        load(tmp_path / "missing")
    with pytest.raises(InputError, match="there is no file"):
        load("")
    with pytest.raises(InputError, match="holds no text"):
        load(tmp_path)
    with pytest.raises(InputError, match="cache gs://bucket/cache must be on a local"):
        load(tmp_path, cache="gs://bucket/cache")


def test_a_file_named_like_a_weight_is_not_guessed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "12":
        (tmp_path / name).write_text(f"shard {name}")
    with pytest.raises(InputError, match="1 could be a weight or a path"):
        load("1", "2")
    assert load("./1", "2").fingerprint != load("1.0", "2").fingerprint


def test_what_is_read_in_an_unexpected_way_is_pointed_out(tmp_path):
    answer = {"role": "assistant", "content": "a"}
    for message, other in {
        "'user' message has a weight": {"role": "user", "weight": 1},
        "unknown role 'gpt'": {"role": "gpt"},
    }.items():
        with pytest.warns(Notice, match=message):
            contents(write_lines(tmp_path / "a.jsonl", [{"messages": [answer | other, answer]}]))
    with pytest.warns(Notice, match="bytes, which use 257 of the model's 50000"):
        load(write_lines(tmp_path / "b.jsonl", [{"text": "a"}]), vocab_size=50000)


@pytest.mark.filterwarnings("ignore::jaxmodel.support.errors.Notice")
@settings(max_examples=200)
@given(
    pieces=st.lists(
        st.binary(max_size=4)
        | st.sampled_from([b'{"text":', b'{"messages":', b'"a"', b"[", b"}", b"\n", b"\x1f\x8b"]),
        max_size=6,
    ),
    name=st.sampled_from(["a.txt", "a.jsonl"]),
)
def test_fuzzed_files_give_samples_or_an_input_error(tmp_path, pieces, name):
    (tmp_path / name).write_bytes(b"".join(pieces))
    with contextlib.suppress(InputError):
        assert np.shape(rows(load(tmp_path / name, train=2).train)) == (2, 9)


def test_folder_is_walked_by_name_and_skips_are_told(tmp_path):
    for name, content in {"b/z": b"2", "a": b"1", ".git/x": b"no", "c.png": b"\x89PNG\0\0"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    (tmp_path / "d").symlink_to(tmp_path / "a")
    with pytest.warns(Notice, match=r"skipped 1 .*c\.png is text, save it as UTF-8"):
        assert contents(tmp_path) == ["1", "2", "1"]


def test_a_long_text_is_cut_at_line_ends_with_nothing_lost(tmp_path):
    text = "a line\n" * 200_000 + "x" * 1_500_000
    (tmp_path / "a.txt").write_text(text)
    pieces = contents(tmp_path)
    assert "".join(pieces) == text
    assert pieces[0].endswith("\n")
    assert max(map(len, pieces)) <= 2**20


def test_one_small_file_trains_and_holds_out_its_tail(tmp_path):
    (tmp_path / "a.txt").write_bytes(bytes(range(33, 63)))
    data = load(tmp_path / "a.txt", seq_len=64, valid=3)
    assert set(np.ravel(rows(data.train))) == set(range(33, 62))
    assert set(np.ravel(rows(data.valid))) == {62, 256}
    assert data.assets == byte_assets()
    # The text repeats within a row, and no repeat sees the one before.
    tokens, positions = np.array(column(data.train, "tokens")), column(data.train, "positions")
    assert not np.array(positions)[tokens == 33].any()


def test_text_too_short_to_share_is_only_trained_on(tmp_path):
    (tmp_path / "a.txt").write_text("a")
    with pytest.warns(Notice, match="too short"):
        assert load(tmp_path / "a.txt", valid=3).valid is None


def test_byte_shortcut_is_the_byte_tokenizer(tmp_path):
    text = "naïve 🙂\t\x7f"
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    ids = [*Tokenizer(byte_assets()).encode(text), 256]
    assert rows(load(tmp_path / "a.txt", seq_len=len(ids) - 1, train=1, split=(1, 0, 0)).train) == [
        ids
    ]


def test_which_tokenizer(tmp_path):
    source = write_lines(tmp_path / "a.jsonl", [{"text": "the user asks"}] * 3)
    options = {"vocab_size": 300, "assets": bpe_assets()}
    assert load(source, **options).assets == bpe_assets()
    assert load(source, tokenizer="bytes", **options).assets == byte_assets()
    with pytest.raises(InputError, match="257 tokens and the model only 256"):
        load(source, vocab_size=256)
    with pytest.raises(InputError, match="no end-of-document token"):
        load(source, vocab_size=300, assets=without(bpe_assets(), "tokenizer_config.json"))


def test_cache_is_reused_until_the_text_changes(tmp_path):
    source, cache = tmp_path / "a.txt", tmp_path / "cache"
    source.write_text("some text")
    first = load(source, cache=cache)
    files = {path: path.stat().st_ino for path in cache.iterdir()}
    assert load(source, cache=cache).fingerprint == first.fingerprint == load(source).fingerprint
    assert {path: path.stat().st_ino for path in cache.iterdir()} == files
    source.write_text("some test")
    assert load(source, cache=cache).fingerprint != first.fingerprint
