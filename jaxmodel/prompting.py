"""All that the two `generate` commands share: options, prompts, streaming and the report.

No framework loads here, and a bad option or prompt file is refused while parsing.
"""

import argparse
import json
import re
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmodel import console, files
from jaxmodel.config import ModelConfig
from jaxmodel.config.sampling import Sampling
from jaxmodel.errors import InputError

if TYPE_CHECKING:
    from jaxmodel.formats.stored import Assets
    from jaxmodel.formats.tokenizer import Tokenizer

Generate = Callable[..., Any]
"""A model's `generate`, taking NumPy arrays and returning what `np.asarray` reads."""

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STREAM_CONTEXT = 8  # Tokens. A tokenizer decodes a word's leading space only after another word.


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
        help="the length that selects longrope's factors or the dynamic base (default: as stored)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Every argument that `run` reads, and those of `add_model_arguments`."""
    add_model_arguments(parser)
    group = parser.add_argument_group("prompts")
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--prompt",
        dest="prompts",
        action="append",
        type=_argument(_prompt),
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
        "--system", type=_argument(_prompt), metavar="TEXT", help="a system message; implies --chat"
    )
    add(
        "--batch-size",
        type=console.positive_int,
        default=8,
        metavar="N",
        help="how many prompts run at once (default: 8)",
    )
    add("--json", action="store_true", help="print a JSON object on a line for each prompt")

    group = parser.add_argument_group("sampling")
    for name, kind, metavar, text in (
        ("max_new_tokens", int, "N", "the most tokens to add"),
        ("temperature", float, "T", "0 takes the likeliest token; higher is more random"),
        ("top_k", int, "K", "draw among the K likeliest tokens"),
        ("top_p", float, "P", "draw among the likeliest tokens that sum to probability P"),
        ("seed", int, "N", "the seed of the draws"),
        ("prefill_chunk", int, "N", "read the prompt N tokens at a time, which bounds memory"),
    ):
        default = getattr(Sampling, name)
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=_argument(_sampling_value(name, kind)),
            default=default,
            metavar=metavar,
            help=f"{text} (default: {'off' if default is None else default})",
        )
    group.add_argument(
        "--stop-token",
        action="append",
        default=[],
        type=_argument(_prompt),
        metavar="TOKEN",
        help="also stop at this token, given as its id or its text; may be repeated",
    )
    group.add_argument(
        "--ignore-eos", action="store_true", help="go on past the model's own stop tokens"
    )


def read_prompts(path: str) -> list[str]:
    """The prompts of a file, one on each line. Blank lines are skipped."""
    prompts = []
    for number, line in enumerate(files.read_text(path).split("\n"), 1):
        try:
            if line.strip():
                prompts.append(_json_prompt(line) if path.lower().endswith(".jsonl") else line)
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not prompts:
        raise InputError(f"{path} is empty; put a prompt on each line")
    return prompts


def open_tokenizer(args: argparse.Namespace, assets: "Assets") -> "Tokenizer":
    """The tokenizer that `--tokenizer` names, or else the model's own."""
    from jaxmodel.formats.tokenizer import Tokenizer, load_assets

    if not (args.tokenizer or assets.files):
        raise InputError(f"{args.model} has no tokenizer; name one with --tokenizer")
    return Tokenizer(load_assets(args.tokenizer) if args.tokenizer else assets)


def run(
    args: argparse.Namespace, config: ModelConfig, assets: "Assets", generate: Generate
) -> None:
    """Print the continuation of each prompt, then the speed. A single prompt streams."""
    tokenizer = open_tokenizer(args, assets)
    chat = args.chat or args.system is not None
    rows = [_encode(tokenizer, prompt, chat, args.system) for prompt in args.prompts]
    stops = [_stop_token(tokenizer, word) for word in args.stop_token]
    if not args.ignore_eos:
        stops += [token for token in tokenizer.stop_ids if token < config.vocab_size]
    names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "prefill_chunk")
    options = {name: getattr(args, name) for name in names} | {"stop_tokens": tuple(stops)}
    for number, row in enumerate(rows, 1):  # Find a bad prompt before anything is printed.
        try:
            Sampling(max_new_tokens=1, stop_tokens=tuple(stops)).steps(config, np.array([row]))
        except InputError as error:
            raise InputError(f"prompt {number}: {error}") from None

    streaming = len(rows) == 1 and not args.json
    meter = _Meter()
    for first in range(0, len(rows), args.batch_size):
        batch = rows[first : first + args.batch_size]
        prompts = args.prompts[first : first + args.batch_size]
        replies = [_Reply(tokenizer, [] if chat else row, stops) for row in batch]
        echoes = ["" if chat else prompt for prompt in prompts]
        # Batches must not share their random draws.
        options["seed"] = (args.seed + first) % 2**32
        _generate(generate, batch, options, replies, meter, echoes[0] if streaming else None)
        for prompt, echo, reply in zip(prompts, echoes, replies, strict=True):
            rest = reply.flush()
            if args.json:
                fields = {"text": reply.text, "tokens": reply.tokens, "stopped": reply.stopped}
                print(json.dumps({"prompt": prompt} | fields), flush=True)
            elif streaming:
                _show(f"{rest}\n")
            else:
                _show(f"{echo}{reply.text}\n\n")
    console.say(meter.summary(sum(map(len, rows))))


