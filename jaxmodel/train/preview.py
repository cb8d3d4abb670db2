"""What a run would do, as text. It reads the data, but no weights, and writes nothing."""

import json

from jaxmodel.checkpoint.runs import RunFolder
from jaxmodel.config import RunConfig
from jaxmodel.config.base import plain
from jaxmodel.config.weights import weight_specs
from jaxmodel.data.preview import CLOSE, OPEN, marked_sample
from jaxmodel.support.files import PathLike
from jaxmodel.train import checks
from jaxmodel.train.course import prepare, trained_share
from jaxmodel.train.initial_model import InitialModel
from jaxmodel.train.resume import require_same_optimizer
from jaxmodel.train.start_point import find_start_point


def preview(
    config: RunConfig,
    out: PathLike | None,
    *,
    init: InitialModel | None,
    load: PathLike | None,
    load_step: int | None,
    phase: bool,
    cache_dir: PathLike | None,
) -> str:
    """The settings, the run's length and its first sample. The options are those of `run`."""
    checks.check_config(config)
    folder, source = (None if path is None else RunFolder(path) for path in (out, load))
    point = find_start_point(config, folder, source, init, load_step)
    in_place = folder is not None and point.folder is folder
    course, data = prepare(
        config,
        point,
        in_place=in_place,
        phase=phase,
        samples=None,
        cache_dir=cache_dir,
        started=point.record.started if point.record else None,
        outputs=[out],
    )
    config, order, epoch = course.config, course.order, course.epoch()
    require_same_optimizer(point, config)

    lines = []
    for name in ("train", "optimizer", "data", "mesh", "lora"):
        keys = plain(getattr(config, name)) or {}
        lines += [f"[{name}]"] * bool(keys)
        lines += [f"{key} = {json.dumps(x)}" for key, x in keys.items() if x not in (None, [])]
    lines += ["", f"parameters that train: {trained_share(config)}"]
    specs = config.tuning.apply(weight_specs(config.model)).items()
    adapted = (".".join(name.split(".")[-2:]) for name, spec in specs if spec.adapter_scale)
    lines += [f"adapters on: {', '.join(dict.fromkeys(adapted))}"] * bool(config.lora)
    samples = order.consumed(course.last)
    lines += [
        f"steps: {course.last}" + f", of which {course.start} are done" * bool(course.start),
        f"epochs: {samples / epoch:.3g} ({samples:,} rows of {config.train.seq_len} tokens, "
        f"with {epoch:,.0f} in an epoch)",
        "",
        f"a sample, with loss on the text between {OPEN} and {CLOSE}:",
        marked_sample(
            data.train[min(order.consumed(course.start), len(data.train) - 1)], data.assets
        ),
    ]
    return "\n".join(lines)
