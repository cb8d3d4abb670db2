"""The slips of someone new to the modules are refused by name, before anything is compiled."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxmodel
from jaxmodel import train
from jaxmodel.config import LoraConfig, RunConfig
from jaxmodel.model.language import Output
from tests.model.support import HYBRID, build, some_tokens

CONFIG = HYBRID.replace(pattern="ME")
TOKENS = some_tokens(2, 5)
X = np.ones((2, 5, 24), np.float32)
OUTPUT = Output(X, X, None, {})
ADDITIVE = np.where(TOKENS > 20, 0, -np.inf)


def cache_of(**changes):
    return build(CONFIG.replace(**changes)).init_cache(2, 8)


MISTAKES = {
    "additive mask": (lambda m: m(TOKENS, mask=ADDITIVE), "pass mask == 0"),
    "rngs as key": (lambda m: m(TOKENS, key=nnx.Rngs(0)), "a random key.*type Rngs"),
    "seed as key": (lambda m: m.stack(X, key=0), "a random key.*type int"),
    "output as cache": (lambda m: m(TOKENS, cache=OUTPUT), "a call's .cache"),
    "model's cache in a mixer": (
        lambda m: m.layers[0].mamba2.run(X, cache=m.init_cache(2, 8)),
        "another module's",
    ),
    "cache without states": (
        lambda m: m.layers[0].mamba2.run(X, cache=m.layers[1].moe.init_cache(2, 8)),
        "another module's",
    ),
    "cache of other sizes": (
        lambda m: m(TOKENS, cache=cache_of(mamba2=CONFIG.mamba2.replace(d_state=3))),
        "another module's",
    ),
    "output as aux": (lambda m: m.update_expert_biases(OUTPUT), "the .aux of a call"),
    "output as hidden": (lambda m: m.log_probs(OUTPUT, TOKENS), "the .hidden of a call"),
    "lora as tuning": (lambda m: m.with_tuning(LoraConfig(rank=2)), "must be a Tuning"),
    "sizes as mesh": (lambda m: jaxmodel.Stack(CONFIG, mesh={"tp": 2}), "must be a Mesh"),
    "tokens as batch": (lambda m: jaxmodel.loss(m, TOKENS), 'a dict with "tokens"'),
    "loss of a stack": (lambda m: jaxmodel.loss(m.stack, {"tokens": TOKENS}), "type Stack"),
    "state of a stack": (
        lambda m: train.init_state(RunConfig(model=CONFIG), model=m.stack),
        "your own loop",
    ),
    "run of a model config": (lambda m: train.run(CONFIG, None), "takes a RunConfig"),
    "step of a model config": (lambda m: train.make_train_step(CONFIG), "takes a RunConfig"),
    "state of a model": (train.init_state, "takes a RunConfig"),
    "one stop token": (lambda m: m.generate(TOKENS, stop_tokens=3), "a list of token ids"),
    "generate in jit": (lambda m: jax.jit(lambda m: m.generate(TOKENS))(m), "outside jit"),
}


@pytest.fixture(scope="module")
def model():
    return build(CONFIG)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named(model, name):
    call, message = MISTAKES[name]
    with pytest.raises(jaxmodel.InputError, match=message):
        call(model)


def test_negative_targets_do_not_count():
    model, counts = build(HYBRID.replace(pattern="-")), TOKENS % 2 == 0
    ignored = {"tokens": TOKENS, "targets": np.where(counts, TOKENS, -100), "mask": None}
    value, metrics = jaxmodel.loss(model, ignored)
    scores = jax.nn.log_softmax(model(TOKENS).logits)
    expected = -np.take_along_axis(np.asarray(scores), TOKENS[..., None], 2)[counts].mean()
    assert metrics["tokens"] == counts.sum() < counts.size
    assert value == pytest.approx(expected, rel=1e-5)
