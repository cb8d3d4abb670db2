"""What a release promises: these names, arguments and flags stay, so the list may only grow.

After adding one on purpose, run `python -m tests.test_interface` to record it.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
from flax import nnx

PINNED = Path(__file__).parent / "fixtures" / "stored" / "interface.txt"
PACKAGES = ("jaxmodel", "torch_bridge", "parity")
SUBPACKAGES = ("jaxmodel.formats.megatron", "jaxmodel.formats.blackmamba")
# How modules are put together, and what a new kind overrides. Later releases may change these.
HOOKS = {
    *("add_arrays", "apply", "apply_and_commit", "arrays", "cache_specs", "choose_initializer"),
    *("apply_recomputed", "buffers_after", "commit", "forward", "reset_rows", "state_specs"),
    "updated_buffers",
}
HOOK_ARGUMENTS = {"self", "initializer", "branch", "prefixes"}


def commands():
    yield "jaxmodel-parity", "parity.cli", []
    for program, module in (("jaxmodel", "jaxmodel"), ("torch-bridge", "torch_bridge")):
        for name in importlib.import_module(f"{module}.cli.main").COMMANDS:
            yield f"{program} {name}", f"{module}.cli.main", [name]


def help_of(module, words):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        importlib.import_module(module).main([*words, "--help"])
    return text.getvalue()


def is_ours(value):
    return getattr(value, "__module__", "").split(".")[0] in PACKAGES


def describe(name, value):
    yield name
    if inspect.ismodule(value):
        for child in value.__all__:
            yield from describe(f"{name}.{child}", getattr(value, child))
    elif dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
    elif inspect.isclass(value):
        hooks = HOOKS if issubclass(value, nnx.Module) else {"copy_deferred"}
        for member, function in inspect.getmembers(value, inspect.isroutine):
            public = not member.startswith("_") or member in ("__init__", "__call__")
            if public and member not in hooks and is_ours(function):
                yield from describe(f"{name}.{member}", function)
    elif callable(value):
        for place, argument in enumerate(inspect.signature(value).parameters.values()):
            positional = argument.kind == argument.POSITIONAL_OR_KEYWORD
            if argument.name not in HOOK_ARGUMENTS:
                yield f"{name}({argument.name}{f' at {place}' if positional else '='})"


def interface():
    lines = set()
    for name in PACKAGES + SUBPACKAGES:
        lines.update(describe(name, importlib.import_module(name)))
    for command, module, words in commands():
        flags = re.findall(r"^  (?:-\w, )?(--[\w-]+)", help_of(module, words), re.M)
        lines.update(f"{command} {flag}" for flag in flags)
    return lines


def test_public_names_and_flags_are_the_pinned_ones():
    pinned, found = set(PINNED.read_text().splitlines()), interface()
    assert not pinned - found, "these were released, and must keep working"
    assert not found - pinned, "make these private, or record them"


@pytest.mark.parametrize(("command", "module", "words"), list(commands()))
def test_help_has_an_example_and_loads_no_framework(command, module, words):
    code = (
        f"import sys, atexit, {module} as cli\n"
        "atexit.register(lambda: print({'jax', 'torch', 'grain'} & set(sys.modules)))\n"
        f"cli.main({[*words, '--help']})"
    )
    text = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert command in text.split("example:")[1]
    assert text.endswith("set()\n")


if __name__ == "__main__":
    PINNED.write_text("\n".join(sorted(interface())) + "\n")
