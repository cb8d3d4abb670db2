"""Branches and models that between them take every value of every option.

`test_kinds.py` fails until a new kind, option or value is here.
"""

from jaxmodel.config import ModelConfig

SCALES = {"input_scale": 0.7, "output_scale": 1.4}
LAYER_NORM = {"type": "layer", "eps": 0.1, "zero_centered": True}


def rows(shared, *each):
    return [shared | row for row in each]


def rope(**scaling):
    return {"rope": {"base": 50, "width": 6, "scaling": scaling or None}}


MIXER = SCALES | {
    "d_conv": 3,
    "in_bias": True,
    "out_bias": True,
    "conv_bias": False,
    "dt_init_range": (0.01, 0.2),
    "dt_init_floor": 0.02,
}
MLPS = rows(
    {"width": 10},
    {"gate_scale": 0.6, "bias": True},
    {"activation": "gelu", "gated": False},
    {"activation": "gelu_tanh"},
    {"activation": "relu", "bias": True},
    {"activation": "relu2", "gated": False},
)

LATENT = {"kv_rank": 7, "q_rank": 5, "rope_dim": 6, "value_dim": 3, "kv_scale": 1.3, "q_scale": 0.8}
BRANCHES = {
    "mamba2": rows(
        {"expand": 2.5, "head_dim": 5, "d_state": 7, "groups": 2, "chunk_size": 4},
        {"implementation": "associative", "section_scales": (0.7, 1.4, 0.8, 1.2, 0.9), **MIXER},
        {"d_inner": 26, "d_ssm": 20, "norm_group_size": 5, "norm_eps": 0.05, "chunk_size": None},
        {"implementation": "sequential", "norm_before_gate": True, "dt_limit": (0.3, 0.9)},
        {"implementation": "reference", "norm": False, "d_per_channel": True, "groups": 1}
        | {"d_conv": 1, "a_init_range": (2, 3), "conv_init": 0.1},
    ),
    "mamba1": rows(
        {"d_inner": 14, "d_state": 5, "dt_rank": 3, "chunk_size": 4},
        {"implementation": "associative", **MIXER},
        {"d_inner": None, "expand": 1.5, "chunk_size": None, "inner_norm_eps": 1e-3},
        {"implementation": "sequential", "dt_init": "constant", "dt_init_scale": 0.5}
        | {"inner_norm_eps": 0.1, "inner_norm_scales": False},
        {"implementation": "reference", "d_conv": 1},
    ),
    "attention": rows(
        {"heads": 4, "kv_heads": 2, "head_dim": 10},
        {"rope": None, "out_bias": True, "heads": 6, **SCALES},
        {
            "rope": {"interleaved": True},
            "qk_norm": LAYER_NORM,
            "qkv_bias": True,
            "kv_heads": 1,
            "dropout": 0.2,
        },
        rope(kind="linear", factor=2.5) | {"scale": 0.5, "implementation": "reference"},
        rope(kind="dynamic", factor=2.5, original_length=5) | {"implementation": "xla"},
        rope(kind="llama3", factor=3, original_length=16, low_freq_factor=0.5, high_freq_factor=2),
        rope(kind="yarn", factor=4, original_length=16) | {"key_scale": 1.4, "qk_norm": {}},
        rope(
            kind="yarn",
            factor=3,
            original_length=40,
            beta_fast=4,
            beta_slow=0.5,
            truncate=False,
            magnitude=0.9,
        ),
        rope(
            kind="longrope",
            long_factors=(2, 3, 5),
            short_factors=(1, 1.1, 1.2),
            original_length=5,
            long_magnitude=1.2,
            short_magnitude=0.9,
        ),
        {"window": 3, "gate": True, "qkv_bias": True},
        # No bias here: on keys that do not rotate, its gradient is zero, and all rounding.
        {"kv_heads": None, "window": 5, "gate": True, "rope": None}
        | {"latent": {"kv_rank": 30, "rope_dim": 2, "norm": None}},
        {"kv_heads": None, "qkv_bias": True, "latent": LATENT | {"norm": LAYER_NORM}}
        | rope(kind="yarn", factor=4, original_length=16),
    ),
    "mlp": [MLPS[0] | SCALES, *MLPS[1:]],
    "moe": rows(
        {"experts": 4, "expert": MLPS[2]},
        {
            "expert": MLPS[0],
            "shared": MLPS[4],
            "shared_gate": True,
            "placement": "tp_extend_ep",
            **SCALES,
        }
        | {"router": {"balance_weight": 0.3, "z_weight": 0.05, "jitter": 0.1, "bias": True}},
        {"experts": 6, "implementation": "xla"}
        | {
            "router": {
                "score": "sigmoid",
                "top_k": 3,
                "groups": 3,
                "top_groups": 2,
                "group_best": 2,
                "group_weight": 0.1,
                "traffic_weight": 0.2,
                "normalize": False,
                "scale": 1.4,
                "expert_bias": True,
                "expert_bias_rate": 0.1,
                "balance": "seq_aux_loss",
                "balance_weight": 0.2,
            }
        },
        {"expert": MLPS[1], "implementation": "reference"}
        | {
            "router": {
                "score": "sigmoid",
                "top_k": 1,
                "balance": "sinkhorn",
                "sinkhorn_sharpness": 2,
            }
        },
        {"expert": MLPS[3], "placement": "cut"}
        | {
            "router": {
                "score": "pre_softmax",
                "normalize": True,
                "capacity_factor": 0.8,
                "micro_batch": 2,
            }
        },
        {"expert": MLPS[4]}
        | {"router": {"balance": "none", "capacity_factor": 0.8, "drop_policy": "position"}},
        {"latent": 6, "latent_bias": True}
        | {"router": {"score": "sparsemixer", "sparsemixer_eps": 0.4, "scale": 1.2}},
    ),
    "delta": rows(
        {"heads": 4, "key_heads": 2, "head_dim": 5, "key_dim": 7, "chunk_size": 4},
        {"implementation": "associative", "chunk_size": 3, "conv_bias": True, **SCALES},
        {"key_heads": 1, "key_dim": None, "chunk_size": None, "norm_eps": 0.05, "d_conv": 3},
        {
            "implementation": "reference",
            "heads": 2,
            "key_heads": None,
            "a_init_range": (2, 3),
            "d_conv": 1,
        },
        {"implementation": "sequential"},
    ),
}

MODELS = [
    {"tied_head": True, "embedding_scale": 1.4, "residual_fp32": True, "dropout": 0.1}
    | {"mtp": {"loss_weight": 0.4, "pattern": "-"}},
    {"norm": LAYER_NORM, "head_bias": True, "max_length": 32, "learned_positions": True}
    | {"mtp": {"depth": 2, "pattern": "E", "shared": True, "detach": True, "after_norm": False}},
    {"final_norm": LAYER_NORM, "logit_scale": 0.7, "init": {"scheme": "fan_in", "std": 0.1}}
    | {"mtp": {"depth": 2}},
    {"final_norm": False, "rope_length": 5},
]


def model_of(layers, **options):
    return ModelConfig(hidden_size=12, vocab_size=19, layers=layers, **options)


def model_of_kind(kind):
    """A layer for each of the kind's rows. The last is stacked twice, with an MLP beside it."""
    number = list(BRANCHES).index(kind)
    layers = [{"branches": [row | {"kind": kind}]} for row in BRANCHES[kind]]
    if kind != "mlp":
        layers[-1]["branches"].append(MLPS[0] | {"kind": "mlp"})
    layers[-1]["shared_norm"] = number % 2 == 0
    return model_of([*layers, layers[-1]], **MODELS[number % len(MODELS)])
