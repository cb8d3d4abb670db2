"""The tokenizer, chat template and generation config that lie beside the weights."""

from pathlib import Path

from jaxmodel.errors import InputError
from jaxmodel.formats.stored import Assets

ORIGIN = "origin.json"
"""What an imported Hugging Face config said that ours does not: its family and its token ids."""

ASSET_NAMES = (
    ORIGIN,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


def read_assets(folder: Path) -> Assets:
    """Those of the files that the folder has, byte for byte."""
    paths = [folder / name for name in ASSET_NAMES]
    try:
        present = [path for path in paths if path.is_symlink() or path.exists()]
        return Assets(tuple((path.name, path.read_bytes()) for path in present))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}; restore it") from None


def write_assets(assets: Assets, folder: Path) -> None:
    for name, data in assets.files:
        if name not in ASSET_NAMES:
            raise InputError(f"{name!r} is not one of a model's files: {', '.join(ASSET_NAMES)}")
        (folder / name).write_bytes(data)
