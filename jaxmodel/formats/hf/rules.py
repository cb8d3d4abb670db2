"""The config rules that several families share."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from jaxmodel.config.patterns import SYMBOL_OF
from jaxmodel.formats.hf.family import Fields, Rule
from jaxmodel.formats.settings import Settings, json_number
from jaxmodel.support.errors import require

# The first of their names for an activation is the one that is written.
_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


class Key:
    """Maps one `config.json` key to our fields at `paths`.

    `default` is transformers' default, and its type is the type of the key. None means a derived
    size. `name` may list aliases, such as "old|new": the first that is set is read, and the last
    is written.
    """

    def __init__(self, name: str, default: Any, *paths: str) -> None:
        self.aliases, self.default, self.paths = name.split("|"), default, paths

    def read(self, settings: Settings, fields: Fields) -> Fields:
        return dict.fromkeys(self.paths, self.value(settings, settings.spelled(*self.aliases)))

    def write(self, fields: Fields) -> dict[str, Any]:
        values = [fields[path] for path in self.paths if fields.get(path) is not None]
        if not values:
            return {}
        # One key for several biases is true if any is, and the others are written as zeros.
        value = any(values) if isinstance(self.default, bool) else values[0]
        return {self.aliases[-1]: self.stored(value)}

    def value(self, settings: Settings, key: str) -> Any:
        match self.default:
            case bool():
                return settings.flag(key, self.default)
            case int():
                return settings.size(key, self.default)
            case float():
                return settings.number(key, self.default, zero=True)
            case tuple():
                return settings.numbers(key, self.default)
        return settings.optional_size(key)

    def stored(self, value: Any) -> Any:
        return [json_number(item) for item in value] if isinstance(value, tuple) else value


class Activation(Key):
    def value(self, settings: Settings, key: str) -> str:
        return _ACTIVATIONS[settings.choice(key, _ACTIVATIONS, self.default)]

    def stored(self, value: str) -> str:
        return next(theirs for theirs, ours in _ACTIVATIONS.items() if ours == value)


class Length(Key):
    def value(self, settings: Settings, key: str) -> int:
        return settings.length(key, self.default)


class Divisor(Key):
    """A key that divides, where our field multiplies."""

    def value(self, settings: Settings, key: str) -> float:
        return 1 / settings.number(key, self.default)

    def stored(self, value: float) -> float:
        return 1 / value


class Nullable(Key):
    """An absent key means the family's default, and null leaves our field unset."""

    def value(self, settings: Settings, key: str) -> int | None:
        return settings.optional_size(key) if key in settings else self.default


class SharedWidth(Key):
    """The family always has a shared MLP, so experts without one get a narrow one of zeros."""

    def write(self, fields: Fields) -> dict[str, Any]:
        return super().write(fields) or {self.aliases[-1]: 64}


class DtLimit(Key):
    def __init__(self, name: str = "time_step_limit") -> None:
        super().__init__(name, (0.0, math.inf), "mamba2.dt_limit")

    def write(self, fields: Fields) -> dict[str, Any]:
        return {} if fields.get(self.paths[0]) == self.default else super().write(fields)


@dataclasses.dataclass(frozen=True)
class Custom:
    """A rule made from a read function and a write function."""

    reader: Callable[[Settings, Fields], Fields]
    writer: Callable[[Fields], dict[str, Any]] = lambda fields: {}

    def read(self, settings: Settings, fields: Fields) -> Fields:
        return self.reader(settings, fields)

    def write(self, fields: Fields) -> dict[str, Any]:
        return self.writer(fields)


def only(key: str, *allowed: Any, what: str) -> Rule:
    """A key that must be absent, null or one of `allowed`."""

    def read(settings: Settings, fields: Fields) -> Fields:
        settings.only(key, *allowed, what=what)
        return {}

    return Custom(read)


def always(**keys: Any) -> Rule:
    """Keys that are written with these values, over what earlier rules wrote."""
    return Custom(lambda settings, fields: {}, lambda fields: keys)


