"""The arguments that today's Megatron and MindSpeed save: honoured, refused, or named."""

import argparse
import collections
import warnings

import numpy as np
import pytest
import torch

import torch_bridge
from jaxmodel.config import Mamba2Config, MoEConfig
from jaxmodel.formats import open_model, write_model
from jaxmodel.formats.adapting import resized
from jaxmodel.formats.megatron import model_config, run_config
from jaxmodel.support.errors import InputError, Notice
from tests.formats.families import logits
from tests.formats.megatron.models import FLAGS, MODELS, assert_same_weights, drop_arguments, edit
from tests.formats.megatron.test_flags import BALANCE, GPT, MINDSPEED, MOE, TP, notices
from tests.formats.megatron.trainers import trainers_save
from tests.helpers import random_stored

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

_MOE = random_stored(MODELS["moe"])
_FUSED = f"{MINDSPEED} --mamba-num-groups 4 --position-embedding-type none --use-fused-rmsnorm "


def saved_with(folder, stored=_MOE, **arguments):
    trainers_save(folder / "m", stored, **arguments)
    return open_model(folder / "m")


def test_the_norms_are_read_under_their_new_names(tmp_path):
    new = {"layernorm_epsilon": 0.25, "layernorm_zero_centered_gamma": True}
    config = saved_with(tmp_path, drop=("norm_epsilon", "apply_layernorm_1p"), **new).config
    assert (config.norm.eps, config.norm.zero_centered) == (0.25, True)
    assert config.attention.qk_norm == config.norm
    assert open_model(tmp_path / "m", megatron_flags="--norm-epsilon 0.5").config.norm.eps == 0.5


def test_megatrons_gate_on_the_shared_expert_is_read_and_written(tmp_path):
    stored = random_stored(MODELS["moe"].with_branches(MoEConfig, shared_gate=True))
    again = saved_with(tmp_path, stored, drop=("shared_expert_gate",), moe_shared_expert_gate=True)
    assert_same_weights(again, stored)
    write_model(stored, tmp_path / "out", format="megatron", for_trainer="megatron")
    assert "--moe-shared-expert-gate\n" in (tmp_path / "out" / "flags.txt").read_text()


def test_mindspeeds_multipliers_scale_the_embedding_and_the_logits(tmp_path):
    stored = saved_with(tmp_path, embedding_multiplier_scale=3.0, output_multiplier_scale=0.5)
    assert (stored.config.embedding_scale, stored.config.logit_scale) == (3, 0.5)
    write_model(stored, tmp_path / "out", format="megatron")
    assert open_model(tmp_path / "out").config == stored.config
    with pytest.raises(InputError, match="cannot express embedding_scale"):
        write_model(stored, tmp_path / "no", format="megatron", for_trainer="megatron")
    with pytest.raises(InputError, match="--output-multiplier-scale goes only with the GPT"):
        model_config(f"{MINDSPEED} --output-multiplier-scale 0.5".split())


# Each argument at upstream's default, and at a value that changes the function.
_ARGUMENTS = {
    "no_rope_freq": (None, [0, 0, 0, 1]),
    "qk_l2_norm": (False, True),
    "use_mup": (False, True),
    "softmax_type": ("vanilla", "off-by-one"),
    "activation_func_clamp_value": (None, 7.0),
    "activation_func_tanh_clamp_scale": (None, 4.0),
    "glu_linear_offset": (0.0, 1.0),
    "moe_apply_probs_on_input": (False, True),
    "moe_mlp_glu_interleave_size": (None, 2),
    "moe_shared_expert_glu_interleave_size": (None, 2),
    "moe_shortcut_connection": (False, True),
    "moe_router_topk_limited_devices": (None, 2),
    "quick_geglu": (False, True),
    "attn_logit_softcapping": (None, 50.0),
    "moe_use_norm_before_up_proj": (False, True),
    "heterogeneous_layers_config_path": (None, "layers.json"),
}


@pytest.mark.parametrize("key", _ARGUMENTS)
def test_an_argument_that_changes_the_function_is_refused(tmp_path, key):
    flag = "--" + key.replace("_", "-")
    with pytest.raises(InputError, match=f"trained with {flag} .*(not supported|only flags)"):
        saved_with(tmp_path, **{key: _ARGUMENTS[key][1]})


