"""Valid model configs across all options, for property tests."""

from hypothesis import strategies as st

from jaxmodel.config import ModelConfig

flag = st.booleans()
factor = st.sampled_from([1.0, 0.7, 1.4])


def among(*values):
    return st.sampled_from(values)


def fields(**values):
    return st.fixed_dictionaries(
        {k: v if isinstance(v, st.SearchStrategy) else st.just(v) for k, v in values.items()}
    )


def branch(kind, **values):
    return fields(kind=kind, input_scale=factor, output_scale=factor, **values)


norm = fields(type=among("rms", "layer"), eps=among(1e-5, 0.1), zero_centered=flag)
mixer = {"d_conv": among(4, 1, 3), "in_bias": flag, "out_bias": flag, "conv_bias": flag}
mamba2 = branch(
    "mamba2",
    d_inner=30,
    d_ssm=among(30, 18),
    head_dim=3,
    d_state=5,
    groups=among(2, 1),
    chunk_size=among(4, None, 3),
    d_per_channel=flag,
    norm=among(True, False),
    norm_before_gate=flag,
    norm_eps=among(1e-5, 0.05),
    norm_group_size=among(None, 6),
    dt_limit=among((0, "inf"), (0.3, 0.9)),
    section_scales=st.tuples(*[factor] * 5),
    implementation=among("auto", "associative", "reference"),
    **mixer,
)
mamba1 = branch(
    "mamba1",
    d_inner=14,
    d_state=5,
    dt_rank=3,
    chunk_size=among(4, None),
    inner_norm_eps=among(None, 1e-3),
    implementation=among("auto", "associative"),
    **mixer,
)
scaling = among(
    None,
    {"kind": "linear", "factor": 2.5},
    {"kind": "dynamic", "factor": 2.5, "original_length": 8},
    {"kind": "llama3", "original_length": 16},
    {"kind": "yarn", "factor": 4, "original_length": 16},
    {
        "kind": "longrope",
        "long_factors": (2, 3, 5),
        "short_factors": (1, 1.1, 1.2),
        "original_length": 8,
        "long_magnitude": 1.2,
    },
)
attention = branch(
    "attention",
    heads=4,
    kv_heads=among(2, 1, 4),
    head_dim=among(10, 6),
    rope=fields(base=50, width=6, interleaved=flag, scaling=scaling) | st.none(),
    qkv_bias=flag,
    out_bias=flag,
    qk_norm=st.none() | norm,
    scale=among(None, 0.5),
    key_scale=factor,
)
mlp = st.builds(
    lambda shape, gating: shape | gating,
    fields(width=11, activation=among("silu", "gelu", "gelu_tanh", "relu", "relu2"), bias=flag),
    among({"gated": True}, {"gated": False}, {"gate_scale": 0.6}),
)
choice = among(
    {"score": "softmax"},
    {"score": "softmax", "groups": 3, "top_groups": 2},
    {"score": "pre_softmax", "top_k": 1},
    {"score": "pre_softmax", "top_k": 3, "normalize": True, "expert_bias": True},
    {"score": "sigmoid", "expert_bias": True, "groups": 2, "top_groups": 1},
    {"score": "sigmoid", "top_k": 1, "balance": "sinkhorn"},
    {"capacity_factor": 0.8, "micro_batch": 2},
    {"capacity_factor": 0.8, "drop_policy": "position"},
)
moe = st.builds(
    lambda moe, shared: moe | shared,
    branch(
        "moe",
        experts=6,
        expert=mlp,
        router=st.builds(lambda a, b: a | b, choice, fields(scale=factor, bias=flag)),
    ),
    st.just({}) | fields(shared=mlp, shared_gate=flag),
)
BRANCHES = {"mamba2": mamba2, "mamba1": mamba1, "attention": attention, "mlp": mlp, "moe": moe}


@st.composite
def model_configs(draw, kind):
    """One or two equal layers with a branch of this kind, and perhaps a second branch."""
    kinds = {kind, draw(among(kind, *BRANCHES))}
    branches = [draw(BRANCHES[name]) | {"kind": name} for name in sorted(kinds)]
    stack = fields(
        hidden_size=12,
        vocab_size=19,
        layers=[{"branches": branches, "shared_norm": draw(flag)}] * draw(among(2, 1)),
        norm=norm,
        final_norm=flag | norm,
        tied_head=flag,
        head_bias=flag,
        max_length=32,
        learned_positions=flag,
        rope_length=among(None, 8),
        embedding_scale=factor,
        logit_scale=factor,
        residual_fp32=flag,
    )
    return ModelConfig.from_dict(draw(stack))
