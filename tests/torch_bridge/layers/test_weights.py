"""Parameters stay ordinary ones, although several are views of one matrix."""

import copy
import io
import pickle
import weakref

import pytest
import torch

import torch_bridge
from jaxmodel.config.weights import weight_specs
from jaxmodel.formats import StoredModel
from jaxmodel.support.errors import InputError
from tests.helpers import assert_close, random_stored
from tests.torch_bridge.models import CONFIGS, build, random_tokens
from torch_bridge.layers import mlp

every_model = pytest.mark.parametrize("name", CONFIGS)


@every_model
def test_every_weight_is_live_in_a_copy_too(name):
    original, tokens = build(name), random_tokens(3, 9)
    model, want = copy.deepcopy(original).to("cpu"), original(tokens).logits
    for weight, parameter in model.weights().items():
        before = parameter.clone()
        parameter.add_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0)))
        assert not torch.equal(model(tokens).logits, want), weight
        assert torch.equal(original(tokens).logits, want), weight
        parameter.copy_(before)
    assert torch.equal(model(tokens).logits, want)


def test_moving_and_replacing_weights():
    moved = build("hybrid").to("meta")
    assert moved(random_tokens(1, 3)).logits.is_meta
    with torch.inference_mode():
        model = build("hybrid")
        model.load_state_dict({name: 0 * weight for name, weight in model.weights().items()})
        assert not model(random_tokens(1, 3)).logits.any()
        with pytest.raises(InputError, match="cannot be replaced"):
            model.layers[0].mamba2.x_proj = torch.nn.Parameter(torch.zeros(1))


def test_moving_a_model_that_has_run_frees_its_old_memory():
    model = build("hybrid")
    model(random_tokens(1, 3))
    old = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    assert all(storage() is not None for storage in old)
    model.to("meta")
    assert all(storage() is None for storage in old)


def test_joined_weights_are_stored_once():
    attention = build("hybrid").layers[2].attention
    joined = attention.q_proj, attention.k_proj, attention.v_proj
    assert len({weight.untyped_storage().data_ptr() for weight in joined}) == 1


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("reload", [through_torch_save, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_pickled_model_is_joined_again(reload):
    original, tokens = build("hybrid"), random_tokens(2, 5)
    model = reload(original)
    attention = model.layers[2].attention
    assert attention.q_proj.untyped_storage().nbytes() == 4 * 24 * (6 + 2 + 2) * 4
    for one in (original, model):
        one.state_dict()["layers.2.attention.v_proj"].mul_(2)
    assert torch.equal(model(tokens).logits, original(tokens).logits)
    assert not torch.equal(model(tokens).logits, build("hybrid")(tokens).logits)


def assign_data(model, other):
    for name, weight in other.layers[1].named_parameters():
        model.layers[1].get_parameter(name).data = weight.clone()


def assign_parts(model, other):
    model.layers[1].moe = other.layers[1].moe
    model.layers[1].norm_scale.copy_(other.layers[1].norm_scale)


def assign_layer(model, other):
    model.layers[1] = other.layers[1]


@pytest.mark.parametrize("assign", [assign_data, assign_parts, assign_layer])
def test_an_assignment_changes_what_the_model_computes(assign):
    def model_of(read):
        return torch_bridge.Model.from_stored(StoredModel(CONFIGS["hybrid"], read), device="cpu")

    first, second = (random_stored(CONFIGS["hybrid"], seed).read for seed in range(2))
    want = model_of(lambda name: (second if name.startswith("layers.1.") else first)(name))
    model, tokens = model_of(first), random_tokens(2, 5)
    assign(model, model_of(second))
    assert model.generate(tokens).tolist() == want.generate(tokens).tolist()
    assert_close(model.requires_grad_()(tokens).logits.detach(), want(tokens).logits, 1e-6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_weight_stays_a_view_of_what_was_stored(dtype, monkeypatch):
    """Not even a matrix that no `Linear` takes."""
    monkeypatch.setattr(mlp, "mlp_linears", lambda *_: (None, None))
    stored = random_stored(CONFIGS["hybrid"])
    arrays = {name: stored.read(name) for name in weight_specs(stored.config)}
    model = torch_bridge.Model.from_stored(
        StoredModel(stored.config, arrays.__getitem__), device="cpu", dtype=dtype
    )
    for name, weight in model.weights().items():
        arrays[name][...] = 0
        assert weight.equal(torch.from_numpy(stored.read(name)).to(weight.dtype)), name
    assert model.layers[3].mlp.up.dtype == model.dtype
