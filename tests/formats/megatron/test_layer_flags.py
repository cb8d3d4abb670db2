"""The flags of latent attention, the delta rule, windows, routers and multi-token prediction."""

import math

import pytest

from jaxmodel.config import AttentionConfig, DeltaConfig, MoEConfig, count_parameters
from jaxmodel.config.compare import differences
from jaxmodel.formats.megatron import model_config
from jaxmodel.support.errors import InputError
from tests.formats.megatron.test_flags import BALANCE, EP, GPT, MINDSPEED, MOE, TP, notices, run

pytestmark = pytest.mark.filterwarnings("ignore::jaxmodel.support.errors.Notice")

MODERN = (
    GPT + "--disable-bias-linear --swiglu --normalization RMSNorm --position-embedding-type rope "
)
LATENT = MODERN + "--multi-latent-attention --qk-head-dim 12 --qk-pos-emb-head-dim 4 "
HYBRID = MODERN.replace("--num-layers 4", "--num-experts 4") + "--hybrid-layer-pattern "
ORIGINAL = "--rope-scaling-original-max-position-embeddings"
VARIANT = "--experimental-attention-variant"


def spec(name):
    return f"--spec mindspeed_llm.tasks.models.spec.{name}_spec layer_spec "


def model(flags):
    return model_config(flags.split())


def test_yarn_enters_latent_attention_twice_in_both_spellings():
    mindspeed = model(
        f"""{LATENT} {spec("deepseek")} --rope-scaling-type yarn --rope-scaling-factor 40
        {ORIGINAL} 32 --rope-scaling-mscale 1.5 --rope-scaling-mscale-all-dim 0.5"""
    )
    megatron = model(
        f"""{LATENT} --rotary-scaling-factor 40 --original-max-position-embeddings 32
        --mscale 1.5 --mscale-all-dim 0.5"""
    )
    assert differences(mindspeed, megatron) == []
    attention, slope = mindspeed.branch(AttentionConfig), 0.1 * math.log(40)
    rope = attention.rope
    assert (attention.head_dim, rope.width, rope.interleaved) == (16, 4, True)
    assert (rope.scaling.factor, rope.scaling.original_length) == (40, 32)
    assert rope.scaling.magnitude == pytest.approx((1 + 1.5 * slope) / (1 + 0.5 * slope))
    assert attention.scale == pytest.approx((1 + 0.5 * slope) ** 2 / 4)


def test_the_specs_of_latent_attention():
    plm = model(LATENT + spec("plm") + "--rope-scaling-type plm").attention
    assert (plm.latent.norm.eps, plm.rope.scaling, plm.scale) == (1e-5, None, None)
    assert model(LATENT + spec("deepseek")).attention.latent.norm is None
    scaled = (
        "--q-lora-rank 24 --kv-lora-rank 6 --enable-mla-scale-q-lora --enable-mla-scale-kv-lora"
    )
    latent = model(LATENT + spec("deepseek") + scaled).attention.latent
    assert (latent.q_scale, latent.kv_scale) == (2, 4)


def test_minicpm3():
    factors = ",".join(["1.5"] * 16)
    config = model(
        f"""{LATENT} {spec("minicpm")} --num-layers 62 --hidden-size 2560 --ffn-hidden-size 6400
        --num-attention-heads 40 --padded-vocab-size 73448 --q-lora-rank 768 --kv-lora-rank 256
        --qk-head-dim 64 --qk-pos-emb-head-dim 32 --v-head-dim 64 --qk-layernorm --scale-emb 12
        --scale-depth 1.4 --dim-model-base 256 --rope-scaling-type longrope {ORIGINAL} 64
        --long-factor {factors} --short-factor {factors}"""
    )
    assert count_parameters(config) == 4_073_875_968
    assert (config.embedding_scale, config.logit_scale) == (12, 0.1)
    assert config.attention.output_scale == config.mlp.output_scale == 1.4 / math.sqrt(62)
    assert not config.attention.rope.interleaved


