"""What the two `generate` commands share: options, prompts, streaming and the report.

No framework loads here, and a bad option or prompt file is refused while parsing.
"""

import argparse
import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxmodel.config import ModelConfig
from jaxmodel.config.sampling import MAX_LOGPROBS, Sampling
from jaxmodel.formats import generation
from jaxmodel.formats.replies import Decode, Reply, repeats
from jaxmodel.formats.retokenizing import with_tokenizer
from jaxmodel.formats.stored import Assets
from jaxmodel.formats.tokenizer import Tokenizer, load_assets
from jaxmodel.support import progress
from jaxmodel.support.errors import InputError, notice
from jaxmodel.terminal import console
from jaxmodel.terminal.prompts import checked_text, read_prompts
from jaxmodel.terminal.streaming import Meter, show

_MODEL_SETTINGS = (
    "max_new_tokens",
    "temperature",
    "top_k",
    "top_p",
    "repetition_penalty",
    "stop_strings",
)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """MODEL, and the options `tokenizer`, `dtype` and `rope_length` for loading it."""
    parser.add_argument("model", metavar="MODEL", help="a model folder of any format, or a hub id")
    parser.add_argument(
        "--tokenizer",
        metavar="SOURCE",
        help="'bytes', a folder or a hub id (default: the tokenizer that came with the model)",
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "bfloat16", "float16"),
        default="float32",
        help="the type of weights and activations (default: float32)",
    )
    parser.add_argument(
        "--rope-length",
        type=console.positive_int,
        metavar="N",
        help="pin longrope's factors or the dynamic base to those of this length (default: as "
        "stored; unless that pins them, each text goes by its own length)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Every argument that `Request` reads, and those of `add_model_arguments`."""
    add_model_arguments(parser)
    group = parser.add_argument_group("prompts")
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--prompt",
        dest="prompts",
        action="append",
        type=_argument(checked_text),
        metavar="TEXT",
        help="the text to continue; repeat the flag for a batch",
    )
    source.add_argument(
        "--prompt-file",
        dest="prompts",
        action="extend",
        type=_argument(read_prompts),
        metavar="FILE",
        help='a prompt on each line; in a .jsonl file, a string or {"prompt": ...} on each line',
    )
    add = group.add_argument
    add("--chat", action="store_true", help="put each prompt in the model's chat template")
    add(
        "--system",
        type=_argument(checked_text),
        metavar="TEXT",
        help="a system message; implies --chat",
    )
    add(
        "--batch-size",
        type=console.positive_int,
        default=8,
        metavar="N",
        help="how many prompts run at once (default: 8)",
    )
    add("--json", action="store_true", help="print a JSON object on a line for each prompt")

    group = parser.add_argument_group(
        "sampling", "Where the model's generation_config.json has a value, that is the default."
    )
    for name, kind, metavar, text in (
        ("max_new_tokens", int, "N", "the most tokens to add"),
        ("temperature", float, "T", "0 takes the likeliest token; higher is more random"),
        ("top_k", int, "K", "draw among the K likeliest tokens; 0 for all"),
        ("top_p", float, "P", "draw among the likeliest tokens that sum to probability P"),
        ("repetition_penalty", float, "R", "above 1, makes tokens that are there less likely"),
        ("seed", int, "N", "the seed of the draws"),
        ("prefill_chunk", int, "N", "read the prompt N tokens at a time, which bounds memory"),
    ):
        default = getattr(Sampling, name)
        shown = (
            "%(default)s" if name not in _MODEL_SETTINGS else "off" if default is None else default
        )
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=_argument(_sampling_value(name, kind)),
            default=argparse.SUPPRESS if name in _MODEL_SETTINGS else default,
            metavar=metavar,
            help=f"{text} (default: {shown})",
        )
    group.add_argument(
        "--stop",
        dest="stop_strings",
        action="append",
        default=argparse.SUPPRESS,
        type=_argument(_stop_string),
        metavar="TEXT",
        help="stop where the new text has this in it, and leave that out; may be repeated",
    )
    group.add_argument(
        "--stop-token",
        action="append",
        default=[],
        type=_argument(checked_text),
        metavar="TOKEN",
        help="also stop at this token, given as its id or its text; may be repeated",
    )
    group.add_argument(
        "--ignore-eos", action="store_true", help="go on past the model's own stop tokens"
    )
    group.add_argument(
        "--logprobs",
        type=_argument(_sampling_value("logprobs", int)),
        metavar="N",
        help="report each token's log-probability, and those of the N likeliest tokens, "
        f"from 0 to {MAX_LOGPROBS}; implies --json",
    )


def open_tokenizer(args: argparse.Namespace, assets: Assets) -> Tokenizer:
    """The tokenizer that `--tokenizer` names, or else the model's own."""
    if not (args.tokenizer or assets.files):
        raise InputError(f"{args.model} has no tokenizer; name one with --tokenizer")
    if args.tokenizer:
        assets = with_tokenizer(assets, load_assets(args.tokenizer))
    return Tokenizer(assets)


