"""A chat template from a file or from another model, and the stop token that it brings."""

import json

import pytest

from jaxmodel.formats.assets import write_assets
from jaxmodel.formats.retemplating import with_chat_template
from jaxmodel.formats.stored import Assets
from jaxmodel.formats.tokenizer import Tokenizer, byte_assets
from jaxmodel.support.errors import InputError, Notice
from tests.data.chats import UNENDED, answer, chat_assets, learnt, user
from tests.data.helpers import CHATML, bpe_assets, load, without, write_lines

TALK = [user("q"), answer("a"), user("r"), answer("b")]


def base(assets=None, **settings):
    """A model that ends its documents with `<s>`."""
    files = {
        "tokenizer.json": (assets or bpe_assets()).get("tokenizer.json"),
        "tokenizer_config.json": json.dumps({"eos_token": "<s>", **settings}).encode(),
    }
    return Assets(tuple(files.items()))


@pytest.fixture
def template(tmp_path):
    (tmp_path / "t.jinja").write_text(CHATML, encoding="utf-8-sig", newline="\r\n")
    return str(tmp_path / "t.jinja")


def test_a_base_model_learns_the_templates_stop_token_and_keeps_it(tmp_path, template):
    from transformers import AutoTokenizer, GenerationConfig

    path = write_lines(tmp_path / "a.jsonl", [{"messages": TALK}])
    options = {"seq_len": 99, "vocab_size": 300, "assets": base(chat_template="{{ messages }}")}
    assets = load(path, chat_template=template, **options).assets
    assert list(learnt(tmp_path, assets, TALK)) == ["a<|im_end|>", "b<|im_end|>"]
    assert (Tokenizer(assets).eos_id, Tokenizer(assets).stop_ids) == (0, (0, 2))
    assert with_chat_template(assets, template) == assets
    write_assets(assets, tmp_path)
    assert AutoTokenizer.from_pretrained(tmp_path).chat_template == CHATML
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == [0, 2]


def test_a_model_gives_its_template_and_its_stop_tokens(tmp_path):
    donor = chat_assets(UNENDED, stops=("<|ask|>", "<|result|>"))
    write_assets(donor, tmp_path)
    assets = with_chat_template(base(donor), str(tmp_path))
    assert Tokenizer(assets).stop_ids == (0, *Tokenizer(donor).stop_ids)
    assert list(learnt(tmp_path, assets, TALK)) == ["a<|ask|>", "b<|ask|>"]


def test_an_end_mark_that_is_no_token_is_followed_by_the_models_own(tmp_path, template):
    with pytest.warns(Notice, match=r"'<\|im_end\|>', which is no token.*eos_token"):
        assets = with_chat_template(byte_assets(), template)
    assert list(learnt(tmp_path, assets, TALK[:2])) == ["a<|im_end|>\n<|endoftext|>"]
    assert without(assets, "chat_template.jinja") == byte_assets()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        ("", "no readable chat"),
        ("chatml", "never uses"),
        ("{{ messages", "Jinja"),
    ],
)
def test_a_bad_template_is_named(tmp_path, monkeypatch, content, message):
    monkeypatch.chdir(tmp_path)
    name = "absent/t.jinja" if content is None else "t.jinja"
    (tmp_path / "t.jinja").write_text(content or "")
    with pytest.raises(InputError, match=f"--chat-template {name}: .*{message}"):
        with_chat_template(base(), name)