def test_the_delta_rule_in_both_spellings():
    sizes = """--linear-num-key-heads 2 --linear-num-value-heads 4 --linear-key-head-dim 6
        --linear-value-head-dim 8 --norm-epsilon 1e-4"""
    mindspeed = model(
        f"{MODERN} {sizes} --full-attention-interval 3 --mamba-d-conv 2 --add-rmsnorm-offset"
    )
    megatron = model(
        f"""{MODERN} {sizes} {VARIANT} gated_delta_net --linear-attention-freq [1,1,0,1]
        --linear-conv-kernel-dim 2 --attention-output-gate --apply-layernorm-1p"""
    )
    assert differences(mindspeed, megatron) == []
    assert (mindspeed.pattern, mindspeed.attention.gate) == ("G-G-*-G-", True)
    assert mindspeed.norm.zero_centered
    assert mindspeed.delta == DeltaConfig(
        heads=4, key_heads=2, head_dim=8, key_dim=6, d_conv=2, norm_eps=1e-4
    )


@pytest.mark.parametrize(
    ("flags", "windows"),
    [
        (GPT + "--sliding-window 7", [8] * 4),
        (GPT + "--window-size (7,0)", [8] * 4),
        (GPT + "--window-size -1,0", [None] * 4),
        (GPT + "--window-size 7,0 --window-attn-skip-freq 3", [8, 8, None, 8]),
        (
            GPT + "--window-size 7,0 --window-attn-skip-freq [0,1,1,0] --noop-layers 1",
            [None, 8, None],
        ),
        (HYBRID + "*-E*-* --window-size 7,0 --window-attn-skip-freq 4", [8, None, 8]),
    ],
)
def test_a_window_holds_the_query_too(flags, windows):
    assert [attention.window for attention in model(flags).branches(AttentionConfig)] == windows


def test_phis_biases():
    config = model(f"{MOE} {spec('phi35_moe')} --add-dense-bias --add-output-layer-bias")
    assert (config.attention.out_bias, config.head_bias) == (True, True)
    assert not config.attention.qkv_bias


_GROUPED = "--moe-router-num-groups 4 --moe-router-group-topk 2 --moe-router-topk 4"
_GREEDY = f"group_limited_greedy {_GROUPED} --moe-comm-aux-loss-coeff 0.2"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            f"pai_megatron_aux_loss {_GROUPED} --norm-topk-prob",
            {"score": "pre_softmax", "normalize": False, "scale": 1, "groups": None},
        ),
        (
            f"{_GREEDY} --moe-device-level-aux-loss-coeff 0.3",
            {"group_best": 1, "scale": 16, "group_weight": 0.3, "traffic_weight": 0.2},
        ),
        (f"{_GREEDY} --norm-topk-prob", {"normalize": True, "scale": 1, "balance": "aux_loss"}),
        (f"group_limited_greedy --moe-router-group-topk 1 {EP} 2", {"groups": 2}),
        (
            "sparsemixer_topk --moe-input-jitter-eps 0.2",
            {"score": "sparsemixer", "sparsemixer_eps": 0.01, "jitter": 0.2, "balance_weight": 0},
        ),
        ("aux_loss --moe-input-jitter-eps 0.2 --input-jitter", {"jitter": 0}),
        ("none", {"balance_weight": 0}),
        ("none --seq-aux", {"balance": "seq_aux_loss", "balance_weight": 0.1}),
        (f"{_GREEDY} --seq-aux", {"balance": "seq_aux_loss", "balance_weight": 0.1}),
    ],
)
def test_routers(flags, expected):
    common = "--moe-aux-loss-coeff 0.1 --moe-router-topk-scaling-factor 16"
    router = run(f"{MOE} {common} {BALANCE} {flags}").model.branch(MoEConfig).router
    assert {field: getattr(router, field) for field in expected} == expected


def test_seq_aux_says_what_it_trains():
    assert "trains seq_aux_loss" in notices(MOE + "--seq-aux --moe-aux-loss-coeff 0.1")[0]
    assert notices(MOE + "--seq-aux") == ["these flags have no effect here: --seq-aux"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (GPT + "--mtp-num-layers 2", (2, "*-", True)),
        (MOE + "--mtp-num-layers 1 --first-k-dense-replace 1", (1, "*E", False)),
        (MOE + "--mtp-num-layers 1 --moe-layer-freq 2 " + spec("bailing"), (1, "*-", False)),
        (MOE + "--mtp-num-layers 1 --mtp-after-norm " + spec("bailing"), (1, "*E", True)),
        (HYBRID + "*G|--/*E/*E", (2, "*E", True)),
        (HYBRID + "--G*/-", (1, "-", True)),
        (HYBRID + "*- --mtp-num-layers 3 --mtp-hybrid-override-pattern *E", (3, "*E", True)),
    ],
)
def test_multi_token_prediction(flags, expected):
    mtp = run(flags).model.mtp
    assert (mtp.depth, mtp.pattern, mtp.after_norm) == expected


