"""What torch_npu's manuals say that its kernels compute, as literal float64 code.

Each reference asserts the documented limits, and takes only the arguments that it models, so
using another one fails. Where the manuals leave an order open, it picks an unfriendly one.
Beside each module is a text file with the wheel's schemas of its kernels.
"""

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


def one_type(*tensors, among=FLOATS):
    assert all(tensor.numel() for tensor in tensors), "an empty input"
    assert {tensor.dtype for tensor in tensors} == {tensors[0].dtype}, "mixed types"
    assert tensors[0].dtype in among, "an unsupported type"
