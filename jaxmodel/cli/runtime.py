"""Starting JAX for a command: simulated devices, other hosts, and the compilation cache.

JAX is imported inside the functions, so that `--help` stays quick.
"""

import contextlib
import functools
import logging
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from jaxmodel.cli.distributed import Hosts, connect
from jaxmodel.config import RunConfig
from jaxmodel.support.errors import InputError
from jaxmodel.support.files import cache_folder
from jaxmodel.support.progress import say
from jaxmodel.terminal.allocator import keep_freed_pages
from jaxmodel.terminal.platforms import only_cpu

if TYPE_CHECKING:
    from jaxmodel.train import TrainState

MAX_SIMULATED_DEVICES = 256
_CACHE_MIN_SECONDS = 0.3
_GRACE_SECONDS = 10


def prepare(devices: int = 1, *, hosts: Hosts | None = None) -> None:
    """Start JAX for a mesh of `devices`, simulating them on a host that has only CPUs.

    Call this before anything else touches a device. Nothing is detected and no other machine is
    contacted unless `hosts` asks for it.
    """
    if only_cpu():
        keep_freed_pages()

    import jax

    from jaxmodel.sharding.mesh import can_reload_programs

    local = devices
    if hosts is not None:
        connect(hosts)
        # A detected cluster brings its own devices, and counting its processes would start JAX.
        local = -(-devices // hosts.count) if hosts.count else 0
    # Each simulated device has a thread, so a pod-sized mesh is not simulated, and fails later.
    if 1 < local <= MAX_SIMULATED_DEVICES or (hosts is not None and local == 1):
        with contextlib.suppress(RuntimeError):  # The backend is running, with the devices it has.
            jax.config.update("jax_num_cpu_devices", local)
    if jax.default_backend() == "cpu" and 1 < devices <= jax.device_count():
        say(f"simulating {devices} devices on the CPU")
    if can_reload_programs(jax.default_backend(), max(devices, jax.process_count())):
        _enable_compilation_cache()
    if hosts is not None:
        from jaxmodel.train.multihost import all_gather

        # The first collective has a short time-out, so it comes before any slow work.
        all_gather(0)


def train(config: RunConfig, out: str | None, **options: Any) -> "TrainState | None":
    """`jaxmodel.train.run` for a command. After a `TrainingError`, prints it and returns None."""
    import jax

    from jaxmodel.train import TrainingError, run

    _report_failed_saves_once()
    try:
        # JAX writes its cache on process 0 alone, so the others need one that they all see.
        cache = jax.config.values["jax_compilation_cache_dir"]
        shared = jax.process_count() > 1 and cache in (None, str(cache_folder() / "xla"))
        return run(config, out, keep_compiled=shared, **options)
    except Exception as error:
        if jax.process_count() > 1:
            _force_exit_soon(2 if isinstance(error, InputError) else 1)
        if not isinstance(error, TrainingError):
            raise
        say(f"jaxmodel: error: {error}")
        return None


def _force_exit_soon(status: int) -> None:
    """On exit JAX waits minutes for the others, who may be waiting for this one in a collective."""
    timer = threading.Timer(_GRACE_SECONDS, os._exit, [status])
    timer.daemon = True
    timer.start()


@functools.cache
def _report_failed_saves_once() -> None:
    """Orbax raises a failed save, but also logs its traceback and one for each abandoned write."""
    logging.getLogger("absl").addFilter(lambda record: not record.exc_info)
    report = sys.unraisablehook

    def unless_abandoned(problem: Any) -> None:
        if str(problem.exc_value) != "Event loop is closed":
            report(problem)

    sys.unraisablehook = unless_abandoned


def _enable_compilation_cache() -> None:
    """Keep compiled programs in the user's cache folder, unless JAX was told another place."""
    import jax

    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = cache_folder() / "xla"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", _CACHE_MIN_SECONDS)
