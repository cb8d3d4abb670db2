"""What both frameworks' `generate` and both commands must do alike."""

import argparse
import dataclasses
import json
import shutil
import tracemalloc

import numpy as np
import pytest
import torch

import jaxmodel
import torch_bridge
from jaxmodel import formats
from jaxmodel.cli.main import main as jax_main
from jaxmodel.config import ModelConfig
from jaxmodel.config.sampling import Sampling
from jaxmodel.formats.replies import Reply
from jaxmodel.formats.tokenizer import byte_assets
from jaxmodel.model import sampling as jax_sampling
from jaxmodel.model.generation import decode as jax_decode
from jaxmodel.model.weights import from_stored
from jaxmodel.terminal import generating
from tests.formats import families
from tests.helpers import random_stored
from torch_bridge import generation as torch_generation
from torch_bridge.cli.main import main as torch_main
from torch_bridge.sampling import Needs, _settings, sample

SMALL = ModelConfig(pattern="*E", hidden_size=16, vocab_size=260, moe={"expert": {"width": 12}})
BUILDERS = {
    "jax": from_stored,
    "torch": lambda stored, **options: torch_bridge.Model.from_stored(
        stored, device="cpu", **options
    ),
}
COMMANDS = {"jax": jax_main, "torch": torch_main}
both = pytest.mark.parametrize("side", ["jax", "torch"])


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    """A Llama of transformers' with byte tokens, and its folder."""
    model = families.build("llama", vocab_size=260, num_hidden_layers=1, eos_token_id=None)
    folder = tmp_path_factory.mktemp("llama")
    formats.assets.write_assets(byte_assets(), folder)
    model.save_pretrained(folder)
    return model, folder


@pytest.fixture
def run(upstream, tmp_path, capsys):
    """The command's new tokens for each prompt, and its messages, under a generation config."""
    folder = shutil.copytree(upstream[1], tmp_path / "model")

    def run(settings, *words, side="torch", prompts=("Once",), status=0):
        (folder / "generation_config.json").write_text(json.dumps(settings))
        prompts = [f"--prompt={prompt}" for prompt in prompts]
        words = ["generate", str(folder), "--json", "--ignore-eos", *prompts, *words]
        assert COMMANDS[side](words) == status
        out, err = capsys.readouterr()
        return [json.loads(line)["tokens"] for line in out.splitlines()], err

    return run


def theirs(model, prompt, **options):
    tokens = torch.tensor([list(prompt)])
    return model.generate(tokens, do_sample=False, **options)[0, len(prompt) :].tolist()


@both
def test_a_stored_penalty_is_transformers_and_a_flag_overrides_it(side, upstream, run):
    settings, prompts = {"repetition_penalty": 1.4, "max_new_tokens": 40}, ("Once", "A longer one")
    want = [theirs(upstream[0], prompt.encode(), **settings) for prompt in prompts]
    plain = [theirs(upstream[0], prompt.encode(), max_new_tokens=40) for prompt in prompts]
    assert want != plain
    assert run(settings, side=side, prompts=prompts)[0] == want
    assert run(settings, "--repetition-penalty", "1", prompts=prompts)[0] == plain


@both
def test_the_penalty_falls_on_the_prompt_and_the_new_tokens_and_not_on_padding(side, upstream):
    model, folder = upstream
    ours = BUILDERS[side](formats.open_model(folder))
    for penalty in (0.3, 1.4):
        settings = {"repetition_penalty": penalty, "max_new_tokens": 40}
        want = theirs(model, b"Once", **settings)
        padding = theirs(model, b"Once", max_new_tokens=8)
        tokens = np.array([padding + list(b"Once")] * 2)
        mask = np.arange(12) >= np.array([[8], [0]])
        assert np.asarray(ours.generate(tokens, mask=mask, **settings))[0, 12:].tolist() == want


def test_stored_sampling_settings_are_the_defaults(run):
    def tokens(settings, words=""):
        return run(settings, "--max-new-tokens", "12", *words.split())[0]

    filters = {"temperature": 3.0, "top_k": 90, "top_p": 0.8}
    settings, greedy = filters | {"do_sample": True}, tokens({})
    assert tokens(settings) == tokens({}, "--temperature 3 --top-k 90 --top-p 0.8") != greedy
    assert tokens(settings, "--temperature 0") == tokens(filters) == greedy
    assert tokens(settings, "--top-k 0 --top-p 1") == tokens({}, "--temperature 3")
    assert tokens({"do_sample": True}) == tokens({}, "--temperature 1 --top-k 50")
    assert "note" not in run(settings, "--temperature", "0")[1]


def test_a_setting_that_is_not_applied_is_named(run):
    settings = {"num_beams": 4, "min_p": 0.1, "suppress_tokens": [], "min_length": 0}
    assert "sets num_beams, which" in run(settings, "--max-new-tokens", "1")[1]
    settings |= {"do_sample": True, "max_length": 9}
    assert "sets num_beams, min_p, max_length, which" in run(settings)[1]


