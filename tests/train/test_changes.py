"""How a run words a changed config, and what identifies the run that it started from."""

import datetime
import types

import pytest

from jaxmodel.checkpoint.record import Order, Record
from jaxmodel.config import MLPConfig, ModelConfig
from jaxmodel.config.overlay import overlaid
from jaxmodel.train.changes import model_changes, run_changes
from jaxmodel.train.start_point import ancestor_of
from tests.train.support import run_config

MODEL = ModelConfig(pattern="M*-E-", hidden_size=64, attention={"heads": 4}, mamba2={"head_dim": 8})
LINEAR = {"kind": "linear", "factor": 2}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"hidden_size": 128}, "model.hidden_size was 64 and is now 128"),
        ({"norm": {"eps": 0.5}}, "model.norm.eps was 1e-05 and is now 0.5"),
        ({"final_norm": False}, "model.final_norm was set and is now unset"),
        ({"attention": {"heads": 2}}, "model.attention.heads was 4 and is now 2"),
        ({"attention": {"scale": 0.5}}, "model.attention.scale was 0.25 and is now 0.5"),
        (
            {"attention": {"rope": {"scaling": LINEAR}}},
            "model.attention.rope.scaling was unset and is now linear",
        ),
        ({"mamba2": {"expand": 4}}, "model.mamba2.expand was 2.0 and is now 4.0"),
        ({"mlp": {"width": 8}}, "model.mlp.width was 256 and is now 8"),
        (
            {"moe": {"router": {"score": "sigmoid"}}},
            "model.moe.router.score was 'softmax' and is now 'sigmoid'",
        ),
        ({"dropout": 0.1}, "model.dropout was 0.0 and is now 0.1"),
        ({"pattern": "M*---"}, "layer 3 was moe and is now mlp"),
    ],
)
def test_one_changed_key_is_one_entry(keys, expected):
    assert model_changes(MODEL, overlaid(MODEL, keys)) == [expected]


def test_the_same_layers_written_out_are_no_change():
    written_out = ModelConfig(hidden_size=64, layers=MODEL.stack)
    assert model_changes(MODEL, written_out) == model_changes(written_out, MODEL) == []


def test_a_change_names_its_layers_unless_it_reaches_all():
    def mlps(*activations):
        branches = [MLPConfig(width=8 + i, activation=a) for i, a in enumerate(activations)]
        return ModelConfig(hidden_size=8, layers=[{"branches": [b]} for b in branches])

    old, text = mlps("silu", "silu", "silu"), "model.mlp.activation was 'silu' and is now 'relu'"
    assert model_changes(old, mlps("relu", "relu", "relu")) == [text]
    assert model_changes(old, mlps("relu", "silu", "relu")) == [f"{text} in layers 0, 2"]


def test_the_changes_of_a_run_leave_out_its_model():
    old, new = run_config("a"), run_config("b", MODEL, steps=9, keep=None)
    assert set(run_changes(old, new).values()) == {
        "train.steps was 6 and is now 9",
        f"train.keep was {old.train.keep} and is now unset",
        "data.paths was ['a'] and is now ['b']",
    }


class LaterMLP(MLPConfig):
    """As a later release might have it."""

    new_branch_field: int = 3


class LaterModel(ModelConfig):
    new_field: bool = False


def test_the_ancestor_digest_does_not_depend_on_fields_at_their_defaults():
    def digest(model_type, mlp, **fields):
        model = model_type(hidden_size=8, layers=[{"branches": [mlp]}], **fields)
        config = run_config("unused", model)
        record = Record(config, "data", {}, Order.fresh(config), datetime.datetime.now(), None)
        run = types.SimpleNamespace(name="run", read_record=lambda: record, steps=lambda: [6])
        return ancestor_of(run, 1).digest

    today = digest(ModelConfig, MLPConfig(width=12))
    assert digest(LaterModel, LaterMLP(width=12)) == today
    assert digest(LaterModel, LaterMLP(width=12), new_field=True) != today
    assert digest(LaterModel, LaterMLP(width=12, new_branch_field=4)) != today
