"""Small runs that the training tests share, so that few programs are compiled."""

import json
import os
import subprocess
import sys

import numpy as np
import tomli_w

from jaxmodel.checkpoint.runs import COMMIT_FILE
from jaxmodel.checkpoint.sources import open_run
from jaxmodel.config import ModelConfig, RunConfig
from jaxmodel.config.weights import weight_specs

PLAIN = ModelConfig(pattern="--", hidden_size=8, vocab_size=260, mlp={"width": 12}, dropout=0.1)
HYBRID = ModelConfig(
    pattern="M*EM*E",
    hidden_size=16,
    vocab_size=260,
    mamba2={"head_dim": 8, "d_state": 6, "groups": 2, "chunk_size": 4},
    attention={"heads": 4, "kv_heads": 2},
    moe={
        "experts": 8,
        "expert": {"width": 12},
        "router": {
            "score": "sigmoid",
            "expert_bias": True,
            "expert_bias_rate": 0.01,
            "balance_weight": 0.1,
            "z_weight": 0.01,
        },
    },
    init={"std": 0.3},
)


# Every kind of state that a checkpoint must hold: stacked weights, expert bias and noise.
NOISY = ModelConfig(
    pattern="EE",
    hidden_size=8,
    vocab_size=260,
    moe=HYBRID.moe.replace(experts=4, router=HYBRID.moe.router.replace(jitter=0.1)),
    dropout=0.1,
    tied_head=True,
)


def write_documents(path, count=40, seed=0):
    """JSON Lines of documents so short that most rows hold several."""
    rng = np.random.default_rng(seed)
    words = ["scan", "state", "expert", "mesh", "of", "the", "token"]
    texts = (" ".join(rng.choice(words, rng.integers(1, 5))) for _ in range(count))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def run_config(data, model=PLAIN, mesh=None, optimizer=None, **train):
    defaults = {"steps": 6, "batch_size": 8, "seq_len": 16, "save_every": 2, "eval_steps": 0}
    return RunConfig(
        model=model,
        train=defaults | train,
        optimizer={"lr": 1e-2, "decay_steps": 20} | (optimizer or {}),
        data={"paths": [str(data)], "split": (4, 1, 0)},
        mesh=mesh or {},
    )


def write_config(path, config):
    def without_nulls(value):
        if not isinstance(value, dict):
            return value
        return {key: without_nulls(item) for key, item in value.items() if item is not None}

    path.write_text(tomli_w.dumps(without_nulls(config.to_dict())))
    return path


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return {record["step"]: record["loss"] for record in metrics(folder) if "loss" in record}


def weights(folder, step=None):
    stored = open_run(folder, step=step)
    return {name: stored.read(name) for name in weight_specs(stored.config)}


def leave_half_written(checkpoint):
    """As a crash would have, just before Orbax's commit."""
    (checkpoint / COMMIT_FILE).unlink()
    metadata = checkpoint / "_CHECKPOINT_METADATA"
    metadata.write_text(
        json.dumps(json.loads(metadata.read_text()) | {"commit_timestamp_nsecs": None})
    )


def with_train(config, **changes):
    return config.replace(train=config.train.replace(**changes))


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def start_command(*words, script=None, env=None, command="train"):
    """A command in a process of its own, after `script` has had its say."""
    main = "import sys; from jaxmodel.cli.main import main; sys.exit(main())"
    return subprocess.Popen(
        [sys.executable, "-c", f"{script or ''}\n{main}", command, *map(str, words)],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"} | (env or {}),
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    try:
        output = process.communicate(timeout=300)[1]
    finally:
        process.kill()
    assert process.returncode == status, output
    return output
