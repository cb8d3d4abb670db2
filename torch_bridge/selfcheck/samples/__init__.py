"""Inputs for each operator at the sizes of a small real model. Each module has a family's."""

import importlib
import pkgutil

import torch

from torch_bridge.selfcheck.samples.base import Noise, Sample


def samples(dtype: torch.dtype) -> list[Sample]:
    """The same calls every time, with activations of this type."""
    names = sorted({module.name for module in pkgutil.iter_modules(__path__)} - {"base"})
    families = (importlib.import_module(f"{__name__}.{name}") for name in names)
    return [sample for family in families for sample in family.samples(Noise(dtype))]
