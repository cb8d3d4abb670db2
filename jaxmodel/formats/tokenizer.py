"""Text to tokens and back, from the Hugging Face tokenizer files that travel with a model."""

import datetime
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import tokenizers

from jaxmodel.errors import InputError
from jaxmodel.files import PathLike, decode_text
from jaxmodel.formats.assets import ASSET_NAMES, asset_json, read_assets, read_origin
from jaxmodel.formats.folders import is_run
from jaxmodel.formats.hub import locate
from jaxmodel.formats.stored import Assets

BYTE_EOS_ID = 256
_BYTE_EOS = "<|endoftext|>"


@functools.cache
def byte_assets() -> Assets:
    """The byte tokenizer: a token's id is its byte, and 256 ends a document."""
    # Byte-level BPE spells a visible Latin-1 byte as itself, and the others from U+0100 on.
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spare = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocab = {chr(byte) if chr(byte) in alphabet else next(spare): byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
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
    """

    def __init__(self, assets: Assets) -> None:
        data = assets.get("tokenizer.json")
        if data is None:
            raise InputError(
                "the model has no tokenizer.json; add one with jaxmodel convert --tokenizer"
            )
        text = decode_text(data, "tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"tokenizer.json is damaged ({error}); restore it") from None
        # Some files switch these on, which would cut or pad a text without a word.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._assets = assets
        self._settings = asset_json(assets, "tokenizer_config.json")
        self._special = _special_tokens(asset_json(assets, "special_tokens_map.json"))
        self._special |= _special_tokens(self._settings)
        self.vocab_size: int = max(self._tokenizer.get_vocab().values(), default=-1) + 1
        stops = token_ids(asset_json(assets, "generation_config.json").get("eos_token_id"))
        stops = stops or token_ids(read_origin(assets).get("eos_token_id"))
        named = self._tokenizer.token_to_id(self._special.get("eos_token", ""))
        ends = (*token_ids(named), *stops)
        self.eos_id: int | None = ends[0] if ends else None
        self.stop_ids: tuple[int, ...] = tuple(dict.fromkeys(ends))

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """The text's tokens. `special` adds what the tokenizer puts around it, such as a BOS."""
        return self.encode_batch([text], special=special)[0]

    def encode_batch(self, texts: Sequence[str], *, special: bool = True) -> list[list[int]]:
        """`encode` for each text, on all cores."""
        try:
            encoded = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=special)
        except (TypeError, UnicodeError):
            raise InputError("the text is not valid Unicode; save it as UTF-8") from None
        return [encoding.ids for encoding in encoded]

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The tokens' text. `special` keeps tokens such as the end of a document."""
        return self._tokenizer.decode([int(i) for i in ids], skip_special_tokens=not special)

    def render_chat(self, messages: Sequence[Mapping[str, Any]], *, generation_prompt: bool) -> str:
        """A conversation in the model's chat template. Encode it with `special=False`."""
        template = self._chat_template
        try:
            return template.render(
                self._special,
                messages=messages,
                add_generation_prompt=generation_prompt,
                tools=None,
                documents=None,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(f"the model's chat template failed: {error}") from None

    @functools.cached_property
    def _chat_template(self) -> jinja2.Template:
        source: Any = decode_text(self._assets.get("chat_template.jinja") or b"", "the template")
        source = source or self._settings.get("chat_template")
        source = source or asset_json(self._assets, "chat_template.json").get("chat_template")
        if isinstance(source, list):
            named = (item for item in source if isinstance(item, dict))
            source = next((x.get("template") for x in named if x.get("name") == "default"), None)
        if not source or not isinstance(source, str):
            raise InputError("the model has no chat template; give it plain text")
        try:
            return _sandbox().from_string(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise InputError(f"the model's chat template is not valid Jinja: {error}") from None


def token_ids(value: object) -> tuple[int, ...]:
    """The ids in a setting such as `eos_token_id`, which holds one, several or none."""
    values = value if isinstance(value, list) else [value]
    return tuple(item for item in values if type(item) is int and item >= 0)


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    tokens = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in settings.items()
        if key.endswith("_token")
    }
    return {key: token for key, token in tokens.items() if isinstance(token, str)}


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for transformers, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _sandbox() -> jinja2.Environment:
    """A template comes with a download, so it gets what transformers offers it and no more."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = refuse
    sandbox.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return sandbox
