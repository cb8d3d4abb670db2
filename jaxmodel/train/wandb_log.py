"""A run's metrics in Weights & Biases."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxmodel.checkpoint.record import Record
from jaxmodel.checkpoint.runs import RunFolder
from jaxmodel.checkpoint.storage import brief
from jaxmodel.support.errors import InputError
from jaxmodel.support.files import is_remote
from jaxmodel.train.logs import errors_as_notices
from jaxmodel.train.metrics import scalars


@contextlib.contextmanager
def wandb_log(
    options: Mapping[str, Any], record: Record, folder: RunFolder | None
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a function that logs a step. A resumed run goes on in the same W&B run."""
    import wandb

    defaults: dict[str, Any] = {"config": record.config.to_dict()}
    if folder:
        identity = f"{folder.path.name} {record.started} {record.data} {record.ancestor}"
        defaults |= {"id": hashlib.sha256(identity.encode()).hexdigest()[:16], "resume": "allow"}
        defaults |= {"name": folder.path.name}
        defaults |= {} if is_remote(folder.name) else {"dir": folder.name}
    try:
        run = wandb.init(**defaults | {k: v for k, v in options.items() if v is not None})
    except (wandb.Error, TypeError, ValueError) as error:
        raise InputError(
            f"Weights & Biases did not start ({brief(error)}); check its options, run wandb login, "
            "or set WANDB_MODE=offline"
        ) from None
    # W&B's own step cannot go back, so it would drop the steps that a resume does again.
    run.define_metric("*", step_metric="step")

    def log(step: Mapping[str, Any]) -> None:
        with errors_as_notices("Weights & Biases is behind the run, which goes on"):
            run.log({"step": step["step"]} | scalars(step))

    status = 1
    try:
        yield log
        status = 0
    finally:
        with errors_as_notices("Weights & Biases did not finish"):
            run.finish(exit_code=status)
