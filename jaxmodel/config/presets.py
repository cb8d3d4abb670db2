"""Named run configs."""

from collections.abc import Callable

from jaxmodel.config.dense import AttentionConfig, MLPConfig
from jaxmodel.config.model import ModelConfig
from jaxmodel.config.moe import MoEConfig, RouterConfig
from jaxmodel.config.ssm import Mamba2Config
from jaxmodel.config.training import OptimizerConfig, RunConfig, TrainConfig
from jaxmodel.errors import InputError, suggestion

BYTE_VOCAB_SIZE = 260
"""256 bytes and the end-of-document token (256), padded so that four devices divide it."""


def _tiny() -> RunConfig:
    """The demo's hybrid, in the shape of Hugging Face's `granitemoehybrid`."""
    model = ModelConfig(
        pattern="ME*E",
        hidden_size=128,
        vocab_size=BYTE_VOCAB_SIZE,
        mamba2=Mamba2Config(head_dim=32, d_state=32, implementation="associative"),
        attention=AttentionConfig(heads=4, kv_heads=2),
        moe=MoEConfig(
            experts=8,
            expert=MLPConfig(width=64),
            shared=MLPConfig(width=128),
            router=RouterConfig(balance_weight=0.01, z_weight=0.001),
        ),
        tied_head=True,
        max_length=4096,
    )
    return RunConfig(
        model=model,
        train=TrainConfig(steps=400, batch_size=8, seq_len=128, save_every=200),
        optimizer=OptimizerConfig(lr=5e-3, min_lr=3e-4, warmup_steps=20),
    )


PRESETS: dict[str, Callable[[], RunConfig]] = {"tiny": _tiny}


def preset(name: str) -> RunConfig:
    """The run config of a preset. Its model is `preset(name).model`."""
    if name not in PRESETS:
        raise InputError(f"there is no preset {name!r}; {suggestion(name, PRESETS)}")
    return PRESETS[name]()
