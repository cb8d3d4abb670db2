"""The plain mixers on the cases of their kernels, in a CPU's form and in an accelerator's."""

import pytest
import torch

from tests.helpers import assert_close
from tests.torch_bridge.kernels import recurrences
from torch_bridge.ops import Operators
from torch_bridge.ops.table import FUSABLE


@pytest.mark.parametrize("is_cpu", [True, False])
@pytest.mark.parametrize("dtype", recurrences.TOLERANCES, ids=str)
@pytest.mark.parametrize("case", recurrences.CASES)
def test_a_plain_mixer_gives_the_float64_result(case, dtype, is_cpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
    recurrences.check(case, dtype, lambda name: FUSABLE[name].plain)


def test_both_forms_of_the_scan_have_the_same_gradients(monkeypatch):
    torch.manual_seed(0)
    shapes = (2, 21, 6, 3), (2, 21, 6), (6,), (2, 21, 2, 5), (2, 21, 2, 5)
    inputs, gradients = [(3 * torch.randn(shape)).requires_grad_() for shape in shapes], []
    for is_cpu in (True, False):
        monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
        y, state = Operators().mamba2_scan(*inputs, dt_softplus=True, chunk_size=8)
        gradients.append(torch.autograd.grad(y.square().sum() + state.sum(), inputs))
    for got, want in zip(*gradients, strict=True):
        assert_close(got, want)
