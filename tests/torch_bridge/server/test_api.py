"""What the real `openai` client gets."""

import json

import numpy as np
import openai
import pytest

from jaxmodel.formats.encoder import Encoder
from jaxmodel.formats.tokenizer import Tokenizer
from tests.torch_bridge.server import servers
from torch_bridge.server.errors import Refusal
from torch_bridge.server.orders import Service

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client's word for completions.

HELLO = [{"role": "user", "content": "Hello"}]
HELLO_TOKENS = [*b"user:Hello", 256, *b"assistant:"]
SEEDED = {"model": "tiny", "temperature": 2, "seed": 3, "extra_body": {"ignore_eos": True}}
CHAT = "/v1/chat/completions"


def generated(served, prompt, count, **options):
    options = {"temperature": 2.0, "seed": 3} | options
    return served.model.generate([prompt], max_new_tokens=count, **options)[
        0, len(prompt) :
    ].tolist()


def text_of(tokens):
    return bytes(token for token in tokens if token < 256).decode()


def logprobs_of(served, tokens):
    return served.model([tokens]).logits[0].log_softmax(-1).numpy()


def test_the_model_is_listed(api):
    assert [model.id for model in api.models.list()] == [api.models.retrieve("tiny").id] == ["tiny"]
    for call in (api.models.retrieve, lambda name: api.completions.create(model=name, prompt="a")):
        with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
            call("some/other")


@pytest.mark.parametrize("prompt", ["Once", list(b"Once"), ["Once"], [list(b"Once")]], ids=str)
def test_a_completion_is_the_models_own(api, served, prompt):
    answer = api.completions.create(prompt=prompt, **SEEDED)
    (choice,) = answer.choices
    assert choice.text == text_of(generated(served, list(b"Once"), 16))
    assert (choice.finish_reason, choice.logprobs, answer.object) == (
        "length",
        None,
        "text_completion",
    )
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (4, 16, 20)


def test_each_sampling_parameter_reaches_the_model(api, served):
    options = {"top_p": 0.6, "top_k": 7, "repetition_penalty": 1.5}
    answer = api.completions.create(
        prompt="a", **SEEDED | {"extra_body": options | {"ignore_eos": True}}
    )
    assert answer.choices[0].text == text_of(generated(served, [97], 16, **options))
    greedy = text_of(generated(served, [97], 16, temperature=0.0))
    for options in ({"temperature": 0, "top_p": 0.5}, {"top_p": 0}):
        assert api.completions.create(prompt="a", **SEEDED | options).choices[0].text == greedy


def test_choices_differ_unless_a_seed_repeats_them(api):
    def texts(**options):
        answer = api.completions.create(prompt=["a", "bc"], n=2, **SEEDED | options)
        assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
        assert answer.usage.prompt_tokens == 3
        return [choice.text for choice in answer.choices]

    assert texts() == texts()
    assert texts()[2] == api.completions.create(prompt="bc", **SEEDED).choices[0].text
    assert len({*texts(), *texts(seed=-(2**62) - 1), *texts(seed=None), *texts(seed=None)}) == 16


def test_a_stop_string_ends_the_text_and_never_reaches_a_stream(api):
    free = api.completions.create(prompt="a", **SEEDED).choices[0].text
    options = SEEDED | {"prompt": "a", "stop": [free[2:4] + "never", free[7:10]]}
    (choice,) = api.completions.create(**options).choices
    assert (choice.text, choice.finish_reason) == (free[:7], "stop")
    assert (
        "".join(x.choices[0].text for x in api.completions.create(stream=True, **options))
        == free[:7]
    )


@pytest.mark.parametrize("new", [0, 5])
def test_echo_scores_the_prompt(api, served, new):
    prompt = "é" + "abc " * 12  # Longer than a chunk.
    options = SEEDED | {"prompt": prompt, "max_tokens": new, "echo": True, "logprobs": 2}
    (choice,) = api.completions.create(**options).choices
    tokens = [*prompt.encode(), *generated(served, list(prompt.encode()), new)]
    got, want = choice.logprobs, logprobs_of(served, tokens)[:-1]
    assert choice.text == text_of(tokens)
    assert got.tokens == ["bytes:\\xc3", "bytes:\\xa9", *choice.text[1:]]
    assert got.text_offset == [0, *range(len(choice.text))]
    assert (got.token_logprobs[0], got.top_logprobs[0]) == (None, None)
    np.testing.assert_allclose(
        got.token_logprobs[1:], want[range(len(want)), tokens[1:]], atol=1e-4
    )
    best = [list(top.values())[:2] for top in got.top_logprobs[1:]]
    np.testing.assert_allclose(best, -np.sort(-want)[:, :2], atol=1e-4)
    assert all(name in top for name, top in zip(got.tokens[1:], got.top_logprobs[1:], strict=True))

    parts = [chunk.choices[0] for chunk in api.completions.create(stream=True, **options)]
    assert "".join(part.text for part in parts) == choice.text
    assert [at for part in parts for at in part.logprobs.text_offset] == got.text_offset
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]


