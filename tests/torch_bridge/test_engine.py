"""Whatever else the engine does meanwhile, a reply gets what a plain loop gives it alone."""

import dataclasses

import numpy as np
import pytest
import torch

from jaxmodel.formats.replies import Reply
from jaxmodel.formats.tokenizer import byte_assets
from jaxmodel.support.errors import InputError
from tests.helpers import random_stored
from tests.model.options import BRANCHES, model_of, model_of_kind
from tests.torch_bridge import gloo
from tests.torch_bridge.models import CONFIGS, build
from tests.torch_bridge.recording import replay_on_the_cpu
from torch_bridge import Engine, Model, prefill
from torch_bridge import step as step_module

MODELS = CONFIGS | {
    kind: model_of_kind(kind).replace(max_length=64, mtp=None, rope_length=40)
    for kind in BRANCHES
    if kind != "moe"  # Its capacities drop tokens in a pass without a cache.
}
SETTINGS = [
    {},
    {"temperature": 1.5},
    {"temperature": 3.0, "top_k": 5, "repetition_penalty": 1.4},
    {"temperature": 2.0, "top_p": 0.8, "logprobs": 3},
    {"repetition_penalty": 3.0, "logprobs": 0, "score_prompt": True},
    {"temperature": 2.0, "top_k": 9, "top_p": 0.7, "stop_tokens": (3, 4)},
]


def alone(model, reply):
    """The tokens and all log-probabilities, from full passes with no cache and float64 sampling."""
    sampling, tokens = reply.sampling, reply.prompt.tolist()
    for draw in Reply(model.config, reply.prompt, sampling).draws(len(reply.tokens)):
        scores = model([tokens]).logits[0, -1].double().numpy()
        seen, penalty = np.unique(tokens), sampling.repetition_penalty
        scores[seen] *= np.where(scores[seen] < 0, penalty, 1 / penalty)
        if not sampling.temperature:
            tokens.append(int(scores.argmax()))
            continue
        weights = np.exp((scores - scores.max()) / sampling.temperature)
        best = np.argsort(-weights)[: sampling.top_k]
        before = weights[best].cumsum() - weights[best]
        best = np.sort(best[before < (sampling.top_p or 2) * weights[best].sum()])
        tokens.append(int(best[np.argmax(weights[best].cumsum() > draw * weights[best].sum())]))
    return tokens, model([tokens]).logits[0].double().log_softmax(-1).numpy()


def check(model, reply):
    tokens, logprobs = alone(model, reply)
    assert reply.tokens == tokens[len(reply.prompt) :]
    stops = [token in reply.sampling.stop_tokens for token in reply.tokens]
    assert not any(stops[:-1])
    if reply.finish != "cancelled":
        assert reply.finish == ("stop" if any(stops) else "length")
        assert any(stops) or len(reply.tokens) == reply.sampling.max_new_tokens
    first = 1 if reply.score_prompt else len(reply.prompt)
    if reply.sampling.logprobs is not None and (reply.tokens or reply.finish != "cancelled"):
        scores = reply.prompt_logprobs + reply.logprobs
        for got, token, want in zip(scores, tokens[first:], logprobs[first - 1 : -1], strict=True):
            assert got.logprob == pytest.approx(want[token], abs=2e-4)
            assert list(got.top) == np.argsort(-want)[: reply.sampling.logprobs].tolist()
            assert list(got.top.values()) == pytest.approx(want[list(got.top)], abs=2e-4)


def traffic(model, count, seed=0, **options):
    """Replies that came at random times. Some are next turns, and some were cancelled."""
    random, replies = np.random.default_rng(seed), []
    engine = Engine(model, **{"slots": 5, "max_length": 40, "prefill_chunk": 8} | options)
    while len(replies) < count or engine.busy:
        is_rush = len(replies) // 10 % 2  # In a lull, states stay long enough to be used again.
        arrivals = random.choice([0, 0, 1, 3] if is_rush else [0] * 9 + [1])
        for _ in range(arrivals * (len(replies) < count)):
            prompt = random.integers(19, size=random.choice([1, 2, 3, 4, 9, 20])).tolist()
            turns = [[*x.prompt, *x.tokens] for x in replies if x.finish][-3:]
            if turns and random.random() < 0.6:
                turn = turns[random.integers(len(turns))]
                prompt = turn + prompt if len(turn + prompt) < 30 else prompt
            settings = SETTINGS[random.integers(len(SETTINGS))] | {"seed": len(replies)}
            replies.append(engine.submit(prompt, max_new_tokens=random.integers(9), **settings))
        if replies and random.random() < 0.1:
            engine.cancel(replies[-1 - random.integers(min(len(replies), 4))])
        engine.step()
    return replies


def finish(engine):
    while engine.busy:
        engine.step()