def blocks(default: int, *names: str) -> Rule:
    """`num_hidden_layers` equal blocks, each made of our layers of the kinds `names`."""
    return Custom(
        lambda settings, _: {"layers": [*names] * block_count(settings, default)},
        lambda fields: {"num_hidden_layers": math.ceil(len(fields["layers"]) / len(names))},
    )


def block_count(settings: Settings, default: int) -> int:
    return settings.layer_count("num_hidden_layers", default)


def interleaved_layers(firsts: list[str], seconds: list[str]) -> Fields:
    return {"layers": [name for pair in zip(firsts, seconds, strict=True) for name in pair]}


def model(*, hidden: int, vocab: int, tied: bool = False, std: float = 0.02) -> tuple[Rule, ...]:
    return (
        Key("hidden_size", hidden, "hidden_size"),
        Key("vocab_size", vocab, "vocab_size"),
        Key("tie_word_embeddings", tied, "tied_head"),
        Key("initializer_range", std, "init.std"),
    )


def attention(
    *,
    kv_heads: int | None,
    length: int,
    head_dim: int | None = None,
    heads: int = 32,
    windowed: bool = False,
) -> tuple[Rule, ...]:
    """A `windowed` family also lists a `windows.Windows`."""
    return (
        Key("num_attention_heads", heads, "attention.heads"),
        Nullable("num_key_value_heads", kv_heads, "attention.kv_heads"),
        Key("attention_head_dim|head_dim", head_dim, "attention.head_dim"),
        Key("attention_dropout", 0.0, "attention.dropout"),
        Length("max_position_embeddings", length, "max_length"),
        *([] if windowed else [Custom(_refuse_window)]),
    )


def _check_heads(fields: Fields) -> dict[str, Any]:
    heads, hidden = fields.get("attention.heads", 1), fields["hidden_size"]
    require(hidden % heads == 0, f"attention.heads is {heads}, where it has a divisor of {hidden}")
    return {}


HEADS_DIVIDE_HIDDEN = Custom(lambda settings, fields: {}, _check_heads)
ATTENTION_BIAS = Key("attention_bias", False, "attention.qkv_bias", "attention.out_bias")
MLP_ACTIVATION = Activation("hidden_act", "silu", "mlp.activation", "moe.expert.activation")
SHARED_ACTIVATION = Activation("hidden_act", "silu", *MLP_ACTIVATION.paths, "moe.shared.activation")


def attention_head_dim(fields: Fields) -> int:
    """The channels of a head that may rotate."""
    if shared := fields.get("attention.latent.rope_dim"):
        return shared
    return fields["attention.head_dim"] or fields["hidden_size"] // fields["attention.heads"]


def _refuse_window(settings: Settings, fields: Fields) -> Fields:
    """In these families, transformers' cache would apply a window and its full pass would not."""
    settings.ignore("sliding_window", "use_sliding_window", "max_window_layers")
    is_set = settings.raw("use_sliding_window", True) and settings.raw("sliding_window") is not None
    if is_set and settings.length("sliding_window") < fields["max_length"]:
        settings.refuse("sliding_window", "in this family, a window")
    return {}


def multi_token(default: int, key: str = "num_nextn_predict_layers", *, most: int = 64) -> Rule:
    """Blocks like the model's last one, but with attention. List it after the layers' rule."""

    def read(settings: Settings, fields: Fields) -> Fields:
        depth = settings.size(settings.spelled("num_mtp_layers", key), default, low=0, high=most)
        pattern = "*" + SYMBOL_OF[fields["layers"][-1]]
        return {"mtp.depth": depth, "mtp.pattern": pattern} if depth else {}

    def write(fields: Fields) -> dict[str, Any]:
        return {key: fields["mtp"].blocks if fields["mtp"] else 0}

    return Custom(read, write)