@pytest.mark.filterwarnings("error::jaxmodel.support.errors.Notice")
def test_defaults_and_machinery_load_in_silence(tmp_path):
    arguments = {key: values[0] for key, values in _ARGUMENTS.items()} | {
        "no_rope_freq": [0, 0, 0, 0],
        "embedding_multiplier_scale": 1.0,
        "output_multiplier_scale": None,
        "mup_attn_scale_power": 1.0,
        "apply_rope_fusion": True,
        "grpo_clamp_eps_lower": 0.01,
        "some_later_router_option": None,
    }
    assert saved_with(tmp_path, **arguments).config == MODELS["moe"]


@pytest.mark.parametrize("key", ["moe_router_temperature", "post_attention_norm", "fix_router"])
def test_an_unknown_part_of_the_model_is_named(tmp_path, key):
    with pytest.warns(Notice, match=key.replace("_", ".")):
        saved_with(tmp_path, **{key: 2})


def test_another_mixer_under_a_mamba_modules_name_is_refused():
    spec = "--spec megatron.core.models.hybrid.hybrid_layer_specs"
    model_config(f"{MINDSPEED} {spec} hybrid_stack_spec".split())
    with pytest.raises(InputError, match="gdp_stack_spec is refused"):
        model_config(f"{MINDSPEED} {spec} gdp_stack_spec".split())


@pytest.mark.parametrize(
    ("kinds", "weights", "expected"),
    [
        ("global_aux_loss", 0.01, ("aux_loss", 0.01)),
        (["global_aux_loss", "seq_aux_loss"], [0.001, 0.02], ("seq_aux_loss", 0.02)),
    ],
)
def test_a_global_balance_loss_loads(tmp_path, kinds, weights, expected):
    with pytest.warns(Notice, match="global_aux_loss.*further training has"):
        stored = saved_with(
            tmp_path, moe_router_load_balancing_type=kinds, moe_aux_loss_coeff=weights
        )
    router = stored.config.moe.router
    assert (router.balance, router.balance_weight) == expected
    assert_same_weights(stored, _MOE)


def test_a_launch_never_trades_the_global_balance_loss_for_another():
    with pytest.raises(InputError, match=r"global_aux_loss is refused for training.*use aux_loss"):
        run_config(f"{MOE} {BALANCE} global_aux_loss".split())


def test_an_export_keeps_the_balance_loss_or_says_so(tmp_path):
    router = {"top_k": 1, "score": "pre_softmax", "normalize": True, "balance_weight": 0.01}
    config = MODELS["moe"].with_branches(MoEConfig, router=router)
    write_model(random_stored(config), tmp_path / "a", format="megatron")
    assert open_model(tmp_path / "a").config.moe.router.balance_weight == 0.01
    config = config.with_branches(MoEConfig, router=router | {"scale": 2})
    with pytest.warns(Notice, match="without the balance loss"):
        write_model(random_stored(config), tmp_path / "b", format="megatron")


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_output_of_mindspeeds_converter_needs_flags(tmp_path, protocol):
    flags = f"{FLAGS['moe']} --moe-router-topk 3"
    stored = random_stored(model_config(flags.split()))
    iteration = trainers_save(tmp_path / "m", stored, step=1)
    for path in iteration.glob("*/*.pt"):
        saved = torch.load(path, weights_only=False)
        theirs = vars(saved["args"]) | {"qkv_type": "unpack", "router_topk": 3}
        theirs |= {"sliding_window": 4096, "norm_epsilon": 0.5}  # The launch flags decide these.
        del theirs["moe_router_topk"]
        saved["args"] = argparse.Namespace(**theirs)
        saved["model"] = collections.defaultdict(dict, saved["model"])
        torch.save(saved, path, pickle_protocol=protocol)
    with pytest.raises(InputError, match=r"a converter's arguments.*--megatron-flags"):
        open_model(tmp_path / "m")
    again = open_model(tmp_path / "m", megatron_flags=flags)
    assert again.config == stored.config
    assert_same_weights(again, stored)


def norm_groups(config):
    mixer = config.branch(Mamba2Config)
    return mixer.d_ssm // mixer.norm_group_size