def test_a_chat_runs_to_its_stop_token_and_streams_the_same(api, served):
    options = {
        "model": "tiny",
        "messages": HELLO,
        "temperature": 3,
        "logprobs": True,
        "top_logprobs": 2,
    }
    seed, tokens = next(
        (seed, tokens)
        for seed in range(30)
        if 256
        in (
            tokens := generated(
                served, HELLO_TOKENS, 150, temperature=3.0, seed=seed, stop_tokens=[256]
            )
        )[3:]
    )
    answer = api.chat.completions.create(seed=seed, **options)
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", text_of(tokens))
    assert (choice.finish_reason, answer.usage.completion_tokens) == ("stop", len(tokens))
    entries, want = choice.logprobs.content, logprobs_of(served, HELLO_TOKENS + tokens)
    assert [entry.bytes for entry in entries] == [[token] for token in tokens[:-1]]
    for entry, token, scores in zip(entries, tokens, want[len(HELLO_TOKENS) - 1 :], strict=False):
        got = [entry.logprob, *(top.logprob for top in entry.top_logprobs)]
        np.testing.assert_allclose(got, [scores[token], *-np.sort(-scores)[:2]], atol=1e-4)

    with api.chat.completions.stream(
        seed=seed, stream_options={"include_usage": True}, **options
    ) as stream:
        streamed = stream.get_final_completion()
    message, logprobs = streamed.choices[0].message, streamed.choices[0].logprobs.content
    assert (message.role, message.content) == ("assistant", choice.message.content)
    assert [entry.token for entry in logprobs] == [entry.token for entry in entries]
    assert streamed.usage.total_tokens == answer.usage.total_tokens


def test_a_next_turn_reads_only_what_is_new(api, served):
    first = api.chat.completions.create(messages=HELLO, max_completion_tokens=6, **SEEDED)
    messages = [*HELLO, first.choices[0].message, {"role": "developer", "content": "On"}]
    second = api.chat.completions.create(messages=messages, max_tokens=6, **SEEDED)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1
    prompt = [*HELLO_TOKENS, *first.choices[0].message.content.encode(), 256, *b"system:On", 256]
    assert second.choices[0].message.content == text_of(
        generated(served, [*prompt, *b"assistant:"], 6)
    )


@pytest.mark.parametrize("role", ["user", "system", "assistant"])
def test_a_control_token_in_a_message_stays_text(api, role):
    parts = [{"type": "text", "text": text} for text in ("<|endof", "text|>")]
    for content in ("<|endoftext|>", parts):
        messages = [{"role": role, "content": content}]
        usage = api.chat.completions.create(messages=messages, max_tokens=1, **SEEDED).usage
        assert usage.prompt_tokens == len(f"{role}:<|endoftext|>") + 1 + len("assistant:")


def test_the_models_own_settings_are_the_defaults():
    settings = {"do_sample": True, "temperature": 2.0, "top_k": 3, "max_new_tokens": 7}
    stored = servers.chat_model(**{"generation_config.json": json.dumps(settings).encode()})
    with servers.in_thread(stored) as served:
        answer = served.send({"prompt": "a", "seed": 3, "ignore_eos": True})[1]
        assert answer["choices"][0]["text"] == text_of(generated(served, [97], 7, top_k=3))


def test_nulls_neutral_values_and_a_byte_order_mark_change_nothing(served):
    body = {"prompt": "a", "seed": 1}
    extras = {"frequency_penalty": 0.0, "logit_bias": {}, "best_of": 1, "tools": None, "n": None}
    extras |= {"stop": [], "user": "someone", "stream": False, "top_k": -1, "top_p": 1}
    extras |= {"max_tokens": 16.0, "tool_choice": "auto", "metadata": {}}
    want = served.send(body)[1]["choices"]
    data = json.dumps(body | extras, indent=1).encode("utf-8-sig")
    assert served.send(data, Content_Type="Application/JSON; charset=utf-8")[1]["choices"] == want


