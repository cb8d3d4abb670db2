"""A model's Jinja chat template, in the sandbox that transformers gives it."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes

from jaxmodel.formats.assets import TOOL_TEMPLATE, asset_json
from jaxmodel.formats.stored import Assets
from jaxmodel.support.errors import InputError
from jaxmodel.support.files import decode_text

Message = dict[str, Any]
Variables = Mapping[str, Any]
"""What a template is given beside the messages, such as `tools`."""

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def normalized_message(message: Mapping[str, Any]) -> Message:
    """A message as transformers hands it over: no null values, and reasoning under both names."""
    keys = {key: value for key, value in message.items() if value is not None}
    reasoning = next((keys[key] for key in _REASONING_KEYS if key in keys), None)
    if reasoning is None:
        return keys
    return {"thinking": reasoning} | keys | {"reasoning_content": reasoning}


class ChatTemplate:
    """A model's default template, and its separate one for tool use if it has that.

    Args:
        named: The text of each named special token, such as `eos_token`.
        now: What `strftime_now` writes; the present by default.
    """

    def __init__(
        self, assets: Assets, named: Mapping[str, str], now: datetime.datetime | None = None
    ) -> None:
        self._named, self._now = named, now
        sandbox = _sandbox()
        sandbox.globals["strftime_now"] = self._strftime
        try:
            sources = template_sources(assets)
            self._trees = {name: sandbox.parse(text) for name, text in sources.items()}
            self._templates = {name: sandbox.from_string(t) for name, t in self._trees.items()}
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            raise InputError(f"the model's chat template is not valid Jinja: {error}") from None

    def _strftime(self, form: str) -> str:
        return (self._now or datetime.datetime.now()).strftime(form)

    def render(self, messages: Sequence[Message], variables: Variables, *, prompt: bool) -> str:
        """The messages' text. `prompt` adds the generation prompt."""
        for_tools = variables.get("tools") is not None and "tool_use" in self._templates
        template = self._templates["tool_use" if for_tools else "default"]
        given = {**self._named, "tools": None, "documents": None, **variables}
        try:
            return template.render(given, messages=messages, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can fail in any way
            raise InputError(f"the model's chat template failed: {error}") from None

    def _nodes(self, *kinds: type[nodes.Node]) -> list[Any]:
        return [node for tree in self._trees.values() for node in tree.find_all(kinds)]

    def literal_text(self) -> str:
        """All the literal text and string constants of the template."""
        texts = [node.data for node in self._nodes(nodes.TemplateData)]
        return "\0".join(texts + [str(node.value) for node in self._nodes(nodes.Const)])

    def times(self) -> list[str]:
        """The result of each `strftime_now` call in the template, for cache keys."""
        forms = []
        for call in self._nodes(nodes.Call):
            if isinstance(call.node, nodes.Name) and call.node.name == "strftime_now":
                is_fixed = call.args and isinstance(call.args[0], nodes.Const)
                forms.append(str(call.args[0].value) if is_fixed else "%c %f %z")
        return [self._strftime(form) for form in forms]


def template_sources(assets: Assets) -> dict[str, str]:
    """The text of the "default" template and, if there is one, of that for "tool_use"."""
    source: Any = decode_text(assets.get("chat_template.jinja") or b"", "chat_template.jinja")
    source = source or asset_json(assets, "tokenizer_config.json").get("chat_template")
    source = source or asset_json(assets, "chat_template.json").get("chat_template")
    items = source if isinstance(source, list) else [{"name": "default", "template": source}]
    sources = {
        item["name"]: item["template"]
        for item in items
        if isinstance(item, dict)
        and item.get("name") in ("default", "tool_use")
        and isinstance(item.get("template"), str)
    }
    if for_tools := assets.get(TOOL_TEMPLATE):
        sources["tool_use"] = decode_text(for_tools, TOOL_TEMPLATE)
    if not sources.get("default"):
        raise InputError(
            "the model has no chat template; give it plain text, or pass --chat-template with a "
            "Jinja file or a chat model to jaxmodel train or eval"
        )
    return sources


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for transformers, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _sandbox() -> jinja2.Environment:
    """Templates are untrusted, so they get only what transformers offers them."""

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = refuse
    return sandbox
