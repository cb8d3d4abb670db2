"""Adam's moments and the master weights of a trainer's checkpoint, in files that are built here."""

import numpy as np
import pytest
import torch

from jaxmodel.config.weights import weight_specs
from jaxmodel.formats.folders import cast
from jaxmodel.formats.megatron import model_config
from jaxmodel.formats.megatron.checkpoint import open_checkpoint
from jaxmodel.formats.megatron.moments import fitted, read_optimizer
from jaxmodel.support.errors import InputError
from tests.formats.megatron.models import FLAGS, MODELS
from tests.formats.megatron.trainers import trainers_save
from tests.helpers import random_stored

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

_HYBRID = cast(random_stored(MODELS["hybrid"]), "bfloat16")
_RANK = "mp_rank_00/model_optim_rng.pt"


def optimizer(folder):
    return read_optimizer(open_checkpoint(folder), steps=99)


@pytest.mark.parametrize("adam", ["plain", "distributed"])
@pytest.mark.parametrize(
    ("name", "layout", "tp"), [("hybrid", "torch", 2), ("moe", "torch", 2), ("moe", "common.pt", 1)]
)
def test_each_weight_gets_its_own_state(tmp_path, name, layout, tp, adam):
    stored = cast(random_stored(MODELS[name]), "bfloat16")
    trainers_save(tmp_path / "m", stored, layout=layout, tp=tp, adam=adam)
    model, moments = optimizer(tmp_path / "m")
    assert moments.count == 3
    for name, spec in weight_specs(stored.config).items():
        weight = stored.read(name).astype(np.float32)
        above = 2**-10 * (stored.read(name).itemsize == 2)
        np.testing.assert_array_equal(model.read(name), weight * (1 + above))
        if spec.trainable:
            np.testing.assert_array_equal(moments.first(name), weight * 2, strict=True)
            np.testing.assert_array_equal(moments.second(name), weight**2, strict=True)


def test_the_offset_of_a_norm_is_in_its_master_weight_and_not_in_its_moments(tmp_path):
    stored = random_stored(model_config(f"{FLAGS['delta']} --apply-layernorm-1p".split()))
    trainers_save(tmp_path / "m", stored, adam="distributed")
    model, moments = optimizer(tmp_path / "m")
    name = "layers.0.delta.norm_scale"
    saved = stored.read(name) - 1
    np.testing.assert_allclose(model.read(name), stored.read(name), rtol=1e-6)
    np.testing.assert_array_equal(moments.first(name), saved * 2)


def test_new_rows_and_new_blocks_start_with_no_moments(tmp_path):
    config = MODELS["latent-lite"]
    trainers_save(tmp_path / "m", stored := random_stored(config.replace(mtp=None)), adam="plain")
    model, moments = optimizer(tmp_path / "m")
    moments = fitted(moments, model.config, config.replace(vocab_size=32))
    padded = np.pad(stored.read("embedding"), ((0, 4), (0, 0)))
    np.testing.assert_array_equal(moments.first("embedding"), padded * 2)
    np.testing.assert_array_equal(moments.second("mtp.0.hidden_proj"), np.zeros((12, 12)))


@pytest.mark.parametrize("layout", ["torch", "common.pt"])
def test_a_checkpoint_may_have_no_optimiser(tmp_path, layout):
    trainers_save(tmp_path / "m", _HYBRID, layout=layout)
    assert optimizer(tmp_path / "m") is None


def _groups(saved):
    return saved["optimizer"]["optimizer"]["param_groups"]


def _masters(saved):
    return next(iter(saved[0].values()))["param"]


@pytest.mark.parametrize(
    ("adam", "file", "change", "message"),
    [
        ("plain", _RANK, lambda s: vars(s["args"]).update(optimizer="sgd"), "trained with 'sgd'"),
        ("plain", _RANK, lambda s: _groups(s)[0]["params"].pop(), "trains only some"),
        ("plain", _RANK, lambda s: _groups(s)[1].update(wd_mult=1), "more than their decay"),
        ("plain", _RANK, lambda s: s.update(optimizer={"other": 1}), "distrib_optim.pt is missing"),
        ("plain", _RANK, lambda s: s["optimizer"]["optimizer"]["state"].clear(), "layout"),
        (
            "plain",
            _RANK,
            lambda s: s["optimizer"]["fp32_from_fp16_params"][0][0].neg_(),
            "master weight of embedding.word_embeddings.weight is not that weight",
        ),
        ("distributed", "mp_rank_00/distrib_optim.pt", lambda s: _masters(s).neg_(), "matches"),
        (
            "distributed",
            "mp_rank_00/distrib_optim.pt",
            lambda s: (s.pop(0), s.pop(1)),
            "has no moments of",
        ),
    ],
)
def test_an_optimiser_that_cannot_be_read_says_why(tmp_path, adam, file, change, message):
    path = trainers_save(tmp_path / "m", _HYBRID, adam=adam) / file
    change(saved := torch.load(path, weights_only=False))
    torch.save(saved, path)
    with pytest.raises(InputError, match=f"{message}.*add --no-load-optim$"):
        optimizer(tmp_path / "m").model.read("embedding")


def test_moments_that_are_stored_by_bucket_are_refused(tmp_path):
    path = trainers_save(tmp_path / "m", _HYBRID, layout="common.pt") / "common.pt"
    saved = torch.load(path, weights_only=False)
    torch.save(saved | {"optimizer": {"param_state_sharding_type": "dp_reshardable"}}, path)
    with pytest.raises(InputError, match=r"fully-reshardable.*--no-load-optim"):
        optimizer(tmp_path / "m")
