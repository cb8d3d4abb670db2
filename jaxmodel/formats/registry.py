"""The table of checkpoint formats. A new format is a module and an entry here.

The module provides:

    matches(settings) -> bool                          whether a config.json is of this format
    read_config(settings) -> ModelConfig
    read(folder, settings, config, **options) -> StoredModel
    write(stored, folder, **options)                   if the format is writable

A format without a config.json has `detect(folder)` and `read(folder, **options)` in place of the
first three. Options are keyword-only parameters.
"""

import dataclasses
import importlib
import pkgutil
from types import ModuleType

from jaxmodel.config import ModelConfig


@dataclasses.dataclass(frozen=True)
class Format:
    """Its code is imported on first use, which keeps the tokenizer libraries out of `--help`.

    Attributes:
        path: Its module, within `jaxmodel.formats`.
        whole: It holds a whole model, and not only an adapter.
        export_check: `module:function`. The function takes a config, and raises `InputError` if
            the format cannot hold that model. None if it holds every model.
    """

    path: str
    has_config_json: bool = True
    writable: bool = True
    whole: bool = True
    export_check: str | None = None

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(f"jaxmodel.formats.{self.path}")

    def check_export(self, config: ModelConfig, **options: object) -> None:
        if self.export_check:
            pkgutil.resolve_name(f"jaxmodel.formats.{self.export_check}")(config, **options)


FORMATS = {
    "native": Format("native"),
    "hf": Format("hf.folder", export_check="hf.export:choose_family"),
    "megatron": Format(
        "megatron.checkpoint", has_config_json=False, export_check="megatron.export:to_flags"
    ),
    "blackmamba": Format("blackmamba.folder", export_check="blackmamba.folder:to_config_json"),
    "state-spaces": Format("statespaces", writable=False),
    "peft": Format("peft.folder", has_config_json=False, whole=False),
}
"""Detection tries them in this order, those with a config.json first."""
