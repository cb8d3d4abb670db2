"""Every weight of a model, by the name that model folders and both frameworks use."""

from collections.abc import Sequence

from jaxmodel.config.branches import BranchConfig
from jaxmodel.config.model import LayerConfig, ModelConfig
from jaxmodel.config.specs import ZEROS, Specs, WeightTable


def _table(config: ModelConfig) -> WeightTable:
    return WeightTable(config.hidden_size, len(config.stack), config.init)


def branch_specs(config: ModelConfig, branch: BranchConfig) -> Specs:
    """The weights of one resolved branch, such as `x_proj`."""
    table = _table(config)
    branch.declare_weights(table)
    return table.specs


def layer_specs(config: ModelConfig, layer: LayerConfig) -> Specs:
    """The weights of one resolved layer, such as `norm_scale` and `mamba2.x_proj`."""
    table = _table(config)
    for norm, branch in zip(layer.norm_names, layer.branches, strict=True):
        table.norm(norm, table.embed, config.norm)
        table.specs |= prefixed(f"{branch.kind}.", branch_specs(config, branch))
    return table.specs


def stack_specs(config: ModelConfig, layers: Sequence[LayerConfig] = ()) -> Specs:
    """The weights of the layers, such as `layers.0.mamba2.x_proj`, and of the final norm."""
    specs: Specs = {}
    distinct = {layer: layer_specs(config, layer) for layer in set(layers or config.stack)}
    for index, layer in enumerate(layers or config.stack):
        specs |= prefixed(f"layers.{index}.", distinct[layer])
    return specs | final_norm_specs(config)


def final_norm_specs(config: ModelConfig) -> Specs:
    table = _table(config)
    if config.output_norm:
        table.norm("final_norm", table.embed, config.output_norm)
    return table.specs


def vocabulary_specs(config: ModelConfig) -> Specs:
    """The embeddings and the head. Like the embedding, the head has a row for each token."""
    table, vocab = _table(config), {"vocab": config.vocab_size}
    table.embedding("embedding", vocab)
    if config.learned_positions and config.max_length:
        table.embedding("positions", {"positions": config.max_length})
    if not config.tied_head:
        table.embedding("head", vocab, head=True)
    if config.head_bias:
        table.vector("head_bias", vocab, ZEROS)
    return table.specs


def mtp_input_specs(config: ModelConfig) -> Specs:
    """The weights with which a block of multi-token prediction joins its two inputs."""
    table = _table(config)
    init = table.linear_init(2 * config.hidden_size, False)
    for name in ("embedding", "hidden"):
        table.norm(f"{name}_norm", table.embed, config.norm)
        table.linear(f"{name}_proj", table.embed, {"joined": config.hidden_size}, init=init)
    return table.specs


def mtp_specs(config: ModelConfig) -> Specs:
    """The weights of multi-token prediction, such as `mtp.0.layers.1.mlp.up`."""
    if not config.mtp:
        return {}
    block = mtp_input_specs(config) | stack_specs(config, config.mtp_stack)
    return {f"mtp.{i}.{name}": x for i in range(config.mtp.blocks) for name, x in block.items()}


def weight_specs(config: ModelConfig) -> Specs:
    return vocabulary_specs(config) | stack_specs(config) | mtp_specs(config)


def weight_shapes(config: ModelConfig) -> dict[str, tuple[int, ...]]:
    return {name: spec.shape for name, spec in weight_specs(config).items()}


def prefixed(prefix: str, specs: Specs) -> Specs:
    return {prefix + name: spec for name, spec in specs.items()}
