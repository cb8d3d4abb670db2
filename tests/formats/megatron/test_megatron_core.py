"""Checkpoints against megatron-core itself, running on CPU processes at real layouts."""

import numpy as np
import pytest
import torch

import torch_bridge
from jaxmodel.formats import open_model
from tests.formats.megatron.core import job, prepare, run
from tests.formats.megatron.models import FLAGS, MODELS, assert_same_weights
from tests.helpers import assert_close, random_stored

pytestmark = pytest.mark.slow

CASES = {
    "gpt2-virtual": ("gpt2", {"tp": 2, "pp": 2, "virtual_stages": 2}),
    "moe-sequential": ("moe", {"tp": 2, "pp": 2, "ep": 2}),
    "moe-grouped": ("moe", {"tp": 2, "ep": 2, "expert_form": "grouped"}),
    "hybrid": ("hybrid", {"tp": 2, "pp": 2}),
    "latent": ("latent", {"tp": 2, "pp": 2, "for_trainer": "megatron"}),
    "latent-lite": ("latent-lite", {"tp": 2}),
}
TOKENS = np.random.default_rng(0).integers(28, size=(3, 10))


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    root = tmp_path_factory.mktemp("core")
    for case, (name, layout) in CASES.items():
        prepare(root / case, name, layout, job(name, layout))
        np.save(root / case / "tokens.npy", TOKENS)
    run("core_ranks.py", [root / case for case in CASES])
    return root


@pytest.mark.parametrize("case", CASES)
def test_upstream_computes_our_logits_from_our_shards(ran, case):
    twin = torch_bridge.Model.from_stored(random_stored(MODELS[CASES[case][0]]), device="cpu")
    with torch.no_grad():
        logits = twin(torch.from_numpy(TOKENS)).logits
    assert_close(logits, np.load(ran / case / "logits.npy")[-1], 1e-5)


@pytest.mark.parametrize("case", ["latent", "latent-lite"])
def test_upstream_computes_our_multi_token_prediction(ran, case):
    twin = torch_bridge.Model.from_stored(random_stored(MODELS[case]), device="cpu")
    *depths, _ = np.load(ran / case / "logits.npy")
    assert len(depths) == twin.config.mtp.depth
    with torch.no_grad():
        out = twin(torch.from_numpy(TOKENS))
        for depth, theirs in enumerate(depths, 1):
            out = twin.draft(out.aux["mtp_input"][:, :-1], TOKENS[:, depth:], depth=depth)
            assert_close(out.logits, theirs[:, :-depth], 1e-5)


@pytest.mark.parametrize("case", CASES)
def test_we_read_upstreams_rank_files(ran, case):
    name = CASES[case][0]
    stored = open_model(ran / case / "torch", megatron_flags=FLAGS[name], expert_placement="cut")
    assert_same_weights(stored, random_stored(MODELS[name]))


@pytest.mark.parametrize("case", CASES)
def test_we_read_upstreams_distributed_checkpoint(ran, case):
    stored = open_model(ran / case / "torch_dist")
    assert_same_weights(stored, random_stored(MODELS[CASES[case][0]]))