def test_a_bad_stored_setting_names_the_file_and_a_flag_that_works(run):
    settings = {"do_sample": True, "top_p": 7, "max_new_tokens": 1}
    err = run(settings, status=2)[1]
    assert "generation_config.json: top_p must be" in err
    assert "--top-p" in err
    run(settings, "--top-p", "0.9")


def test_another_tokenizer_keeps_the_models_stop_token(upstream, tmp_path, capsys):
    folder = shutil.copytree(upstream[1], tmp_path / "model")
    first = theirs(upstream[0], b"Once", max_new_tokens=1)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": first}))
    assert (
        torch_main(["generate", str(folder), "--prompt=Once", "--json", "--tokenizer=bytes"]) == 0
    )
    assert json.loads(capsys.readouterr().out)["tokens"] == first


def test_a_prompt_at_the_limit_does_not_shorten_its_neighbours(run):
    replies, _ = run({"max_new_tokens": 9}, prompts=("a", "b" * 60, "c"))
    assert [len(reply) for reply in replies] == [9, 4, 9]


@both
def test_generation_drops_no_token(side):
    router = {"capacity_factor": 0.3, "micro_batch": 2, "drop_policy": "position"}
    limited = SMALL.with_branches(jaxmodel.config.MoEConfig, router=router)
    tokens = np.random.default_rng(0).integers(260, size=(2, 9))
    got = BUILDERS[side](random_stored(limited)).generate(tokens, max_new_tokens=12)
    free = BUILDERS["torch"](random_stored(SMALL))
    for row, prompt in zip(np.asarray(got), tokens, strict=True):
        assert row.tolist() == free.generate(prompt[None], max_new_tokens=12)[0].tolist()


def overflowing(token):
    """A model whose residual overflows float16 when it reads this token."""
    stored = random_stored(SMALL.replace(embedding_scale=4))

    def read(name):
        weight = stored.read(name)
        if name == "embedding":
            weight[token] = 6e4
        return weight

    return dataclasses.replace(stored, read=read, assets=byte_assets())


@both
def test_an_overflow_is_an_error_before_its_token_is_shown(side, tmp_path, capsys):
    sound = BUILDERS["torch"](overflowing(0), dtype="float16").generate([[97]], max_new_tokens=2)
    stored, shown = overflowing(int(sound[0, 2])), []
    model = BUILDERS[side](stored, dtype="float16")
    for on_token in (None, shown.append):
        with pytest.raises(jaxmodel.InputError, match=r"not finite.*bfloat16"):
            model.generate([[97]], on_token=on_token)
    assert np.concatenate(shown).tolist() == sound[0, 1:].tolist()
    formats.write_model(stored, tmp_path / "m")
    words = ["generate", str(tmp_path / "m"), "--prompt=a", "--dtype=float16", "--json"]
    assert COMMANDS[side](words) == 2
    out, err = capsys.readouterr()
    assert (out, "overflows float16" in err) == ("", True)


@both
def test_a_cache_that_cannot_fit_is_refused(side):
    model = BUILDERS[side](random_stored(SMALL))
    with pytest.raises(jaxmodel.InputError, match=r"a cache of 64 x .* would take"):
        model.generate(np.ones((64, 1), int), max_new_tokens=2**30)


