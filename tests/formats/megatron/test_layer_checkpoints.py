"""Checkpoints of latent attention, the delta rule, latent experts and multi-token prediction.

The expected shards are cut here from our weights, in the way that upstream's modules split them.
"""

import numpy as np
import pytest
import torch
from torch.distributed import checkpoint as dcp

import torch_bridge
from jaxmodel.config import AttentionConfig, ModelConfig, MoEConfig
from jaxmodel.config.compare import differences
from jaxmodel.formats import open_model, write_model
from jaxmodel.formats.folders import cast
from jaxmodel.formats.megatron import model_config
from jaxmodel.support.errors import InputError, Notice
from tests.formats.families import build, load_strictly, logits
from tests.formats.megatron.models import FLAGS, MODELS, assert_same_weights, drop_arguments, edit
from tests.formats.megatron.test_checkpoint import rank, written
from tests.formats.megatron.test_flags import BALANCE, MOE
from tests.formats.megatron.test_layer_flags import LATENT, MODERN, ORIGINAL, spec
from tests.formats.megatron.trainers import trainers_save
from tests.helpers import assert_close, random_stored

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

MINDSPEED = {"for_trainer": "mindspeed"}
_ATTENTION = "decoder.layers.0.self_attention."


def rows(*weights):
    """Our (inputs, outputs...) weights as the consecutive rows of one PyTorch matrix."""
    return np.concatenate([weight.reshape(len(weight), -1).T for weight in weights])


def weights_of(stored, prefix, names):
    return [stored.read(prefix + name) for name in names.split()]


def assert_holds(state, prefix, expected):
    for key, array in expected.items():
        np.testing.assert_array_equal(state[prefix + key].numpy(), array, key, strict=True)


def halves(weights, half):
    """One of two tensor ranks' heads of each (inputs, heads, ...) weight."""
    return [np.split(weight, 2, axis=1)[half] for weight in weights]


@pytest.mark.filterwarnings("ignore:MindSpeed's --mtp-after-norm")
@pytest.mark.filterwarnings("error::jaxmodel.support.errors.Notice")
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("latent", {"tp": 2, "pp": 2, "for_trainer": "megatron"}),
        ("latent", {"ep": 2, "expert_form": "te_grouped", "for_trainer": "megatron"}),
        ("latent", {"tp": 2, "pp": 2, "ep": 2, "tp_extend_ep": True}),
        ("latent", {"tp": 4, "mla_mm_split": True}),
        ("latent-lite", {"tp": 2, "pp": 2}),
        ("latent-lite", {"pp": 2, "mla_mm_split": True}),
        ("delta", {"tp": 2, "pp": 2}),
        ("delta", {"pp": 2} | MINDSPEED),
        ("nemotron", {"tp": 2, "pp": 2, "ep": 2, "expert_form": "grouped"}),
    ],
)
def test_layouts_come_back_bit_for_bit(tmp_path, name, layout):
    stored = cast(random_stored(MODELS[name]), "bfloat16")
    write_model(stored, tmp_path / "m", format="megatron", **layout)
    again = open_model(tmp_path / "m")
    assert differences(again.config, stored.config) == []
    assert again.config.mtp == stored.config.mtp
    assert_same_weights(again, stored)
    drop_arguments(tmp_path / "m")
    flags = (tmp_path / "m" / "flags.txt").read_text()
    assert open_model(tmp_path / "m", megatron_flags=flags).config == again.config


_GREEDY = f"""{MOE} {BALANCE} group_limited_greedy --moe-router-topk 4 --moe-router-num-groups 4
    --moe-router-group-topk 2 --moe-router-topk-scaling-factor 16 --moe-aux-loss-coeff 0.1 --seq-aux
    --moe-device-level-aux-loss-coeff 0.2 --moe-comm-aux-loss-coeff 0.3"""


@pytest.mark.filterwarnings("error::jaxmodel.support.errors.Notice")
@pytest.mark.parametrize(
    "flags",
    [
        MODERN + "--sliding-window 7 --softmax-scale 0.3",
        MODERN + "--sliding-window 7 --add-dense-bias",
        MODERN + "--window-size 7,0 --window-attn-skip-freq 3 --mtp-num-layers 1",
        MODERN + "--scale-emb 12 --scale-depth 1.4 --dim-model-base 32",
        MODERN + "--mtp-num-layers 3 --mtp-use-repeated-layer --mtp-detach-heads",
        MODERN + "--mtp-num-layers 1 --mtp-loss-scaling-factor 0.3 " + spec("bailing"),
        f"{MOE} {BALANCE} sparsemixer_topk --add-dense-bias --add-qkv-bias --add-output-layer-bias",
        _GREEDY,
        f"""{LATENT} {spec("deepseek")} --q-lora-rank 6 --enable-mla-scale-q-lora {ORIGINAL} 32
        --rope-scaling-type longrope --long-factor 2,3 --short-factor 1,2 --seq-length 64""",
    ],
)
def test_settings_come_back(tmp_path, flags):
    config = model_config(flags.split())
    stored = written(tmp_path / "m", config, tp=2)
    again = open_model(tmp_path / "m")
    assert differences(config, again.config) == []
    assert again.config.mtp == config.mtp
    assert again.config.branch(MoEConfig).router == config.branch(MoEConfig).router
    assert_same_weights(again, stored)


