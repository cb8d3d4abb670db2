"""The flags of multi-token prediction as an `MTPConfig`."""

from jaxmodel.config import MTPConfig
from jaxmodel.config.patterns import parse_pattern
from jaxmodel.formats.megatron.flags import Flags, errors_as_flags
from jaxmodel.formats.megatron.stacks import hybrid_patterns, is_gpt_stack, is_mindspeed
from jaxmodel.support.errors import InputError, notice, require


def read_mtp(flags: Flags, layers: list[str]) -> MTPConfig | None:
    """`layers` are the symbols of upstream's layers. A GPT stack's block is like the last one."""
    depth = flags.mtp_num_layers
    patterns = [layers[-1]] if is_gpt_stack(flags) else hybrid_patterns(flags)[1:]
    if patterns and not is_gpt_stack(flags):
        if depth not in (None, len(patterns)):
            notice(f"--mtp-num-layers {depth} gives way to the pattern's {len(patterns)} depths")
        depth = len(patterns)
    if not depth:
        return None
    if not patterns:
        patterns = [flags.mtp_hybrid_override_pattern]
        require(
            patterns[0],
            "in a Mamba stack, --mtp-num-layers needs the layers of a depth; end the pattern "
            "with them, as in /*E, or give --mtp-hybrid-override-pattern",
        )
    require(
        len(set(patterns)) == 1,
        f"the pattern's depths differ ({'/'.join(patterns)}); repeat one after each /",
    )
    try:
        pattern = parse_pattern(patterns[0])
    except InputError as error:
        raise InputError(f"the layers of multi-token prediction: {error}") from None
    with errors_as_flags(depth="--mtp-num-layers"):
        return MTPConfig(
            depth=depth,
            pattern=pattern,
            shared=flags.mtp_use_repeated_layer,
            loss_weight=flags.mtp_loss_scaling_factor,
            detach=flags.mtp_detach_heads,
            after_norm=flags.mtp_after_norm or not is_mindspeed(flags),
        )
