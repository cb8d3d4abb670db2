"""The model that these tests share. Its recording is stored, so most of them compile nothing."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import tokenizers

import torch_bridge
from jaxmodel import formats
from jaxmodel.formats.stored import Assets
from parity import Recording
from parity.layouts import own_layouts
from parity.sides.bridge import Bridge
from parity.sketches import weight_sketches

STORED = Path(__file__).parents[1] / "fixtures" / "stored"
MODEL, RECORDING = STORED / "model-v1", STORED / "recording-v1.safetensors"


@functools.cache
def model():
    """Layers: mamba2, attention, moe, mamba1+mlp, mamba2."""
    return formats.open_model(MODEL)


@functools.cache
def recording(*, grads=False):
    whole = Recording.load(RECORDING)
    return whole if grads else dataclasses.replace(whole, gradients={})


@functools.cache
def with_layouts():
    """The recording of version 3: parity's own input, so plain, padded and packed."""
    return dataclasses.replace(Recording.load(STORED / "recording-v3.safetensors"), gradients={})


def twin(stored=None, **options):
    return torch_bridge.Model.from_stored(stored or model(), device="cpu", **options)


def failures(report, *checks):
    """The tap points that fail in any of these checks."""
    return [point.name for point in report.points if any(map(point.fails, checks))]


def recorded_by_the_bridge(stored, tokens):
    """The bridge stands in for JAX, so that nothing compiles."""
    bridge, layouts = Bridge(twin(stored)), tuple(own_layouts(*tokens.shape))
    runs = dict.fromkeys(("full", "decoding"), bridge.run(tokens))
    runs |= {layout.name: bridge.run(tokens, layout=layout) for layout in layouts}
    sketches = weight_sketches(stored)
    return Recording(stored.config, "float32", "", tokens, runs, sketches, {}, layouts=layouts)


def with_words(stored, words="abcdefghijklmnopqrstuvw"):
    """The model with a tokenizer of these words, as the recording of version 2 has it."""
    vocab = {word: number for number, word in enumerate(words)}
    text = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "a")).to_str()
    return dataclasses.replace(stored, assets=Assets((("tokenizer.json", text.encode()),)))


def with_weights(stored, changes):
    """The model with `changes[name]` applied to those weights."""

    def read(name):
        return np.ascontiguousarray(changes.get(name, lambda weight: weight)(stored.read(name)))

    return dataclasses.replace(stored, read=read)


def with_branch(stored, index, **changes):
    """The model with these settings changed in the first branch of one layer."""
    layers = list(stored.config.stack)
    first, *others = layers[index].branches
    layers[index] = layers[index].replace(branches=[first.replace(**changes), *others])
    return dataclasses.replace(stored, config=stored.config.replace(layers=layers))


def nudged(weight):
    weight = weight.copy()
    weight.flat[3] += 0.25
    return weight
