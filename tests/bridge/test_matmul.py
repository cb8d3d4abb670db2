import pytest
import torch

from tests.support import assert_close
from torch_bridge.ops.matmul import arranged, matmul


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 9, 5), (3, 5, 9), (5, 4100, 600)])
def test_any_order_and_blocking_gives_the_rounded_product(dtype, rows, inputs, outputs):
    random = torch.Generator().manual_seed(0)
    x = torch.randn(1, rows, inputs, generator=random).to(dtype)
    weight = torch.randn(inputs, outputs, generator=random).to(dtype)
    y = matmul(x, arranged(weight))
    assert y.dtype == dtype
    assert_close(y.double(), x.double() @ weight.double(), max(torch.finfo(dtype).eps, 1e-5))
