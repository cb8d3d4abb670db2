import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxmodel.train import journal
from tests.train.support import write_documents


@pytest.fixture(scope="package", autouse=True)
def compile_once(tmp_path_factory):
    """Runs, in this process and in others, share their compiled programs."""
    settings = {
        "jax_compilation_cache_dir": str(tmp_path_factory.mktemp("xla")),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    before = {name: getattr(jax.config, name) for name in settings}

    def apply(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(name.upper(), str(value))
        apply(settings)
        yield
        apply(before)


@pytest.fixture(autouse=True)
def _no_plots(request, monkeypatch):
    """Drawing takes longer than these runs, so only the tests that ask for it draw."""
    if "with_plots" not in request.fixturenames:
        monkeypatch.setattr(journal.Journal, "plot", lambda self: None)


@pytest.fixture
def with_plots():
    pass


@pytest.fixture(scope="package")
def documents(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("data") / "documents.jsonl")
