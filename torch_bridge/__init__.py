"""jaxmodel's models in PyTorch, for inference on an Ascend NPU, a GPU or the CPU.

Names load on first use, so that a broken torch_npu installation gets a one-line error.
"""

from typing import TYPE_CHECKING

from jaxmodel.support.lazy import lazy_names
from torch_bridge.device import import_torch

if TYPE_CHECKING:
    from torch_bridge.checkpoint import load, save
    from torch_bridge.engine import Engine
    from torch_bridge.evaluation import perplexity
    from torch_bridge.model import Model
else:
    _lookup = lazy_names(
        __name__,
        {
            "Engine": "engine",
            "Model": "model",
            "load": "checkpoint",
            "perplexity": "evaluation",
            "save": "checkpoint",
        },
    )

    def __getattr__(name: str) -> object:
        if name in __all__:
            import_torch()
        return _lookup(name)


__all__ = ["Engine", "Model", "load", "perplexity", "save"]
