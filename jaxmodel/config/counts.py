"""Parameter and FLOP counts, from a config alone."""

from jaxmodel.config.dense import AttentionConfig
from jaxmodel.config.model import ModelConfig
from jaxmodel.config.moe import MoEConfig
from jaxmodel.config.ssm import Mamba1Config, Mamba2Config
from jaxmodel.config.weights import WeightSpec, branch_specs, weight_specs


def count_parameters(config: ModelConfig, *, active: bool = False) -> int:
    """All trained parameters or, if `active`, those that one token passes through."""
    total = sum(spec.size for spec in weight_specs(config).values() if spec.trainable)
    if not active:
        return total
    return total - sum(
        spec.size - active_size(spec, moe)
        for moe in config.branches(MoEConfig)
        for spec in branch_specs(config, moe).values()
    )


def flops_per_token(config: ModelConfig, seq_len: int, *, training: bool = True) -> float:
    """The FLOPs that the model needs for each token, with a multiply-add counted as two.

    This covers the weights' matmuls and convs, causal attention (half of the square) and each
    scan as a plain recurrence. Training is three times the forward pass; recomputation is not
    counted.
    """
    multiply_adds: float = config.vocab_size * config.hidden_size
    for branch in (branch for layer in config.stack for branch in layer.branches):
        specs = branch_specs(config, branch).values()
        multiply_adds += sum(active_size(spec, branch) for spec in specs if spec.decay)
        match branch:
            case AttentionConfig():
                multiply_adds += branch.heads * branch.head_dim * (seq_len + 1)
            case Mamba2Config():
                multiply_adds += 2 * branch.d_ssm * branch.d_state
            case Mamba1Config():
                multiply_adds += 2 * branch.d_inner * branch.d_state
    return 2.0 * multiply_adds * (3 if training else 1)


def active_size(spec: WeightSpec, branch: object) -> int:
    """How much of a weight one token passes through."""
    if isinstance(branch, MoEConfig) and "experts" in spec.axes:
        return spec.size // branch.experts * branch.router.top_k
    return spec.size
