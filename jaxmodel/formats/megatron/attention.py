"""The attention flags as an `AttentionConfig`, and the window of each layer."""

from jaxmodel.config import AttentionConfig, NormConfig
from jaxmodel.formats.megatron.flags import Flags, errors_as_flags
from jaxmodel.formats.megatron.latent import is_latent, read_latent
from jaxmodel.formats.megatron.rope import read_rope
from jaxmodel.formats.megatron.stacks import all_but_every, spec_module
from jaxmodel.support.errors import require


def read_attention(flags: Flags, hidden: int, norm: NormConfig) -> AttentionConfig:
    """The attention of every layer, without its window."""
    qwen3_next = flags.full_attention_interval or spec_module(flags) == "qwen3_next_spec"
    common = AttentionConfig(
        heads=flags.needed("num_attention_heads", "attention"),
        gate=flags.attention_output_gate or bool(qwen3_next),
        out_bias=flags.add_dense_bias or not flags.disable_bias_linear,
        dropout=flags.attention_dropout,
    )
    if is_latent(flags):
        require(
            not common.gate,
            "--multi-latent-attention cannot go with --attention-output-gate or "
            "--full-attention-interval; remove one of them",
        )
        return read_latent(flags, common, hidden, norm)
    heads = common.heads
    require(
        flags.kv_channels or hidden % heads == 0,
        f"--num-attention-heads ({heads}) must divide --hidden-size ({hidden}), "
        "or give --kv-channels",
    )
    head_dim = flags.kv_channels or hidden // heads
    with errors_as_flags(heads="--num-attention-heads", kv_heads="--num-query-groups"):
        return common.replace(
            kv_heads=flags.num_query_groups if flags.group_query_attention else heads,
            head_dim=head_dim,
            rope=read_rope(flags, head_dim),
            qkv_bias=not flags.disable_bias_linear or flags.add_qkv_bias,
            qk_norm=norm if flags.qk_layernorm else None,
            scale=flags.softmax_scale,
        )


def read_windows(flags: Flags, layers: int) -> list[int | None]:
    """The window in each of upstream's layers. Both flags count only the tokens before a query."""
    require(
        flags.sliding_window is None or not flags.window_size,
        "give --sliding-window or --window-size, not both",
    )
    if flags.sliding_window is not None:
        return [flags.sliding_window + 1] * layers
    if not flags.window_size or flags.window_size[0] < 0:
        return [None] * layers
    window, frequency = flags.window_size[0] + 1, flags.window_attn_skip_freq
    if frequency is None:
        return [window] * layers
    windowed = all_but_every(frequency, layers, "--window-attn-skip-freq")
    return [window if on else None for on in windowed]
