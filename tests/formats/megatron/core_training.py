"""megatron-core training on CPU processes: python core_training.py FOLDER...

Each folder has a checkpoint `ours`, the batches in `rows.npy`, and `job.json`. megatron-core's own
schedule, gradient buffers, optimiser and learning rates train on them. Halfway, it saves `torch`
and `torch_dist` as its trainer does. `losses.npy` gets the loss of each step.
"""

import contextlib
import sys
from pathlib import Path

import core_ranks
import numpy as np
import torch
import torch.distributed as dist


class OnCpu(torch.overrides.TorchFunctionMode):
    """The optimisers name the device, and know a tensor by its CUDA type."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {
            k: "cpu" if v == "cuda" and k == "device" else v for k, v in (kwargs or {}).items()
        }
        result = function(*args, **kwargs)
        if function is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


def wrapped_chunks(job, saved):
    from megatron.core import mpu
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.enums import ModelType

    virtual = job["config"].get("virtual_pipeline_model_parallel_size")
    buffers = DistributedDataParallelConfig(grad_reduce_in_fp32=True, **job["buffers"])
    chunks = {}
    for stage in range(virtual or 1):
        if virtual:
            mpu.set_virtual_pipeline_model_parallel_rank(stage)
        key, model = f"model{stage}" if virtual else "model", core_ranks.build(job)
        # Out of training mode, experts go with TP without the sequence parallelism that needs CUDA.
        model.eval().load_state_dict(saved[key], strict=True)
        model.model_type = ModelType.encoder_or_decoder
        if job["optimizer"].get("bf16"):
            model.bfloat16()
            model.config.pipeline_dtype = model.config.params_dtype = torch.bfloat16
        chunks[key] = DistributedDataParallel(model.config, buffers, model, stage > 0)
    return chunks


def forward(rows, model):
    def mean(losses):
        return losses.float().mean(), {"loss": losses.detach().float().mean()}

    row = next(rows)
    length = row.shape[1] - 1
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    positions = torch.arange(length).expand(len(row), -1)
    return model(row[:, :-1], positions, mask, labels=row[:, 1:]), mean


def save(folder, name, chunks, optimizer, common):
    from megatron.core import mpu

    rank = folder / "torch" / name
    rank.mkdir(parents=True, exist_ok=True)
    if optimizer.config.use_distributed_optimizer:
        optimizer.save_parameter_state(rank / "distrib_optim.pt")
    state = {key: chunk.state_dict_for_save_checkpoint() for key, chunk in chunks.items()}
    state["optimizer"] = optimizer.state_dict()
    if mpu.get_expert_data_parallel_rank() == 0:
        torch.save(common | state, rank / "model_optim_rng.pt")
    sharded = {}
    for stage, (key, chunk) in enumerate(chunks.items()):
        if len(chunks) > 1:
            mpu.set_virtual_pipeline_model_parallel_rank(stage)
        sharded[key] = chunk.module.sharded_state_dict()
    sharded["optimizer"] = optimizer.sharded_state_dict(sharded)
    core_ranks.save_distributed(sharded | common, folder / "torch_dist")


def run_rank(folder, job, rank):
    from megatron.core import mpu
    from megatron.core.distributed import finalize_model_grads
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
    from megatron.core.pipeline_parallel import get_forward_backward_func

    name, saved = core_ranks.join(folder, job, rank)
    chunks = wrapped_chunks(job, saved)
    models = list(chunks.values())
    optimizer = get_megatron_optimizer(OptimizerConfig(**job["optimizer"]), models)
    schedule = OptimizerParamScheduler(optimizer, **job["schedule"])
    config = models[0].config
    config.finalize_model_grads_func = finalize_model_grads
    if job["buffers"].get("overlap_grad_reduce"):
        config.no_sync_func = models[0].no_sync
    batches, losses = torch.from_numpy(np.load(folder / "rows.npy")).long(), []
    for step, batch in enumerate(batches, 1):
        for model in models:
            model.zero_grad_buffer()
        optimizer.zero_grad()
        own = batch[mpu.get_data_parallel_rank() :: mpu.get_data_parallel_world_size()]
        rows = [iter(own.split(1)) for _ in models]
        results = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=rows,
            model=models,
            num_microbatches=len(own),
            seq_length=own.shape[1] - 1,
            micro_batch_size=1,
        )
        optimizer.step()
        schedule.step(len(batch))
        loss = sum((result["loss"] for result in results), torch.zeros(())) / len(batch)
        dist.all_reduce(loss, group=mpu.get_data_parallel_group())
        losses.append(float(loss))
        if step == len(batches) // 2:
            vars(saved["args"]).update(
                consumed_train_samples=step * len(batch),
                global_batch_size=len(batch),
                train_iters=len(batches),
            )
            save(folder, name, chunks, optimizer, {"args": saved["args"], "iteration": step})
    if rank == job["ranks"] - 1:
        np.save(folder / "losses.npy", losses)


def main():
    core_ranks.without_cuda()
    from megatron.core.optimizer import distrib_optimizer

    distrib_optimizer.quantize_param_shard = lambda *_: None  # It needs Transformer Engine.
    np.product = np.prod  # NumPy 2 has only the second name.
    torch.set_num_threads(1)
    dist._coalescing_manager = lambda *_, **__: contextlib.nullcontext()

    def on_cpu(*args):
        with OnCpu():
            run_rank(*args)

    core_ranks.for_each_job(map(Path, sys.argv[1:]), on_cpu)


if __name__ == "__main__":
    main()
