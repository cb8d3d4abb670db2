"""The processes that share a model, and the collectives between them.

Every rank runs the same tokens, and holds its own part of each branch and of the vocabulary. An
all-reduce adds up the parts of a branch's output, so the hidden states are whole on every rank.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from jaxmodel.support.errors import InputError
from jaxmodel.support.memory import host_memory, require_memory

_BACKENDS = {"npu": "hccl", "cuda": "nccl", "cpu": "gloo"}


@dataclasses.dataclass(frozen=True)
class Ranks:
    """This process's rank, among the `count` that share the model."""

    index: int = 0
    count: int = 1
    group: "dist.ProcessGroup | None" = None

    @classmethod
    def of(cls, group: "dist.ProcessGroup | None") -> Self:
        return (
            cls() if group is None else cls(dist.get_rank(group), dist.get_world_size(group), group)
        )

    def __deepcopy__(self, memo: dict) -> Self:
        return self  # A copy of a model runs in the same processes.

    def __reduce__(self) -> tuple[type, tuple]:
        if self.count > 1:
            raise InputError("a model on several ranks cannot be pickled; keep its state_dict()")
        return type(self), ()

    def require_host_memory(self, each: int, what: str, fix: str) -> None:
        """Refuse a size that this host cannot hold once for each of the ranks on it.

        On a CPU, running out of memory ends the process with no error.
        """
        local = os.environ.get("LOCAL_WORLD_SIZE", "")
        sharing = min(self.count, int(local)) if local.isdecimal() else 1
        where = f" on this host's {sharing} ranks" if sharing > 1 else ""
        require_memory(each * sharing, host_memory(), what + where, fix)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of the ranks' tensors, added in float32. It may overwrite `x`."""
        _require_no_gradient(x)
        total = x.float().contiguous()
        dist.all_reduce(total, group=self.group)
        return total.to(x.dtype)

    def maximum(self, x: Tensor) -> Tensor:
        """The largest of the ranks' values for each entry. It may overwrite `x`."""
        x = x.contiguous()
        dist.all_reduce(x, op=dist.ReduceOp.MAX, group=self.group)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """The ranks' tensors, joined along the last axis."""
        _require_no_gradient(x)
        parts = [x.new_empty(x.shape) for _ in range(self.count)]
        dist.all_gather(parts, x.contiguous(), group=self.group)
        return torch.cat(parts, -1)

    def barrier(self, device: torch.device) -> None:
        """Wait on the host until every rank is here."""
        if self.count > 1:
            self.all_reduce(torch.zeros(1, device=device)).item()

    def broadcast(self, tokens: Tensor) -> Tensor:
        """The first rank's tokens, so that a last-bit difference cannot make the ranks diverge."""
        if self.count > 1:
            dist.broadcast(tokens, group=self.group, group_src=0)
        return tokens

    def host_group(self) -> "dist.ProcessGroup | None":
        """The same ranks over gloo, whose messages never make a device wait. All must call it."""
        if self.group is None or self.count == 1:
            return None
        return dist.new_group(dist.get_process_group_ranks(self.group), backend="gloo")


def _require_no_gradient(x: Tensor) -> None:
    if x.requires_grad:
        raise InputError("gradients do not cross ranks; call the model under torch.no_grad()")


@contextlib.contextmanager
def torchrun_group(device: torch.device) -> Iterator["dist.ProcessGroup | None"]:
    """The group of all ranks if `torchrun` started several, and None otherwise."""
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield None
        return
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield None
        return
    # HCCL gives the ranks 120 s to connect, and one of them may still be downloading the model.
    os.environ.setdefault("HCCL_CONNECT_TIMEOUT", "3600")
    dist.init_process_group(_BACKENDS[device.type])
    yield dist.group.WORLD
    # Not after an error: this can wait for ranks that are in a collective, and hide the message.
    dist.destroy_process_group()
