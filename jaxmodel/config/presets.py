"""Named run configs."""

from collections.abc import Callable

from jaxmodel.config.branches import (
    AttentionConfig,
    DeltaConfig,
    Mamba1Config,
    Mamba2Config,
    MLPConfig,
    MoEConfig,
)
from jaxmodel.config.branches.router import RouterConfig
from jaxmodel.config.model import LayerConfig, ModelConfig
from jaxmodel.config.mtp import MTPConfig
from jaxmodel.config.norm import NormConfig
from jaxmodel.config.optimizer import OptimizerConfig
from jaxmodel.config.rope import RopeConfig
from jaxmodel.config.specs import InitConfig
from jaxmodel.config.training import RunConfig, TrainConfig
from jaxmodel.support.errors import InputError, suggestion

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


def _at_scale(model: ModelConfig, *, seq_len: int = 4096, batch_size: int = 256) -> RunConfig:
    """A starting point for a long run. The data and its tokenizer are the user's."""
    train = TrainConfig(
        steps=100_000, batch_size=batch_size, seq_len=seq_len, dtype="bfloat16", remat="full"
    )
    return RunConfig(
        model=model, train=train, optimizer=OptimizerConfig(min_lr=3e-5, warmup_steps=2000)
    )


def _blackmamba(blocks: int, hidden_size: int, width: int, vocab_size: int = 50304) -> ModelConfig:
    """Mamba-1 and top-1 switch blocks in turn, balanced by Sinkhorn in training."""
    router = RouterConfig(
        top_k=1, score="sigmoid", bias=True, balance="sinkhorn", sinkhorn_sharpness=2
    )
    switch = MoEConfig(experts=8, expert=MLPConfig(width=width, activation="gelu"), router=router)
    pair = (LayerConfig(branches=(Mamba1Config(),)), LayerConfig(branches=(switch,)))
    return ModelConfig(
        layers=pair * (blocks // 2),
        hidden_size=hidden_size,
        vocab_size=vocab_size,
        final_norm=NormConfig(type="layer"),
        tied_head=True,
        residual_fp32=True,
        init=InitConfig(scheme="fan_in"),
    )


def _blackmamba_tiny() -> RunConfig:
    return _tiny().replace(model=_blackmamba(4, 64, 128, BYTE_VOCAB_SIZE))


def _mamba2() -> RunConfig:
    """The shape of state-spaces/mamba2-2.7b."""
    model = ModelConfig(
        pattern="M" * 64,
        hidden_size=2560,
        vocab_size=50288,
        tied_head=True,
        residual_fp32=True,
        init=InitConfig(scheme="fan_in"),
    )
    return _at_scale(model)


def _hybrid() -> RunConfig:
    """Mamba2 with a little attention and no position embedding: a `nemotron_h`."""
    model = ModelConfig(
        pattern="M-M-M-M*-M-M-" * 4,
        hidden_size=4096,
        vocab_size=131072,
        mamba2=Mamba2Config(groups=8),
        attention=AttentionConfig(heads=32, kv_heads=8, rope=None),
        mlp=_squared_relu(21504),
    )
    return _at_scale(model)


def _hybrid_moe() -> RunConfig:
    """A `nemotron_h` with 128 experts, of which each token takes 6."""
    router = RouterConfig(top_k=6, score="sigmoid", scale=2.5, expert_bias=True, balance="none")
    model = ModelConfig(
        pattern="MEMEM*E" * 7,
        hidden_size=2688,
        vocab_size=131072,
        mamba2=Mamba2Config(d_inner=4096, groups=8),
        attention=AttentionConfig(heads=32, kv_heads=2, head_dim=128, rope=None),
        moe=MoEConfig(
            experts=128, expert=_squared_relu(1920), shared=_squared_relu(3840), router=router
        ),
    )
    return _at_scale(model)


def _delta_moe() -> RunConfig:
    """The shape of Qwen3.5-35B-A3B: the delta rule, and gated attention in every fourth block."""
    norm, mlp = NormConfig(eps=1e-6, zero_centered=True), MLPConfig(width=512)
    rope, router = RopeConfig(base=1e7, width=64), RouterConfig(top_k=8, balance_weight=2e-4)
    model = ModelConfig(
        pattern="GEGEGE*E" * 10,
        hidden_size=2048,
        vocab_size=248320,
        delta=DeltaConfig(heads=32, key_heads=16),
        attention=AttentionConfig(
            heads=16, kv_heads=2, head_dim=256, gate=True, qk_norm=norm, rope=rope
        ),
        moe=MoEConfig(experts=256, expert=mlp, shared=mlp, shared_gate=True, router=router),
        norm=norm,
        mtp=MTPConfig(pattern="*E"),
        max_length=262144,
    )
    return _at_scale(model)


def _delta_tiny() -> RunConfig:
    large, mlp = _delta_moe().model, MLPConfig(width=64)
    model = large.replace(
        pattern="GE*E",
        hidden_size=128,
        vocab_size=BYTE_VOCAB_SIZE,
        delta=DeltaConfig(heads=4, key_heads=2, head_dim=32),
        attention=large.attention.replace(heads=4, head_dim=32, rope=RopeConfig(width=8)),
        moe=large.moe.replace(
            experts=8, expert=mlp, shared=mlp, router=RouterConfig(balance_weight=0.01)
        ),
        tied_head=True,
        max_length=4096,
    )
    return _tiny().replace(model=model)


def _squared_relu(width: int) -> MLPConfig:
    return MLPConfig(width=width, activation="relu2", gated=False)


PRESETS: dict[str, Callable[[], RunConfig]] = {
    "tiny": _tiny,
    "blackmamba-tiny": _blackmamba_tiny,
    "blackmamba-1.5b": lambda: _at_scale(_blackmamba(30, 1152, 3072), seq_len=2048),
    "blackmamba-2.8b": lambda: _at_scale(_blackmamba(36, 1472, 3872), seq_len=2048),
    "mamba2-2.7b": _mamba2,
    "hybrid-8b": _hybrid,
    "hybrid-moe-30b": _hybrid_moe,
    "delta-tiny": _delta_tiny,
    "delta-moe-35b": _delta_moe,
}


def preset(name: str) -> RunConfig:
    """The run config of a preset. Its model is `preset(name).model`."""
    if name not in PRESETS:
        raise InputError(f"there is no preset {name!r}; {suggestion(name, PRESETS)}")
    return PRESETS[name]()
