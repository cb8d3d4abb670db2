"""Tokens from a tokenizer's settings, control tokens inside messages, and long texts."""

import json
import random

import pytest
import tokenizers
import transformers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors, trainers

from jaxmodel import InputError
from jaxmodel.formats.assets import write_assets
from jaxmodel.formats.stored import Assets
from jaxmodel.formats.tokenizer import Tokenizer, byte_assets

WORDS = "the user asks, and aaaaaaaa the\n\n    assistant answers 111111 <|x|> <| </s> é🙂 ===="
TRIPLES = tokenizers.Regex(r"\p{N}{1,3}| ?\p{L}+|\s*\n+|\s+(?!\S)|\s+| ?[^\s\p{L}\p{N}]+")
KINDS = ["byte level", "one word", "unigram", "word piece"]
TEMPLATE = (
    "{% if tools %}{{ tools | string }}{% endif %}{% for m in messages %}<|start|>{{ m.role }}: "
    "{{ m.content }}{% if m.thinking %}<think>{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
)


def trained(kind):
    options = {"vocab_size": 320, "special_tokens": ["<unk>", "</s>"], "show_progress": False}
    if kind == "byte level":
        library = tokenizers.Tokenizer(models.BPE())
        library.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(TRIPLES, "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        library.decoder = tokenizers.decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, **options)
    elif kind == "one word":  # As Llama 2's, which puts a space first and never splits.
        library = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        library.normalizer = normalizers.Sequence(steps)
        trainer = trainers.BpeTrainer(max_token_length=8, **options)
    elif kind == "unigram":
        library = tokenizers.Tokenizer(models.Unigram())
        library.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    else:
        library = tokenizers.Tokenizer(models.WordPiece(unk_token="<unk>"))
        library.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**options)
    library.train_from_iterator([WORDS], trainer)
    library.post_processor = processors.TemplateProcessing(
        single="<unk> <unk> $A </s>", special_tokens=[("<unk>", 0), ("</s>", 1)]
    )
    return library


def assets_of(library, **settings):
    files = {"tokenizer.json": library.to_str(), "tokenizer_config.json": json.dumps(settings)}
    return Assets(tuple((name, text.encode()) for name, text in files.items()))


def entry(content, **flags):
    return {"content": content, "normalized": False, "special": False, **flags}


@pytest.mark.parametrize(
    "files",
    [
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {
                    "258": entry("<b>", special=True, rstrip=True),
                    "257": entry("<a>"),
                    "256": entry("<|endoftext|>", special=True, lstrip=True),
                },
                "eos_token": "<b>",
            },
            "added_tokens.json": {"<c>": 259},
        },
        {"added_tokens.json": {"<b>": 258, "<a>": 257}},
        {"tokenizer_config.json": {"pad_token": "<a>", "eos_token": "<b>", "image_token": "<c>"}},
        {"tokenizer_config.json": {"additional_special_tokens": ["<b>", "<a>"]}},
        {"tokenizer_config.json": {"extra_special_tokens": {"box_token": "<c>"}}},
        {
            "special_tokens_map.json": {
                "eos_token": {"content": "<c>", "lstrip": True},
                "additional_special_tokens": ["<a>"],
            }
        },
    ],
    ids=range(6),
)
def test_tokens_in_the_settings_are_those_of_transformers(files, tmp_path):
    keys = {name: json.loads(data) for name, data in byte_assets().files}
    for name, changes in files.items():
        keys[name] = keys.get(name, {}) | changes
    assets = Assets(tuple((name, json.dumps(value).encode()) for name, value in keys.items()))
    write_assets(assets, tmp_path)
    theirs, ours = transformers.AutoTokenizer.from_pretrained(tmp_path), Tokenizer(assets)
    text = "x <a> y <b> z <c> <|endoftext|>"
    ids = theirs.encode(text)
    assert max(ids) > 256
    assert ours.encode(text) == ids
    assert (ours.vocab_size, ours.eos_id) == (len(theirs), theirs.eos_token_id)
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)


