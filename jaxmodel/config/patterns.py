"""Layer patterns such as `M*-E`, and Megatron's allocation of layers from ratios."""

from jaxmodel.config.fields import MAX_LAYERS
from jaxmodel.support.errors import require

SYMBOLS = {"M": "mamba2", "G": "delta", "*": "attention", "-": "mlp", "E": "moe"}
SYMBOL_OF = {kind: symbol for symbol, kind in SYMBOLS.items()}


def parse_pattern(pattern: str) -> str:
    """The pattern's layer symbols, without the pipeline boundaries `|`."""
    symbols = pattern.replace("|", "")
    require(symbols, f"the pattern {pattern!r} has no layers; use M, G, *, - and E")
    require(
        len(symbols) <= MAX_LAYERS,
        f"the pattern has {len(symbols)} layers, and the limit is {MAX_LAYERS}",
    )
    for symbol in symbols:
        require(
            symbol in SYMBOLS,
            f"the pattern {pattern!r} holds {symbol!r}; "
            "use M (Mamba2), G (gated delta rule), * (attention), - (MLP), E (experts) and |",
        )
    return symbols


def allocate_pattern(
    num_layers: int,
    *,
    attention_ratio: float = 0.0,
    mlp_ratio: float = 0.0,
    override: str | None = None,
) -> str:
    """Spread attention and MLP layers evenly among Mamba2 layers, as Megatron does.

    An `override` wins, but must have `num_layers` layers and, if a ratio is given, as many of
    each kind as the ratios ask for.
    """
    require(
        0 < num_layers <= MAX_LAYERS,
        f"the number of layers must be from 1 to {MAX_LAYERS}, not {num_layers}",
    )
    require(
        attention_ratio >= 0 and mlp_ratio >= 0 and attention_ratio + mlp_ratio <= 1,
        f"the attention ratio ({attention_ratio}) and the MLP ratio ({mlp_ratio}) "
        "must be 0 or more and add up to at most 1",
    )
    attention, mlp = round(num_layers * attention_ratio), round(num_layers * mlp_ratio)
    layers = ["M"] * num_layers
    _sweep(layers, "*", (num_layers - attention) / (attention + 1))
    if mlp:
        _sweep(layers, "-", (num_layers - attention - mlp) / mlp)
    allocated = "".join(layers)
    if override is None:
        return allocated
    symbols = parse_pattern(override)
    require(
        len(symbols) == num_layers,
        f"the pattern {override!r} has {len(symbols)} layers, not {num_layers}",
    )
    require(
        not (attention_ratio or mlp_ratio) or sorted(symbols) == sorted(allocated),
        f"the pattern {override!r} and the ratios, which give {allocated!r}, "
        "differ in their numbers of M, * and -; drop the ratios",
    )
    return override


def _sweep(layers: list[str], symbol: str, gap: float) -> None:
    counter = gap
    for index, current in enumerate(layers):
        if current != "M":
            continue
        if counter < 0.5:
            layers[index] = symbol
            counter += gap
        else:
            counter -= 1
