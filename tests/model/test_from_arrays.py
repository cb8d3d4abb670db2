"""Building modules from weights by name."""

import numpy as np
import pytest

import jaxmodel
from jaxmodel.config.weights import branch_specs, weight_specs
from jaxmodel.layers.branch import Branch
from tests.helpers import random_weight
from tests.model.support import HYBRID

ARRAYS = {name: random_weight(name, spec) for name, spec in weight_specs(HYBRID).items()}


def test_each_weight_lands_under_its_name_and_sharded():
    model = jaxmodel.Model.from_arrays(
        HYBRID, ARRAYS, mesh=jaxmodel.make_mesh(tp=2), dtype="bfloat16"
    )
    found = dict(model.weights())
    assert found.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(found[name], array, name)
    assert found["head"].addressable_shards[0].data.shape == (22, 24)
    assert model.dtype == "bfloat16"


def test_a_branch_alone_has_names_without_a_layer():
    names = branch_specs(HYBRID, HYBRID.stack[0].branches[0])
    arrays = {name: ARRAYS[f"layers.2.mamba2.{name}"] for name in names}
    mixer = jaxmodel.ssm.Mamba2.from_arrays(HYBRID, arrays, weight_dtype="bfloat16")
    assert (mixer.x_proj.dtype, mixer.A_log.dtype) == ("bfloat16", "float32")
    np.testing.assert_array_equal(mixer.A_log[...], arrays["A_log"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (ARRAYS | {"haed": 0}, "no weight 'haed'.*head"),
        ({k: x for k, x in ARRAYS.items() if k != "head"}, "'head' is missing"),
        (
            ARRAYS | {"head": ARRAYS["head"].T},
            r"head must have the shape \(44, 24\), not \(24, 44\)",
        ),
    ],
)
def test_wrong_arrays_are_named(arrays, message):
    with pytest.raises(jaxmodel.InputError, match=message):
        jaxmodel.Model.from_arrays(HYBRID, arrays)


def test_a_module_without_rngs_is_refused():
    with pytest.raises(jaxmodel.InputError, match=r"rngs=nnx\.Rngs"):
        jaxmodel.Stack(HYBRID)


def test_a_branch_without_a_forward_pass_cannot_be_made():
    class Unfinished(Branch):
        config_type = jaxmodel.config.MLPConfig

    with pytest.raises(TypeError, match="forward"):
        Unfinished.from_arrays(HYBRID, {})