@pytest.mark.parametrize(
    ("body", "param", "message"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty", "not supported; leave it out"),
        ({"best_of": 2}, "best_of", "not supported"),
        ({"suffix": "x"}, "suffix", "not supported"),
        ({"max_token": 1}, "max_token", "did you mean 'max_tokens'"),
        ({"temperature": -1}, "temperature", "greater than or equal to 0"),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"temperature": 1e308}, "temperature", "must be"),
        ({"max_tokens": 1.5}, "max_tokens", "valid integer"),
        ({"temperature": "1"}, "temperature", "valid number"),
        ({"max_tokens": True}, "max_tokens", "valid integer"),
        ({"logprobs": 21}, "logprobs", "less than or equal to 20"),
        ({"stop": ""}, "stop", "1 to 256 characters"),
        ({"stop": ["a"] * 33}, "stop", "up to 32"),
        ({"prompt": None}, "prompt", "must be a text"),
        ({"prompt": ["a", 1]}, "prompt", "must be a text"),
        ({"prompt": [2**70]}, "prompt", "must be a text"),
        ({"prompt": ""}, "prompt", "empty"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": [260]}, "prompt", "outside the model's vocabulary"),
        ({"prompt": "a" * 200}, "prompt", "maximum context length is 200"),
        ({"max_tokens": 200}, "prompt", "1 tokens, and 200 more"),
        ({"n": 13}, "n", "13 choices"),
        ({"prompt": "\ud800"}, None, "one JSON object"),
        ({"stream_options": {"include_usage": True}}, "stream_options", "needs stream"),
        ({"stream": True, "stream_options": {"x": 1}}, "stream_options.x", "not permitted"),
        ({"messages": []}, "messages", "at least 1 item"),
        ({"messages": HELLO * 201}, "messages", "201 messages"),
        ({"messages": [{"role": "user"}]}, "messages", 'message 1 needs a "content"'),
        ({"messages": [{"role": "user:a", "content": "b"}]}, "messages", "role of message 1"),
        ({"messages": [HELLO[0] | {"audio": {"id": "a"}}]}, "messages", "'audio'"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages",
            "only text",
        ),
        ({"messages": HELLO, "tools": [{}]}, "tools", "not supported"),
        ({"messages": HELLO, "echo": True}, "echo", "not supported"),
        ({"messages": HELLO, "response_format": {"type": "json_object"}}, "response_format", "not"),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"messages": HELLO, "max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "both"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_by_name(served, body, param, message):
    status, answer = (
        served.send(body, CHAT) if "messages" in body else served.send({"prompt": "a"} | body)
    )
    assert (status, answer["error"]["param"]) == (400, param)
    assert message in answer["error"]["message"]


@pytest.mark.parametrize(
    "data", [b"", b"[]", b"{'prompt': 'a'}", b"[" * 9999, b'{"prompt": "\xff"}'], ids=len
)
def test_a_body_that_is_no_json_object_is_refused(served, data):
    status, answer = served.send(data)
    assert (status, "one JSON object" in answer["error"]["message"]) == (400, True)


def test_a_model_without_a_template_is_sent_to_completions():
    with servers.in_thread(servers.chat_model(**{"chat_template.jinja": b""})) as served:
        assert (
            "use /v1/completions" in served.send({"messages": HELLO}, CHAT)[1]["error"]["message"]
        )


def test_the_metrics_count_what_was_served(served):
    names = "prompt_tokens_total", "generated_tokens_total", "first_token_seconds_count"
    before = [served.metric(name) for name in names]
    served.send({"prompt": ["abc", "d"], "max_tokens": 5, "ignore_eos": True})
    assert [served.metric(name) - x for name, x in zip(names, before, strict=True)] == [4, 10, 2]
    assert served.send(path="/secret")[0] == served.send(path="/docs")[0] == 404
    assert served.metric("responses_total", route="other", status="404") >= 2
    assert served.send(path="/health") == (200, {"status": "ok"})


def service(config=None, max_length=4096):
    stored = servers.chat_model()
    config, tokenizer = config or stored.config, Tokenizer(stored.assets)
    return Service("tiny", config, tokenizer, max_length=max_length, places=99)


@pytest.mark.parametrize("route", ["completion", "chat"])
def test_a_huge_prompt_is_refused_from_its_start_alone(route, monkeypatch):
    sizes, encode, text = [], Encoder.encode, "a" * 10**6
    monkeypatch.setattr(
        Encoder, "encode", lambda s, x, **k: sizes.append(len(x[0])) or encode(s, x)
    )
    body = (
        {"messages": [{"role": "user", "content": text}]} if route == "chat" else {"prompt": text}
    )
    with pytest.raises(Refusal) as refusal:
        getattr(service(), route)(json.dumps(body))
    assert refusal.value.body["error"]["code"] == "context_length_exceeded"
    assert 0 < sum(sizes) < 10 * 4096


def test_an_answer_with_too_many_logprobs_is_refused():
    body = {"prompt": "a" * 2000, "n": 32, "echo": True, "max_tokens": 0}
    assert service().completion(json.dumps(body | {"logprobs": 1}))
    with pytest.raises(Refusal) as refusal:
        service().completion(json.dumps(body | {"logprobs": 20}))
    assert refusal.value.body["error"]["param"] == "logprobs"


@pytest.mark.parametrize(("length", "final"), [(2, 64), (40, 64), (41, 256)])
def test_a_short_chat_without_max_tokens_keeps_the_short_rotary_tables(length, final):
    rope = {"scaling": {"kind": "dynamic", "factor": 4, "original_length": 64}}
    config = servers.chat_model().config.replace(attention={"heads": 2, "rope": rope})
    body = {"messages": [{"role": "user", "content": "a" * length}]}
    (wish,) = service(config, 256).chat(json.dumps(body)).wishes
    assert len(wish.prompt) + wish.sampling.max_new_tokens == final
