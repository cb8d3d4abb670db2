"""What the host's CPU is, where that decides which form of a matmul is fastest."""

import torch

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# An older PyTorch does not tell the name, and gets the forms that suit any CPU.
_CAPABILITIES = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
IS_XEON = HAS_AVX512 and "Intel" in _CAPABILITIES.get("cpu_name", "")
