"""Shows the report of `preflight` or `diagnose`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Column, Table
from rich.text import Text

from ..core.errors import InvalidInput
from ..core.log import printable
from .output import FAULTS_FOUND, out, print_json

if TYPE_CHECKING:
    from ..preflight.findings import Finding
    from ..preflight.machine import Machine
    from ..preflight.report import Report

HtmlOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write one page that draws the topology.")
]

_STYLES = {
    "ok": "green",
    "info": "cyan",
    "warning": "yellow",
    "error": "bold red",
    "unknown": "dim",
}


def deliver(machine: "Machine", report: "Report", *, html: Path | None, as_json: bool) -> None:
    if html:
        from ..preflight.page import render_page

        write_file(html, render_page(machine, report))
    if as_json:
        print_json(report)
    else:
        _print(machine, report)
    if report.failed:
        raise typer.Exit(FAULTS_FOUND)


def write_file(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InvalidInput(
            f"cannot write {path}: {error.strerror}",
            remedy="Give a file in a directory that exists, and that you may write to.",
        ) from error


def _print(machine: "Machine", report: "Report") -> None:
    from ..preflight import tables

    _line(tables.heading(machine, report), "bold")
    for table in tables.tables(report):
        columns = (Column(name, overflow="fold") for name in table.columns)
        shown = Table(*columns, box=None, pad_edge=False, header_style="underline")
        for row in table.rows:
            styles = (_STYLES.get(tables.TONES.get(cell, ""), "") for cell in row)
            shown.add_row(*map(Text, map(printable, row), styles))
        out.print()
        out.print(shown)
    if cause := report.root_cause:
        out.print()
        _line(tables.cause_heading(cause), "bold red")
        _line(f"  {tables.cause_quote(cause)}")
    for finding in report.findings:
        _print_finding(finding)
    out.print()
    if transport := tables.transport_line(machine, report):
        _line(transport)
    _line(report.verdict, "bold red" if report.failed else "bold")


def _print_finding(finding: "Finding") -> None:
    out.print()
    _line(f"{finding.severity} [{finding.code}] {finding.subject}", _STYLES[finding.severity])
    _line(f"  {finding.message}")
    _line(f"  Remedy: {finding.remedy}")


def _line(text: str, style: str = "") -> None:
    # The terminal does the wrapping, so that a command in a remedy can be copied whole.
    out.print(Text(printable(text), style), soft_wrap=True)
