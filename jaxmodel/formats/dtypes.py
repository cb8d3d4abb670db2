"""The types that a stored weight may have."""

import numpy as np

DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
"""From their safetensors names to their NumPy names."""


def numpy_dtype(name: str) -> np.dtype:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # It takes most of a second to load, which `--help` should not pay.

    return np.dtype(ml_dtypes.bfloat16)
