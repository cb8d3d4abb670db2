"""Hybrid Mamba2, attention and mixture-of-experts language models in JAX and Flax NNX.

Names load on first use, so the PyTorch bridge can share `config` and `formats` without JAX.
"""

from typing import TYPE_CHECKING

from jaxmodel.support.lazy import lazy_names
from jaxmodel.support.version import __version__ as __version__

if TYPE_CHECKING:
    from jaxmodel import attention, config, data, formats, moe, rope, ssm, train
    from jaxmodel.checkpoint import load, save
    from jaxmodel.config import ModelConfig
    from jaxmodel.model import Model, Stack, loss
    from jaxmodel.sharding import adopt_mesh, make_mesh
    from jaxmodel.support.errors import InputError, Notice
else:
    _PACKAGES = ("attention", "config", "data", "formats", "moe", "rope", "ssm", "train")
    __getattr__ = lazy_names(
        __name__,
        {name: name for name in _PACKAGES}
        | dict.fromkeys(("load", "save"), "checkpoint")
        | dict.fromkeys(("InputError", "Notice"), "support.errors")
        | dict.fromkeys(("Model", "Stack", "loss"), "model")
        | dict.fromkeys(("adopt_mesh", "make_mesh"), "sharding")
        | {"ModelConfig": "config"},
    )

__all__ = [
    "InputError",
    "Model",
    "ModelConfig",
    "Notice",
    "Stack",
    "adopt_mesh",
    "attention",
    "config",
    "data",
    "formats",
    "load",
    "loss",
    "make_mesh",
    "moe",
    "rope",
    "save",
    "ssm",
    "train",
]
