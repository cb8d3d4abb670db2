"""Parameter and FLOP counts, from a config alone."""

from jaxmodel.config.model import ModelConfig
from jaxmodel.config.training import RunConfig
from jaxmodel.config.weights import branch_specs, weight_specs


def count_parameters(config: ModelConfig, *, active: bool = False, mtp: bool = False) -> int:
    """All trained parameters or, if `active`, those that one token passes through.

    Those of multi-token prediction count only with `mtp`, since published sizes leave them out.
    """
    config = config if mtp or not config.mtp else config.replace(mtp=None)
    specs = (spec for spec in weight_specs(config).values() if spec.trainable)
    return sum(spec.active_size if active else spec.size for spec in specs)


def flops_per_token(config: ModelConfig, seq_len: int, *, training: bool = True) -> float:
    """The FLOPs that the model needs for each token, with a multiply-add counted as two.

    This covers the weights' matmuls and convs, causal attention (half of the square) and each
    scan as a plain recurrence. Training is three times the forward pass with its multi-token
    prediction; recomputation is not counted.
    """
    depth = config.mtp.depth if config.mtp and training else 0
    flops = 2.0 * config.hidden_size * ((1 + depth) * config.vocab_size)
    flops += 4 * depth * config.hidden_size**2
    for branch in (
        branch for layer in config.stack + depth * config.mtp_stack for branch in layer.branches
    ):
        specs = branch_specs(config, branch).values()
        flops += 2 * sum(spec.active_size for spec in specs if spec.role in ("matrix", "conv"))
        flops += branch.mixing_flops(seq_len)
    return flops * (3 if training else 1)


def training_flops(config: RunConfig) -> float:
    """`flops_per_token` for a run. A frozen matrix has no gradient, and an adapter adds its own."""
    model = config.model
    flops = flops_per_token(model, config.train.seq_len)
    if config.tuning:
        head = "embedding" if model.tied_head else "head"
        for name, spec in config.tuning.apply(weight_specs(model)).items():
            if spec.frozen and (spec.role in ("matrix", "conv") or name == head):
                flops -= 2 * spec.active_size
            elif spec.is_adapter:
                flops += 6 * spec.active_size
    return flops
