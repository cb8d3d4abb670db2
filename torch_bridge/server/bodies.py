"""The bodies of OpenAI's two requests. Each parameter is honoured or refused by name."""

from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from jaxmodel.config.sampling import MAX_LOGPROBS
from jaxmodel.support.errors import suggestion
from torch_bridge.server.errors import Refusal

MAX_STOPS, MAX_STOP_LENGTH = 32, 256

# What is not supported, each with the values that ask for nothing, which many clients always send.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "metadata": ({},),
    "min_p": (0,),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),
    "presence_penalty": (0,),
    "response_format": ({"type": "text"},),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
}
_MESSAGE_KEYS = ("role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id")
_ROLES = {"developer": "system"} | {role: role for role in ("system", "user", "assistant", "tool")}

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Tokens = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(fail_fast=True)]
# JSON has one type of number, and some clients write 8 as 8.0.
_Whole = Annotated[
    int, pydantic.BeforeValidator(lambda x: int(x) if type(x) is float and x.is_integer() else x)
]
_Count = Annotated[_Whole | None, Field(ge=0, lt=2**31)]
_TopCount = Annotated[_Whole | None, Field(ge=0, le=MAX_LOGPROBS)]


class _StreamOptions(pydantic.BaseModel, strict=True, extra="forbid"):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class Body(pydantic.BaseModel, strict=True, extra="allow", allow_inf_nan=False):
    """What both requests share. A null is as good as leaving the parameter out."""

    # What a parameter with several forms must be. pydantic would report on each form.
    forms: ClassVar[dict[str, str]] = {
        "prompt": "a text, a list of token ids, or a list of texts or of such lists",
        "stop": f"a text of 1 to {MAX_STOP_LENGTH} characters, or a list of up to {MAX_STOPS}",
    }

    model: str | None = None
    max_tokens: _Count = None
    n: Annotated[_Whole | None, Field(ge=1)] = None
    temperature: Annotated[float | None, Field(ge=0)] = None
    top_p: Annotated[float | None, Field(ge=0, le=1)] = None
    top_k: Annotated[_Whole | None, Field(ge=-1, lt=2**31)] = None
    repetition_penalty: Annotated[float | None, Field(ge=1e-6, le=1e6)] = None
    seed: _Whole | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS, fail_fast=True)] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate_json(data)
        except pydantic.ValidationError as error:
            raise cls._refusal(error.errors(include_input=False)[0]) from None
        for name, value in (body.model_extra or {}).items():
            if value is not None and value not in _NEUTRAL.get(name, ()):
                fix = (
                    "leave it out" if name in _NEUTRAL else suggestion(name[:64], cls.model_fields)
                )
                message = f"the parameter {name[:64]!r} is not supported; {fix}"
                raise Refusal(400, message, name[:64], "unsupported_parameter")
        if body.stream_options and not body.stream:
            raise Refusal(400, "stream_options needs stream to be true", "stream_options")
        return body

    @classmethod
    def _refusal(cls, error: Any) -> Refusal:
        if not error["loc"]:
            return Refusal(400, f"the body must be one JSON object in UTF-8: {error['msg']}")
        name = error["loc"][0]
        if name in cls.forms:
            return Refusal(400, f"{name} must be {cls.forms[name]}", name)
        path = ".".join(map(str, error["loc"]))[:64]
        return Refusal(400, f"{path}: {error['msg']}", path)


class CompletionBody(Body):
    prompt: (
        str
        | _Tokens
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[_Tokens], Field(fail_fast=True)]
    )
    echo: bool | None = None
    logprobs: _TopCount = None

    def prompts(self) -> list[Any]:
        """Each is a text or a list of token ids."""
        prompt = self.prompt
        return (
            prompt
            if prompt and not isinstance(prompt[0], int) and type(prompt) is list
            else [prompt]
        )


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: _Count = None
    logprobs: bool | None = None
    top_logprobs: _TopCount = None

    def conversation(self) -> list[dict[str, Any]]:
        """The messages as chat templates take them."""
        for number, message in enumerate(self.messages, 1):
            for key, value in message.items():
                if value and key not in _MESSAGE_KEYS:
                    problem = f"message {number} has {key[:64]!r}, which is not supported"
                    raise Refusal(400, f"{problem}; leave it out", "messages")
            if not isinstance(message.get("role"), str) or message["role"] not in _ROLES:
                problem = f"the role of message {number} must be one of {', '.join(_ROLES)}"
                raise Refusal(400, problem, "messages")
        return [message | {"role": _ROLES[message["role"]]} for message in self.messages]
