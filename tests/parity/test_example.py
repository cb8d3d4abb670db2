"""The hand-written port in examples/, with its mistake and mended."""

import runpy
from pathlib import Path

from tests.parity.models import failures

EXAMPLE = Path(__file__).parents[2] / "examples" / "port_mamba2.py"


def test_the_mistake_is_traced_to_its_layer_and_the_mended_port_passes():
    main = runpy.run_path(str(EXAMPLE))["main"]
    report = main(mended=False)
    assert report.first_fault[:3] == (1, "layers.1.mamba2", "alone")
    assert failures(report, "alone", "padded", "packed") == ["layers.1.mamba2"]

    report = main(mended=True)
    assert report.passed, str(report)
    assert (report.inputs, report.not_compared) == (["plain", "padded", "packed"], ["final_norm"])
