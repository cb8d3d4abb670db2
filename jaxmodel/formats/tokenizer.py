"""Text to tokens and back, from the Hugging Face tokenizer files that are stored with a model."""

import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers

from jaxmodel.formats.assets import ASSET_NAMES, read_assets
from jaxmodel.formats.chat.format import ChatFormat
from jaxmodel.formats.chat.messages import checked_message
from jaxmodel.formats.chat.template import normalized_message
from jaxmodel.formats.detokenizing import byte_letters
from jaxmodel.formats.encoder import Encoder
from jaxmodel.formats.encoder import token_ids as token_ids
from jaxmodel.formats.hub import locate
from jaxmodel.formats.run_paths import is_run
from jaxmodel.formats.stored import Assets
from jaxmodel.support.errors import InputError
from jaxmodel.support.files import PathLike

BYTE_EOS_ID = 256
_BYTE_EOS = "<|endoftext|>"


@functools.cache
def byte_assets() -> Assets:
    """The byte tokenizer: a token's id is its byte, and 256 ends a document."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_letters(), []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([_BYTE_EOS])
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _BYTE_EOS,
        "pad_token": _BYTE_EOS,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    generation = {"eos_token_id": BYTE_EOS_ID, "pad_token_id": BYTE_EOS_ID}
    files = {
        "generation_config.json": json.dumps(generation, indent=2),
        "tokenizer.json": tokenizer.to_str(pretty=True),
        "tokenizer_config.json": json.dumps(settings, indent=2),
    }
    return Assets(tuple((name, text.encode()) for name, text in files.items()))


def is_bytewise(assets: Assets) -> bool:
    return assets.get("tokenizer.json") == byte_assets().get("tokenizer.json")


def load_assets(source: PathLike) -> Assets:
    """The tokenizer files of "bytes", a model folder, a run folder or a hub id."""
    if source == "bytes":
        return byte_assets()
    folder = locate(source, ASSET_NAMES)
    assets = read_assets(folder / "tokenizer" if is_run(folder) else folder)
    if assets.get("tokenizer.json") is None:
        raise InputError(
            f"{source} has no tokenizer.json; "
            "transformers' AutoTokenizer writes one with save_pretrained"
        )
    return assets


class Tokenizer:
    """A model's tokenizer.

    Attributes:
        vocab_size: One more than the largest id. A model's vocabulary may be padded beyond it.
        eos_id: The token that ends a document, if there is one.
        stop_ids: Every token at which generation should stop.
        backend: The `tokenizers.Tokenizer` that does the work.
    """

    def __init__(self, assets: Assets) -> None:
        self.assets, self._encoder = assets, Encoder(assets)
        self.backend: tokenizers.Tokenizer = self._encoder.backend
        self.vocab_size: int = self._encoder.vocab_size
        self.eos_id: int | None = self._encoder.eos_id
        self.stop_ids: tuple[int, ...] = self._encoder.stop_ids

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """The text's tokens. `special` adds what the tokenizer puts around it, such as a BOS."""
        return self.encode_batch([text], special=special)[0]

    def encode_batch(self, texts: Sequence[str], *, special: bool = True) -> list[list[int]]:
        """`encode` for each text, on all cores."""
        return [ids.tolist() for ids in self.encode_arrays(texts, special=special)]

    def encode_arrays(self, texts: Sequence[str], *, special: bool = True) -> list[np.ndarray]:
        """`encode_batch` as int32 arrays, which take a tenth of the memory."""
        return self._encoder.encode(texts, special=special)

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The tokens' text. `special` keeps tokens such as the end of a document."""
        return self.backend.decode([int(i) for i in ids], skip_special_tokens=not special)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        generation_prompt: bool,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> str:
        """A conversation's text, as transformers renders it. For its tokens, use `encode_chat`."""
        given = [normalized_message(message) for message in messages]
        return self._chat.template.render(given, {"tools": tools}, prompt=generation_prompt)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[int]:
        """A conversation's tokens, as in training. A control token in a message stays text."""
        checked = [checked_message(message, n) for n, message in enumerate(messages, 1)]
        chat = self._chat.prepare(checked, {"tools": tools})
        text = self._chat.template.render(chat.messages, chat.variables, prompt=generation_prompt)
        return self._chat.encode([text])[0].tolist()

    @functools.cached_property
    def _chat(self) -> ChatFormat:
        return ChatFormat(self._encoder)
