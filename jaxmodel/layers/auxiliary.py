"""What a forward pass gives beside its hidden states."""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Aux:
    """Named arrays, grouped by what the rest of the model does with them.

    A branch gives its losses and statistics for each row of the batch, and `over_rows` reduces
    them after the last layer. Doing so earlier would make each layer wait for every device.

    Attributes:
        losses: Weighted means over tokens, which are added to the training loss.
        means: Statistics that are means over tokens. A step averages them over its microbatches.
        sums: Those that it adds up, such as an expert's load.
        maxima: Those of which it keeps the largest.
        taps: (batch, seq, ...) arrays. All but "mtp_input" need a call with `taps=True`.
    """

    losses: dict[str, Array] = dataclasses.field(default_factory=dict)
    means: dict[str, Array] = dataclasses.field(default_factory=dict)
    sums: dict[str, Array] = dataclasses.field(default_factory=dict)
    maxima: dict[str, Array] = dataclasses.field(default_factory=dict)
    taps: dict[str, Array] = dataclasses.field(default_factory=dict)

    def __or__(self, other: "Aux") -> Self:
        return type(self)(**{k: group | getattr(other, k) for k, group in vars(self).items()})

    def under(self, prefix: str) -> Self:
        """The same with each name under `prefix`. The empty name becomes `prefix` itself."""
        return type(self)(
            **{
                k: {f"{prefix}.{name}" if name else prefix: x for name, x in group.items()}
                for k, group in vars(self).items()
            }
        )

    def over_rows(self, tokens: Int[Array, " batch"]) -> Self:
        """The values of the whole batch, given each row's number of real tokens."""
        shares = tokens / jnp.maximum(tokens.sum(), 1)
        return dataclasses.replace(
            self,
            losses={name: (x * shares).sum() for name, x in self.losses.items()},
            means={name: (x * shares).sum() for name, x in self.means.items()},
            sums={name: x.sum(0) for name, x in self.sums.items()},
            maxima={name: x.max() for name, x in self.maxima.items()},
        )

    def reduced(self) -> Self:
        """One value from those that a scan over microbatches has stacked."""

        def each(reduce: Callable, group: dict[str, Array]) -> dict[str, Array]:
            return {name: reduce(x, axis=0) for name, x in group.items()}

        return type(self)(
            losses=each(jnp.mean, self.losses),
            means=each(jnp.mean, self.means),
            sums=each(jnp.sum, self.sums),
            maxima=each(jnp.max, self.maxima),
        )

    def total_loss(self) -> Float[Array, ""]:
        return jnp.stack(list(self.losses.values())).sum() if self.losses else jnp.zeros(())

    def statistics(self) -> dict[str, Array]:
        return self.means | self.sums | self.maxima

    def flat(self) -> dict[str, Array]:
        """One dict, as callers get it. Its "loss" is the sum of the losses."""
        return self.losses | self.statistics() | self.taps | {"loss": self.total_loss()}
