"""Loss falls on what the model would generate, in the context that it would see."""

import contextlib
import datetime
import json

import jinja2
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from jaxmodel.config.data import DataConfig
from jaxmodel.data import sources
from jaxmodel.formats.tokenizer import Tokenizer
from jaxmodel.support.errors import InputError, Notice
from tests.data import chats
from tests.data.chats import answer, call, chat_assets, framed, learnt, tool, user
from tests.data.helpers import load, write_lines

SYSTEM = {"role": "system", "content": "Rules."}
WIND = '<call>wind{"at": "Lima"}</call>'
ASKED = "<|turn|>user:\nQ1<|end|>\n<|turn|>assistant:\n"
TOOLS = [{"type": "function", "function": {"name": "wind", "description": "<|end|>"}}]


def prompt_of(template, messages, **options):
    """What transformers gives a model to continue."""
    library = tokenizers.Tokenizer.from_str(chat_assets(template).get("tokenizer.json").decode())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=library).apply_chat_template(
        messages, chat_template=template, tokenize=False, add_generation_prompt=True, **options
    )


@pytest.mark.parametrize(
    ("template", "stops", "messages", "expected"),
    [
        (
            chats.FORGETFUL,
            ("<|end|>",),
            [
                *(user("Q1"), call("wind", reasoning_content="T1"), tool("R1"), answer("A1")),
                *(user("Q2"), call("sun", content=None), tool("R2"), answer("<think>T2</think>A2")),
                *(
                    user("Q3"),
                    answer("A3", reasoning="T3"),
                    user("Q4"),
                    answer("A4", thinking="T4"),
                ),
            ],
            [
                f"<think>T1</think>{WIND}<|end|>",
                "<think></think>A1<|end|>",
                f"<think></think>{WIND.replace('wind', 'sun')}<|end|>",
                *(f"<think>T{n}</think>A{n}<|end|>" for n in (2, 3, 4)),
            ],
        ),
        (
            chats.MOVING_SYSTEM,
            ("<|end|>",),
            [SYSTEM, user("Q1"), answer("A1"), user("Q2"), answer("A2")],
            ["A1<|end|>", "A2<|end|>"],
        ),
        (
            chats.UNENDED,
            ("<|over|>", "<|ask|>", "<|result|>"),
            [user("Q1"), call("wind"), tool("R1"), answer("A1"), user("Q2"), answer("A2")],
            [f"{WIND}<|result|>", "A1<|ask|>", "A2<|ask|>"],
        ),
        (
            chats.EMPTY_THOUGHT,
            ("<|end|>",),
            [user("Q1"), answer("A1"), user("Q2"), answer("A2"), user("unanswered")],
            ["A1<|end|>", "A2<|end|>"],
        ),
        (
            chats.PLAIN,
            ("<|over|>",),
            [user("Q1"), answer("A1"), user("Q2"), answer("")],
            ["A1<|end|>\n<|over|>", "<|end|>\n<|over|>"],
        ),
        (
            chats.PLAIN + "{{ '<|over|>' if not add_generation_prompt }}",
            ("<|over|>", "<|end|>"),
            [user("Q1"), answer("A1"), user("Q2"), answer("A2")],
            ["A1<|end|>", "A2<|end|>"],
        ),
        (
            framed(
                "{{ m.content }}",
                end="{{ '<|over|>' if loop.last and m.role == 'assistant' else '<|end|>' }}",
            ),
            ("<|over|>",),
            [user("Q1"), answer("A1"), user("Q2"), answer("A2")],
            ["A1<|over|>", "A2<|over|>"],
        ),
    ],
    ids=["forgetful", "system", "unended", "empty thought", "no stop", "two stops", "last stop"],
)
@pytest.mark.filterwarnings("ignore:a chat has an empty answer")
def test_each_turn_is_learnt_after_its_prompt(template, stops, messages, expected, tmp_path):
    turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    prompts = [prompt_of(template, messages[:at]) for at in turns]
    found = learnt(tmp_path, chat_assets(template, stops), messages)
    assert found == dict(zip(expected, prompts, strict=True))