def experts(
    count: str, default: int, top_k: int, *, renormalize: bool | str, by_default: bool = False
) -> tuple[Rule, ...]:
    """A softmax router. `renormalize` is whether the gates sum to 1, or the key that says so."""

    def read(settings: Settings, fields: Fields) -> Fields:
        switch = (
            settings.flag(renormalize, by_default) if isinstance(renormalize, str) else renormalize
        )
        if switch and fields["moe.router.top_k"] > 1:
            return {"moe.router.score": "softmax"}
        return {"moe.router.score": "pre_softmax", "moe.router.normalize": switch}

    def write(fields: Fields) -> dict[str, Any]:
        if "moe" not in fields or not isinstance(renormalize, str):
            return {}
        router = fields["moe.router"]
        return {renormalize: router.score == "softmax" or router.normalize}

    return (
        _Count(count, default, "moe.experts"),
        _Count("num_experts_per_tok", top_k, "moe.router.top_k"),
        Custom(read, write),
    )


class _Count(Key):
    """Dense Granite models have 0 experts."""

    def value(self, settings: Settings, key: str) -> int:
        return settings.size(key, self.default, low=0)


def _read_groups(settings: Settings, default: tuple[int, int], best: int) -> Fields:
    groups, kept = settings.size("n_group", default[0]), settings.size("topk_group", default[1])
    fields = {"groups": groups, "top_groups": kept, "group_best": best}
    return {f"moe.router.{name}": value for name, value in fields.items() if groups != kept}


def expert_groups(*, best: int, default: tuple[int, int] = (1, 1)) -> Rule:
    """Groups of experts, each worth its `best` scores. `default` is for the two keys."""

    def write(fields: Fields) -> dict[str, Any]:
        groups, kept = fields.get("moe.router.groups"), fields.get("moe.router.top_groups")
        return {"n_group": groups or 1, "topk_group": kept or 1}

    return Custom(lambda settings, _: _read_groups(settings, default, best), write)


def expand(kind: str, key: str) -> Rule:
    """A mixer's width as a multiple of the hidden size, which must be an integer there."""

    def write(fields: Fields) -> dict[str, Any]:
        hidden = fields["hidden_size"]
        inner = fields.get(f"{kind}.d_inner", 2 * hidden)
        require(
            inner % hidden == 0,
            f"{kind}.d_inner is {inner}, where it has a multiple of hidden_size ({hidden})",
        )
        return {key: inner // hidden}

    return Custom(lambda settings, _: {f"{kind}.expand": settings.number(key, 2)}, write)


def mamba2_heads(count: str, width: str, default_width: int | None = None) -> Rule:
    """The number and the width of the heads, which together must make the inner width."""

    def read(settings: Settings, fields: Fields) -> Fields:
        inner = fields.get("mamba2.d_inner") or int(fields["mamba2.expand"] * fields["hidden_size"])
        heads = settings.size(count, 128)
        head_dim = settings.optional_size(width) or default_width or inner // heads
        require(
            heads * head_dim == inner,
            f"{count} ({heads}) times {width} ({head_dim}) must be the inner width ({inner})",
        )
        return {"mamba2.head_dim": head_dim}

    def write(fields: Fields) -> dict[str, Any]:
        if (mixer := fields.get("mamba2")) is None:
            return {count: 1}  # transformers checks the heads even with no layer that has any
        require(not mixer.d_mlp, f"mamba2.d_ssm is {mixer.d_ssm}, where it has all of d_inner")
        return {count: mixer.heads, width: mixer.head_dim}

    return Custom(read, write)


def _read_mixer_activation(settings: Settings, fields: Fields) -> Fields:
    if any("mamba" in name or name == "delta" for name in fields["layers"]):
        settings.only("hidden_act", "silu", "swish", what="a Mamba activation other than SiLU")
    return {}


SILU_MIXERS = Custom(_read_mixer_activation)
"""These families apply `hidden_act` in their Mamba layers too. List it after the layers' rule."""