@pytest.mark.parametrize(
    ("flags", "groups"),
    [
        (_FUSED, 1),
        (f"{_FUSED} {TP} 2", 2),
        (f"{_FUSED} {TP} 4", 4),
        (f"{_FUSED} --mamba-norm-groups 2", 2),
        (f"{_FUSED.replace('--use-fused-rmsnorm', '')} {TP} 2", 4),
        (f"{_FUSED} {TP} 2 --spec megatron.core.models.mamba.mamba_layer_specs", 4),
    ],
)
def test_mindspeeds_fused_norm_has_a_group_for_each_tensor_rank(flags, groups):
    assert norm_groups(model_config(flags.split())) == groups
    decides = groups < 4 and "--mamba-norm-groups" not in flags
    assert ("--use-fused-rmsnorm" in str(notices(flags))) == ("fused" in flags and not decides)


@pytest.mark.filterwarnings("ignore:run this without")
def test_the_fused_norm_follows_the_size_that_the_checkpoint_was_saved_at(tmp_path):
    alone = random_stored(model_config(_FUSED.replace("--use-fused-rmsnorm", "").split()))
    assert norm_groups(saved_with(tmp_path, alone, tp=2, use_fused_rmsnorm=True).config) == 2
    fused = {"use_fused_rmsnorm": True, "tensor_model_parallel_size": 2}
    stored = saved_with(tmp_path / "dist", alone, layout="common.pt", **fused)
    assert norm_groups(stored.config) == 2
    write_model(alone, tmp_path / "bare", format="megatron", tp=2)
    drop_arguments(tmp_path / "bare")
    assert norm_groups(open_model(tmp_path / "bare", megatron_flags=f"{_FUSED} {TP} 4").config) == 2


def test_the_fused_norm_is_written_only_at_its_size(tmp_path):
    stored = random_stored(model_config(f"{_FUSED} {TP} 2".split()))
    with pytest.raises(InputError, match="give --tp 2"):
        write_model(stored, tmp_path / "m", format="megatron", tp=4)
    write_model(stored, tmp_path / "m", format="megatron", tp=2)
    assert norm_groups(open_model(tmp_path / "m").config) == 2
    assert norm_groups(model_config((tmp_path / "m" / "flags.txt").read_text().split())) == 2
    alone = random_stored(model_config(f"{_FUSED} {TP} 4".split()))
    with pytest.warns(Notice, match="run this without --use-fused-rmsnorm"):
        write_model(alone, tmp_path / "alone", format="megatron", tp=2)
    with warnings.catch_warnings(action="error", category=Notice):
        write_model(alone, tmp_path / "four", format="megatron", tp=4)


def test_a_rank_file_may_hold_a_generator(tmp_path):
    write_model(_MOE, tmp_path / "m", format="megatron")
    edit(tmp_path / "m", lambda saved: saved.update(rng_state=[{"tracker": torch.Generator()}]))
    assert_same_weights(open_model(tmp_path / "m"), _MOE)


@pytest.mark.filterwarnings("ignore:.*padded to")
def test_padding_rows_never_take_the_prediction():
    """Every real logit is negative here, as in GPT-2 and the original Mamba."""
    plain = random_stored(MODELS["gpt2"].replace(tied_head=False))
    shifted = {"final_norm_bias": 3, "head": -1}
    stored = type(plain)(plain.config, lambda name: plain.read(name) + shifted.get(name, 0))
    padded = torch_bridge.Model.from_stored(resized(stored, 32), device="cpu")
    out = logits(padded, np.arange(12)[None])
    assert out[..., :28].max() < 0
    assert torch.tensor(out).softmax(-1)[..., 28:].sum(-1).max() <= 4 / 32


@pytest.mark.parametrize(
    ("base", "flag"),
    [
        (GPT + "--position-embedding-type rope", "--reset-position-ids"),
        (
            MINDSPEED + "--position-embedding-type none --reset-attention-mask",
            "--reset-position-ids",
        ),
        (MINDSPEED + "--num-experts 4", f"{BALANCE} none"),
        (GPT + "--eod-mask-loss --eod-id 3", "--vocab-file tokens.json"),
        (GPT, "--lr-warmup-init 1e-5"),
        (GPT + "--lr-decay-style constant", "--min-lr 1e-5"),
        (GPT + "--lr-decay-style constant", "--lr-decay-iters 5"),
        (GPT + "--train-data-path a --eval-iters 0", "--valid-data-path b"),
    ],
)
def test_a_flag_that_another_leaves_without_effect_is_reported(base, flag):
    assert flag.split()[0] in notices(f"{base} {flag}")[-1].split()
