"""PyTorch `.pt` and `.bin` files as NumPy arrays, read without running any code in them."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from jaxmodel.errors import InputError, import_extra
from jaxmodel.formats.dtypes import numpy_dtype

# Training checkpoints carry these beside the weights: enums and configs of the trainer, paths,
# NumPy's random state and Transformer Engine's byte buffers. None is ever built.
_INERT = re.compile(
    r"(megatron|mindspeed|mindspeed_llm|transformer_engine|numpy|pathlib)\..+"
    r"|_?io\.BytesIO|builtins\.bytes|signal\.Signals|datetime\.timedelta|types\.SimpleNamespace"
    r"|torch\.nn\.functional\.\w+|torch\._C\._nn\.\w+"
)


class Inert:
    """What stands in for an object that a checkpoint names but that is never imported.

    For an enum, `args` holds its value.
    """

    name = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __repr__(self) -> str:
        return f"{self.name}{self.args}"


def import_torch() -> ModuleType:
    return import_extra("torch", "torch", "reading or writing a PyTorch checkpoint")


def load(path: Path) -> Any:
    """The file's contents, with each tensor as a NumPy view of the mapped file.

    Only tensors, plain data and `argparse.Namespace` are built. A trainer's own objects come back
    as `Inert`, and any other class is an error that names it.
    """
    torch = import_torch()
    try:
        zipped = zipfile.is_zipfile(path)
        wanted = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
        allowed: list[Any] = [argparse.Namespace]
        for name in sorted(set(wanted) - {"argparse.Namespace"}):
            if not _INERT.fullmatch(name):
                raise InputError(
                    f"{path} holds a pickled {name}, which could run code when loaded; "
                    "if you trust the file, save it again with only tensors and plain data"
                )
            allowed.append((_stand_in(name), name))
        with torch.serialization.safe_globals(allowed):
            contents = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
        return _mapped(contents, torch.Tensor, to_numpy)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the file") from None
    except Exception as error:  # damaged input makes torch raise nearly every built-in error
        refused = isinstance(error, pickle.UnpicklingError)
        cause = "holds more than tensors and plain data" if refused else "is cut off"
        raise InputError(f"{path} {cause}, or is no PyTorch checkpoint; fetch it again") from None


def _stand_in(name: str) -> type[Inert]:
    return type(name.rpartition(".")[2], (Inert,), {"name": name})


def save(contents: Any, path: Path) -> None:
    """`torch.save`, with each NumPy array as a tensor."""
    import_torch().save(_mapped(contents, np.ndarray, to_torch), path)


def to_numpy(tensor: Any) -> np.ndarray:
    """A view of a CPU tensor. bfloat16 becomes the type of that name in `ml_dtypes`."""
    torch = import_torch()
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return tensor.detach().numpy()


def to_torch(array: np.ndarray) -> Any:
    """The inverse of `to_numpy`. It copies only what is strided or read-only."""
    torch = import_torch()
    array = np.require(array, requirements=["C", "W"])
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _mapped(value: Any, leaf: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, leaf):
        return convert(value)
    if isinstance(value, dict):
        return {key: _mapped(item, leaf, convert) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, leaf, convert) for item in value)
    return value
