"""Giving a model another chat template, and the stop token with which that ends an answer."""

import json
import os

from jaxmodel.formats.assets import ASSET_NAMES, TOOL_TEMPLATE, asset_json, read_assets
from jaxmodel.formats.chat.forms import EXAMPLE_QUESTION, EXAMPLE_TEXT, MessageForms, MessageKind
from jaxmodel.formats.chat.template import ChatTemplate, template_sources
from jaxmodel.formats.encoder import Encoder
from jaxmodel.formats.hub import is_hub_id, locate
from jaxmodel.formats.run_paths import is_run
from jaxmodel.formats.stored import Assets
from jaxmodel.support.errors import InputError, notice
from jaxmodel.support.files import local_path, read_text

_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE}
_FILE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt")
_SETTINGS, _GENERATION = "tokenizer_config.json", "generation_config.json"


def with_chat_template(assets: Assets, source: str) -> Assets:
    """A model's files once it takes the template of a Jinja file, or of another model.

    Its tokens stay as they are, and so does the one that ends a document.
    """
    if assets.get("tokenizer.json") is None:
        raise InputError("--chat-template needs a tokenizer, and none is known; add --tokenizer")
    try:
        donor = _read_donor(source)
        files = {name: data for name, data in assets.files if "chat_template" not in name}
        files |= {_TEMPLATE_FILES[name]: text.encode() for name, text in _templates(donor).items()}
        settings = asset_json(assets, _SETTINGS)
        if settings.pop("chat_template", None) is not None:
            files[_SETTINGS] = json.dumps(settings, indent=2).encode()
        encoder = Encoder(Assets(tuple(files.items())))
        stops = list(dict.fromkeys([*encoder.stop_ids, *_stop_ids(encoder, donor)]))
    except InputError as error:
        raise InputError(f"--chat-template {source}: {error}") from None
    generation = asset_json(assets, _GENERATION)
    if stops and generation.get("eos_token_id") not in (stops, *stops[: len(stops) == 1]):
        files[_GENERATION] = json.dumps(generation | {"eos_token_id": stops}, indent=2).encode()
    return Assets(tuple(sorted(files.items())))


def _read_donor(source: str) -> Assets:
    """The template in the files that a model would keep it in."""
    path = local_path(source)
    if os.path.isdir(path) or (is_hub_id(source) and not source.endswith(_FILE_SUFFIXES)):
        folder = locate(source, ASSET_NAMES)
        return read_assets(folder / "tokenizer" if is_run(folder) else folder)
    if not source or not os.path.exists(path):
        raise InputError("there is no such file; name a Jinja file, a model folder or a hub id")
    name = "chat_template.json" if path.suffix == ".json" else "chat_template.jinja"
    return Assets(((name, read_text(path).encode()),))


def _templates(donor: Assets) -> dict[str, str]:
    fix = "name a Jinja file that loops over messages, or a chat model"
    try:
        sources = template_sources(donor)
    except InputError:
        raise InputError(f"it has no readable chat template; {fix}") from None
    if "messages" not in sources["default"]:
        raise InputError(f"it never uses the variable messages; {fix}")
    return sources


def _stop_ids(encoder: Encoder, donor: Assets) -> list[int]:
    """The token that the template writes after an answer, and the donor's own stop tokens."""
    template = ChatTemplate(encoder.assets, encoder.named)
    talk = [EXAMPLE_QUESTION, MessageKind("assistant").example()]
    text = MessageForms(template, {}).render_examples(talk, prompt=False)
    ending = text.partition(EXAMPLE_TEXT)[2].strip()
    added = {t.content: i for i, t in encoder.added.items() if not t.content.isspace()}
    stops = []
    if donor.get("tokenizer.json"):
        theirs, written = Encoder(donor), template.literal_text() + text
        texts = [theirs.added[i].content for i in theirs.stop_ids if i in theirs.added]
        stops = [added[token] for token in texts if token in added and token in written]
    closing = [
        i for i in encoder.encode([ending], special=False)[0].tolist() if i in added.values()
    ]
    if closing and {*stops, *encoder.stop_ids}.isdisjoint(closing):
        stops.append(min(closing, key=lambda i: not encoder.added[i].special))
    elif ending and not closing:
        notice(
            f"the chat template ends an answer with {ending!r}, which is no token of this "
            "tokenizer, so the model learns to spell it and then to stop; for clean answers, "
            "write {{ eos_token }} in its place"
        )
    return stops
