"""Validation text is never trained on, and only data is read as data."""

import gzip
import shutil

import numpy as np
import pytest

from jaxmodel.cli.main import main
from jaxmodel.config.training import DataConfig
from jaxmodel.data import sources
from jaxmodel.errors import InputError, Notice
from jaxmodel.formats.stored import Assets
from tests.pipeline.helpers import load, rows, write_lines, write_pair

pytestmark = pytest.mark.filterwarnings("ignore::jaxmodel.errors.Notice")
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
    ],
    ids=range(4),
)
def test_a_folders_own_split_is_used(names, tmp_path):
    files = dict(zip(names, map(line, "abc"), strict=True))
    write(tmp_path / "set", files | {"README.md": "# x", "dataset_info.json": "{\n}"})
    write(tmp_path, {"d.txt": "d" * 30})
    assert letters("set") == ("a", "b")
    assert letters("set", valid_paths=("d.txt",)) == ("a", "d")
    if "train" in names[0]:
        assert letters("set", valid_paths=("set",)) == ("a", "b")


def test_a_test_set_is_not_read_and_code_is_no_split(tmp_path):
    write(tmp_path / "set", {"wiki.train.raw": "a" * 99, "wiki.test.raw": "c" * 99})
    assert letters("set") == ("a", "a")
    write(tmp_path / "code", {"README.md": "r" * 30, "test_x.py": "c" * 30, "train.py": "a" * 30})
    assert letters("code") == ("acr", "a")


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        (
            {"README.md": "# x", "load.py": "x", "d/0.parquet": b"PAR1\0"},
            ".",
            "0.parquet is a Parq",
        ),
        ({"README.md": "# x", "a.jsonl.zst": b"(\xb5/\xfd\0"}, ".", "holds no text files"),
        ({"a.csv": "prompt,completion\nq,a\n"}, "a.csv", "a.csv is a CSV table"),
        ({"a.TSV.gz": gzip.compress(b"q\ta\n")}, ".", "is a TSV table"),
        ({"a.txt": POINTER}, "a.txt", "a.txt is a Git LFS pointer.*git lfs pull"),
        ({"a.txt": "text", "b.parquet": POINTER}, ".", "b.parquet is a Git LFS pointer"),
        ({"a": '{"prompt": "q", "completion": "a"}\n'}, "a", 'line 1.*write a chat as {"messages'),
        ({"a.txt": '{"conversations": [{"from": "gpt"}]}'}, ".", "write a chat as"),
        ({"run.json": '{"text": "x"}', "a.txt": "text"}, ".", "is where a run"),
    ],
    ids=range(9),
)
def test_what_is_no_prose_is_refused(files, path, message, tmp_path):
    write(tmp_path, files)
    with pytest.raises(InputError, match=message):
        load(path)


def test_json_lines_are_known_by_their_content(tmp_path):
    write(tmp_path, {"a.txt": line("a") * 2, "b.txt": '{"text": ""}\nis what it said'})
    assert letters("a.txt") == ("a", "a")
    assert "{" in letters("b.txt")[0]


def test_a_table_beside_text_is_skipped_aloud(tmp_path):
    write(tmp_path, {"a.txt": "a" * 30, "b.csv": "b,c\n"})
    with pytest.warns(Notice, match=r"skipped 1 .*b\.csv"):
        assert letters(".") == ("a", "a")


def test_runs_and_the_cache_inside_the_data_are_not_data(tmp_path):
    write(tmp_path / "corp", {"a.txt": "a" * 30})
    before = load("corp", cache="corp/cache").fingerprint
    write(tmp_path / "corp", {"old/run.json": "{\n}", "old/notes.txt": "b"})
    assert load("corp", cache="corp/cache").fingerprint == before
    write(tmp_path / "corp", {"out/log.txt": "c"})
    options = {"validate": False, "cache_dir": "corp/cache"}
    config = DataConfig(paths=("corp",))
    opened = sources.open_data(config, Assets(), 260, exclude=["corp/out", "gs://b/c"], **options)
    assert (opened.fingerprint, opened.corrections) == (before, ())
    with pytest.raises(InputError, match="corp is where a run"):
        sources.open_data(config, Assets(), 260, exclude=["./corp"], **options)


def test_tokenize_reads_neither_its_output_nor_a_test_set(tmp_path, capsys):
    write(tmp_path / "set", {"train.jsonl": line("a"), "test.jsonl": line("c")})
    for _ in range(2):
        assert main(["tokenize", "set", "--out", "set/tokens", "--overwrite"]) == 0
        assert "1 documents" in capsys.readouterr().out
