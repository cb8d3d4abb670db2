import fcntl
import time

import numpy as np
import pytest

from jaxmodel import InputError, Notice
from jaxmodel.checkpoint import runs_lock
from jaxmodel.checkpoint.runs import COMMIT_FILE, RunFolder
from jaxmodel.train import run
from tests.train import bucket
from tests.train.support import losses, metrics, run_config, weights

URL = "gs://fake/runs/a"


@pytest.fixture
def stored(monkeypatch, tmp_path):
    """Where the objects under `URL` really are."""
    monkeypatch.setattr(runs_lock, "BEAT_SECONDS", 0.1)
    monkeypatch.chdir(tmp_path)
    return bucket.install(monkeypatch, tmp_path / "cloud").local(URL)


def test_a_run_in_a_bucket_resumes_like_one_on_a_disk(documents, stored, tmp_path):
    config = run_config(documents, keep=2)
    run(config, tmp_path / "disk")
    run(config, URL)
    assert RunFolder(URL).steps() == [4, 6]
    (stored / "checkpoints" / "6" / COMMIT_FILE).unlink()
    with pytest.warns(Notice, match="half-written checkpoint of step 6"):
        run(config, URL)
    assert len(metrics(stored)) == 6
    assert losses(stored) == losses(tmp_path / "disk")
    np.testing.assert_equal(weights(URL), weights(tmp_path / "disk"))
    assert all(path.stat().st_size > 200 for path in stored.glob("tensorboard/events.*"))
    assert not list(stored.glob(".l*"))
    assert {path.name for path in tmp_path.iterdir()} == {"cloud", "disk"}


@pytest.mark.filterwarnings("ignore:waiting up to")
def test_a_live_lease_is_refused_and_a_dead_one_is_taken_over(stored):
    folder = RunFolder(URL)
    with runs_lock.exclusive(folder) as held:
        with pytest.raises(InputError, match="another run is using"), runs_lock.exclusive(folder):
            pass
        assert held()
    (stored / ".lease").write_text("left by a killed run")
    with runs_lock.exclusive(folder) as held:
        assert held()


def test_an_owner_notices_that_it_lost_the_lease(stored):
    with runs_lock.exclusive(RunFolder(URL)) as held:
        for _ in range(200):
            if not held():
                break
            (stored / ".lease").write_text("a newer run")
            time.sleep(0.05)
        assert not held()
    assert (stored / ".lease").exists()


def test_a_disk_without_locks_uses_the_lease(stored, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(37, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with runs_lock.exclusive(RunFolder(tmp_path / "mount")):
        assert (tmp_path / "mount" / ".lease").exists()