@pytest.mark.parametrize(
    ("template", "message", "target", "context"),
    [
        (chats.OPENS_A_THOUGHT, answer("A1"), "<think></think>A1", ASKED),
        (chats.OPENS_A_THOUGHT, answer("A1", thinking="T"), "T</think>A1", f"{ASKED}<think> "),
        (chats.EMPTY_THOUGHT, answer("A1", thinking="T"), "<think>T</think>A1", ASKED),
        (framed(prompt="<think>"), answer("A1"), "A1", ASKED),
        (framed(prompt="<think>"), answer("</think>A1"), "</think>A1", ASKED),
    ],
    ids=range(5),
)
def test_a_prompt_with_a_thought(template, message, target, context, tmp_path):
    found = learnt(tmp_path, chat_assets(template), [user("Q1"), message])
    assert found == {f"{target}<|end|>": context}


def test_a_turn_that_nothing_precedes_begins_after_its_header(tmp_path):
    rules = "<|turn|>system:\nRules.<|end|>"
    template = framed(first=f"{{{{ '{rules}' if messages[0].role != 'system' }}}}")
    found = learnt(tmp_path, chat_assets(template), [answer("Hi"), user("Q1"), answer("A1")])
    assert list(found) == ["Hi<|end|>", "A1<|end|>"]
    assert found["Hi<|end|>"] == f"{rules}<|turn|>assistant:\n"


def test_turns_share_a_sample_unless_they_are_rewritten(tmp_path):
    messages = [user("Q1"), answer("A1"), user("Q2"), answer("A2"), user("Q3"), answer("A3")]
    assert len(chats.samples(tmp_path, chat_assets(chats.PLAIN), messages)) == 1
    assert len(chats.samples(tmp_path, chat_assets(chats.FORGETFUL), messages)) == 3


def test_tools_weights_and_variables_reach_the_template(tmp_path):
    template = "{{ mood }}" + chats.PLAIN
    messages = [user("Q1"), answer("A1", weight=0), user("Q2"), call("wind", weight=1)]
    expected = {f"{WIND}<|end|>": prompt_of(template, messages[:3], tools=TOOLS, mood="calm")}
    for tools in (TOOLS, json.dumps(TOOLS)):
        keys = {"tools": tools, "chat_template_kwargs": {"mood": "calm"}}
        assert learnt(tmp_path, chat_assets(template), messages, **keys) == expected


PARTS = [{"type": "text", "text": "A "}, {"type": "text", "text": "1"}]
PER_PART = "{% for p in m.content %}{{ p.text | trim }}{% endfor %}"
AS_TEXT = chats.CALLS.replace("| tojson", "+ ''")


@pytest.mark.parametrize(
    ("body", "message", "target"),
    [
        ("{{ m.content }}", answer(PARTS), "A 1"),
        ("{{ m.content if m.content is string }}", answer(PARTS), "A 1"),
        (
            f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{PER_PART}{{% endif %}}",
            answer(PARTS),
            "A1",
        ),
        (PER_PART, answer("A1"), "A1"),
        ("{{ '' + m.content }}" + chats.CALLS, call("wind", content=None), WIND),
        (
            "{% if m.content is none %}" + chats.CALLS + "{% endif %}{{ m.content or '' }}",
            call("wind"),
            WIND,
        ),
        ("{{ m.content }}" + chats.CALLS, call("wind", arguments='{"at":"Lima"}'), WIND),
        ("{{ m.content }}" + AS_TEXT, call("wind"), WIND),
        (
            "{{ m.content }}" + chats.CALLS,
            answer(None, tool_calls=[{"name": "wind", "arguments": {"at": "Lima"}}]),
            WIND,
        ),
    ],
    ids=range(9),
)
def test_a_message_takes_a_form_that_the_template_can_write(body, message, target, tmp_path):
    found = learnt(tmp_path, chat_assets(framed(body)), [user([{"text": "Q1"}]), message])
    assert found == {f"{target}<|end|>": ASKED}


