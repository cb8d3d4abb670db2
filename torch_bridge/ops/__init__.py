"""The table of operators: fused where the device has a kernel that suits, plain elsewhere.

The plain operators are differentiable and follow the rules of an NPU on every device: no
float64, no tensor above rank 5, no sort of integers, and nothing that waits for the host.
"""

from torch_bridge.ops.experts import top_k
from torch_bridge.ops.table import Operators

__all__ = ["Operators", "top_k"]
