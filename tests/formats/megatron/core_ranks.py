"""megatron-core on CPU processes: python core_ranks.py FOLDER...

Each folder has a checkpoint `ours`, `tokens.npy`, and the model and layout in `job.json`. Every
rank loads its file strictly and runs the forward pass. Then megatron-core saves `torch` and
`torch_dist`. Only the CUDA kernels are replaced, by plain loops.
"""

import contextlib
import json
import os
import sys
import types
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import functional


class GatedNorm(torch.nn.Module):
    def __init__(self, width, eps, group_size, **_):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(width))
        self.eps, self.group_size = eps, group_size

    def forward(self, y, z):
        runs = (y * functional.silu(z)).unflatten(-1, (-1, self.group_size))
        return functional.rms_norm(runs, (self.group_size,), eps=self.eps).flatten(-2) * self.weight


def scan(x, dt, A, B, C, chunk_size, *, D, dt_bias, **_):
    step = functional.softplus(dt + dt_bias)[..., None, None]
    B, C = (v.repeat_interleave(x.shape[2] // v.shape[2], 2)[..., None, :] for v in (B, C))
    state, outputs = 0, []
    for t in range(x.shape[1]):
        decay = (step[:, t] * A[:, None, None]).exp()
        state = decay * state + step[:, t] * x[:, t, ..., None] * B[:, t]
        outputs.append((state * C[:, t]).sum(-1) + D[:, None] * x[:, t])
    return torch.stack(outputs, 1)


def gmm(rows, weights, counts, trans_b):
    return torch.cat([run @ w for run, w in zip(rows.split(counts.tolist()), weights, strict=True)])


class Attention(torch.nn.Module):
    """Upstream's plain attention cannot take values that are narrower than the keys."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, q, k, v, mask, **_):
        scores = torch.einsum("tbhd,sbhd->bhts", q, k).masked_fill(mask, -torch.inf) * self.scale
        return torch.einsum("bhts,sbhd->tbhd", scores.softmax(-1), v).flatten(2)


def without_cuda():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda: None
    torch.Tensor.cuda = lambda self: self
    kernels = {
        "mamba_ssm.ops.triton.layernorm_gated": {"RMSNorm": GatedNorm},
        "mamba_ssm.ops.triton.ssd_combined": {
            "mamba_chunk_scan_combined": scan,
            "mamba_split_conv1d_scan_combined": None,
        },
        "grouped_gemm": {"ops": types.SimpleNamespace(gmm=gmm)},
    }
    for name, members in kernels.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(members)
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()


def hybrid_spec():
    """Upstream's Mamba stack, with its own plain modules in place of Transformer Engine's."""
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import ModuleSpec, TransformerLayer, TransformerLayerSubmodules
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    engine = types.SimpleNamespace(TENorm=WrappedTorchNorm)
    sys.modules["megatron.core.extensions.transformer_engine"] = engine
    from megatron.core.ssm import mamba_block, mamba_layer, mamba_mixer, mlp_layer

    def some(*names):
        return TransformerLayerSubmodules(**{name: getattr(block, name) for name in names})

    block = get_gpt_layer_local_spec(normalization="RMSNorm").submodules
    linears = mamba_mixer.MambaMixerSubmodules(ColumnParallelLinear, RowParallelLinear)
    mixer = ModuleSpec(mamba_mixer.MambaMixer, {"use_mem_eff_path": False}, linears)
    mamba = mamba_layer.MambaLayerSubmodules(WrappedTorchNorm, mixer, block.mlp_bda)
    attention = some("input_layernorm", "self_attention", "self_attn_bda")
    layers = mamba_block.MambaStackSubmodules(
        ModuleSpec(mamba_layer.MambaLayer, submodules=mamba),
        ModuleSpec(TransformerLayer, submodules=attention),
        ModuleSpec(mlp_layer.MLPLayer, submodules=some("pre_mlp_layernorm", "mlp", "mlp_bda")),
    )
    return ModuleSpec(mamba_block.MambaStack, submodules=layers)


def build(job):
    from megatron.core import mpu
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import (
        get_gpt_decoder_block_spec,
        get_gpt_mtp_block_spec,
    )
    from megatron.core.models.mamba import MambaModel
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    activation = functional.silu if job["config"].get("gated_linear_unit") else functional.gelu
    latent = job["config"].get("multi_latent_attention")
    config = (MLATransformerConfig if latent else TransformerConfig)(
        **job["config"] | {"expert_model_parallel_size": 1},
        activation_func=activation,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
    )
    # Set late: the config ties it to sequence parallelism, which only training needs, and which
    # upstream's plain norm lacks.
    config.expert_model_parallel_size = job["config"].get("expert_model_parallel_size", 1)
    options = job["model"] | {
        "pre_process": mpu.is_pipeline_first_stage(),
        "post_process": mpu.is_pipeline_last_stage(),
        "parallel_output": "optimizer" in job,  # Upstream's loss takes each rank's own logits.
    }
    if "hybrid_override_pattern" in job["model"]:
        return MambaModel(config, hybrid_spec(), **options)
    spec = get_gpt_decoder_block_spec(config, False, normalization=config.normalization)
    for layer in spec.layer_specs if latent else ():
        layer.submodules.self_attention.submodules.core_attention = Attention
    mtp = get_gpt_mtp_block_spec(config, spec, False)
    return GPTModel(config, spec, **options, mtp_block_spec=mtp)


def forward(chunks, tokens, hidden_size):
    """On the last stage: the logits of each depth of multi-token prediction, then the model's."""
    from megatron.core import mpu

    batch, length = tokens.shape
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    for model in chunks:
        if not model.pre_process:
            hidden = torch.empty(length, batch, hidden_size)
            dist.recv(hidden, mpu.get_pipeline_model_parallel_prev_rank())
            model.set_input_tensor(hidden)
        logits, options = [], {}
        if model.post_process:
            model.output_layer.register_forward_hook(lambda *call, to=logits: to.append(call[2][0]))
        if getattr(model, "mtp_process", False):
            model.compute_language_model_loss = lambda labels, _: torch.zeros(labels.shape)
            options = {"labels": tokens}
        out = model(tokens, torch.arange(length).expand(batch, -1), mask, **options)
        if model.post_process:
            return torch.stack(logits).transpose(1, 2)
        dist.send(out.contiguous(), mpu.get_pipeline_model_parallel_next_rank())


def save_distributed(state, folder):
    """Upstream's sharded state dict and planner, through PyTorch's synchronous writer."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.strategies import torch as strategy
    from torch.distributed import checkpoint

    class Synchronous(strategy.TorchDistSaveShardedStrategy):
        def save(self, sharded, path):
            keyed = strategy._replace_state_dict_keys_with_sharded_keys(sharded, True)[0]
            planner = strategy.MCoreSavePlanner(flatten_state_dict=False)
            state = strategy.mcore_to_pyt_state_dict(keyed, False)
            checkpoint.save(state, checkpoint_id=path, planner=planner)

    folder.mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(state, str(folder), Synchronous("torch_dist", 1))


def join(folder, job, rank):
    """Set up the process groups. Returns the name of this rank's folder, and its file in `ours`."""
    from megatron.core import mpu

    sizes = {key: value for key, value in job["config"].items() if key.endswith("parallel_size")}
    store = dist.FileStore(str(folder / "store"), job["ranks"])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=job["ranks"])
    mpu.initialize_model_parallel(**sizes)
    name = f"mp_rank_{mpu.get_tensor_model_parallel_rank():02}"
    if sizes.get("pipeline_model_parallel_size", 1) > 1:
        name += f"_{mpu.get_pipeline_model_parallel_rank():03}"
    if sizes.get("expert_model_parallel_size", 1) > 1:
        name += f"_{mpu.get_expert_model_parallel_rank():03}"
    path = folder / "ours/release" / name / "model_optim_rng.pt"
    return name, torch.load(path, weights_only=False)


def run_rank(folder, job, rank):
    from megatron.core import mpu

    name, saved = join(folder, job, rank)
    virtual = job["config"].get("virtual_pipeline_model_parallel_size")
    chunks, sharded = {}, {"args": saved["args"]}
    for stage in range(virtual or 1):
        if virtual:
            mpu.set_virtual_pipeline_model_parallel_rank(stage)
        key = f"model{stage}" if virtual else "model"
        chunks[key] = build(job).eval()
        chunks[key].load_state_dict(saved[key], strict=True)
        sharded[key] = chunks[key].sharded_state_dict()
    with torch.no_grad():
        tokens = torch.from_numpy(np.load(folder / "tokens.npy"))
        logits = forward(chunks.values(), tokens, job["config"]["hidden_size"])
    if rank == job["ranks"] - 1:
        np.save(folder / "logits.npy", logits.numpy())
    states = {key: model.state_dict_for_save_checkpoint() for key, model in chunks.items()}
    (folder / "torch" / name).mkdir(parents=True)
    torch.save(states, folder / "torch" / name / "model_optim_rng.pt")
    save_distributed(sharded, folder / "torch_dist")


def for_each_job(folders, run):
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    import megatron.core.models.gpt.gpt_layer_specs
    import megatron.core.models.mamba  # noqa: F401 - once, before the ranks fork

    for folder in folders:
        job = json.loads((folder / "job.json").read_text())
        torch.multiprocessing.start_processes(
            lambda rank, folder=folder, job=job: run(folder, job, rank),
            nprocs=job["ranks"],
            start_method="fork",
        )


if __name__ == "__main__":
    without_cuda()
    for_each_job(map(Path, sys.argv[1:]), run_rank)
