"""Eight simulated CPU devices, quick compilation, and seeded property tests."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# The models are tiny, so LLVM's optimiser would take longer than they run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Commands keep compiled programs; those of tests stay out of the user's cache folder.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / "build" / "xla"))
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def start_jax():
    """A command run in this process would otherwise fix the device count for all later tests."""
    import jax

    jax.devices()
