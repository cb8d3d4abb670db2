"""The same conversations give the same rows, in every layout and every file format."""

import csv
import json
import re

import pytest
import zstandard

from jaxmodel.data.documents import read_documents
from jaxmodel.support.errors import InputError, Notice
from tests.data.chats import PLAIN, answer, call, chat_assets, tool, user
from tests.data.helpers import column, load, write_lines, write_table

pytestmark = pytest.mark.filterwarnings("error::jaxmodel.support.errors.Notice")
SYSTEM = {"role": "system", "content": "be brief"}
TALKS = [
    ("be brief", "add\n2, 2", 'it is "4"'),
    (None, "naïve 🙂?", "one;\n\ntwo\t"),
    (None, "[1]", "null"),
]


def said(speaker, value, **keys):
    return {"from": speaker, "value": value, **keys}


def messages(system, question, reply):
    return [*[SYSTEM] * bool(system), user(question), answer(reply)]


def parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


LAYOUTS = {
    "messages": lambda *talk: {"messages": messages(*talk)},
    "system column": lambda s, q, a: {"messages": messages(None, q, a), "system": s},
    "parts": lambda *talk: {"messages": [*map(parts, messages(*talk))]},
    "conversation": lambda *talk: {"conversation": messages(*talk)},
    "sharegpt": lambda s, q, a: {
        "id": "x",
        "conversations": [said("human", q), said("gpt", a)],
        "system": s,
    },
    "alpaca": lambda s, q, a: {
        "instruction": q.partition("\n")[0],
        "input": q.partition("\n")[2],
        "output": a,
        "system": s,
    },
    "completion": lambda s, q, a: {"prompt": q, "completion": a, "system": s},
    "completion lists": lambda *talk: {
        "prompt": messages(*talk)[:-1],
        "completion": messages(*talk)[-1:],
    },
}


def write_csv(path, records):
    names = list(dict.fromkeys(name for record in records for name in record))
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, names, delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writeheader()
        for record in records:
            lists = {k: json.dumps(v) for k, v in record.items() if isinstance(v, list)}
            writer.writerow(record | lists)


FORMATS = {
    "a.jsonl": write_lines,
    "a.json": lambda path, records: path.write_text(json.dumps(records, indent=1)),
    "a.json.zst": lambda path, records: path.write_bytes(
        zstandard.compress(json.dumps(records).encode())
    ),
    "a.parquet": write_table,
    "a.arrow": write_table,
    "a.csv": write_csv,
    "a.tsv": write_csv,
}


def trained(path, records, **config):
    FORMATS[path.name](path, records)
    options = {"seq_len": 512, "vocab_size": 400, "train": 3, "split": (1, 0, 0)}
    data = load(path, assets=chat_assets(PLAIN), **options, **config)
    return data.fingerprint, [column(data.train, key) for key in ("tokens", "weights")]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_format_gives_the_same_rows(tmp_path, layout):
    expected = trained(tmp_path / "a.jsonl", [LAYOUTS["messages"](*talk) for talk in TALKS])
    for name in FORMATS:
        assert trained(tmp_path / name, [LAYOUTS[layout](*t) for t in TALKS]) == expected, name


def test_every_format_gives_the_same_text(tmp_path):
    records = [{"text": text, "url": "u"} for text in ("NA", "", ' "a",\nb ', "007")]
    for name, write in FORMATS.items():
        write(tmp_path / name, records)
        assert [d.content for d in read_documents(tmp_path / name)] == ["NA", ' "a",\nb ', "007"]


def test_a_tables_null_text_is_left_out_aloud(tmp_path):
    path = write_table(tmp_path / "a.parquet", [{"text": "a"}, {"text": None}])
    with pytest.warns(Notice, match="1 record.* no text .* row 2"):
        assert [document.content for document in read_documents(path)] == ["a"]


def test_tool_calls_are_the_same_in_every_layout_and_format(tmp_path):
    """Each call has other arguments, so Parquet adds nulls to them, and to the tools."""
    forms = {"objects": [], "text": [], "sharegpt": []}
    for name, key in (("weather", "city"), ("time", "zone")):
        schema = {"name": name, "parameters": {"properties": {key: {"type": "string"}}}}
        arguments, tools = {key: "Lima"}, [{"type": "function", "function": schema}]
        for form, value in (("objects", arguments), ("text", json.dumps(arguments))):
            asking = call(name, name, content="wait", arguments=value)
            talk = [user("q"), asking, tool("9"), answer("a")]
            forms[form].append({"messages": talk, "tools": tools})
        asking = said("function_call", json.dumps({"name": name, "arguments": arguments}))
        turns = [said("human", "q"), said("gpt", "wait"), asking, asking]
        turns += [said("observation", "9"), said("gpt", "a")]
        forms["sharegpt"].append({"conversations": turns, "tools": json.dumps([schema])})
    expected = trained(tmp_path / "a.jsonl", forms["objects"])
    for form, records in forms.items():
        for name in ("a.json", "a.parquet", "a.csv"):
            assert trained(tmp_path / name, records) == expected, (form, name)


def read(folder, *records, columns=()):
    path = write_lines(folder / "a.jsonl", records)
    return [document.content for document in read_documents(path, columns=columns)]


