"""The manual's `python` and `sh` blocks run, in order, and its links lead somewhere.

Blocks marked `console` or `py` need hardware, a download or the reader's own files.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jaxmodel.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory):
    """What the README's first steps leave behind: `notes.txt` and `tiny-model`."""
    folder, run = tmp_path_factory.mktemp("reader"), str(tmp_path_factory.mktemp("run"))
    notes = str(shutil.copy(ROOT / "LICENSE", folder / "notes.txt"))
    assert main(["train", "--preset", "tiny", "--data", notes, "--out", run, "--steps", "3"]) == 0
    assert main(["convert", run, str(folder / "tiny-model")]) == 0
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, readers_folder, tmp_path):
    shutil.copytree(readers_folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    # One program for each page, since later Python blocks use the names of earlier ones.
    program = ["import subprocess"]
    for language, code in blocks(page):
        shell = f"subprocess.run(['bash', '-euc', {code!r}], check=True)"
        program.append(code if language == "python" else shell)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {k: v for k, v in os.environ.items() if k != "JAX_NUM_CPU_DEVICES"}
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(program)],
        cwd=tmp_path,
        env=environment | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