@pytest.mark.parametrize("name", MODELS)
def test_every_reply_is_what_it_would_be_alone(name):
    model = build(MODELS[name])
    replies = traffic(model, 40, seed=list(MODELS).index(name))
    for reply in replies:
        check(model, reply)
    assert sum(reply.reused > 0 for reply in replies) > 2


@pytest.mark.parametrize("slots", [1, 2, 3])
def test_a_few_slots_do_as_well(slots):
    model = build("hybrid")
    for reply in traffic(model, 60, seed=slots, slots=slots):
        check(model, reply)


@pytest.mark.parametrize(("name", "quantize"), [("attention", None), ("hybrid", "int8")])
def test_replayed_steps_do_as_well_and_need_few_graphs(name, quantize, monkeypatch):
    model = build(MODELS[name], quantize=quantize)
    with monkeypatch.context() as patch:
        graphs = replay_on_the_cpu(patch)
        patch.setattr(step_module, "SHORTEST_SPAN", 16)
        replies = traffic(model, 80, slots=8, prefill_chunk=16)
    for reply in replies:
        check(model, reply)
    assert 3 < len(graphs) < 25


def test_a_spare_row_of_a_replayed_step_never_overruns(monkeypatch):
    model = build("hybrid")
    replay_on_the_cpu(monkeypatch)
    engine, replies = Engine(model, slots=6, max_length=8), []
    for _ in range(40):
        while engine.running + engine.waiting < 5:
            replies.append(engine.submit([len(replies)], max_new_tokens=2 + len(replies) % 6))
        engine.step()
    finish(engine)
    monkeypatch.undo()
    for reply in replies:
        check(model, reply)


def test_ranks_that_make_the_same_calls_get_the_same_replies():
    config = CONFIGS["hybrid"].replace(vocab_size=40)
    model = build(config)
    first, second = gloo.on_ranks(2, lambda group: traffic(build(config, group=group), 15))
    for one, other in zip(first, second, strict=True):
        assert one.tokens == other.tokens
        check(model, one)


def test_a_long_prompt_stalls_neither_a_running_reply_nor_a_new_one(monkeypatch):
    model, sizes = build("hybrid"), []
    feed = model._feed
    monkeypatch.setattr(
        model, "_feed", lambda x, *a, **k: sizes.append(x.numel()) or feed(x, *a, **k)
    )
    engine = Engine(model, slots=4, max_length=300, prefill_chunk=10)
    running = engine.submit([1], max_new_tokens=200)
    long, second = (engine.submit([token] * 200, max_new_tokens=1) for token in (2, 3))
    short = engine.submit([4, 5], max_new_tokens=3)
    while not long.finish:
        engine.step()
    assert (short.finish, second.tokens) == ("length", [])
    assert len(running.tokens) == 20
    assert max(sizes) == 10


def test_a_long_prompt_that_waits_keeps_its_turn():
    engine = Engine(build("hybrid"), slots=2, max_length=60, prefill_chunk=4)
    _, second = (engine.submit([token] * 20, max_new_tokens=1) for token in (2, 3))
    later = [engine.submit([1], max_new_tokens=30) for _ in range(3)]
    while not second.finish:
        engine.step()
    assert not later[1].tokens


@pytest.mark.parametrize(
    ("change", "reused"),
    [
        (lambda turn: [*turn, 1, 2], 9),
        (lambda turn: turn, 9),
        (lambda turn: turn[:-1], 0),  # It leaves no token to read.
        (lambda turn: [*turn[:8], turn[8] ^ 1, 1, 2], 0),
        (lambda turn: [0, *turn[1:], 1], 0),
        (lambda turn: turn[:6], 0),
    ],
)
def test_a_state_is_used_again_only_for_an_exact_prefix(change, reused):
    model = build("hybrid")
    engine = Engine(model, slots=1)
    first = engine.submit([5, 6, 7, 8, 9, 10], max_new_tokens=4)
    finish(engine)
    second = engine.submit(change([*first.prompt, *first.tokens]), max_new_tokens=5, logprobs=1)
    finish(engine)
    assert second.reused == reused
    check(model, second)


def test_the_oldest_kept_state_goes_first():
    engine, turns = Engine(build("hybrid"), slots=3), []
    for token in range(4):
        reply = engine.submit([token] * 3, max_new_tokens=2)
        finish(engine)
        turns.append([*reply.prompt, *reply.tokens])
    replies = [engine.submit(turn, max_new_tokens=2) for turn in turns[::-1]]
    finish(engine)
    assert [reply.reused for reply in replies] == [4, 4, 4, 0]


