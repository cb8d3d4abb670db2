"""Validation text is never trained on, and only data is read as data."""

import glob
import gzip
import os
import shutil

import numpy as np
import pytest

from jaxmodel.cli.main import main
from jaxmodel.config.data import DataConfig
from jaxmodel.data import sources
from jaxmodel.data.listing import list_files
from jaxmodel.formats.stored import Assets
from jaxmodel.support.errors import InputError, Notice
from tests.data.helpers import load, rows, write_lines, write_pair

pytestmark = pytest.mark.filterwarnings("ignore::jaxmodel.support.errors.Notice")
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def letters(*paths, **config):
    """The characters that are trained on, and those that are validated on."""
    data = load(*paths, train=60, valid=20, **config)
    parts = (data.train, data.valid)
    return tuple("".join(chr(i) for i in np.unique(rows(part)) if i < 256) for part in parts)


def line(letter):
    return f'{{"text": "{letter * 30}"}}\n'


@pytest.mark.parametrize("held", ["corp/b.txt", "link", "copy", "copy.gz", "copy.jsonl", "pair"])
@pytest.mark.parametrize("data", [["corp"], ["corp/a.txt", "link"], ["2", "corp"], ["all"]])
def test_validation_data_is_left_out_by_any_route(data, held, tmp_path):
    text = "b" * 30
    files = {"corp/a.txt": "a" * 30, "corp/b.txt": text, "copy": text.encode("utf-16")}
    write(tmp_path, files | {"copy.gz": gzip.compress(text.encode()), "copy.jsonl": line("b")})
    (tmp_path / "link").symlink_to("corp/b.txt")
    write_pair(tmp_path / "pair", [list(text.encode())])
    write_pair(tmp_path / "all", [[*b"a" * 30, 256], [*text.encode(), 256]])
    with pytest.warns(Notice, match="1 of 2 documents are also in"):
        assert letters(*data, valid_paths=(held,)) == ("a", "b")


def test_documents_that_only_look_alike_stay(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"text": "ab" + "a" * 30}])
    write_lines(tmp_path / "b.jsonl", [{"text": "a" * 32}])
    assert letters("a.jsonl", valid_paths=("b.jsonl",)) == ("ab", "a")


def test_data_that_is_all_validation_is_refused(tmp_path):
    write_pair(tmp_path / "a", [range(30)])
    for suffix in (".bin", ".idx"):
        shutil.copy(f"a{suffix}", f"b{suffix}")
    with pytest.raises(InputError, match="all of a is validation data too"):
        load("a", valid_paths=("b",))


def test_huge_token_files_are_compared_by_their_indexes(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmodel.data.overlap.MAX_COMPARED", 7)
    documents = [[n] * (3 + n % 4) for n in range(60)]
    write_pair(tmp_path / "all", documents)
    write_pair(tmp_path / "tail", documents[40:])
    write_pair(tmp_path / "other", [[99] * len(document) for document in documents[40:]])
    assert load("all", valid_paths=("other",), valid=1).valid
    for train, valid in (("all", "tail"), ("tail", "all")):
        with pytest.raises(InputError, match="share documents"):
            load(train, valid_paths=(valid,))


def test_a_file_that_is_named_twice_is_on_one_side_of_the_split(tmp_path):
    write(tmp_path, {"corp/a.txt": "a" * 90 + "z" * 9})
    assert letters("corp", "corp/a.txt", split=(9, 1, 0)) == ("a", "z")


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "valid.jsonl", "test.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/validation-0.jsonl", "data/test-0.jsonl"),
        ("train/test_cases.jsonl", "dev/0.jsonl", "test/0.jsonl"),
        ("shard0.jsonl", "valid.jsonl", "test.jsonl"),
        (
            "training_data/train/0.jsonl",
            "training_data/valid/0.jsonl",
            "training_data/test/0.jsonl",
        ),
        ("train_data.jsonl", "val_set.jsonl", "my_test.jsonl"),
        ("corpus.jsonl", "corpus_dev.jsonl", "corpus_test.jsonl"),
        ("corpus.jsonl", "more/Val.jsonl", "test.jsonl"),
        ("train.en", "dev.en", "test.en"),
        ("wiki.train", "wiki.valid", "wiki.test"),
        ("train/a.py", "valid/a.py", "test/a.md"),
        ("corpus.txt", "Valid/0.txt", "test.txt"),
    ],
    ids=lambda names: names[1],
)
def test_a_folders_own_split_is_used(names, tmp_path):
    files = {
        name: line(letter) if name.endswith(".jsonl") else letter * 30
        for name, letter in zip(names, "abc", strict=True)
    }
    write(tmp_path / "set", files | {"README.md": "# x", "dataset_info.json": "{\n}"})
    write(tmp_path, {"d.txt": "d" * 30})
    assert letters("set") == ("a", "b")
    assert letters("set", valid_paths=("d.txt",)) == ("a", "d")
    assert letters(*sorted(glob.glob("set/*"))) == ("a", "b")
    if "train" in names[0]:
        assert letters("set", valid_paths=("set",)) == ("a", "b")


def test_a_test_set_is_not_read_and_code_is_no_split(tmp_path):
    write(tmp_path / "set", {"wiki.train.raw": "a" * 99, "wiki.test.raw": "c" * 99})
    assert letters("set") == ("a", "a")
    write(tmp_path / "code", {"README.md": "r" * 30, "test_x.py": "c" * 30, "train.py": "a" * 30})
    assert letters("code") == ("acr", "a")


