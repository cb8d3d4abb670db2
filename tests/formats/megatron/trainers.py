"""Checkpoints laid out as upstream's trainers save them."""

import io
import shutil

import torch
from torch.distributed import checkpoint as dcp

from jaxmodel.formats import write_model

LAYOUTS = ("torch", "common.pt", "common_state", "wrapped common_state")


class _BytesAsTheyAre(dcp.DefaultSavePlanner):
    """Megatron's planner does not pickle an entry of bytes again."""

    def transform_object(self, write_item, value):
        return value


def trainers_save(folder, stored, *, layout="torch", step=4, tp=1, drop=(), **arguments):
    """A `--save` folder with these arguments over our own. The result is its one iteration."""
    write_model(stored, folder, format="megatron", tp=tp)
    (folder / "flags.txt").unlink()
    (folder / "latest_checkpointed_iteration.txt").write_text(str(step))
    iteration = (folder / "release").rename(folder / f"iter_{step:07}")
    for path in iteration.glob("*/*.pt"):
        saved = torch.load(path, weights_only=False) | {"iteration": step}
        for key in ("jaxmodel_padding_rows", *drop):
            vars(saved["args"]).pop(key, None)
        vars(saved["args"]).update(arguments)
        torch.save(saved, path)
    if layout == "torch":
        return iteration
    shutil.rmtree(iteration)
    state = {key: value for key, value in saved.pop("model").items() if value is not None}
    if layout != "common.pt":
        state["common_state/shard_0_1"] = io.BytesIO()
        torch.save([saved], state["common_state/shard_0_1"])
    planner = _BytesAsTheyAre() if layout == "common_state" else None
    dcp.save(state, checkpoint_id=iteration, planner=planner, no_dist=True)
    if layout == "common.pt":
        torch.save(saved, iteration / "common.pt")
    return iteration
