"""Checkpoints laid out as upstream's trainers save them."""

import io
import itertools
import shutil

import torch
from torch.distributed import checkpoint as dcp
from torch.nn.functional import pad

from jaxmodel.formats import write_model

LAYOUTS = ("torch", "common.pt", "common_state", "wrapped common_state")


class _BytesAsTheyAre(dcp.DefaultSavePlanner):
    """Megatron's planner does not pickle an entry of bytes again."""

    def transform_object(self, write_item, value):
        return value


def adam_state(weight):
    """Moments that follow from the weight. The master of a 16-bit one is a little above it."""
    wide, above = weight.float(), 2**-10 * (weight.itemsize == 2)
    return {"param": wide * (1 + above), "exp_avg": wide * 2, "exp_avg_sq": wide**2}


def _plain_optimizer(weights, count):
    groups = [[w for w in weights if (w.ndim > 1) == decays] for decays in (True, False)]
    states, numbers = [adam_state(w) for group in groups for w in group], itertools.count()
    listed = [
        {"params": [next(numbers) for _ in group], "wd_mult": 1 - i, "step": count}
        for i, group in enumerate(groups)
    ]
    masters = [[adam_state(w)["param"] for w in group if w.itemsize == 2] for group in groups]
    inner = {"state": dict(enumerate(states)), "param_groups": listed}
    return {"optimizer": inner, "fp32_from_fp16_params": masters}


def _flat_buffer(weights):
    """Buckets of three weights, each of which begins at a multiple of 64 within its bucket."""
    states, buffers = [adam_state(weight) for weight in reversed(weights)], {}
    for part in states[0]:
        flat = [state[part].flatten() for state in states]
        padding = [0 if i % 3 == 2 else -len(x) % 64 for i, x in enumerate(flat)]
        buffers[part] = torch.cat([pad(x, (0, n)) for x, n in zip(flat, padding, strict=True)])
    return {(weights[0].dtype, torch.float32): buffers}


def _flat_buffers(weights):
    types = dict.fromkeys(weight.dtype for weight in weights)
    buffers = (_flat_buffer([w for w in weights if w.dtype == dtype]) for dtype in types)
    return {"buckets_coalesced": True} | dict(enumerate(buffers))


def trainers_save(folder, stored, *, layout="torch", step=4, tp=1, drop=(), adam=None, **arguments):
    """A `--save` folder with these arguments over our own. The result is its one iteration.

    `adam` is "plain" or "distributed", for an `adam_state` that has taken `step - 1` updates.
    """
    write_model(stored, folder, format="megatron", tp=tp)
    (folder / "flags.txt").unlink()
    (folder / "latest_checkpointed_iteration.txt").write_text(str(step))
    iteration = (folder / "release").rename(folder / f"iter_{step:07}")
    for path in iteration.glob("*/*.pt"):
        saved = torch.load(path, weights_only=False) | {"iteration": step}
        for key in ("jaxmodel_padding_rows", *drop):
            vars(saved["args"]).pop(key, None)
        vars(saved["args"]).update(arguments)
        trained = {key: weight for key, weight in saved["model"].items() if weight is not None}
        trained = {key: weight for key, weight in trained.items() if "expert_bias" not in key}
        weights = list(trained.values())
        if adam == "plain" and layout == "torch":
            saved["optimizer"] = _plain_optimizer(weights, step - 1)
        elif adam:
            saved["optimizer"] = {"optimizer": {"param_groups": [{"step": step - 1}]}}
            torch.save(_flat_buffers(weights), path.with_name("distrib_optim.pt"))
        torch.save(saved, path)
    if layout == "torch":
        return iteration
    shutil.rmtree(iteration)
    state = {key: value for key, value in saved.pop("model").items() if value is not None}
    for key, weight in trained.items() if adam else ():
        for part, value in adam_state(weight).items():
            flat = value.reshape(*[1] * value.ndim, -1) if adam == "distributed" else value
            state[f"optimizer.state.{part.replace('param', 'fp32_param')}.{key}"] = flat
    if layout != "common.pt":
        state["common_state/shard_0_1"] = io.BytesIO()
        torch.save([saved], state["common_state/shard_0_1"])
    planner = _BytesAsTheyAre() if layout == "common_state" else None
    dcp.save(state, checkpoint_id=iteration, planner=planner, no_dist=True)
    if layout == "common.pt":
        torch.save(saved, iteration / "common.pt")
    return iteration
