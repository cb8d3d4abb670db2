"""Tables, JSON arrays and packed files as people save them, and data sets' folders."""

import codecs
import gzip
import json
import tracemalloc

import pyarrow
import pytest
import zstandard
from pyarrow import parquet

from jaxmodel.data.documents import read_documents
from jaxmodel.data.listing import list_files
from jaxmodel.data.readers import json_values
from jaxmodel.support.errors import InputError, Notice
from tests.data.helpers import write_lines, write_table

PAIRS = [["naïve, 🙂", 'two\n"lines"'], ["NA", "007"]]
CSV = 'prompt,completion\n"naïve, 🙂","two\n""lines"""\nNA,007\n'
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
SEMICOLONS = 'prompt;completion\nnaïve, 🙂;"two\n""lines"""\nNA;007\n'
SAVED = {
    "excel.csv": codecs.BOM_UTF8 + CSV.replace("\n", "\r\n").encode(),
    "semicolons.csv": SEMICOLONS.encode(),
    "hint.csv": f"sep=;\n{SEMICOLONS}".encode(),
    "unicode text.tsv": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "typed.csv": CSV.replace("prompt,completion", "\nPrompt, Completion ").encode() + b",\n\n",
    "spaced.csv": 'prompt, completion\n"naïve, 🙂", "two\n""lines"""\nNA, 007'.encode(),
    "pandas.csv": ',prompt,completion\n0,"naïve, 🙂","two\n""lines"""\n1,NA,007'.encode(),
    "joined.csv": CSV.replace("NA,", "\ufeffprompt,completion\nNA,").encode(),
    "a.csv.gz": gzip.compress(CSV.encode()),
    "frames.jsonl.zst": zstandard.compress(LINES[:9]) + zstandard.compress(LINES[9:]),
    "pzstd.jsonl.zst": b"\x50\x2a\x4d\x18\4\0\0\0size" + zstandard.compress(LINES),
    "windows.json": json.dumps(RECORDS, indent=2).replace("\n", "\r\n").encode("utf-16"),
    "jq.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
}


def pairs(path):
    return [[m["content"] for m in chat.content.messages] for chat in read_documents(path)]


@pytest.mark.filterwarnings("error::jaxmodel.support.errors.Notice")
@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_reads_the_same(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert pairs(tmp_path / name) == PAIRS


def test_a_single_column_may_leave_its_commas_unquoted(tmp_path):
    (tmp_path / "a.csv").write_text('text\n a, b\n"c; d"\n')
    assert [document.content for document in read_documents(tmp_path / "a.csv")] == [
        " a, b",
        "c; d",
    ]


def test_lists_as_pandas_writes_them(tmp_path):
    talk = [{"role": "user", "content": "it's"}, {"role": "assistant", "content": "a", "x": None}]
    (tmp_path / "a.csv").write_text('messages\n"' + repr(talk).replace('"', '""') + '"\n')
    assert pairs(tmp_path / "a.csv") == [["it's", "a"]]


def test_arrows_types_read_as_json_would(tmp_path):
    prompts = pyarrow.array([prompt.encode() for prompt, _ in PAIRS])
    completions = pyarrow.array([json.dumps(text) for _, text in PAIRS], pyarrow.json_())
    table = pyarrow.table({"prompt": prompts.dictionary_encode(), "completion": completions})
    parquet.write_table(table, tmp_path / "a.parquet.gzip", compression="gzip")
    assert pairs(tmp_path / "a.parquet.gzip") == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'id,text\n1,"a\nb"\n2,c, d\n', "line 4: has 3 cell.*quotes"),
        ("a.csv", b"id,text\n1,a\n2", "line 3: has 1 cell"),
        ("a.csv", b'text\na\n"b\nc\n', "line 3: a quote is out of place"),
        ("a.csv", b"text,Text\na,b\n", "two columns are named 'text'"),
        ("a.csv", b"My data\nid,text\n1,a\n", r"line 1 \(which must name the columns\).*'My data'"),
        ("a.csv", b"text\ncaf\xe9\n", "line 2: not valid UTF-8"),
        ("a.csv", b"messages\n[{a\n", 'line 2: "messages" is not JSON'),
        ("a.csv", b"prompt,completion\n[{'role': 'user'} {'role': 'user'}],a", "is not JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"text": 3}]', r"line 3 \(record 2\): .*a string"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: not JSON"),
        ("a.json", b'[{"text": "a"},\n', "line 2: not JSON"),
        ("a.json", b'[{"text": "a"}\n{"text": "b"}]', "line 2: not JSON"),
        ("a.json", b'{\n"text": {"0": "a"}}', "orient="),
        ("a.json", b'["a"]', "not a JSON object"),
        ("a.json", b"[" * 100_000, "not JSON"),
        ("a.jsonl.zst", zstandard.compress(LINES * 9)[:-3], "damaged Zstandard"),
        ("a.parquet", b"PAR1\x15\4\0", "cannot be read as Parquet"),
        ("a.arrow", b"", "cannot be read as Arrow"),
    ],
    ids=range(18),
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        list(read_documents(tmp_path / name))


