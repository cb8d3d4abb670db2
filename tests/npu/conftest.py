import pytest

from torch_bridge.switches import PLAIN_VARIABLE


@pytest.fixture(autouse=True)
def _no_switches(monkeypatch):
    monkeypatch.delenv(PLAIN_VARIABLE, raising=False)


@pytest.fixture
def ascend(monkeypatch):
    """CPU tensors take the fused path, through the real schemas to the reference kernels."""
    from tests.npu import kernels, models
    from torch_bridge.ops import paths

    kernels.register()
    monkeypatch.setattr(paths, "find_ascend", lambda device: models.A2)