def test_a_listed_token_needs_an_id():
    assets = assets_of(trained("byte level"), added_tokens_decoder={"first": entry("<a>")})
    with pytest.raises(InputError, match=r"tokenizer_config\.json lists an added token"):
        Tokenizer(assets)


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("kind", ["byte level", "unigram"])
def test_a_control_token_in_a_message_is_text(kind, normalized):
    library = trained(kind)
    library.add_tokens([AddedToken("<|start|>", normalized=normalized), "<think>", "<word>"])
    tokenizer = Tokenizer(assets_of(library, chat_template=TEMPLATE, eos_token="</s>"))
    typed = "a </s><|start|><think><word>"
    messages = [{"role": role, "content": typed} for role in ("user", "assistant", "tool")]
    ids = tokenizer.encode_chat(messages, tools=[{"</s>": "<|start|>"}])
    added = {i: token.content for i, token in library.get_added_tokens_decoder().items() if i}
    assert "".join(added.get(i, "") for i in ids) == (
        "<|start|><word></s><|start|><think><word></s><|start|><word></s><|start|>"
    )
    if kind == "byte level":
        rendered = tokenizer.render_chat(
            messages, generation_prompt=True, tools=[{"</s>": "<|start|>"}]
        )
        assert tokenizer.decode(ids, special=True) == rendered


def test_typed_control_tokens_merge_with_their_neighbours_as_text_does():
    library = trained("byte level")
    tokenizer = Tokenizer(assets_of(library, chat_template="{{ messages[0].content }}"))
    library.encode_special_tokens = True
    expected = library.encode(WORDS, add_special_tokens=False).ids
    assert tokenizer.encode_chat([{"role": "user", "content": WORDS}]) == expected


def test_tools_choose_the_template_and_messages_reach_it_as_in_transformers(tmp_path):
    dump = "{{ messages | tojson(sort_keys=True) }}"
    named = [{"name": "default", "template": dump}, {"name": "tool_use", "template": "{{ tools }}"}]
    assets = assets_of(trained("byte level"), chat_template=named)
    write_assets(assets, tmp_path)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    messages = [
        {"role": "assistant", "content": None, key: "a"} for key in ("thinking", "reasoning")
    ]
    for tools in (None, [{"name": "f"}]):
        rendered = Tokenizer(assets).render_chat(messages, generation_prompt=False, tools=tools)
        assert rendered == theirs.apply_chat_template(messages, tools=tools, tokenize=False)


@pytest.mark.parametrize("kind", KINDS)
def test_windows_give_the_ids_of_the_whole_text(kind, monkeypatch):
    for module in ("long_text", "encoder"):
        monkeypatch.setattr(f"jaxmodel.formats.{module}.WINDOW", 1500)
    monkeypatch.setattr("jaxmodel.formats.long_text._OVERLAP", 400)
    library, choice = trained(kind), random.Random(0).choice
    runs = "".join(
        choice([*WORDS.split(" "), " ", "\n"]) * choice([1, 2, 9, 700]) for _ in range(60)
    )
    texts = [WORDS * 99, "", "a" * 7001, "x" + "1" * 7001, "x\n" + " " * 5000 + "\n" + WORDS, runs]
    expected = [library.encode(text).ids for text in texts]
    assert Tokenizer(assets_of(library)).encode_batch(texts) == expected


@pytest.mark.parametrize("unit", [WORDS, "a", "1"], ids=["words", "letter", "digit"])
def test_the_library_is_never_given_a_long_text_whole(unit, monkeypatch):
    """Its memory is some 150 bytes for each character that it is given."""
    sizes, encode = [], tokenizers.Tokenizer.encode_batch_fast

    def measuring(self, texts, **options):
        sizes.append(sum(map(len, texts)))
        return encode(self, texts, **options)

    monkeypatch.setattr(tokenizers.Tokenizer, "encode_batch_fast", measuring)
    Tokenizer(assets_of(trained("byte level"))).encode(unit * (600_000 // len(unit)))
    assert max(sizes) < 300_000
