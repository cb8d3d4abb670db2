"""The result of a comparison, as text, JSON or HTML."""

import dataclasses
import json
import math
from typing import Any

from parity.findings import Findings
from parity.render.page import render_page
from parity.render.tables import render_text

VERSION = 3


class Report(Findings):
    """What a comparison found. `str(report)` is the table that the command prints."""

    def to_json(self) -> str:
        """Strict JSON, in which an infinite error is "inf"."""
        fault = self.first_fault
        head = {"version": VERSION, "passed": self.passed, "first_fault": fault and fault._asdict()}
        return json.dumps(_strict_json(head | dataclasses.asdict(self)), indent=2, allow_nan=False)

    def to_html(self) -> str:
        """One page that loads nothing, with a plot of error by depth."""
        return render_page(self)

    def __str__(self) -> str:
        return render_text(self)

    def __repr__(self) -> str:
        return f"<Report {self.verdict}>"


def _strict_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict_json(item) for item in value]
    return "inf" if value == math.inf else value