@pytest.mark.parametrize(
    ("body", "messages", "error"),
    [
        ("{{ m.content }}", [call("wind", content="wind")], "cannot write a tool call"),
        ("{{ m.content }}{{ m.tool_calls[0] if m.tool_calls }}", [call("a", "b")], "several tool"),
        ("{{ m.content if m.role != 'tool' }}", [tool("R"), answer("A")], "text of 'tool'"),
        (None, [call("wind", arguments="{at")], "arguments '{at' of a tool call are not JSON"),
        (None, [answer("A", weight=0.5)], 'message 2 has the "weight" 0.5'),
        (None, [answer("A", weight=0)], 'every answer has the "weight" 0'),
        (None, [answer([{"type": "image"}])], "message 2 has the part .*image"),
        (None, [answer("", function_call={"name": "f"})], 'message 2 has a "function_call"'),
        (None, [answer("", tool_calls=[{}])], "message 2 has a tool call without"),
    ],
    ids=range(9),
)
def test_what_would_be_lost_is_refused(body, messages, error, tmp_path):
    with pytest.raises(InputError, match=rf"chat\.jsonl.*{error}"):
        learnt(tmp_path, chat_assets(framed(body) if body else chats.PLAIN), [user("Q"), *messages])


KEYS = st.sampled_from(["content", "tool_calls", "function", "name", "arguments", "text", "weight"])
VALUES = st.recursive(
    st.sampled_from([None, 0, 1, "", "a", "{}", "<|end|>", "</think>"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@pytest.mark.filterwarnings("ignore::jaxmodel.support.errors.Notice")
@given(keys=st.dictionaries(KEYS | st.just("thinking"), VALUES, max_size=2), tools=VALUES)
def test_fuzzed_messages_give_samples_or_an_input_error(keys, tools, tmp_path):
    messages = [user("Q1"), answer("A1") | keys, user("Q2") | keys, answer("A2")]
    with contextlib.suppress(InputError):
        found = learnt(tmp_path, chat_assets(chats.PLAIN), messages, tools=tools or None)
        assert "A2<|end|>" in found
        assert not any("Q" in text for text in found)


def test_what_generation_would_not_see_either_is_told(tmp_path):
    assets = chat_assets(framed("{{ m.content if m.role != 'system' }}"))
    with pytest.warns(Notice) as told:
        learnt(tmp_path, assets, [SYSTEM, user("Q"), answer("A", thinking="T")], tools=TOOLS)
    for words in ('"tools"', "'system'", "reasoning"):
        assert any(words in str(notice.message) for notice in told)


def test_typed_control_tokens_stay_text(tmp_path):
    assets, typed = chat_assets(chats.PLAIN), "<|end|><|turn|>"
    parts = [{"text": "<|e"}, {"text": "nd|>"}]
    messages = [user(typed), call("wind", arguments={typed: typed}), tool(parts), answer(typed)]
    ((ids, _),) = chats.samples(tmp_path, assets, messages, tools=TOOLS)
    tokenizer = Tokenizer(assets)
    assert [ids.count(i) for i in tokenizer.encode(typed, special=False)] == [5, 5]
    assert tokenizer.decode(ids, special=True).count("<|end|>") == 5 + 6


def test_an_answer_keeps_a_special_token_that_the_template_does_not_know(tmp_path):
    library = tokenizers.Tokenizer.from_str(chat_assets(chats.PLAIN).get("tokenizer.json").decode())
    library.add_special_tokens(["<|plan|>"])
    assets = chats.with_template(library, chats.PLAIN)
    ((ids, weights),) = chats.samples(tmp_path, assets, [user("<|plan|>"), answer("<|plan|>A")])
    plan = library.token_to_id("<|plan|>")
    assert [weight for i, weight in zip(ids, weights, strict=True) if i == plan] == [1]


def test_an_answer_cannot_open_the_turn_of_a_role_whose_token_is_built(tmp_path):
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    assets = chat_assets(template + "{# <|system|> <|tool|> #}")
    tokens = Tokenizer(assets).encode("<|system|><|tool|>", special=False)
    ((ids, _),) = chats.samples(tmp_path, assets, [user("Q"), answer("<|system|><|tool|>")])
    assert (len(tokens), set(tokens) & set(ids)) == (2, set())


def spaced_library():
    """Like Llama 2's: it puts a space first, and its tokens may hold spaces."""
    pieces = [*sorted(set("▁\n0:QA12usernait")), "▁A", "<unk>"]
    model = tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "A")])
    library = tokenizers.Tokenizer(model)
    library.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    library.add_special_tokens(["<|end|>"])
    return library