class Request:
    """The command's prompts, tokenized and checked. Make it before loading the weights."""

    def __init__(self, args: argparse.Namespace, config: ModelConfig, assets: Assets) -> None:
        sampling = _sampling(args, assets)
        if args.seed and not sampling.temperature:
            notice("--seed has no effect at temperature 0; set --temperature")
        tokenizer = open_tokenizer(args, assets)
        self._prompts, self._json = args.prompts, args.json or args.logprobs is not None
        self._chat = chat = args.chat or args.system is not None
        rows = [_encode(tokenizer, text, chat, args.system) for text in args.prompts]
        stops = [_stop_token(tokenizer, word, config.vocab_size) for word in args.stop_token]
        if not args.ignore_eos:
            stops += [token for token in tokenizer.stop_ids if token < config.vocab_size]
        sampling = sampling.replace(
            seed=args.seed,
            stop_tokens=stops,
            logprobs=args.logprobs,
            prefill_chunk=args.prefill_chunk,
        )
        one_token = Sampling(max_new_tokens=1)
        for number, row in enumerate(rows, 1):
            try:
                one_token.steps(config, row[None])
            except InputError as error:
                raise InputError(f"prompt {number}: {error}") from None
        sampling.steps(config, max(rows, key=len)[None])  # For its notices.
        self._replies = [
            Reply(config, row, sampling, tokenizer=tokenizer.backend, chat=chat, repeat=repeat)
            for row, repeat in zip(rows, repeats(rows), strict=True)
        ]

    def run(self, decode: Decode) -> None:
        """Print the results in the prompts' order, each as soon as it can. A single one streams."""
        replies, meter, done = self._replies, Meter(), 0
        streaming = len(replies) == 1 and not self._json
        if streaming and not self._chat:
            show(self._prompts[0])
        for advanced in decode(replies) if replies[0].steps else ():
            meter.step(advanced)
            if streaming and advanced and not replies[0].error:
                show(replies[0].pieces[-1])
            while done < len(replies) and replies[done].finish:
                self._print(done, streaming)
                done += 1
        for index in range(done, len(replies)):  # No token was asked for.
            self._print(index, streaming)
        progress.say(meter.summary(replies))

    def _print(self, index: int, streamed: bool) -> None:
        prompt, reply = self._prompts[index], self._replies[index]
        if isinstance(reply.error, InputError):
            raise InputError(f"prompt {index + 1}: {reply.error}")
        if reply.error:
            raise reply.error
        if not self._json:
            show("\n" if streamed else f"{'' if self._chat else prompt}{reply.text}\n\n")
            return
        fields = {"prompt": prompt, "text": reply.text, "tokens": reply.tokens}
        fields["stopped"] = reply.finish == "stop"
        if reply.sampling.logprobs is not None:
            fields["logprobs"] = [x.logprob for x in reply.logprobs]
            fields["top_logprobs"] = [list(x.top.items()) for x in reply.logprobs]
        print(json.dumps(fields), flush=True)


def _sampling(args: argparse.Namespace, assets: Assets) -> Sampling:
    """The model's own settings, overridden by the flags."""
    given = {name: getattr(args, name) for name in _MODEL_SETTINGS if name in args}
    if stored := generation.stored_sampling(assets, given):
        shown = ", ".join(f"{name} {value}" for name, value in stored.items())
        progress.say(f"from {generation.FILE}: {shown}")
    return Sampling(**stored, **given)


def _encode(tokenizer: Tokenizer, prompt: str, chat: bool, system: str | None) -> np.ndarray:
    if not chat:
        return tokenizer.encode_arrays([prompt])[0]
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": prompt})
    return np.array(tokenizer.encode_chat(messages), np.int32)


def _stop_string(text: str) -> str:
    if "\\n" in text:
        notice(f"--stop {text} looks for a backslash and an n; bash writes a line break as $'\\n'")
    return generation.checked_setting("stop_strings", text and checked_text(text))[0]


def _stop_token(tokenizer: Tokenizer, word: str, vocab_size: int) -> int:
    is_id = re.fullmatch(r"[0-9]{1,18}", word)
    tokens = [int(word)] if is_id else tokenizer.encode(word, special=False)
    if len(tokens) != 1:
        raise InputError(f"--stop-token {word!r} is {len(tokens)} tokens; give one token or its id")
    if tokens[0] >= vocab_size:
        raise InputError(f"--stop-token {word!r} is outside the vocabulary of {vocab_size}")
    return tokens[0]


def _sampling_value(name: str, kind: type) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = text
        return generation.checked_setting(name, value)

    return parse


def _argument(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """An argparse type that keeps the message of an `InputError`."""

    def checked(text: str) -> Any:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked
