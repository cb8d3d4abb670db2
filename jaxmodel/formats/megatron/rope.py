"""The rotary flags as a `RopeConfig`."""

from collections.abc import Sequence

from jaxmodel.config.rope import (
    DynamicScaling,
    LinearScaling,
    Llama3Scaling,
    LongRopeScaling,
    RopeConfig,
    Scaling,
    YarnScaling,
)
from jaxmodel.formats.megatron.flags import Flags, errors_as_flags
from jaxmodel.support.errors import notice, require

_ORIGINAL = "rope_scaling_original_max_position_embeddings"


def rope_config(flags: Sequence[str], *, head_dim: int) -> RopeConfig | None:
    """The rotary embedding that these command-line arguments ask for, on heads of this width.

    It is None unless `--position-embedding-type` is `rope`. Other flags may be among them.
    """
    return read_rope(Flags(flags), head_dim)


def position_type(flags: Flags) -> str:
    named = flags.position_embedding_type  # Marks it as read: scripts often give both.
    kind = "rope" if flags.use_rotary_position_embeddings else named
    require(
        kind != "learned_absolute" or not flags.no_position_embedding,
        "--no-position-embedding goes only with rope or none; give --position-embedding-type",
    )
    return kind


def read_rope(flags: Flags, head_dim: int, *, latent: bool = False) -> RopeConfig | None:
    if position_type(flags) != "rope":
        return None
    width = _width(flags, head_dim)
    scaling = _scaling(flags, width, latent=latent)
    glm = flags.use_glm_rope
    require(
        not (glm and isinstance(scaling, YarnScaling | LongRopeScaling)),
        f"--use-glm-rope cannot go with --rope-scaling-type {flags.rope_scaling_type}, whose "
        "magnitude upstream drops there; use --rotary-interleaved",
    )
    base, interleaved = rotary_base(flags), flags.rotary_interleaved or glm
    return RopeConfig(base=base, width=width, interleaved=interleaved, scaling=scaling)


def rotary_base(flags: Flags) -> float:
    require(flags.rotary_base > 1, f"--rotary-base must exceed 1, not {flags.rotary_base}")
    return flags.rotary_base


def _width(flags: Flags, head_dim: int) -> int:
    percent, factor = flags.rotary_percent, flags.partial_rotary_factor
    require(
        percent == 1 or not factor,
        "--rotary-percent and --partial-rotary-factor do the same; give only one",
    )
    width = int(head_dim * (factor or percent))
    source = "--partial-rotary-factor" if factor else "--rotary-percent"
    require(
        width >= 2 and width % 2 == 0,
        f"{source} {factor or percent} of a head of {head_dim} (--kv-channels) rotates {width} "
        "channels; make that an even number, at least 2",
    )
    return width


def _scaling(flags: Flags, width: int, *, latent: bool) -> Scaling | None:
    kind, linear = flags.rope_scaling_type, flags.rotary_seq_len_interpolation_factor
    active = {
        "--rope-scaling-type": kind,
        "--use-rope-scaling": flags.use_rope_scaling,
        "--rotary-seq-len-interpolation-factor": linear,
        "--dynamic-factor": flags.dynamic_factor > 1,
    }
    names = [name for name, value in active.items() if value]
    require(len(names) < 2, f"{' and '.join(names)} each scale the rotation; give only one")
    if linear:
        return LinearScaling(factor=linear)
    if flags.dynamic_factor > 1:
        length = flags.needed("max_position_embeddings", "--dynamic-factor")
        return DynamicScaling(factor=flags.dynamic_factor, original_length=length)
    if flags.use_rope_scaling:
        return Llama3Scaling(factor=flags.rope_scaling_factor)
    if kind == "llama3":
        return _llama3(flags)
    if kind == "yarn":
        original = flags.needed(_ORIGINAL, "--rope-scaling-type yarn")
        factor = flags.rope_scaling_factor if latent else _yarn_factor(flags, original)
        mscales = flags.rope_scaling_mscale, flags.rope_scaling_mscale_all_dim
        return yarn_scaling(flags, factor, original, *mscales, "--rope-scaling-mscale")
    return _longrope(flags, width) if kind == "longrope" else None


def _llama3(flags: Flags) -> Llama3Scaling:
    by = "--rope-scaling-type llama3"
    with errors_as_flags(
        original_length="--original-max-position-embeddings",
        low_freq_factor="--low-freq-factor",
        high_freq_factor="--high-freq-factor",
    ):
        return Llama3Scaling(
            factor=flags.rope_scaling_factor,
            original_length=flags.needed("original_max_position_embeddings", by),
            low_freq_factor=flags.needed("low_freq_factor", by),
            high_freq_factor=flags.needed("high_freq_factor", by),
        )


def _yarn_factor(flags: Flags, original: int) -> float:
    """MindSpeed reads `--rope-scaling-factor` only in latent attention."""
    longest = flags.needed("max_position_embeddings", "--rope-scaling-type yarn")
    require(
        original <= longest,
        f"--rope-scaling-original-max-position-embeddings ({original}) must be at most "
        f"--max-position-embeddings ({longest})",
    )
    factor = longest / original
    if flags.given("rope_scaling_factor") and flags.rope_scaling_factor != factor:
        notice(
            f"--rope-scaling-factor {flags.rope_scaling_factor:g} has no effect on yarn: as "
            f"upstream, the factor is {longest} / {original} = {factor:g}"
        )
    return factor


def yarn_scaling(
    flags: Flags, factor: float, original: int, top: float, bottom: float, top_flag: str
) -> YarnScaling:
    """Yarn whose magnitude is the ratio of the gains at the mscales `top` and `bottom`."""
    gain = YarnScaling.gain
    magnitude = gain(factor, top) / gain(factor, bottom)
    require(magnitude > 0, f"{top_flag} {top} leaves no positive magnitude; raise it")
    return YarnScaling(
        factor=factor,
        original_length=original,
        beta_fast=flags.rope_scaling_beta_fast or flags.beta_fast,
        beta_slow=flags.rope_scaling_beta_slow or flags.beta_slow,
        magnitude=None if magnitude == gain(factor) else magnitude,
    )


def _longrope(flags: Flags, width: int) -> LongRopeScaling:
    by = "--rope-scaling-type longrope"
    original = flags.needed(_ORIGINAL, by)
    for side in ("long", "short"):
        count = len(flags.needed(f"{side}_factor", by))
        require(
            count == width // 2,
            f"--{side}-factor needs {width // 2} numbers, one for each rotated pair, not {count}",
        )
    long, short = flags.long_mscale, flags.short_mscale
    require(bool(long) == bool(short), "give both --long-mscale and --short-mscale, or neither")
    if not long:
        long = short = LongRopeScaling.gain(flags.needed("max_position_embeddings", by), original)
    flags.longrope_freqs_type  # noqa: B018 - marks it as read; both values give one table
    return LongRopeScaling(
        long_factors=flags.long_factor,
        short_factors=flags.short_factor,
        original_length=original,
        long_magnitude=long,
        short_magnitude=short,
    )