class _Reply:
    """One row's new tokens, turned into text as they come."""

    def __init__(self, tokenizer: "Tokenizer", before: list[int], stops: Sequence[int]) -> None:
        self.tokens: list[int] = []
        self.text = ""
        self.stopped = False
        self._decode, self._stops = tokenizer.decode, stops
        self._shown, self._held = before[-_STREAM_CONTEXT:], list[int]()

    def add(self, token: int) -> str:
        """The text that this token completes. Half a character waits for its other half."""
        if self.stopped:
            return ""
        self.tokens.append(token)
        self.stopped = token in self._stops
        if self.stopped:
            return ""
        self._held.append(token)
        return "" if self._decode(self._shown + self._held).endswith("\ufffd") else self.flush()

    def flush(self) -> str:
        piece = self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]
        if piece:
            self._shown, self._held = self._held, []
        self.text += piece
        return piece


class _Meter:
    """Time to each batch's first token, and time and tokens after it."""

    def __init__(self) -> None:
        self.prefill_seconds = self.decode_seconds = 0.0
        self.new_tokens = self.decoded_tokens = 0
        self.start()

    def start(self) -> None:
        self._last, self._decoding = time.perf_counter(), False

    def step(self, tokens: int) -> None:
        now = time.perf_counter()
        self.new_tokens += tokens
        if self._decoding:
            self.decode_seconds += now - self._last
            self.decoded_tokens += tokens
        else:
            self.prefill_seconds += now - self._last
        self._last, self._decoding = now, True

    def summary(self, prompt_tokens: int) -> str:
        line = f"{prompt_tokens} prompt tokens in {self.prefill_seconds:.2f} s"
        line += f", then {self.new_tokens} new tokens"
        if self.decoded_tokens:
            line += f" at {self.decoded_tokens / self.decode_seconds:.1f} tokens/s"
        return line


def _generate(
    generate: Generate,
    rows: list[list[int]],
    options: dict[str, Any],
    replies: list[_Reply],
    meter: _Meter,
    echo: str | None,
) -> None:
    """Fill `replies` from one left-padded batch. With an `echo`, show it and stream the reply."""
    width = max(map(len, rows))
    tokens = np.array([[0] * (width - len(row)) + row for row in rows], np.int32)
    mask = np.arange(width) >= np.array([[width - len(row)] for row in rows])

    def on_token(step: np.ndarray) -> None:
        meter.step(sum(not reply.stopped for reply in replies))
        pieces = [reply.add(int(token)) for reply, token in zip(replies, step, strict=True)]
        if echo is not None:
            _show(echo + pieces[0] if len(replies[0].tokens) == 1 else pieces[0])

    meter.start()
    generate(tokens, mask=None if mask.all() else mask, on_token=on_token, **options)
    if echo and not replies[0].tokens:
        _show(echo)


def _show(text: str) -> None:
    """Write text at once. A terminal gets no control codes, whatever the model produced."""
    if sys.stdout.isatty():
        text = _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def _encode(tokenizer: "Tokenizer", prompt: str, chat: bool, system: str | None) -> list[int]:
    if not chat:
        return tokenizer.encode(prompt)
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": prompt})
    return tokenizer.encode(tokenizer.render_chat(messages, generation_prompt=True), special=False)


def _stop_token(tokenizer: "Tokenizer", word: str) -> int:
    if re.fullmatch(r"[0-9]{1,18}", word):
        return int(word)
    tokens = tokenizer.encode(word, special=False)
    if len(tokens) != 1:
        raise InputError(f"--stop-token {word!r} is {len(tokens)} tokens; give one token or its id")
    return tokens[0]


def _prompt(text: str) -> str:
    if not text:
        raise InputError("the text is empty; give at least one character")
    if re.search(r"[\ud800-\udfff]", text):
        raise InputError("the text is not valid UTF-8; check its encoding")
    return text


def _json_prompt(line: str) -> str:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        value = None
    prompt = value.get("prompt") if isinstance(value, dict) else value
    if not isinstance(prompt, str):
        raise InputError('needs a JSON string, or an object such as {"prompt": "Once"}')
    return _prompt(prompt)


def _sampling_value(name: str, kind: type) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = text
        return getattr(Sampling.from_dict({name: value}), name)

    return parse


def _argument(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """An argparse type that keeps the message of an `InputError`."""

    def checked(text: str) -> Any:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked
