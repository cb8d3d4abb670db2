"""Run one model in JAX and in PyTorch, and name the first layer at which they differ.

Names load on first use, so that replaying a recording needs no JAX, and recording no PyTorch.
"""

from typing import TYPE_CHECKING

from jaxmodel.support.lazy import lazy_names

if TYPE_CHECKING:
    from parity.api import assert_close, compare, make_inputs, record, replay
    from parity.recording import Recording
    from parity.report import Report
    from parity.tap_map import Submodule
else:
    __getattr__ = lazy_names(
        __name__,
        dict.fromkeys(("assert_close", "compare", "make_inputs", "record", "replay"), "api")
        | {"Recording": "recording", "Report": "report", "Submodule": "tap_map"},
    )

__all__ = [
    "Recording",
    "Report",
    "Submodule",
    "assert_close",
    "compare",
    "make_inputs",
    "record",
    "replay",
]