def test_an_array_may_be_cut_anywhere_between_reads(tmp_path, monkeypatch):
    records = [{"text": 'é"\\🙂' * n, "x": [None, True, -1.5e-9]} for n in (1, 9, 2)]
    text = json.dumps(records, indent=1)
    for cut in range(len(text)):
        monkeypatch.setattr(json_values, "text_chunks", lambda _, n=cut: iter([text[:n], text[n:]]))
        assert [found.record for found in json_values.read(tmp_path, ())] == records


@pytest.mark.parametrize("name", ["a.json", "a.csv", "a.parquet"])
def test_a_large_file_is_streamed(tmp_path, name):
    texts, path = ["x" * 4000] * 6000, tmp_path / name
    if name == "a.parquet":
        parquet.write_table(pyarrow.table({"text": texts}), path)
    else:
        as_json = json.dumps([{"text": text} for text in texts])
        path.write_text(as_json if name == "a.json" else "\n".join(["text", *texts]))
    tracemalloc.start()
    try:
        total = sum(len(document.content) for document in read_documents(path))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == 4000 * 6000
    assert peak < total / 4


def listed(folder, names):
    for name in names.split():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix in (".parquet", ".arrow"):
            write_table(path, [{"text": name}])
        else:
            path.write_text({".json": '{\n"a": 1}', ".csv": "text\na"}.get(path.suffix, "# x"))
    listing = list_files([str(folder)])
    parts = listing.files, listing.valid
    return [" ".join(str(path.relative_to(folder)) for path in part) for part in parts]


@pytest.mark.filterwarnings("ignore::jaxmodel.support.errors.Notice")
@pytest.mark.parametrize(
    ("train", "valid", "others"),
    [
        (
            "data/train-00000-of-00002-a09b.parquet data/train-00001-of-00002-ffe3.parquet",
            "data/validation-00000-of-00001-1c2d.parquet",
            "data/test-00000-of-00001-77be.parquet README.md .gitattributes load.py stats.json",
        ),
        (
            "train/data-00000-of-00001.arrow",
            "validation/data-00000-of-00001.arrow",
            "dataset_dict.json train/state.json train/dataset_info.json train/cache-1f.arrow "
            "test/data-00000-of-00001.arrow",
        ),
        ("train.parquet", "dev.csv", "train.csv test.csv"),
    ],
    ids=["hub", "save_to_disk", "copies"],
)
def test_a_data_sets_folder_is_read_by_its_splits(tmp_path, train, valid, others):
    assert listed(tmp_path, f"{train} {valid} {others}") == [train, valid]


def test_a_small_table_beside_text_is_read_only_when_named(tmp_path):
    text = write_lines(tmp_path / "a.jsonl", [{"text": "a" * 9000}])
    table = write_table(tmp_path / "b.parquet", [{"text": "b"}])
    with pytest.warns(Notice, match=r"b\.parquet; to read one, name it too"):
        assert list_files([str(tmp_path)]).files == [text]
    with pytest.warns(Notice):
        assert list_files([str(tmp_path), str(table)]).files == [text, table]