def test_the_options_of_multi_token_prediction():
    options = "--mtp-use-repeated-layer --mtp-detach-heads --mtp-loss-scaling-factor 0.3"
    mtp = model(f"{GPT} {options} --mtp-num-layers 2").mtp
    assert (mtp.shared, mtp.detach, mtp.loss_weight) == (True, True, 0.3)
    assert model(f"{GPT} {options} --mtp-num-layers 0") == model(GPT)


def test_experts_that_only_multi_token_prediction_has_are_laid_out_too():
    config = run(f"{HYBRID} *-/E --moe-latent-size 8 {EP} 2")
    assert (config.mesh.ep, config.model.moe.latent) == (2, 8)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (MODERN + spec("deepseek"), "needs --multi-latent-attention"),
        (LATENT + spec("qwen3"), "--multi-latent-attention goes only with"),
        (HYBRID + "*- --multi-latent-attention", "--multi-latent-attention goes only with"),
        (LATENT + spec("deepseek") + "--add-qkv-bias", "--add-qkv-bias"),
        (LATENT + spec("plm") + "--q-lora-rank 4", "--q-lora-rank"),
        (LATENT + "--enable-mla-scale-q-lora", "--q-lora-rank"),
        (LATENT + "--qk-pos-emb-head-dim 3", "--qk-pos-emb-head-dim must be even"),
        (LATENT + "--rotary-interleaved", "--rotary-interleaved"),
        (LATENT + "--attention-output-gate", "--attention-output-gate"),
        (MODERN + "--rope-type yarn", "--rope-scaling-type yarn"),
        (MODERN + f"{VARIANT} gdn2", "Kimi"),
        (MODERN + f"{VARIANT} dsa", "sparse attention"),
        (MODERN + f"{VARIANT} gdn", "--linear-attention-freq"),
        (MODERN + f"{VARIANT} gdn --linear-attention-freq 0", "--linear-attention-freq must"),
        (GPT + f"{VARIANT} gdn --linear-attention-freq 2", "--swiglu"),
        (MODERN + "--full-attention-interval 2 --linear-num-key-heads 3", "--linear-num-key-heads"),
        (MODERN + "--full-attention-interval 2 --linear-key-head-dim 0", "--linear-key-head-dim"),
        (f"{HYBRID} G- --linear-num-key-heads 1 {TP} 2", "--linear-num-key-heads"),
        (MINDSPEED + "--full-attention-interval 2", "put G in the pattern"),
        (HYBRID + "*K", "'K' is refused: Kimi"),
        (HYBRID + "*-/+E", r"'\+' is refused"),
        (HYBRID + "*-/*E/*-", "depths differ"),
        (HYBRID + "*- --mtp-num-layers 1", "--mtp-hybrid-override-pattern"),
        (GPT + "--mtp-num-layers 2 --mtp-after-norm", "--mtp-after-norm is refused"),
        (GPT + "--mtp-num-layers 100", "--mtp-num-layers must"),
        (MODERN + "--mtp-num-layers 1 --scale-emb 2", "--scale-emb cannot go with"),
        (GPT + "--window-size 7,1", "--window-size needs"),
        (GPT + "--window-size 7,0 --sliding-window 7", "not both"),
        (GPT + "--window-size 7,0 --window-attn-skip-freq [1]", "lists 1 layers"),
        (GPT + "--window-size 7,0 --window-attn-skip-freq 2 --mtp-num-layers 1", "another window"),
        (GPT + "--scale-depth 1.4", "--disable-bias-linear"),
        (MOE + f"{BALANCE} sparsemixer_topk --moe-router-topk 3", "--moe-router-topk 2"),
        (MOE + f"{BALANCE} group_limited_greedy", "--moe-router-group-topk"),
        (MOE + f"{BALANCE} pai_megatron_aux_loss --moe-router-enable-expert-bias", "expert-bias"),
    ],
)
def test_errors_name_the_flag(flags, message):
    with pytest.raises(InputError, match=message):
        run(flags)
