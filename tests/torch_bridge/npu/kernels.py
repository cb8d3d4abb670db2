"""torch_npu's real schemas in this process, with the references as their kernels."""

import functools
import importlib
import re
from pathlib import Path

import torch

from tests.torch_bridge.npu import references

_FAMILIES = {
    schema: path.stem
    for path in Path(references.__file__).parent.glob("*.txt")
    for schema in path.read_text().splitlines()
}
SCHEMAS = frozenset(_FAMILIES)
"""The schemas in libtorch_npu.so of torch_npu 2.13.0; a slow test compares them with the wheel."""


@functools.cache
def reference(name):
    family = next(f for schema, f in _FAMILIES.items() if re.split(r"[.(]", schema)[0] == name)
    return getattr(importlib.import_module(f"{references.__name__}.{family}"), name)


@functools.cache
def register(namespace="npu", schemas=SCHEMAS):
    """Define real schemas in this process, with the references as their CPU kernels."""
    library = torch.library.Library(namespace, "FRAGMENT")
    for schema in schemas:
        name = schema.partition("(")[0]
        library.define(schema)
        if "." not in name:  # The other overloads are there to be picked by mistake.
            library.impl(name, reference(name), "CPU")
    return library
