"""A run folder that an earlier release wrote still opens and resumes.

`run-v1` is `run_config("documents.jsonl", NOISY, steps=4)` with the checkpoint of step 4 removed,
so its log says what the last two steps must give. Never regenerate it: add `run-v2` beside it.
"""

import shutil
from pathlib import Path

import pytest

import jaxmodel
from jaxmodel.checkpoint.runs import RunFolder
from jaxmodel.train import run
from tests.train.support import metrics

STORED = Path(__file__).parents[1] / "data" / "stored" / "run-v1"


def test_version_1_opens_and_resumes(tmp_path, monkeypatch, with_plots):
    folder = shutil.copytree(STORED, tmp_path / "run")
    monkeypatch.chdir(folder)
    assert jaxmodel.load(folder).config.pattern == "EE"
    run(RunFolder(folder).read_record().config, folder)
    assert RunFolder(folder).steps() == [2, 4]
    for got, want in zip(metrics(folder), metrics(STORED), strict=True):
        for name in ("step", "loss", "grad_norm", "weight_norm", "max_expert_load"):
            assert got[name] == pytest.approx(want[name], rel=1e-5), name
    assert (folder / "expert_load.png").read_bytes().startswith(b"\x89PNG")
