"""A report as one HTML page, which loads nothing and runs nothing."""

from importlib import resources
from xml.etree.ElementTree import Element, SubElement, tostring

from . import tables
from .drawing import draw
from .findings import Finding
from .machine import Machine
from .markup import add
from .report import Report

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_KEY = {
    "near": "rail within a PCIe switch",
    "far": "rail through the CPU, or on an unknown path",
    "failed": "rail whose read failed",
}


def render_page(machine: Machine, report: Report) -> str:
    page = Element("html", lang="en")
    _head(add(page, "head"), tables.heading(machine, report))
    main = add(add(page, "body"), "main")
    add(main, "h1", tables.heading(machine, report))
    worst = report.findings[0].severity if report.findings else "info"
    add(main, "p", report.verdict, f"verdict {'ok' if worst == 'info' else worst}")
    if transport := tables.transport_line(machine, report):
        add(main, "p", transport)
    if cause := report.root_cause:
        add(main, "h2", tables.cause_heading(cause))
        add(main, "pre", tables.cause_quote(cause))
    if report.findings:
        add(main, "h2", "Findings")
    for finding in report.findings:
        _finding(main, finding)
    if machine.gpus or machine.nics:
        _topology(main, machine, report)
    for table in tables.tables(report):
        _table(main, table)
    return f"<!doctype html>\n{tostring(page, encoding='unicode', method='html')}\n"


def _head(head: Element, title: str) -> None:
    add(head, "meta", charset="utf-8")
    add(head, "meta", http_equiv="Content-Security-Policy", content=_POLICY)
    add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    add(head, "title", f"kvrail: {title}")
    SubElement(head, "style").text = (resources.files("kvrail.preflight") / "page.css").read_text(
        "utf-8"
    )


def _finding(main: Element, finding: Finding) -> None:
    article = add(main, "article", css=finding.severity)
    header = add(article, "header")
    add(header, "strong", finding.severity, finding.severity)
    add(header, "code", finding.code)
    add(header, "span", finding.subject)
    add(article, "p", finding.message)
    remedy = add(article, "p", css="remedy")
    for index, part in enumerate(finding.remedy.split("`")):
        add(remedy, "code" if index % 2 else "span", part)


def _topology(main: Element, machine: Machine, report: Report) -> None:
    add(main, "h2", "Topology")
    draw(add(main, "div", css="wide"), machine, report)
    if any(gpu.rails for gpu in report.gpus.values()):
        key = add(main, "p", css="key")
        for kind, meaning in _KEY.items():
            add(key, "span", meaning, kind)


def _table(main: Element, table: tables.Table) -> None:
    add(main, "h2", table.title)
    element = add(add(main, "div", css="wide"), "table")
    header = add(element, "tr")
    for column in table.columns:
        add(header, "th", column, scope="col")
    for cells in table.rows:
        row = add(element, "tr")
        for cell in cells:
            add(row, "td", cell, tables.TONES.get(cell, ""))