@pytest.mark.parametrize(("new", "reused"), [(2, 5), (20, 0)])
def test_a_state_with_other_rotary_tables_is_not_used(new, reused):
    scaling = {"kind": "dynamic", "factor": 4, "original_length": 12}
    model = build(
        model_of([{"branches": [{"kind": "attention", "heads": 2, "rope": {"scaling": scaling}}]}])
    )
    engine = Engine(model, slots=2)
    first = engine.submit([1, 2, 3], max_new_tokens=3)
    finish(engine)
    turn = [*first.prompt, *first.tokens]
    second = engine.submit(turn, max_new_tokens=new, temperature=1.0)
    finish(engine)
    assert second.reused == reused
    assert (
        second.tokens == model.generate([turn], max_new_tokens=new, temperature=1.0)[0, 6:].tolist()
    )


def poisoned(config, token):
    """A model whose every state turns to NaN when it reads this token."""
    stored = random_stored(config.replace(tied_head=False))

    def read(name):
        weight = stored.read(name)
        if name == "embedding":
            weight[token] = np.nan
        return weight

    return Model.from_stored(dataclasses.replace(stored, read=read), device="cpu")


@pytest.mark.parametrize("graph", [False, True])
@pytest.mark.parametrize("name", ["hybrid", "attention"])
def test_nan_harms_neither_neighbours_nor_the_slots_next_users(name, graph, monkeypatch):
    model = poisoned(MODELS[name], token=0)
    if graph:
        replay_on_the_cpu(monkeypatch)
    replies = traffic(model, 70, slots=6, prefill_chunk=16)
    monkeypatch.undo()
    failed = [reply for reply in replies if reply.error]
    assert 5 < len(failed) < 45
    for reply in replies:
        if reply.error:
            assert "not finite" in str(reply.error)
            assert 0 in [*reply.prompt, *reply.tokens]
        elif 0 not in [*reply.prompt, *reply.tokens]:
            check(model, reply)


def test_a_slots_next_user_finds_it_all_zeros(monkeypatch):
    model, read, fresh = build(MODELS["attention"]), prefill.read, []

    def checked(decoder, slots, start, replies, chunk):
        for slot in range(start, start + len(replies)):
            if not slots.cache.host_length[slot]:
                fresh.append(not any(x.any() for x in slots.cache.tensors_of(slot, 99)))
        return read(decoder, slots, start, replies, chunk)

    monkeypatch.setattr(prefill, "read", checked)
    traffic(model, 60, prefill_chunk=24)
    assert len(fresh) > 30
    assert all(fresh)


def test_an_error_while_reading_ends_only_its_own_reply(monkeypatch):
    model = build("hybrid")
    feed = model._feed

    def failing(tokens, *args, **options):
        hidden = feed(tokens, *args, **options)
        if tokens.shape[1] > 1 and (tokens == 30).any():
            raise RuntimeError("out of memory")
        return hidden

    monkeypatch.setattr(model, "_feed", failing)
    engine = Engine(model, slots=4)
    options = {"max_new_tokens": 4, "logprobs": 1, "score_prompt": True}
    replies = [engine.submit(x, **options) for x in ([1, 2, 3], [4, 30], [5, 6], [7, 8, 9], [1])]
    finish(engine)
    assert (replies[1].finish, str(replies.pop(1).error)) == ("error", "out of memory")
    for reply in replies:
        check(model, reply)


def test_text_goes_in_and_comes_out_up_to_a_stop_string():
    stored = random_stored(CONFIGS["hybrid"].replace(vocab_size=128))
    engine = Engine(Model.from_stored(dataclasses.replace(stored, assets=byte_assets())))
    free = engine.submit("Once", temperature=9.0)
    finish(engine)
    assert free.text == bytes(free.tokens).decode()
    stopped = engine.submit("Once", temperature=9.0, stop_strings=[free.text[10:13]])
    finish(engine)
    assert (stopped.text, stopped.tokens, stopped.finish) == (
        free.text[:10],
        free.tokens[:13],
        "stop",
    )


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "prompt is empty"),
        ([[1]], {}, "one row of tokens"),
        ([37], {}, "outside the model's vocabulary"),
        ([1] * 9, {"max_new_tokens": 2}, "do not fit in 10"),
        ([1], {"max_tokens": 2}, "did you mean 'max_new_tokens'"),
        ([1], {"logprobs": 21}, "from 0 to 20"),
        ([1], {"stop_strings": ["a"]}, "no tokenizer"),
        ([1], {"prefill_chunk": 2}, "to the Engine"),
    ],
)
def test_a_bad_request_is_refused_and_queues_nothing(prompt, options, message):
    engine = Engine(build("odd"), max_length=10)
    with pytest.raises(InputError, match=message):
        engine.submit(prompt, **options)
    assert not engine.busy


@pytest.mark.parametrize("options", [{"slots": 0}, {"max_length": 65}, {"prefill_chunk": 1.5}])
def test_bad_sizes_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Engine(build("odd"), **options)


def test_prompts_of_like_lengths_share_a_call():
    groups = prefill.groups([5, 9, 7, 90, 80, 80, 3], 200, torch.device("cpu"))
    assert [list(group) for group in groups] == [[0, 1, 2], [3, 4], [5], [6]]
