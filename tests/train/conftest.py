import pytest

from jaxmodel.train import journal
from tests.train.support import write_documents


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