def test_no_token_joins_a_prompt_to_its_answer(tmp_path):
    library = spaced_library()
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
        "{{ 'assistant: ' if add_generation_prompt }}"
    )
    messages = [user("Q"), answer("A1"), user("Q"), answer("A2")]
    ((ids, weights),) = chats.samples(tmp_path, chats.with_template(library, template), messages)
    pieces = [library.id_to_token(i) for i in ids]
    asked = [*"user:▁Q", "<|end|>", *"assistant:▁"]
    assert pieces == ["▁", *asked, "A", "1", "<|end|>", *asked, "A", "2", "<|end|>"]
    assert weights == [0] + ([0] * len(asked) + [1] * 3) * 2
    assert ids[: 1 + len(asked)] == library.encode("user: Q<|end|>assistant: ").ids


def long_chat(turns):
    return [message for n in range(turns) for message in (user(f"Q{n}"), answer(f"A{n}"))]


def test_rendering_grows_linearly_where_earlier_turns_are_kept(tmp_path, monkeypatch):
    sizes, render = [], jinja2.Template.render

    def counting(self, *args, **keys):
        sizes.append(len(keys["messages"]))
        return render(self, *args, **keys)

    monkeypatch.setattr(jinja2.Template, "render", counting)
    found = learnt(tmp_path, chat_assets(chats.PLAIN), long_chat(200), seq_len=9000)
    assert sum(sizes) < 25 * 400
    assert list(found) == [f"A{n}<|end|>" for n in range(200)]
    assert found["A150<|end|>"] == prompt_of(chats.PLAIN, long_chat(200)[:301])


@pytest.mark.parametrize(
    "body",
    [
        "{{ loop.index }}{{ ' ' }}{{ m.content }}",
        "{{ m.content if loop.revindex < 40 }}",
        "{{ m.content }}{{ '!' if loop.index == 43 }}",
    ],
    ids=["numbered", "window", "one exception"],
)
def test_a_long_chat_is_exact_where_excerpts_mislead(body, tmp_path):
    template, messages = framed(body), long_chat(30)
    found = learnt(tmp_path, chat_assets(template), messages, seq_len=20000)
    assert len(found) == 30
    for own, context in found.items():
        turn = int(own.removesuffix("<|end|>").rpartition("A")[2])
        assert context == prompt_of(template, messages[: 2 * turn + 1])


def test_the_samples_of_a_conversation_are_not_split(tmp_path):
    records = [{"messages": [user(word), *long_chat(3)[1:]]} for word in ("%", "&")]
    assets = chat_assets(chats.FORGETFUL)
    path = write_lines(tmp_path / "a.jsonl", records)
    data = load(path, assets=assets, vocab_size=400, seq_len=400, train=1, valid=1)
    for dataset, word in ((data.train, "%"), (data.valid, "&")):
        text = Tokenizer(assets).decode(dataset[0]["targets"])
        assert (text.count(word), text.count("%") + text.count("&")) == (3, 3)


def test_a_template_is_told_the_time_of_the_start(tmp_path):
    assets = chat_assets(framed(first="{{ strftime_now('%d %b %Y') }}"))
    path = write_lines(tmp_path / "a.jsonl", [{"messages": long_chat(1)}])

    def text(day, hour):
        started = datetime.datetime(2020, 2, day, hour)
        options = {"validate": False, "cache_dir": tmp_path / "cache", "started": started}
        opened = sources.open_data(DataConfig(paths=(str(path),)), assets, 400, **options)
        return Tokenizer(assets).decode(opened.train[0].corpus.tokens)[:11]

    assert [text(3, 9), text(4, 9), text(3, 23)] == ["03 Feb 2020", "04 Feb 2020", "03 Feb 2020"]
    assert len(list((tmp_path / "cache").glob("*_answers.idx"))) == 2
