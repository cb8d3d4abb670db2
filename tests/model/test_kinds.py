"""Every kind, with every value of every option, in both frameworks, on a cache and on a mesh."""

import collections
import dataclasses
import typing

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import Phase, given, reject, settings
from hypothesis import strategies as st

import jaxmodel
from jaxmodel.config.base import Config, fields_of
from jaxmodel.config.branches import KINDS
from jaxmodel.config.compare import all_differences
from jaxmodel.config.fields import Effect
from jaxmodel.config.patterns import SYMBOLS
from tests.helpers import assert_close
from tests.model import checks
from tests.model.options import BRANCHES, MODELS, model_of, model_of_kind
from tests.model.support import build

each_kind = pytest.mark.parametrize("kind", KINDS)
# These need their device. `tests/ops` interprets the TPU's against the same references.
DEVICE_KERNELS = {"pallas", "splash", "megablox", "cudnn"}


def choices(hint):
    """The values that a field's type lists. A nested config stands as its class."""
    if hint is bool:
        return {True, False}
    if hint is type(None):
        return {None}
    if typing.get_origin(hint) is typing.Literal:
        return set(typing.get_args(hint)) - DEVICE_KERNELS
    if isinstance(hint, type) and issubclass(hint, Config):
        return {hint}
    return set().union(*map(choices, typing.get_args(hint)))


def test_the_table_takes_every_value_of_every_option():
    taken = collections.defaultdict(set)

    def collect(config):
        for name in fields_of(type(config)):
            value = getattr(config, name)
            taken[type(config), name].add(value)
            for item in value if isinstance(value, tuple) else [value]:
                if isinstance(item, Config) and name not in SYMBOLS.values():
                    collect(item)

    for kind in KINDS:
        collect(model_of_kind(kind))
    missing = []
    for (cls, name), values in taken.items():
        field = fields_of(cls)[name]
        if field.effect is Effect.LAYERS:
            continue
        listed = choices(field.type) - {type(v) if isinstance(v, Config) else v for v in values}
        if listed or values == {getattr(cls, name, dataclasses.MISSING)}:
            missing.append(f"{cls.__name__}.{name}: {listed or 'a value other than the default'}")
    assert not missing, "add these to options.py"


@each_kind
def test_a_cache_padding_and_packing_change_nothing(kind):
    checks.check_cache(build(model_of_kind(kind)))


@each_kind
def test_the_bridge_agrees(kind):
    checks.check_bridge(model_of_kind(kind))


@each_kind
def test_only_the_fields_that_say_so_change_the_function(kind):
    def with_defaults(config):
        changes = {}
        for name, field in fields_of(type(config)).items():
            if isinstance(value := getattr(config, name), Config):
                changes[name] = with_defaults(value)
            elif field.effect in (Effect.SPEED, Effect.TRAINING):
                needed = name in config.function_fields()
                changes[name] = value if needed else getattr(type(config), name)
        return config.replace(**changes)

    config = model_of_kind(kind)
    layers = [x.replace(branches=list(map(with_defaults, x.branches))) for x in config.layers]
    plain = config.replace(layers=layers)
    assert {d.effect for d in all_differences(config, plain)} <= {Effect.SPEED, Effect.TRAINING}
    assert_close(checks.full_pass(plain), checks.full_pass(config))


@pytest.mark.slow
@each_kind
def test_a_mesh_changes_no_gradient(kind):
    checks.check_mesh(model_of_kind(kind))


@pytest.mark.slow
@each_kind
def test_parity_passes(kind):
    checks.check_parity(model_of_kind(kind))


@pytest.mark.slow
@each_kind
def test_initial_weights_are_finite(kind):
    model = jaxmodel.Model(model_of_kind(kind), rngs=nnx.Rngs(0))
    for name, weight in jax.device_get(model).weights().items():
        assert np.isfinite(weight).all(), name


def crossed(rows):
    """Each option from any of the rows, or at its default."""
    names = dict.fromkeys(name for row in rows for name in row)
    values = {name: st.sampled_from([row[name] for row in rows if name in row]) for name in names}
    always = {name: values.pop(name) for name in names if all(name in row for row in rows)}
    return st.fixed_dictionaries(always, optional=values)


@pytest.mark.slow
@settings(max_examples=6, phases=[Phase.generate])  # Shrinking would compile many programs.
@given(st.fixed_dictionaries({k: crossed(rows) for k, rows in BRANCHES.items()}), crossed(MODELS))
def test_other_combinations_of_the_options_agree_too(branches, options):
    layer = {"branches": [branch | {"kind": kind} for kind, branch in branches.items()]}
    try:
        config = model_of([layer], **options)
    except jaxmodel.InputError:
        reject()
    checks.check_cache(build(config))
    checks.check_bridge(config)
