"""A launch changes a loaded model's function only through a flag that it gives."""

import pytest

from jaxmodel.config.compare import differences
from jaxmodel.formats.megatron import model_config
from jaxmodel.formats.megatron.flags import FLAGS, Flags
from jaxmodel.formats.megatron.omitted_flags import FLAGS_OF, omitted

BASE = """--num-layers 2 --hidden-size 16 --num-attention-heads 2 --padded-vocab-size 32
    --disable-bias-linear --no-bias-gelu-fusion --position-embedding-type rope --qk-layernorm
    --max-position-embeddings 64 --num-experts 4 --moe-layer-freq 2
    --moe-router-load-balancing-type aux_loss """
LATENT = "--multi-latent-attention"
YARN = "--rope-scaling-type yarn --rope-scaling-original-max-position-embeddings 16"


def refused(loaded, launched):
    models = [model_config((BASE + flags).split()) for flags in (loaded, launched)]
    assert differences(*models)
    return omitted(Flags((BASE + launched).split()), *models)


@pytest.mark.parametrize(
    ("both", "flags"),
    [
        ("", "--squared-relu"),
        ("", "--norm-epsilon 1e-3"),
        ("", "--apply-layernorm-1p"),
        ("", "--embedding-multiplier-scale 3"),
        ("", "--output-multiplier-scale 3"),
        ("", "--scale-emb 12"),
        ("", "--scale-depth 1.4"),
        ("", "--dim-model-base 4"),
        ("", "--sliding-window 8"),
        ("", "--window-size 8,0 --window-attn-skip-freq 2"),
        ("", "--softmax-scale 0.1"),
        (LATENT, "--enable-mla-scale-kv-lora"),
        (LATENT, "--rotary-scaling-factor 4 --mscale-all-dim 1"),
        ("", "--moe-router-load-balancing-type sparsemixer_topk"),
        ("", "--moe-router-load-balancing-type pai_megatron_aux_loss"),
        ("", "--rotary-percent 0.5"),
        ("", "--rotary-base 500"),
        ("", "--rotary-interleaved"),
        ("", "--rotary-seq-len-interpolation-factor 2"),
        ("", YARN),
        (YARN, "--beta-fast 1.5 --beta-slow 0.01"),
        ("--use-rope-scaling", "--rope-scaling-factor 3"),
        ("", "--moe-router-topk 3"),
        ("", "--moe-router-pre-softmax"),
        ("", "--moe-router-score-function sigmoid"),
        ("", "--moe-router-topk-scaling-factor 2"),
        ("", "--moe-router-num-groups 2 --moe-router-group-topk 1"),
        ("", "--moe-router-load-balancing-type sinkhorn"),
    ],
)
def test_a_flag_may_be_added_and_not_left_out(both, flags):
    assert refused(f"{both} {flags}", both)
    assert not refused(both, f"{both} {flags}")


@pytest.mark.parametrize(
    ("loaded", "launched"),
    [
        ("--moe-router-topk 3", "--moe-router-topk 2"),
        ("--rotary-percent 0.5", "--rotary-percent 1"),
        ("--moe-expert-capacity-factor 1.5", ""),
        ("--mtp-num-layers 1", ""),
    ],
)
def test_a_flag_at_its_default_counts_and_a_capacity_may_go(loaded, launched):
    assert not refused(loaded, launched)


def test_the_table_names_real_flags():
    assert set(" ".join(FLAGS_OF.values()).split()) <= set(FLAGS)
