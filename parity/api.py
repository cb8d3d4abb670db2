"""`record`, `replay`, and the two together: `compare` and `assert_close`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from jaxmodel.formats.stored import StoredModel
from jaxmodel.support.errors import InputError, notice
from jaxmodel.support.files import PathLike
from parity.inputs import (
    AnyModel,
    Input,
    choose_input,
    is_model_of,
    is_quantized,
    open_any,
    open_second,
    require_no_custom_code,
)
from parity.judge import judge
from parity.recording import Recording, named_inputs
from parity.report import Report
from parity.selection import (
    Options,
    choose_model,
    chosen_dtype,
    is_port,
    prepare_port,
)
from parity.settings import require_comparable
from parity.tap_map import TapMap
from parity.taps import takes
from parity.weights import with_detail

if TYPE_CHECKING:
    from jax.sharding import Mesh

Against = Literal["torch", "transformers"]
Port: TypeAlias = Mapping[str, Any] | Callable[..., Any]
"""An `nn.Module`, arrays by tap name, or a function that returns them."""


def make_inputs(
    model: AnyModel,
    *,
    batch_size: int | None = None,
    seq_len: int | None = None,
    seed: int | None = None,
) -> dict[str, dict[str, np.ndarray]]:
    """Parity's own input, as `compare` makes it from the same options.

    For each of the runs "plain", "padded" and "packed" it has the keywords of a call: `tokens`,
    and `mask` or `segment_ids`.
    """
    config = open_any(model).config
    chosen = choose_input(config, batch_size=batch_size, seq_len=seq_len, seed=seed)
    return named_inputs(chosen.tokens, chosen.layouts)


def record(
    model: AnyModel,
    *,
    tokens: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    seed: int | None = None,
    dtype: str | None = None,
    mesh: "Mesh | None" = None,
    grads: bool = False,
    rope_length: int | None = None,
) -> Recording:
    """Run the JAX side. This needs no PyTorch.

    Args:
        model: A run folder, a model folder, a hub id, a `StoredModel` or a live model. A live
            `jaxmodel.Model` runs as it is.
        tokens: (batch, seq) ids. They run plain, and again with `mask` and `segment_ids` if
            those are given. By default, random tokens of a `batch_size` (2), `seq_len` (75) and
            `seed` (0) run plain, with padding, and as packed documents.
        dtype: Like `mesh`, that of a live model by default. Otherwise float32.
        grads: Also record the gradients of the next-token loss.
        rope_length: Replaces the config's field of that name, here and in the replay.
    """
    _require_in_jax(model)
    stored = open_any(model).with_rope_length(rope_length)
    random = {"batch_size": batch_size, "seq_len": seq_len, "seed": seed}
    chosen = choose_input(stored.config, tokens, mask, segment_ids, **random)
    dtype = chosen_dtype(dtype, model, "float32")
    return _record(model, stored, chosen, dtype, mesh, grads=grads, pinned=bool(rope_length))


def _record(
    model: Any,
    stored: StoredModel,
    chosen: Input,
    dtype: str,
    mesh: "Mesh | None",
    *,
    grads: bool,
    pinned: bool,
    for_port: bool = False,
) -> Recording:
    from jaxmodel.model.weights import from_stored
    from parity.sides.reference import can_run_as_is, record_runs

    mesh = mesh or getattr(model, "mesh", None)
    live = is_model_of(model, "jaxmodel.model")
    if not (live and can_run_as_is(model, stored, dtype, mesh)):
        if live:
            require_no_custom_code(
                model, "with another dtype, mesh or rope_length; leave those out"
            )
        model = from_stored(stored, dtype=dtype, mesh=mesh)
    layouts = [layout for layout in chosen.layouts if takes(model.__call__, layout.arguments())]
    if layouts != chosen.layouts:
        advice = f"{type(model).__name__} must pass on mask= and segment_ids="
        if not chosen.own:
            raise InputError(advice)
        notice(f"{advice} to be compared with padding and packed documents")
    options = {"grads": grads, "own_rope_length": not pinned, "for_port": for_port}
    return record_runs(model, stored, chosen.tokens, layouts, **options)


def _require_in_jax(model: AnyModel) -> None:
    if not is_model_of(model, "jaxmodel.model"):
        require_no_custom_code(
            model, "in JAX; give it to replay, or to compare as the second model"
        )


def _require_in_pytorch(model: object, against: str) -> None:
    if is_model_of(model, "jaxmodel.model"):
        require_no_custom_code(
            model, "in PyTorch; give it to record, or to compare as the first model"
        )
    elif against == "transformers":
        require_no_custom_code(model, "in transformers; leave out against=")


def require_bridge_for_gradients(against: str, *, grads: bool) -> None:
    if grads and against != "torch":
        raise InputError(
            "gradients are compared with the bridge only; "
            "drop --against, or run or record without --grads"
        )


def _with_same_rope_length(
    model: object, stored: StoredModel, rope_length: int | None
) -> StoredModel:
    """PyTorch's model with the `rope_length` that JAX's was given. A live one keeps its own."""
    follows = stored.config.length_scalings and not is_model_of(model, "torch_bridge.model")
    return stored.with_rope_length(rope_length) if follows else stored


def replay(
    recording: Recording | PathLike,
    model: "AnyModel | Port",
    *,
    against: Against = "torch",
    device: str = "auto",
    dtype: str | None = None,
    quantize: str | None = None,
    tolerance: float | None = None,
    taps: "TapMap | None" = None,
    layer: str | None = None,
    call: Callable | None = None,
    seq_first: bool = False,
) -> Report:
    """Run the other side on a recording's input, and compare. This needs no JAX.

    Args:
        model: As for `record`, but no run folder; a live `torch_bridge.Model` runs as it is. Or
            a port: any other `nn.Module`, arrays by tap name, or a function that returns them.
        dtype: The recording's by default. The tolerance follows the coarser of the two, or the
            type that one side's weights were rounded to.
        quantize: "int8" loads the bridge with such weights, and judges it by int8's tolerance.
            A port gets only the tolerance.
        tolerance: For one layer alone, in place of the type's and of any measured limit.
        taps: For a module, the submodule of each tap point, as in
            `{"layers.*.attention": "model.layers.*.self_attn"}`. See also `Submodule`.
        layer: The port is only this layer or branch, and gets JAX's input to it.
        call: `call(module, input)` replaces the module's own call. It is also given `mask`,
            `segment_ids` and `positions`, if it declares them.
        seq_first: The module takes its input as (seq, batch, ...).
    """
    options = Options(against, device, dtype, quantize, tolerance, taps, layer, call, seq_first)
    if not isinstance(recording, Recording):
        recording = Recording.load(recording)
    if is_port(model):
        candidate, dtype = prepare_port(model, recording.config, options)(recording)
        return judge(recording, candidate, None, dtype=dtype, tolerance=options.tolerance)
    stored = open_second(model, runs=False)
    require_comparable(recording.config, stored.config)
    require_bridge_for_gradients(against, grads=bool(recording.gradients))
    _require_in_pytorch(model, against)
    if not recording.own_rope_length:
        stored = _with_same_rope_length(model, stored, recording.config.rope_length)
    candidate, dtype = choose_model(model, stored, options, recording.dtype)
    return judge(recording, candidate, stored, dtype=dtype, tolerance=options.tolerance)


def compare(
    model: AnyModel,
    other: "AnyModel | Port | None" = None,
    *,
    against: Against = "torch",
    tokens: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    batch_size: int | None = None,
    seq_len: int | None = None,
    seed: int | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    device: str = "auto",
    mesh: "Mesh | None" = None,
    grads: bool = False,
    rope_length: int | None = None,
    tolerance: float | None = None,
    taps: "TapMap | None" = None,
    layer: str | None = None,
    call: Callable | None = None,
    seq_first: bool = False,
) -> Report:
    """Run `model` in JAX and `other` (by default the same) in PyTorch: `record`, then `replay`."""
    options = Options(against, device, dtype, quantize, tolerance, taps, layer, call, seq_first)
    opened = open_any(model)
    ours = opened.with_rope_length(rope_length)
    random = {"batch_size": batch_size, "seq_len": seq_len, "seed": seed}
    chosen = choose_input(ours.config, tokens, mask, segment_ids, **random)
    if other is not None and other is not model:
        _require_in_jax(model)
    our_dtype = chosen_dtype(None if quantize else dtype, model, "float32")
    pinned = bool(rope_length)

    # The candidate is prepared first, so that its problems come before any compilation.
    if is_port(other):
        if grads:
            raise InputError("gradients are compared with the bridge only; leave out grads")
        choose = prepare_port(other, ours.config, options)
        recording = _record(
            model, ours, chosen, our_dtype, mesh, grads=False, pinned=pinned, for_port=True
        )
        candidate, their_dtype = choose(recording)
        return judge(recording, candidate, None, dtype=their_dtype, tolerance=options.tolerance)

    other, theirs = (model, opened) if other is None else (other, open_second(other))
    theirs = _with_same_rope_length(other, theirs, rope_length)
    require_comparable(ours.config, theirs.config)
    require_bridge_for_gradients(against, grads=grads)
    if grads and (quantize or is_quantized(other)):
        raise InputError("int8 weights have no gradients; drop --grads or --quantize")
    if not (other is model and is_model_of(model, "jaxmodel.model")):
        _require_in_pytorch(other, against)
    candidate, their_dtype = choose_model(other, theirs, options, our_dtype)
    recording = _record(model, ours, chosen, our_dtype, mesh, grads=grads, pinned=pinned)
    report = judge(recording, candidate, theirs, dtype=their_dtype, tolerance=options.tolerance)
    weights = [with_detail(weight, ours, theirs) for weight in report.weights]
    return dataclasses.replace(report, weights=weights)


def assert_close(model: AnyModel, other: "AnyModel | Port | None" = None, **options: Any) -> Report:
    """`compare`, raising an `AssertionError` that names the first fault and holds the table."""
    __tracebackhide__ = True  # pytest shows the caller's line.
    report = compare(model, other, **options)
    if not report.passed:
        raise AssertionError(f"{report.verdict}\n\n{report}")
    return report