def test_a_long_prompt_takes_a_few_bytes_a_token(tmp_path):
    """Counts what Python and NumPy hold on the way to the model, which a stand-in replaces."""
    size, lengths = 2**21, []
    (tmp_path / "prompts").write_text("word " * (size // 5) + "\nshort" * 7)
    parser = argparse.ArgumentParser()
    generating.add_arguments(parser)
    args = parser.parse_args(["model", "--prompt-file", str(tmp_path / "prompts"), "--json"])
    tracemalloc.start()
    try:
        request = generating.Request(args, SMALL, byte_assets())
        request.run(lambda replies: lengths.extend(len(x.prompt) for x in replies) or ())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert lengths == [size // 5 * 5] + [5] * 7
    assert peak < 16 * size


@both
def test_a_huge_prompt_does_not_size_the_cache_of_many(side, monkeypatch):
    model, rows = BUILDERS[side](random_stored(SMALL)), []
    replies = [Reply(SMALL, np.ones(n, int), Sampling()) for n in (2**20, 5, 5, 5)]

    def init_cache(self, batch_size, max_length):
        rows.append(batch_size)
        raise KeyboardInterrupt

    monkeypatch.setattr(type(model), "init_cache", init_cache)
    options = {"graph": True} if side == "torch" else {}
    decode = jax_decode if side == "jax" else torch_generation.decode
    with pytest.raises(KeyboardInterrupt):
        next(decode(model, replies, batch_size=8, **options))
    assert rows == [1]


def draw(side, logits, draws, sampling):
    if side == "jax":
        options = sampling.float32_temperature, sampling.top_k, sampling.top_p
        return np.asarray(jax_sampling.sample(logits, draws, *options))
    vocab = logits.shape[1]
    table = torch.tensor([_settings(sampling, vocab)] * len(logits)).float()
    filtered = {ranked: slice(None) for ranked in {Needs.of(sampling, vocab).ranked} - {0}}
    return sample(torch.tensor(logits), torch.tensor(draws)[:, None], table, filtered)[:, 0]


@both
@pytest.mark.parametrize("top_k", [None, 300])
def test_a_draw_over_a_large_vocabulary_is_that_of_float64(side, top_k):
    random = np.random.default_rng(0)
    logits = random.normal(size=(200, 1500)).astype(np.float32).round(1) * 2  # With many ties.
    logits[:, :300] = logits[:, 1200:] = -1e4
    draws = np.r_[0, 1 - 2**-24, random.random(198)].astype(np.float32)
    weights = np.exp(logits.astype(float) / 0.7)
    weights *= logits >= np.sort(logits)[:, [-(top_k or 1500)]]
    ends = weights.cumsum(1) / weights.sum(1, keepdims=True)
    picked = draw(side, logits, draws, Sampling(temperature=0.7, top_k=top_k))
    end, share = (x[range(200), picked] for x in (ends, weights / weights.sum(1, keepdims=True)))
    assert (share > 0).all()
    assert (abs(draws - (end - share / 2)) <= share / 2 + 1e-6).all()


@both
@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e-300}, [0, 1, 0, 0]),
        ({"temperature": 1e300}, [1, 1, 1, 1]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99, "top_p": 1}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 1e-300}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
    ],
    ids=str,
)
def test_even_draws_give_the_exact_distribution(side, options, want):
    draws = np.r_[0, (np.arange(2998) + 0.5) / 2998, 1 - 2**-24].astype(np.float32)
    logits = np.tile(np.log(np.float32([0.1, 0.4, 0.2, 0.3])) + 50, (3000, 1))
    picked = draw(side, logits, draws, Sampling(**{"temperature": 1} | options))
    shares = np.bincount(picked, minlength=4) / 3000
    np.testing.assert_allclose(shares, want / np.sum(want), atol=1e-3)
    assert np.array_equal(shares > 0, np.array(want) > 0)


def test_a_seed_gives_a_prompt_the_same_tokens_in_any_batch_and_either_framework(run):
    words = [
        "--temperature",
        "2",
        "--top-k",
        "70",
        "--top-p",
        "0.9",
        "--seed",
        "5",
        "--max-new-tokens",
        "12",
    ]
    prompts = ("Once", "A longer one", "Once", "b")
    want = run({}, *words, prompts=prompts)[0]
    assert len(set(map(tuple, want))) == 4
    assert run({}, *words, "--batch-size=3", prompts=prompts, side="jax")[0] == want
    assert run({}, *words, "--batch-size=1", prompts=prompts)[0] == want
    assert run({}, *words, prompts=["b"])[0] == want[3:]


def test_the_draws_are_uniform_and_go_on_where_they_left_off():
    reply = Reply(SMALL, np.array([1]), Sampling())
    draws = reply.draws(20000)
    np.testing.assert_allclose(np.sort(draws), np.linspace(0, 1, 20000), atol=0.012)
    reply.tokens += [0] * 300
    assert np.array_equal(reply.draws(5), draws[300:305])


@both
def test_logprobs_are_transformers_and_a_stop_string_ends_the_text(side, upstream, capsys):
    def reply(*words):
        words = ["--prompt=Once", "--prompt=b", "--temperature=2", "--logprobs=3", *words]
        assert COMMANDS[side](["generate", str(upstream[1]), "--ignore-eos", *words]) == 0
        return json.loads(capsys.readouterr().out.splitlines()[0])

    free = reply()
    with torch.no_grad():
        logits = upstream[0](torch.tensor([[*b"Once", *free["tokens"]]])).logits[0, 3:-1]
    want, top = logits.log_softmax(-1), np.array(free["top_logprobs"])
    np.testing.assert_allclose(free["logprobs"], want[range(32), free["tokens"]], atol=1e-4)
    np.testing.assert_allclose(top[..., 1], want.topk(3).values, atol=1e-4)
    assert np.array_equal(top[..., 0], want.topk(3).indices)
    stop = next(x for x in free["text"][8:] if x.isascii() and x.isalnum())
    stopped = reply("--stop=never", f"--stop={stop}")
    assert (stopped["text"], stopped["stopped"]) == (free["text"].partition(stop)[0], True)
    assert stopped["tokens"] == free["tokens"][: free["tokens"].index(ord(stop)) + 1]


def test_stored_stop_strings_apply_and_a_flag_replaces_them(run):
    free = run({})[0][0]
    at = next(i for i, token in enumerate(free) if 32 < token < 127 and token not in free[:i])
    assert run({"stop_strings": chr(free[at])})[0] == [free[: at + 1]]
    assert run({"stop_strings": [chr(free[at])]}, "--stop=never")[0] == [free]
    assert "give --stop" in run({"stop_strings": [3]}, status=2)[1]
    assert "$'\\n'" in run({}, "--stop=\\n")[1]
