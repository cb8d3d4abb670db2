"""Tokenizers and chat templates."""

import json

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from jaxmodel import InputError
from jaxmodel.formats.assets import write_assets
from jaxmodel.formats.stored import Assets
from jaxmodel.formats.tokenizer import Tokenizer, byte_assets, load_assets

BYTES = Tokenizer(byte_assets())
MESSAGES = [{"role": "user", "content": "<é> {{ 1 + 1 }}"}, {"role": "assistant", "content": "ok"}]
TEMPLATE = """\
{% for message in messages %}
  {% if message.role == 'assistant' %}
    {% generation %}{{ message.content }}{{ eos_token }}{% endgeneration %}
    {% continue %}
  {% endif %}
{{ message | tojson }}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}"""


def with_files(**files):
    changed = {name.replace("__", "."): text.encode() for name, text in files.items()}
    return Assets(tuple((dict(byte_assets().files) | changed).items()))


@given(st.text())
def test_a_byte_is_its_own_token(text):
    assert BYTES.encode(text) == list(text.encode())
    assert BYTES.decode([*text.encode(), 256, 259]) == text


def test_special_tokens():
    assert (BYTES.vocab_size, BYTES.eos_id, BYTES.stop_ids) == (257, 256, (256,))
    more = Tokenizer(with_files(generation_config__json='\ufeff{"eos_token_id": [10, 256]}'))
    assert (more.eos_id, more.stop_ids) == (256, (256, 10))
    assert BYTES.decode([97, 256], special=True) == "a<|endoftext|>"


def test_truncation_saved_in_the_file_is_switched_off():
    keys = json.loads(byte_assets().get("tokenizer.json"))
    keys["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    assert len(Tokenizer(with_files(tokenizer__json=json.dumps(keys))).encode("hello")) == 5


@pytest.mark.parametrize("prompt", [True, False])
def test_a_chat_renders_as_in_transformers(prompt, tmp_path):
    write_assets(with_files(chat_template__jinja=TEMPLATE), tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        MESSAGES, tokenize=False, add_generation_prompt=prompt
    )
    assert "ok<|endoftext|>" in theirs
    assert (
        Tokenizer(load_assets(tmp_path)).render_chat(MESSAGES, generation_prompt=prompt) == theirs
    )


def test_a_template_in_the_tokenizers_config():
    named = [{"name": "tools", "template": "no"}, {"name": "default", "template": "yes"}]
    for template in ("yes", named):
        assets = with_files(tokenizer_config__json=json.dumps({"chat_template": template}))
        assert Tokenizer(assets).render_chat(MESSAGES, generation_prompt=True) == "yes"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "not valid Jinja"),
        ("", "no chat template"),
    ],
)
def test_a_template_stays_in_its_sandbox(template, message):
    tokenizer = Tokenizer(with_files(chat_template__jinja=template))
    with pytest.raises(InputError, match=message):
        tokenizer.render_chat(MESSAGES, generation_prompt=True)


def test_bad_files_and_text(tmp_path):
    for attempt, message in (
        (lambda: Tokenizer(Assets()), "no tokenizer.json"),
        (lambda: load_assets(tmp_path), "no tokenizer.json"),
        (lambda: Tokenizer(with_files(tokenizer__json="{")), "tokenizer.json is damaged"),
        (lambda: Tokenizer(with_files(tokenizer_config__json="[]")), "tokenizer_config.json"),
        (lambda: BYTES.encode("\udc80"), "not valid Unicode"),
    ):
        with pytest.raises(InputError, match=message):
            attempt()