def test_which_earlier_answers_get_loss(tmp_path):
    talk = [user("a"), answer("b"), user("c"), answer("d")]
    turns = [said("human", "a", weight=0.0), said("gpt", "b", weight=0.0)]
    found = read(
        tmp_path,
        {"instruction": "c", "input": float("nan"), "output": "d", "history": [["a", "b"]]},
        {"prompt": talk[:3], "completion": talk[3:]},
        {"conversations": [*turns, said("human", "c"), said("gpt", "d", weight=None)]},
    )
    assert [chat.messages for chat in found] == [talk] * 3
    assert [chat.loss_indices for chat in found] == [[1, 3], [3], [3]]


@pytest.mark.parametrize("switch", ["train", "loss"])
def test_a_switch_takes_the_loss_off_an_answer(tmp_path, switch):
    talk = [user("a"), answer("b") | {switch: False}, user("c"), answer("d") | {switch: True}]
    turns = [said(m["role"], m["content"], **{switch: m.get(switch)}) for m in talk]
    found = read(tmp_path, {"messages": talk}, {"conversations": turns})
    assert [chat.loss_indices for chat in found] == [[3], [3]]


def test_an_empty_answer_is_named_if_it_gets_loss(tmp_path):
    read(tmp_path, {"messages": [user("a"), answer("") | {"weight": 0}, user("b"), answer("c")]})
    with pytest.warns(Notice, match="empty answer"):
        read(tmp_path, {"prompt": "a", "completion": ""})


TALK = [user("q"), answer("a")]


@pytest.mark.parametrize(
    "record",
    [
        {"question": "q", "answer": "a"},
        {"Question": "q", "Answer": "a"},
        {"instruction": "q", "context": "", "response": "a", "category": "c"},
        {"prompt": "q", "completion": "a", "instruction": "q", "output": "a"},
        {"prompt": "q", "chosen": "a", "rejected": "r"},
        {"prompt": TALK[:1], "chosen": TALK[1:], "rejected": [answer("r")]},
        {"prompt": "q", "chosen": TALK, "rejected": [user("q"), answer("r")]},
        {"instruction": "q", "input": "", "chosen": "a", "rejected": "r"},
        {"conversations": [said("human", "q")], "chosen": said("gpt", "a"), "rejected": {}},
    ],
    ids=range(9),
)
def test_an_unclear_layout_names_its_columns_and_a_fix_that_works(tmp_path, record):
    with pytest.raises(InputError, match=rf"line 1: .*{re.escape(str(list(record)))}") as caught:
        read(tmp_path, record)
    words = str(caught.value).rpartition("--columns ")[2].split()
    assert read(tmp_path, record, columns=words)[0].messages == TALK


@pytest.mark.parametrize(
    ("record", "before", "after"),
    [
        ({"text": "t", "instruction": "q", "output": "a"}, "t", TALK),
    ],
)
def test_text_and_messages_come_first_and_say_how_to_read_the_rest(tmp_path, record, before, after):
    with pytest.warns(Notice, match="--columns") as caught:
        first, _ = read(tmp_path, record, record)
    assert getattr(first, "messages", first) == before
    (note,) = caught
    words = str(note.message).rpartition("--columns ")[2].split()
    assert read(tmp_path, record, columns=words)[0].messages == after


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"instruction": "q", "output": "a", "context": "c", "id": 1}, r"without .*\['context'\]"),
        ({"messages": TALK, "images": ["a.png"], "source": "s"}, r"without .*\['images'\]"),
        ({"conversations": [said("human", "q")]}, "1 record.* no answer .* line 1"),
    ],
)
def test_what_is_left_out_is_named(tmp_path, record, message):
    with pytest.warns(Notice, match=message):
        read(tmp_path, record)


@pytest.mark.parametrize(
    ("record", "columns", "message"),
    [
        ({"conversations": [said("bot", "a")]}, (), "message 1 is \"from\" 'bot'"),
        ({"conversations": [said("function_call", "f(")]}, (), "must be JSON"),
        ({"messages": [{"role": "gpt", "content": "a"}]}, (), r"rename the roles \['gpt'\]"),
        ({"conversations": "hello"}, (), "must be a list of messages"),
        ({"conversations": [SYSTEM, *TALK], "system": "x"}, (), "two system prompts"),
        ({"instruction": "q", "output": 4}, (), '"output" must be a string, not 4'),
        ({"instruction": "q", "output": None}, (), '"output" is null'),
        ({"instruction": "q", "output": "a", "history": ["ab"]}, (), "pairs"),
        ({"prompt": TALK, "completion": TALK[:1]}, (), '"completion" has no message'),
        ({"prompt": "q", "completion": "a", "label": False}, (), "hold preferences"),
        ({"data": [{"text": "a"}]}, (), "records are in 'data'"),
        ({"body": "a"}, ["text=bdy"], r"has no \"bdy\", only \['body'\]"),
        ({"body": "a"}, ["txt=body"], "did you mean 'text'"),
        ({"body": "a"}, ["prompt=body"], "is not one layout"),
    ],
    ids=range(14),
)
def test_a_bad_record_is_named(tmp_path, record, columns, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, record, columns=columns)


def test_the_cache_tells_columns_apart(tmp_path):
    path = write_table(tmp_path / "a.parquet", [{"a": "one", "b": "two"}])
    found = [load(path, columns=(f"text={name}",), cache=tmp_path / "c") for name in "ab"]
    assert found[0].fingerprint != found[1].fingerprint