@pytest.mark.parametrize("split", [False, True])
def test_mindspeeds_latent_attention(tmp_path, split):
    stored = written(tmp_path / "m", MODELS["latent"], tp=2, mla_mm_split=split, **MINDSPEED)
    down = weights_of(stored, "layers.0.attention.", "q_down kv_down k_rope")
    q, k, v = halves(weights_of(stored, "layers.0.attention.", "q_proj k_proj v_proj"), 1)
    up = {"q_up_proj": q, "kv_up_proj": np.concatenate([k, v], -1)}
    if split:
        up = {"qk_nope": q[..., :5], "qk_rope": q[..., 5:], "kv_nope": k, "v": v}
    expected = {f"linear_{name}.weight": rows(weight) for name, weight in up.items()} | {
        "linear_qkv.weight": rows(*down),
        "kv_layernorm.weight": stored.read("layers.0.attention.kv_norm_scale"),
    }
    assert_holds(rank(tmp_path / "m", "01")["model"], _ATTENTION, expected)


def test_mindspeeds_multi_token_prediction(tmp_path):
    config = MODELS["latent"].replace(mtp=MODELS["latent"].mtp.replace(after_norm=False))
    stored = written(tmp_path / "m", config, tp=2, pp=2)
    joined = np.concatenate(weights_of(stored, "mtp.1.", "embedding_proj hidden_proj"))
    expected = {
        "embedding.word_embeddings.weight": stored.read("embedding")[14:],
        "final_layernorm.weight": stored.read("final_norm_scale"),
        "mtp.final_layernorms.1.weight": stored.read("mtp.1.final_norm_scale"),
        "mtp.layers.1.enorm.weight": stored.read("mtp.1.embedding_norm_scale"),
        "mtp.layers.1.eh_proj.weight": joined.T[6:],
        "mtp.layers.1.transformer_layer.mlp.router.weight": stored.read(
            "mtp.1.layers.1.moe.router"
        ).T,
    }
    assert_holds(rank(tmp_path / "m", "01_001")["model"], "", expected)
    assert "--first-k-dense-replace 1\n" in (tmp_path / "m" / "flags.txt").read_text()
    assert not open_model(tmp_path / "m").config.mtp.after_norm


def test_later_releases_give_each_rank_the_whole_down_projections(tmp_path):
    stored = written(tmp_path / "m", MODELS["latent"], tp=2, for_trainer="megatron")
    whole = {"q": "q_down", "kv": "kv_down k_rope"}
    copies = {
        f"{_ATTENTION}linear_{name}_down_proj.weight": torch.tensor(
            rows(*weights_of(stored, "layers.0.attention.", names))
        )
        for name, names in whole.items()
    }
    edit(tmp_path / "m", lambda saved: saved["model"].update(copies))
    assert_same_weights(open_model(tmp_path / "m"), stored)


_PROJECTIONS = "q_proj k_proj v_proj z_proj beta_proj dt_proj"


def test_megatrons_delta_rule_and_gate(tmp_path):
    stored = written(tmp_path / "m", MODELS["delta"], tp=2)
    state = rank(tmp_path / "m", "01")["model"]
    convs = halves(weights_of(stored, "layers.0.delta.", "q_conv k_conv v_conv"), 1)
    expected = {
        "in_proj.weight": rows(*halves(weights_of(stored, "layers.0.delta.", _PROJECTIONS), 1)),
        "in_proj.layer_norm_weight": stored.read("layers.0.norm_scale"),
        "conv1d.weight": rows(*convs)[:, None],
        "A_log": stored.read("layers.0.delta.A_log")[3:],
        "out_norm.weight": stored.read("layers.0.delta.norm_scale"),
    }
    assert_holds(state, _ATTENTION, expected)
    sections = weights_of(stored, "mtp.0.layers.0.attention.", "q_proj gate_proj k_proj v_proj")
    by_group = np.concatenate([weight.reshape(12, 4, -1) for weight in sections], -1)
    key = "mtp.layers.0.mtp_model_layer.self_attention.linear_qkv.weight"
    assert_holds(state, "", {key: rows(by_group[:, 2:])})


