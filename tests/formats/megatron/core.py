"""Jobs for megatron-core itself, which runs on CPU processes at real layouts."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from jaxmodel.formats import write_model
from jaxmodel.support.scratch import scratch_folder
from tests.formats.megatron.models import MODELS
from tests.helpers import random_stored

RELEASE = "megatron-core==0.12.1"

# The models again, in upstream's own terms.
_COMMON = {
    "num_layers": 4,
    "hidden_size": 12,
    "ffn_hidden_size": 20,
    "num_attention_heads": 8,
    "kv_channels": 6,
    "num_query_groups": 4,
}
_MODERN = _COMMON | {
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "gated_linear_unit": True,
}
_EXPERTS = {
    "qk_layernorm": True,
    "add_qkv_bias": True,
    "num_moe_experts": 8,
    "moe_ffn_hidden_size": 4,
    "moe_shared_expert_intermediate_size": 28,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_topk_scaling_factor": 1.5,
}
_MAMBA = {"mamba_head_dim": 3, "mamba_num_groups": 4, "mamba_state_dim": 5}
_LATENT = _MODERN | {
    "num_layers": 2,
    "num_query_groups": 8,
    "multi_latent_attention": True,
    "qk_layernorm": True,
    "mtp_loss_scaling_factor": 0.1,
    "kv_lora_rank": 10,
    "qk_head_dim": 5,
    "qk_pos_emb_head_dim": 4,
    "v_head_dim": 3,
}
_DEEPSEEK = {
    "q_lora_rank": 14,
    "rotary_scaling_factor": 4,
    "max_position_embeddings": 16,
    "mscale": 0.7,
    "mscale_all_dim": 0.7,
    "mtp_num_layers": 2,
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 4,
    "moe_layer_freq": [0, 1],
}
_LITE = {"q_lora_rank": None, "rope_type": "rope", "rotary_scaling_factor": 1, "mtp_num_layers": 1}
_ROPE = {"position_embedding_type": "rope"}
_TIED = {"share_embeddings_and_output_weights": True}
THEIRS = {
    "gpt2": (_COMMON, _TIED),
    "moe": (_MODERN | _EXPERTS, {"position_embedding_type": "rope", "rotary_percent": 0.67}),
    "hybrid": (_MODERN | _MAMBA, _TIED | {"hybrid_override_pattern": "M*-M"}),
    "latent": (_LATENT | _DEEPSEEK, _ROPE),
    "latent-lite": (_LATENT | _LITE, _ROPE | _TIED),
}


def installed():
    """The package, in the user's cache folder: its dependencies would upset the environment."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "jaxmodel" / RELEASE.replace("==", "-")
    if not folder.exists():
        with scratch_folder(folder.parent) as scratch:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--target", scratch / "new", RELEASE, "einops"], check=True)
            (scratch / "new").rename(folder)
    return folder


def job(name, layout):
    config, model = THEIRS[name]
    axes = {"tp": "tensor", "pp": "pipeline", "ep": "expert", "virtual_stages": "virtual_pipeline"}
    sizes = {f"{axes[key]}_model_parallel_size": n for key, n in layout.items() if key in axes}
    grouped = dict.fromkeys(("moe_grouped_gemm", "moe_use_legacy_grouped_gemm"), True)
    return {
        "config": config | sizes | (grouped if "expert_form" in layout else {}),
        "model": model | {"vocab_size": 28, "max_sequence_length": 16},
        "ranks": math.prod(layout.get(axis, 1) for axis in ("tp", "pp", "ep")),
    }


def prepare(folder, name, layout, job):
    """Write the job, and a random model as the checkpoint `ours`."""
    write_model(random_stored(MODELS[name]), folder / "ours", format="megatron", **layout)
    # Without Transformer Engine, upstream's norms are modules of their own.
    for path in folder.glob("ours/release/*/*.pt"):
        torch.save(_unfused(torch.load(path, weights_only=False)), path)
    (folder / "job.json").write_text(json.dumps(job))


def run(script, folders):
    environment = os.environ | {"PYTHONPATH": str(installed()), "TORCHDYNAMO_DISABLE": "1"}
    command = [sys.executable, "-W", "ignore", Path(__file__).with_name(script), *folders]
    subprocess.run(command, env=environment, check=True, timeout=600)


def _unfused(saved):
    def key_of(key):
        key = key.replace("mixer.in_proj.layer_norm_", "norm.")
        key = key.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
        key = re.sub(r"linear_(q|kv)_up_proj\.layer_norm_", r"\1_layernorm.", key)
        return key.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")

    models = [name for name in saved if name.startswith("model")]
    return saved | {name: {key_of(k): v for k, v in saved[name].items()} for name in models}
