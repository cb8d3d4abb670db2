"""Two Tritons, each in a cache folder, and processes that see one. Neither is ever installed.

    python -m tests.torch_bridge.kernels.tools CHIP [--all] [OPERATOR ...]

runs `compiling.py` with the Triton for that chip.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from jaxmodel.support.files import cache_folder

PACKAGES = {
    # With NumPy 2.4, the interpreter cannot loop up to a bound that is not a constant.
    "ascend": ("triton-ascend==3.2.0", "ascendnpu-ir==1.2.0", "pybind11==3.1.0", "numpy==2.3.5"),
    "cuda": ("triton==3.7.1",),
}


def folder(kind):
    """The first call downloads the packages."""
    packages, cache = PACKAGES[kind], cache_folder()
    target = cache / f"{packages[0].replace('==', '-')}-{sys.implementation.cache_tag}"
    if not target.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:"]
            subprocess.run([*pip, "--target", Path(scratch, "new"), *packages], check=True)
            try:
                Path(scratch, "new").rename(target)
            except OSError:
                if not target.exists():  # Else another test was quicker.
                    raise
    return target


def python(kind, *words, **variables):
    """Runs in the repository's root, and fails the test with its output."""
    paths = {"PYTHONPATH": str(folder(kind)), "TRITON_CACHE_DIR": str(folder(kind) / "compiled")}
    environment = os.environ | paths | variables
    options = {"env": environment, "cwd": Path(__file__).parents[3], "text": True}
    done = subprocess.run([sys.executable, *words], capture_output=True, **options)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
    return done.stdout


if __name__ == "__main__":
    chip = sys.argv[1]
    kind = "cuda" if chip.startswith("sm_") else "ascend"
    print(python(kind, "-m", f"{__package__}.compiling", *sys.argv[1:]), end="")
