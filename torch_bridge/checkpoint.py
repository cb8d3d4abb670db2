"""Loading and saving models of every format."""

from typing import Any

import torch
import torch.distributed as dist

from jaxmodel import formats
from jaxmodel.support.files import PathLike
from torch_bridge.model import Model


def load(
    source: PathLike,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "float32",
    quantize: str | None = None,
    rope_length: int | None = None,
    adapter: PathLike | None = None,
    plain: str | tuple[str, ...] = (),
    group: "dist.ProcessGroup | None" = None,
    **options: Any,
) -> Model:
    """Load a model folder of any format, or a hub id.

    Args:
        device: "cpu", "npu", "cuda", one of them with an index, or "auto" for the first of an
            NPU, a GPU and the CPU.
        dtype: "float32", "bfloat16" or "float16". Decays, scan states and routers stay float32.
        quantize: "int8" rounds the matrices, experts and vocabulary to 8 bits as they are read.
        rope_length: Pins longrope's factors and the dynamic base to those of this length.
        adapter: A PEFT folder of LoRA weights, which are merged in.
        plain: Operators that never take their fused path on an NPU, or "all".
        group: A process group whose ranks share the model. Each loads only its own part,
            and all must then make the same calls.
        options: Those of the source's format.
    """
    stored = formats.open_model(source, adapter=adapter, **options).with_rope_length(rope_length)
    return Model.from_stored(
        stored, device=device, dtype=dtype, quantize=quantize, plain=plain, group=group
    )


def save(
    model: Model,
    folder: PathLike,
    *,
    format: str = "native",
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Write a model folder, "native", "hf", "megatron" or "blackmamba", with its tokenizer."""
    formats.write_model(model.to_stored(), folder, format=format, overwrite=overwrite, **options)
