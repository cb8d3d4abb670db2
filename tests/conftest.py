"""Eight simulated CPU devices, quick compilation, and seeded property tests."""

import gc
import os
import signal
from importlib.metadata import version
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# The models are tiny, so LLVM's optimiser would take longer than they run. The older code generator
# compiles twice as fast, but a later XLA may lack these flags.
# `XLA_FLAGS= pytest` tests XLA's defaults.
_QUICK = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):
    _QUICK += " --xla_cpu_use_fusion_emitters=false --xla_llvm_disable_expensive_passes=true"
    _QUICK += " --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", _QUICK)
# Compiling is most of a test's time. Every worker, subprocess and clone shares one cache.
_CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(_CACHE_HOME / "jaxmodel-tests" / "xla"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(100_000)  # Tracing makes so many objects that collecting took 8% of the time.

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def start_jax():
    """A command run in this process would otherwise fix the device count for all later tests."""
    import jax

    jax.devices()


@pytest.fixture
def default_signals():
    """Tests may run under `nohup` or in the background, where signals are ignored."""
    defaults = dict.fromkeys((signal.SIGHUP, signal.SIGTERM), signal.SIG_DFL)
    defaults[signal.SIGINT] = signal.default_int_handler
    before = {number: signal.signal(number, handler) for number, handler in defaults.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def trained_on(monkeypatch):
    """The rows that each step was last given."""
    from jaxmodel.train import loop

    rows, compile_step = {}, loop.Loop._compile

    def compile_watched(*args):
        step = compile_step(*args)

        def watched(state, batch, position):
            rows[int(state.step) + 1] = batch["tokens"].tolist()
            return step(state, batch, position)

        return watched

    monkeypatch.setattr(loop.Loop, "_compile", compile_watched)
    return rows


@pytest.fixture(autouse=True)
def _no_plots(request, monkeypatch):
    """Drawing takes longer than the tests' runs, so only the tests that ask for it draw."""
    if "with_plots" not in request.fixturenames:
        monkeypatch.setattr("jaxmodel.train.metric_files.MetricsWriter.plot", lambda self: None)


@pytest.fixture
def with_plots():
    pass


@pytest.fixture(scope="session")
def documents(tmp_path_factory):
    from tests.train.support import write_documents

    return write_documents(tmp_path_factory.mktemp("data") / "documents.jsonl")
