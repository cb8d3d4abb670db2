"""What the three commands share: dispatch, and one-line errors and notices.

Results go to standard output and all else to standard error. The exit status is 0, 1 for a
check that failed, and 2 for bad input.
"""

import argparse
import contextlib
import fcntl
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TextIO

from jaxmodel.support.errors import InputError, Notice
from jaxmodel.support.version import __version__
from jaxmodel.terminal.platforms import skip_absent_tpu


class Parser(argparse.ArgumentParser):
    """A parser whose errors are `InputError`s, and whose help ends with an example."""

    def __init__(self, prog: str, description: str, example: str) -> None:
        super().__init__(
            prog,
            description=description,
            epilog=f"example:\n  {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")

    def add_version(self) -> None:
        self.add_argument("--version", action="version", version=f"{self.prog} {__version__}")


def positive_int(text: str) -> int:
    """An argparse type for counts."""
    if not (text.isascii() and text.isdigit() and 0 < len(text.lstrip("0")) < 19):
        raise argparse.ArgumentTypeError(f"needs a whole number above 0, not {text!r}")
    return int(text)


def run_command(prog: str, command: Callable[[], int | None]) -> int:
    """Run a command and return its exit status, with no traceback for bad input."""
    skip_absent_tpu()
    show_warning = warnings.showwarning
    screen = sys.stderr  # A command silences the progress of all ranks but the first.

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, Notice):
            _say_once(f"{prog}: note: {message}", screen)
        else:
            show_warning(message, category, *where, **more)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            status = command() or 0
            sys.stdout.flush()
            return status
        except KeyboardInterrupt:
            return 130
        except BrokenPipeError:
            return 141
        except (InputError, OSError, MemoryError) as error:
            _say_once(f"{prog}: error: {' '.join(_explained(error).splitlines())}", screen)
            return 2
        finally:
            _drop_unwritable_output()


def _say_once(line: str, screen: TextIO) -> None:
    """Print a line, unless another of torchrun's ranks has printed it to the same place."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if path := _shared_record(screen):
                record, entry = stack.enter_context(path.open("a+")), f"{line!a}\n"
                # Held until the line is out: once one rank exits, torchrun kills the others.
                fcntl.flock(record, fcntl.LOCK_EX)
                record.seek(0)
                if entry in record.readlines():
                    return
                os.write(record.fileno(), entry.encode())
        with contextlib.suppress(OSError):
            print(line, file=screen, flush=True)


def _shared_record(screen: TextIO) -> Path | None:
    """A file for the ranks that share this stream, in torchrun's new folder for each attempt."""
    own = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent
    if own.name != os.environ.get("LOCAL_RANK") or not own.parent.name.startswith("attempt_"):
        return None
    stream = os.fstat(screen.fileno())
    return own.parent / f"printed-{stream.st_dev}-{stream.st_ino}.txt"


def _explained(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return (
            f"out of memory ({str(error) or 'no size given'}); use a smaller input or a larger host"
        )
    if not isinstance(error, OSError):
        return str(error)
    if error.filename is None:
        return f"cannot read or write: {error.strerror or error}; check the disk and the output"
    return f"cannot use {error.filename}: {error.strerror}; check the path"


def _drop_unwritable_output() -> None:
    """Otherwise Python reports a closed pipe or a full disk again when it flushes at exit."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def dispatch(
    parser: Parser, package: str, commands: Mapping[str, str], argv: Sequence[str] | None
) -> int:
    """Call `main(words)` of the module in `package` that the first word names."""
    words = list(sys.argv[1:] if argv is None else argv)
    listing = "\n".join(f"  {name:<12}{summary}" for name, summary in commands.items())
    parser.description = f"{parser.description}\n\ncommands:\n{listing}"
    parser.add_argument("command", choices=commands, metavar="COMMAND", help="one of the above")
    parser.add_version()

    def command() -> int | None:
        name = parser.parse_args(words[:1]).command
        return importlib.import_module(f"{package}.{name}").main(words[1:])

    return run_command(parser.prog, command)