def test_mindspeeds_delta_rule_and_gate(tmp_path):
    stored = written(tmp_path / "m", MODELS["delta"], **MINDSPEED)
    by_key = [w.reshape(12, 2, -1) for w in weights_of(stored, "layers.0.delta.", _PROJECTIONS)]
    gated = np.concatenate(weights_of(stored, "layers.2.attention.", "q_proj gate_proj"), -1)
    expected = {
        "0.self_attention.in_proj_qkvz.weight": rows(np.concatenate(by_key[:4], -1)),
        "0.self_attention.in_proj_ba.weight": rows(np.concatenate(by_key[4:], -1)),
        "0.self_attention.norm.weight": stored.read("layers.0.delta.norm_scale"),
        "1.self_attention.q_proj.weight": rows(gated),
    }
    assert_holds(rank(tmp_path / "m", "00")["model"], "decoder.layers.", expected)
    unused = {"decoder.layers.1.self_attention.linear_qkv.weight": torch.ones(96, 12)}
    edit(tmp_path / "m", lambda saved: saved["model"].update(unused))
    with pytest.warns(Notice, match="linear_qkv .* is left out"):
        assert_same_weights(open_model(tmp_path / "m"), stored)


def test_only_megatron_centres_the_delta_rules_norm(tmp_path):
    config = MODELS["delta"].replace(norm=MODELS["delta"].norm.replace(zero_centered=True))
    config = config.with_branches(AttentionConfig, qk_norm=config.norm)
    stored = cast(random_stored(config), "bfloat16")
    scale = stored.read("layers.0.delta.norm_scale").astype(np.float32)
    for trainer, name, shift in (("megatron", "out_norm", 1), ("mindspeed", "norm", 0)):
        write_model(stored, tmp_path / trainer, format="megatron", for_trainer=trainer)
        theirs = rank(tmp_path / trainer, "00")["model"][f"{_ATTENTION}{name}.weight"]
        np.testing.assert_array_equal(theirs.float().numpy() + shift, scale)
        assert_same_weights(open_model(tmp_path / trainer), stored)


def test_a_distributed_checkpoint_stores_the_delta_rule_by_section(tmp_path):
    stored = written(tmp_path / "m", MODELS["nemotron"])
    saved, prefix = rank(tmp_path / "m", "00"), "decoder.layers.2.self_attention."
    state = {key: tensor for key, tensor in saved["model"].items() if tensor is not None}
    for module, names in (("in_proj", _PROJECTIONS), ("conv1d", "q_conv k_conv v_conv")):
        tail = state.pop(f"{prefix}{module}.weight").shape[1:]
        sections = ("query", "key", "value", "z", "beta", "alpha")
        for section, weight in zip(
            sections, weights_of(stored, "layers.2.delta.", names), strict=False
        ):
            state[f"{prefix}{module}.weight.{section}"] = torch.tensor(rows(weight)).reshape(
                -1, *tail
            )
    dcp.save(state, checkpoint_id=tmp_path / "dist", no_dist=True)
    torch.save({"args": saved["args"]}, tmp_path / "dist" / "common.pt")
    assert_same_weights(open_model(tmp_path / "dist"), stored)


def test_latent_experts_in_a_mamba_stacks_multi_token_prediction(tmp_path):
    stored = written(tmp_path / "m", MODELS["nemotron"], tp=2)
    down, up, experts = weights_of(
        stored, "mtp.1.layers.1.moe.", "latent_down latent_up experts_down"
    )
    expected = {
        "fc1_latent_proj.weight": down.T,
        "fc2_latent_proj.weight": up.T,
        "experts.local_experts.3.linear_fc2.weight": experts[3, 2:].T,
    }
    prefix = "mtp.layers.1.mtp_model_layer.layers.1.mlp."
    assert_holds(rank(tmp_path / "m", "01")["model"], prefix, expected)


def test_the_tensors_decide_whether_there_is_multi_token_prediction(tmp_path):
    config, flags = MODELS["latent-lite"], FLAGS["latent-lite"]
    stored = written(tmp_path / "with", config)
    assert_same_weights(open_model(tmp_path / "with", megatron_flags="--mtp-num-layers 0"), stored)
    stored = written(tmp_path / "without", config.replace(mtp=None))
    with pytest.warns(Notice, match="opens without them"):
        assert_same_weights(open_model(tmp_path / "without", megatron_flags=flags), stored)