@pytest.mark.parametrize(
    "names",
    [
        "marathon-training.txt blood-test.txt dev/notes.txt",
        "requirements.in requirements-dev.in model.py test_model.py validation/rules.py",
        "a.py b.py c.py d.py configs/train.yaml configs/eval.yaml",
        "README.md valid.txt test.txt",
        "a.txt old/run.json old/b.txt",
    ],
)
def test_a_telling_word_alone_keeps_nothing_out(names, tmp_path):
    files = {name: "{}" if name.endswith(".json") else "x" for name in names.split()}
    write(tmp_path / "notes", files)
    assert len(list_files(["notes"]).files) == len(files)


def test_a_weight_trains_on_a_file_whatever_its_name(tmp_path):
    write(tmp_path, {"train.jsonl": line("a"), "valid.jsonl": line("b")})
    assert letters("1", "train.jsonl", "1", "valid.jsonl")[0] == "ab"


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        (
            {"README.md": "# x", "load.py": "x", "d/0.parquet": b"PAR1\0"},
            ".",
            "0.parquet cannot be read as Parquet",
        ),
        ({"README.md": "# x", "a.jsonl.zst": b"(\xb5/\xfd\0"}, ".", "zst is a damaged Zst"),
        ({"README.md": "# x", "a.jsonl.xz": b"\xfd7zXZ\0"}, ".", "xz is packed.*unpack it"),
        ({"README_zh.md": "# x", "eval.yaml": "a", "0.csv": "a,b\n" * 9}, ".", r"0.csv.*'a', 'b'"),
        ({"train.parquet": b"PAR1\0", "valid.jsonl": line("b")}, ".", "train.parquet cannot be"),
        ({"get.py": "x", "chats.json": '[\n{"a": "a"}\n]'}, ".", r"chats.json, line 2.*\['a'\]"),
        ({"README.md": "# x", "a.png": b"\x89PNG\0\0"}, ".", "holds no text files"),
        ({"a.csv": "prompt,completion\nq,a\n"}, "a.csv", "line 2: the model has no chat template"),
        ({"a.TSV.gz": gzip.compress(b"q\ta\n")}, ".", r"must name the columns.*\['q', 'a'\]"),
        ({"a.xlsx": b"PK\3\4\0"}, "a.xlsx", "is a spreadsheet; save it as CSV"),
        ({"a.txt": POINTER}, "a.txt", "a.txt is a Git LFS pointer.*git lfs pull"),
        ({"a.txt": "text", "b.parquet": POINTER}, ".", "b.parquet is a Git LFS pointer"),
        ({"a": '{"prompt": "q", "completion": "a"}\n'}, "a", "line 1.*--chat-template"),
        ({"a.txt": '{"conversations": [{"from": "gpt"}]}'}, ".", 'needs a "value"'),
        ({"run.json": "{}", "metrics.jsonl": "{}"}, ".", "is where a run"),
    ],
    ids=range(15),
)
def test_what_is_no_prose_is_refused(files, path, message, tmp_path):
    write(tmp_path, files)
    with pytest.raises(InputError, match=message):
        load(path)


def test_json_lines_are_known_by_their_content(tmp_path):
    write(tmp_path, {"a.txt": line("a") * 2, "b.txt": '{"text": ""}\nis what it said'})
    assert letters("a.txt") == ("a", "a")
    assert "{" in letters("b.txt")[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [("fixtures/train.csv", "b,c\n"), ("package.json", '{\n"b": 1}'), ("a.csv", "b,c\n" * 99)],
    ids=range(3),
)
def test_a_side_file_or_the_table_that_was_converted_is_skipped_aloud(name, content, tmp_path):
    write(tmp_path, {"a.py": "a" * 30, name: content})
    with pytest.warns(Notice, match=f"skipped 1 .*{name}"):
        assert letters(".") == ("a", "a")


def test_runs_and_the_cache_inside_the_data_are_not_data(tmp_path):
    write(tmp_path / "corp", {"a.txt": "a" * 30})
    before = load("corp", cache="corp/cache").fingerprint
    write(tmp_path / "corp", {"old/run.json": "{\n}", "old/metrics.jsonl": "{}"})
    write(tmp_path / "corp/model", dict.fromkeys(("config.json", "model.safetensors"), "{}"))
    assert load("corp", cache="corp/cache").fingerprint == before
    write(tmp_path / "corp", {"out/log.txt": "c"})
    options = {"validate": False, "cache_dir": "corp/cache"}
    config = DataConfig(paths=("corp",))
    opened = sources.open_data(config, Assets(), 260, exclude=["corp/out", "gs://b/c"], **options)
    assert (opened.fingerprint, opened.corrections) == (before, ())
    with pytest.raises(InputError, match="corp is where a run"):
        sources.open_data(config, Assets(), 260, exclude=["./corp"], **options)


def test_the_commands_own_log_is_not_data(tmp_path):
    write(tmp_path, {"a.txt": "a" * 30, "train.log": "step 1"})
    errors = os.dup(2)
    try:
        with open("train.log", "a") as log:
            os.dup2(log.fileno(), 2)
            assert [path.name for path in list_files(["."]).files] == ["a.txt"]
    finally:
        os.dup2(errors, 2)
        os.close(errors)


def test_tokenize_reads_neither_its_output_nor_a_test_set(tmp_path, capsys):
    write(tmp_path / "set", {"train.jsonl": line("a"), "test.jsonl": line("c")})
    for _ in range(2):
        assert main(["tokenize", "set", "--out", "set/tokens", "--overwrite"]) == 0
        assert "1 documents" in capsys.readouterr().out
