"""The kernel that `ops.families.int8` calls, beside the grouped matmul."""

import torch

from tests.torch_bridge.npu.references import one_type


def npu_weight_quant_batchmatmul(x, weight, antiquant_scale):
    one_type(x, antiquant_scale)
    assert x.dtype in (torch.float16, torch.bfloat16)
    assert weight.dtype == torch.int8
    assert x.ndim == weight.ndim == 2
    assert x.is_contiguous()
    assert weight.is_contiguous() or weight.T.is_contiguous()
    assert x.numel()
    assert x.shape[1] == len(weight)
    assert max(weight.shape) <= 65535
    assert antiquant_scale.shape == weight.shape[1:]
    return (x.double() @ (weight.double() * antiquant_scale.double())).to(x.dtype)
