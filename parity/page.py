"""A report as one HTML page, which has no script and loads nothing."""

import importlib.resources

import jinja2

from parity import plot
from parity.report import Report
from parity.tables import facts, tables

MARK = b'<meta name="generator" content="jaxmodel-parity">'


def render_page(report: Report) -> str:
    source = importlib.resources.files("parity").joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    return environment.from_string(source).render(
        report=report,
        facts=facts(report),
        tables=list(tables(report)),
        plot=plot.error_by_depth(report),
        box=plot,
    )
