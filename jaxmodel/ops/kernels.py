"""The one table that chooses a kernel, and the sizes that suit each platform."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxmodel.config import ModelConfig
from jaxmodel.ops import rankings
from jaxmodel.ops.rankings import Choice, Request
from jaxmodel.support.errors import InputError, suggestion


class Kernel(NamedTuple):
    """Where an implementation can run. None means anywhere, or any type.

    Attributes:
        dtypes: The types that it takes on some platforms. On the others it takes all.
        auto: The platforms on which "auto" may choose it before it has been measured there.
        sizes: The chunk or block sizes that `selfcheck` tries beside the default.
        compiled: The platforms on which it is not merely interpreted.
    """

    platforms: tuple[str, ...] | None = None
    dtypes: Mapping[str, tuple[str, ...]] = {}
    auto: tuple[str, ...] | None = None
    sizes: tuple[int, ...] = ()
    compiled: tuple[str, ...] | None = None

    def limit(self, platform: str, dtype: DTypeLike) -> str | None:
        """Why it cannot run there in that type, if it cannot."""
        if self.platforms and platform not in self.platforms:
            return f"runs on a {' or '.join(self.platforms).upper()}, not on a {platform.upper()}"
        dtypes, name = self.dtypes.get(platform), jnp.dtype(dtype).name
        if dtypes and name not in dtypes:
            return f"takes {' or '.join(dtypes)} on a {platform.upper()}, not {name}"
        return None


KERNELS: dict[str, dict[str, Kernel]] = {
    "attention": {
        # The fused kernels multiply in 16 bits, so they cannot serve a float32 model.
        "splash": Kernel(("tpu",), {"tpu": ("bfloat16",)}, sizes=(256, 1024)),
        "cudnn": Kernel(("gpu",), {"gpu": ("bfloat16", "float16")}),
        "xla": Kernel(sizes=(256, 512)),
        "reference": Kernel(auto=()),
    },
    "grouped matmul": {
        "megablox": Kernel(("tpu",), sizes=(128, 256, 512)),
        "xla": Kernel(),
        "reference": Kernel(auto=()),
    },
    "expert exchange": {"ragged": Kernel(("tpu",)), "padded": Kernel()},
    "mamba2 scan": {
        "sequential": Kernel(sizes=(64, 128)),
        "associative": Kernel(auto=()),
        "pallas": Kernel(
            dtypes={"tpu": ("bfloat16", "float32")}, auto=(), sizes=(128, 512), compiled=("tpu",)
        ),
        "reference": Kernel(auto=()),
    },
    "mamba1 scan": {
        "sequential": Kernel(auto=("cpu",)),
        "associative": Kernel(sizes=(16, 128)),
        "reference": Kernel(auto=()),
    },
    "delta rule": {
        "sequential": Kernel(sizes=(32, 128)),
        "associative": Kernel(auto=()),
        "reference": Kernel(auto=()),
    },
    # "cpu" is the form in `ops.cpu`, and "xla" the ordinary `jax.numpy` call.
    "matmul": {"cpu": Kernel(("cpu",)), "xla": Kernel()},
    "sum": {"cpu": Kernel(("cpu",)), "xla": Kernel()},
}
"""Each operation's implementations. Unmeasured, "auto" takes the first that can serve a call."""


def choose(
    operation: str,
    platform: str,
    dtype: DTypeLike,
    name: str = "auto",
    *,
    shape: Mapping[str, int] = {},
    limits: Mapping[str, str | None] = {},
    slow: Collection[str] = (),
) -> Choice:
    """The implementation to run. One that is named never falls back to another.

    Args:
        shape: The sizes by which measurements are kept; `selfcheck.cases` takes the same.
        limits: Why some implementations cannot serve this call, such as "has no dropout".
        slow: Those that can serve it, but that "auto" should pass over.
    """
    kernels, scope = KERNELS[operation], rankings.current(platform)
    if name not in ("auto", *kernels):
        hint = suggestion(str(name), ("auto", *kernels))
        raise InputError(f"unknown implementation {name!r} of the {operation}; {hint}")
    reasons = {k: kernel.limit(platform, dtype) or limits.get(k) for k, kernel in kernels.items()}
    request = Request(operation, jnp.dtype(dtype).name, tuple(shape.items()))
    measured = scope.rankings.choices.get(str(request), ()) if scope.rankings else ()
    order = [*measured, *default_order(operation, platform)]
    default = next(c for c in order if not reasons.get(c.name, "is unknown") and c.name not in slow)
    choice = scope.forced.get(operation, default) if name == "auto" else Choice(name)
    if reasons[choice.name]:
        raise InputError(
            f'the {operation} implementation "{choice.name}" {reasons[choice.name]}; '
            f'set implementation to "{default.name}" or "auto"'
        )
    if name == "auto":
        fast = next((k for k in kernels if platform in (kernels[k].platforms or ())), "")
        why = reasons.get(fast)
        scope.requests[request] = why and f'{operation} cannot use the fast "{fast}", which {why}'
    return choice


def default_order(operation: str, platform: str) -> list[Choice]:
    """What "auto" tries where nothing has been measured."""
    kernels = KERNELS[operation].items()
    return [Choice(name) for name, k in kernels if k.auto is None or platform in k.auto]


def portable(config: ModelConfig) -> ModelConfig:
    """The config with "auto" for each kernel that only one platform has, which it then chooses."""
    bound = {name for table in KERNELS.values() for name, k in table.items() if k.platforms}
    for branch in config.distinct_branches:
        if getattr(branch, "implementation", None) in bound:
            config = config.with_branches(type(branch), implementation="auto")
    return config


class Tuning(NamedTuple):
    """Sizes that change only speed and rounding. The defaults are for accelerators.

    Attributes:
        mamba2_chunk: The tokens of a chunk, unless the caller gives a `chunk_size`.
        mamba2_tile: The scan takes rows and heads in tiles whose state has this many entries.
        delta_tile: The same for the delta rule.
        lanes: They take this many of those at once.
        whole_inverse: The largest matrix that the delta rule inverts without cutting it up.
        kv_block: Attention reads its cache this many slots at a time.
        gathered_per_expert: With at most this many routed rows for each expert, and at most
            `gathered_rows` in all, each row reads its own expert and nothing is sorted.
    """

    mamba2_chunk: int = 256
    mamba1_chunk: int = 64
    delta_chunk: int = 64
    mamba2_tile: float = float("inf")
    delta_tile: float = float("inf")
    whole_inverse: float = float("inf")
    lanes: int = 1
    kv_block: int = 1024
    gathered_per_expert: int = 1
    gathered_rows: float = 16


TUNING = {
    "cpu": Tuning(
        mamba2_chunk=64,  # 32 and 128 are no faster.
        mamba1_chunk=32,
        mamba2_tile=2**17,  # A chunk's arrays then stay in the cache.
        delta_chunk=32,
        delta_tile=2**17,
        whole_inverse=16,
        lanes=2,
        kv_block=256,
        gathered_per_expert=3,
        gathered_rows=float("inf"),
    )
}


def tuning(platform: str) -> Tuning:
    return TUNING.get(platform, Tuning())