def test_a_second_embedding_that_differs_is_named(tmp_path):
    stored = written(tmp_path / "m", MODELS["latent"], pp=2)
    edit(tmp_path / "m", lambda s: s["model"]["embedding.word_embeddings.weight"].add_(1), "00_001")
    with pytest.warns(Notice, match="copies of embedding.* differ"):
        assert_same_weights(open_model(tmp_path / "m"), stored)


def test_an_older_megatrons_yarn_is_never_guessed(tmp_path):
    stored = written(tmp_path / "m", MODELS["latent"], for_trainer="megatron")
    edit(tmp_path / "m", lambda saved: vars(saved["args"]).pop("original_max_position_embeddings"))
    with pytest.raises(InputError, match=r"--original-max-position-embeddings .*\(16 for 0.12"):
        open_model(tmp_path / "m")
    again = open_model(tmp_path / "m", megatron_flags="--original-max-position-embeddings 16")
    assert differences(again.config, stored.config) == []


def test_saved_defaults_of_unused_layers_change_nothing(tmp_path):
    defaults = {"linear_key_head_dim": 0, "rope_type": "yarn", "mtp_num_layers": 0, "mscale": 1.0}
    trainers_save(tmp_path / "m", random_stored(MODELS["moe"]), **defaults)
    assert open_model(tmp_path / "m").config == MODELS["moe"]


def test_saved_groups_default_to_the_expert_ranks(tmp_path):
    stored = random_stored(model_config(_GREEDY.split()))
    trainers_save(tmp_path / "m", stored, moe_router_num_groups=None, expert_model_parallel_size=4)
    assert open_model(tmp_path / "m").config.moe.router.groups == 4


def test_latent_attention_that_rotates_by_halves_keeps_its_logits(tmp_path):
    attention = {"heads": 2, "latent": {"kv_rank": 6, "rope_dim": 8, "norm": None}}
    stored = written(tmp_path / "m", ModelConfig(pattern="*-", hidden_size=8, attention=attention))
    again = open_model(tmp_path / "m")
    assert again.config.attention.rope.interleaved
    twins = (torch_bridge.Model.from_stored(model, device="cpu") for model in (again, stored))
    assert_close(*map(logits, twins), 1e-5)


@pytest.mark.parametrize(
    ("name", "layout", "message"),
    [
        ("delta", {"tp": 2} | MINDSPEED, "only at tp = 1"),
        ("latent-lite", {"tp": 2} | MINDSPEED, "only at tp = 1"),
        ("delta", {"tp": 4}, "2 key heads"),
        ("latent", {"tp": 4, "for_trainer": "megatron"}, "14 channels of the queries"),
        ("moe", {"mla_mm_split": True}, "no latent attention"),
    ],
)
def test_what_cannot_be_written_is_named(tmp_path, name, layout, message):
    with pytest.raises(InputError, match=message):
        written(tmp_path / "m", MODELS[name], **layout)


def test_a_trainer_that_lacks_a_flag_gets_a_notice(tmp_path):
    config = MODELS["moe"].with_branches(MoEConfig, latent=6)
    with pytest.warns(Notice, match="MindSpeed lacks Megatron's --moe-latent-size"):
        written(tmp_path / "m", config, **MINDSPEED)


def test_a_tied_models_unused_head_beside_multi_token_prediction_is_no_error(tmp_path):
    stored = written(tmp_path / "m", MODELS["latent-lite"], pp=2)
    edit(tmp_path / "m", lambda saved: saved["model"]["output_layer.weight"].add_(1), "00_001")
    assert_same_weights(open_model(tmp_path / "m"), stored)


def test_mindspeed_cannot_norm_the_input_of_a_second_depth(tmp_path):
    with pytest.warns(Notice, match="norms the input of the first depth alone"):
        write_model(random_stored(MODELS["latent"]), tmp_path / "m", format="megatron", **MINDSPEED)


@pytest.mark.parametrize("trainer", ["megatron", "mindspeed"])
def test_a_deepseek_whose_norms_have_two_epsilons_goes_there_and_back(tmp_path, trainer):
    theirs = build("deepseek_v3", rms_norm_eps=0.01, attention_bias=False, num_experts_per_tok=2)
    theirs.save_pretrained(tmp_path / "hf")
    stored = open_model(tmp_path / "hf")
    with pytest.warns(Notice, match="epsilon 0.01 in place of 1e-06"):
        write_model(stored, tmp_path / "m", format="megatron", for_trainer=trainer)
    written = open_model(tmp_path / "m")
    assert written.config.branch(AttentionConfig).latent.norm.eps == 0.01
    write_model(written, tmp_path / "back", format="hf")
    assert_close(logits(torch_bridge.load(tmp_path / "m", device="cpu")), logits(theirs), 1e-5)
    assert_close(logits(load_strictly(tmp_path / "back")), logits(theirs), 1e-5)
