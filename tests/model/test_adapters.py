"""A model with LoRA adapters equals the plain model of its merged weights."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxmodel
from jaxmodel.config import LoraConfig, ModelConfig
from jaxmodel.config.tuning import DOWN, UP, Tuning
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.stored import StoredModel
from jaxmodel.layers.named import specs_of
from jaxmodel.layers.parameters import abstract
from jaxmodel.model import Model
from jaxmodel.model.weights import from_stored, to_stored
from jaxmodel.support.errors import InputError
from tests.helpers import assert_close, random_weight
from tests.model.support import HYBRID, some_tokens

LATENT = {"kind": "attention", "heads": 4, "head_dim": 10}
LATENT["latent"] = {"kv_rank": 7, "q_rank": 9, "rope_dim": 4}
KINDS = [
    {"kind": "mamba1"},
    HYBRID.mamba2,
    {"kind": "delta", "key_heads": 2, "heads": 4, "key_dim": 5, "head_dim": 6},
    HYBRID.attention,
    LATENT,
    HYBRID.mlp,
    HYBRID.moe.replace(latent=10),
]
# At full strength, seven such layers turn half a float32 rounding into 6e-5 of a gradient.
KINDS = [(k if isinstance(k, dict) else k.to_dict()) | {"output_scale": 0.2} for k in KINDS]
EVERY_KIND = ModelConfig(hidden_size=24, vocab_size=44, layers=[{"branches": [k]} for k in KINDS])
LORA = Tuning(lora=LoraConfig(rank=4, alpha=3))


def weights_of(config, tuning=LORA):
    specs = tuning.apply(weight_specs(config))
    return {name: random_weight(name, spec) for name, spec in specs.items()}


def merged_by_hand(config, weights):
    def read(name):
        if name + DOWN not in weights:
            return weights[name]
        down, up = weights[name + DOWN], weights[name + UP]
        pairs = zip(down, up, strict=True) if "experts_" in name else [(down, up)]
        change = np.array([np.tensordot(a.astype(float), b, 1) for a, b in pairs])
        return weights[name] + 0.75 * change.reshape(weights[name].shape)

    return from_stored(StoredModel(config, read))


def gradients(model, batch):
    graph, trained, frozen = nnx.split(model, nnx.Param, ...)

    def loss(trained, frozen):
        return jaxmodel.loss(nnx.merge(graph, trained, frozen), batch)[0]

    value, grads = jax.jit(jax.value_and_grad(loss))(trained, frozen)
    return value, dict(nnx.merge(graph, grads, frozen).weights())


@pytest.fixture(scope="module")
def reference():
    weights, batch = weights_of(EVERY_KIND), {"tokens": some_tokens(4, 17)}
    return weights, batch, *gradients(merged_by_hand(EVERY_KIND, weights), batch)


@pytest.mark.parametrize(
    "mesh",
    [
        {"fsdp": 2, "tp": 2, "ep": 2},
        pytest.param(None, marks=pytest.mark.slow),
        pytest.param({"dp": 2, "cp": 2, "tp": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_adapters_gradients_follow_from_the_merged_matrices(reference, mesh):
    weights, batch, expected, whole = reference
    model = Model.from_arrays(
        EVERY_KIND, weights, tuning=LORA, mesh=mesh and jaxmodel.make_mesh(**mesh)
    )
    value, found = gradients(model, batch)
    assert_close(value, expected, 1e-5)
    matrices = {k: s for k, s in weight_specs(EVERY_KIND).items() if s.role == "matrix"}
    assert [name for name in matrices if name + DOWN not in found] == ["layers.6.moe.router"]
    for name, spec in matrices.items():
        if name + DOWN in found:
            lead = spec.shape[: spec.per_expert]
            grad = 0.75 * np.asarray(whole[name]).reshape(*lead, spec.fan_in, spec.fan_out)
            down = weights[name + DOWN].reshape(*lead, -1, 4)
            up = weights[name + UP].reshape(*lead, 4, -1)
            for factor, want in ((DOWN, grad @ up.mT), (UP, down.mT @ grad)):
                assert_close(found[name + factor].reshape(want.shape), want, 1e-4, name + factor)


def test_decoding_and_saving_take_the_adapters():
    config = EVERY_KIND.replace(layers=EVERY_KIND.layers[4:])
    weights, tokens = weights_of(config), some_tokens(1, 2)
    model, plain = Model.from_arrays(config, weights, tuning=LORA), merged_by_hand(config, weights)
    cache, steps = model.init_cache(1, 4), []
    for index in range(2):
        logits, _, cache, _ = model(tokens[:, index : index + 1], cache=cache)
        steps.append(logits)
    assert_close(np.concatenate(steps, 1), plain(tokens).logits, 1e-5)
    for name, weight in plain.weights().items():
        assert_close(to_stored(model).read(name), weight, 1e-6)


def test_globs_may_single_out_layers_of_a_stack():
    lora = LoraConfig(targets=["layers.[23].*.up"], train=["head"])
    tuning = Tuning(lora=lora, freeze=["layers.3.*"])
    model = Model(
        HYBRID.replace(pattern="----"), initializer=abstract, tuning=tuning, dtype="bfloat16"
    )
    specs = specs_of(model)
    trained = {name for spec in specs.values() if spec.weight.trains for name in spec.names}
    assert trained == {"head", "layers.2.mlp.up_lora_a", "layers.2.mlp.up_lora_b"}
    assert specs["layers.0.mlp.up"].names == ("layers.0.mlp.up", "layers.1.mlp.up")
    types = {name: specs[name].dtype for name in ("head", "embedding", "layers.0.norm_scale")}
    assert types == {"head": "float32", "embedding": "bfloat16", "layers.0.norm_scale": "float32"}


@pytest.mark.parametrize(
    ("tuning", "message"),
    [
        ({"lora": {"targets": ["q_prj"]}}, "'q_prj' matches no projection.*q_proj"),
        ({"lora": {"targets": ["x_conv"]}}, "matches no projection"),
        ({"freeze": ["layers.9.*"]}, "matches no weight"),
        ({"freeze": ["*"]}, "nothing to train"),
    ],
)
def test_a_glob_that_would_do_nothing_is_refused(tuning, message):
    with pytest.raises(InputError, match=message):
        Model(HYBRID, initializer=abstract, tuning=Tuning(**tuning))
