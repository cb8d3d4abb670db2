"""The loop that steps the engine, and that keeps the other ranks' engines in step with it."""

import itertools
import queue
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from jaxmodel.formats.replies import Reply
from jaxmodel.support import progress
from jaxmodel.support.errors import InputError
from torch_bridge.device import is_out_of_memory
from torch_bridge.engine import Engine
from torch_bridge.server.metrics import Metrics
from torch_bridge.server.orders import Service, Wish

_IDLE_SECONDS = 0.2  # Between two looks at whether to end. No rank's collective waits longer.

Changes = list[tuple[int, Wish | None]]
"""By a job's number: add this, or cancel it. The first rank sends these before each step."""


class Job(NamedTuple):
    """A reply that a request waits for. The worker calls `wake` at its end, or at each token."""

    number: int
    wish: Wish
    reply: Reply
    wake: Callable[[], None]
    each_token: bool
    queued: float


class Worker:
    """`lead` runs in the thread that owns the device. Another calls `submit` and `cancel`.

    Args:
        group: All ranks, over gloo, if there are several.
    """

    def __init__(self, engine: Engine, service: Service, group: "dist.ProcessGroup | None") -> None:
        self.metrics, self.failed = Metrics(engine), False
        self._engine, self._service, self._group = engine, service, group
        self._inbox: queue.SimpleQueue[tuple[Sequence[Job], bool]] = queue.SimpleQueue()
        self._jobs: dict[Reply, Job] = {}
        self._numbers = itertools.count()

    def submit(
        self, wishes: Sequence[Wish], wake: Callable[[], None], *, each_token: bool
    ) -> list[Job]:
        now, reply = time.monotonic(), self._service.reply
        jobs = [
            Job(next(self._numbers), wish, reply(wish), wake, each_token, now) for wish in wishes
        ]
        self._inbox.put((jobs, True))
        return jobs

    def cancel(self, jobs: Sequence[Job]) -> None:
        if unfinished := [job for job in jobs if not job.reply.finish]:
            self._inbox.put((unfinished, False))

    def lead(self, is_serving: Callable[[], bool]) -> None:
        """Step the engine until the server has ended."""
        while is_serving():
            mail = self._mail(wait=not self._engine.busy)
            self._jobs |= {job.reply: job for job, is_new in mail if is_new}
            self._share([(job.number, job.wish if is_new else None) for job, is_new in mail])
            for job, is_new in mail:
                if is_new:
                    self._engine.add(job.reply)
                elif not job.reply.finish:
                    self._engine.cancel(job.reply)
                    self._retire(job)
            self._report(self._engine.step())
        self._share(None)

    def follow(self) -> None:
        """Do what the first rank does, until it ends."""
        replies: dict[int, Reply] = {}
        while (changes := self._share(None)) is not None:
            for number, wish in changes:
                if wish:
                    replies[number] = self._service.reply(wish)
                    self._engine.add(replies[number])
                elif number in replies:
                    self._engine.cancel(replies[number])
            self._engine.step()
            replies = {number: reply for number, reply in replies.items() if not reply.finish}

    def give_up(self, is_serving: Callable[[], bool]) -> None:
        """After `lead` has failed, answer every request with an error until the server ends."""
        self.failed, jobs = True, list(self._jobs.values())
        while is_serving():
            for job in jobs:
                if not job.reply.finish:
                    job.reply.fail(InputError("the server is stopping; send the request again"))
                job.wake()
            jobs = [job for job, _ in self._mail(wait=True)]

    def _mail(self, *, wait: bool) -> list[tuple[Job, bool]]:
        try:
            letters = [self._inbox.get(wait, _IDLE_SECONDS)]
        except queue.Empty:
            return []
        letters += [self._inbox.get() for _ in range(self._inbox.qsize())]
        return [(job, is_new) for jobs, is_new in letters for job in jobs]

    def _share(self, changes: Changes | None) -> Changes | None:
        """The first rank's changes. None ends the others."""
        box: list[Any] = [changes]
        if self._group is not None:
            dist.broadcast_object_list(box, group=self._group, group_src=0)
        return box[0]

    def _report(self, advanced: Sequence[Reply]) -> None:
        jobs, now = [self._jobs[reply] for reply in advanced], time.monotonic()
        for job in jobs:
            self.metrics.advanced(job.reply, now - job.queued)
            if job.reply.error:
                progress.say(f"a request failed: {explained(job.reply.error)}")
            if job.reply.finish:
                self._retire(job)
            if job.reply.finish or job.each_token:
                job.wake()

    def _retire(self, job: Job) -> None:
        del self._jobs[job.reply]
        self.metrics.finished(job.reply, time.monotonic() - job.queued)


def explained(error: Exception) -> str:
    """A line about an error that cannot quote a prompt, as a library's own message might."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, MemoryError) or is_out_of_memory(error):
        return "the device ran out of memory; lower --prefill-chunk, --slots or --max-length"
    where = traceback.extract_tb(error.__traceback__)[-1:]
    return type(error).__name__ + "".join(f" in {x.name}, line {x.lineno}" for x in where)
