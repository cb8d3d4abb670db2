import copy

import pytest
import torch

from tests.helpers import assert_close
from torch_bridge.ops.matmul import RepeatedMatmul, cpu_grouped_matmul, matmul, to_fastest_layout

every_type = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


@pytest.fixture(params=[1, 4, 6], autouse=True)
def threads(request, monkeypatch):
    """The number of bands follows this, and need not divide the outputs."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: request.param)
    torch.manual_seed(0)


@pytest.fixture(params=[(0, 3), (3, 15)], ids=["any", "xeon"], autouse=True)
def _limits(request, monkeypatch):
    for name, rows in zip(("_MAX_STREAMED_ROWS", "_MAX_ROWS_FOR_RUNS"), request.param, strict=True):
        monkeypatch.setattr(f"torch_bridge.ops.matmul.{name}", rows)


def assert_rounded(got, want):
    assert_close(got.detach().double(), want.detach(), max(torch.finfo(got.dtype).eps, 1e-5))


@every_type
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"),
    [
        (1, 9, 5),
        (3, 5, 9),
        (1, 300, 222),
        (3, 300, 221),
        (40, 300, 222),
        (5, 4100, 601),
        (1, 520, 132),
        (2, 515, 130),
        (3, 513, 129),
        (1, 4100, 603),
        (15, 515, 130),
    ],
)
def test_any_order_and_blocking_gives_the_rounded_product(dtype, rows, inputs, outputs):
    x = torch.randn(1, rows, 2 * inputs).to(dtype)[..., inputs:]
    weight = torch.randn(inputs, outputs).to(dtype)
    for laid_out in (weight, to_fastest_layout(weight)):
        y = matmul(x, laid_out)
        assert (y.dtype, y.is_contiguous()) == (dtype, True)
        assert_rounded(y, x.double() @ weight.double())


@every_type
@pytest.mark.parametrize("counts", [[0, 0, 1, 0], [1, 0, 1, 1], [1, 0, 5, 2], [70, 0, 1, 50]])
def test_each_run_meets_its_own_matrix(dtype, counts):
    x, weights = torch.randn(sum(counts), 520).to(dtype), torch.randn(4, 520, 132).to(dtype)
    runs = zip(x.double().split(counts), weights.double(), strict=True)
    y = cpu_grouped_matmul(x, to_fastest_layout(weights), counts)
    assert (y.dtype, y.is_contiguous()) == (dtype, True)
    assert_rounded(y, torch.cat([run @ weight for run, weight in runs]))


def test_a_repeated_matmul_follows_its_rows_and_its_weight():
    multiply = RepeatedMatmul()
    first, second = (to_fastest_layout(torch.randn(520, 132)) for _ in range(2))
    strided = torch.randn(1, 1040)[:, ::2]
    rows = [torch.randn(3, 520)[2:], strided, torch.randn(1, 2, 520), torch.randn(9, 520)]
    for weight in (first, second):
        for x in (*rows, rows[0]):
            for _ in range(2):
                assert_rounded(multiply(x, weight), x.double() @ weight.double())
                weight.mul_(-1.5)
    assert vars(copy.deepcopy(multiply)) == vars(RepeatedMatmul())


def test_few_rows_have_gradients_through_a_frozen_weight():
    x, weight = torch.randn(2, 520, requires_grad=True), to_fastest_layout(torch.randn(520, 132))
    multiply, probe = RepeatedMatmul(), torch.randn(2, 132)
    with torch.inference_mode():
        multiply(x, weight)
    (got,) = torch.autograd.grad(multiply(x, weight), x, probe)
    assert_rounded(got, probe.double() @ weight.double().T)


def test_banded_products_have_gradients():
    x, weights = (torch.randn(shape, requires_grad=True) for shape in ((4, 300), (2, 300, 222)))
    probe = torch.randn(4, 222)
    got = torch.autograd.grad(cpu_grouped_matmul(x, weights, [1, 3]), (x, weights), probe)
    want = torch.autograd.grad((x[:, None] @ weights[[0, 1, 1, 1]])[:, 0], (x, weights), probe)
    for ours, theirs in zip(got, want, strict=True):
        assert_rounded(ours, theirs.double())
