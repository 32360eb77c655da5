"""`kvrail link`."""

from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from ..core.address import Address
from ..core.errors import InvalidInput
from ..core.log import printable
from ..core.settings import Settings
from ..preflight.link_report import LinkReport
from .output import FAULTS_FOUND, JsonOption, err, out, print_json, reporting_errors
from .settings import SettingsOption, parse_settings


def link(
    peer: Annotated[
        str | None, typer.Argument(metavar="[HOST:PORT]", help="Where the other node listens.")
    ] = None,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Be the node that is read from.")
    ] = None,
    once: Annotated[bool, typer.Option("--once", help="Stop listening after one test.")] = False,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="Wait this long for the listener.")
    ] = 0,
    transport: Annotated[
        str | None, typer.Option(metavar="T", help="auto (the default), rdma, cuda_ipc or tcp.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu or cuda:N. By default a GPU, if there is one.")
    ] = None,
    settings: SettingsOption = "{}",
    as_json: JsonOption = False,
) -> None:
    """Test a pair of nodes: the real handshake, then verified reads on each rail and on all.

    Run it with --listen HOST:PORT on one node and with HOST:PORT on the other, under one secret.
    """
    with reporting_errors(as_json):
        if (peer is None) == (listen is None) or (once and peer) or (wait and listen):
            raise InvalidInput(
                "a node either listens or tests",
                remedy="Run `kvrail link --listen HOST:PORT [--once]` on one node, and "
                "`kvrail link HOST:PORT [--wait SECONDS]` on the other.",
            )
        address, parsed = Address.parse(peer or listen or ""), parse_settings(settings, transport)
        if listen:
            passed = _listen(address, parsed, device, once=once, as_json=as_json)
        else:
            from ..preflight.link import default_device, measure

            report = measure(address, parsed, device or default_device(), wait=wait)
            (print_json if as_json else _show)(report)
            passed = report.passed
    if not passed:
        raise typer.Exit(FAULTS_FOUND)


def _listen(
    address: Address, settings: Settings, device: str | None, *, once: bool, as_json: bool
) -> bool:
    from ..preflight.link import default_device, listen

    def ready() -> None:
        err.print(printable(f"Listening. On the other node, run: kvrail link {address}"))

    leaked = listen(address, settings, device or default_device(), once=once, ready=ready)
    if as_json:
        print_json({"leaked_regions": leaked})
    elif leaked:
        out.print(f"{leaked} memory regions leaked.", style="bold red")
    return not leaked


def _show(report: LinkReport) -> None:
    if report.rails:
        out.print(_rail_table(report))
    notes = [f"Not {name}: {why}" for name, why in report.passed_over.items()]
    notes += [f"No rail on {port}: {why}" for port, why in report.idle_ports.items()]
    for note in notes:
        out.print(printable(note), style="dim", soft_wrap=True)
    for fault in report.faults:
        out.print(
            printable(f"[kvrail:{fault.code}] {fault.message}"), style="bold red", soft_wrap=True
        )
        for label, text in (*fault.context.items(), ("Remedy", fault.remedy)):
            out.print(printable(f"  {label}: {text}"), soft_wrap=True)
    if report.leaked_regions:
        out.print(f"{report.leaked_regions} memory regions leaked.", style="bold red")
    verdict = "Passed" if report.passed else "Failed"
    if report.verified:
        verdict += (
            f": read {report.bytes >> 20} MiB from {report.peer} into {report.device} over "
            f"{report.transport}, at {report.gb_per_s:.3g} GB/s, with every byte right"
        )
    style = "bold green" if report.passed else "bold red"
    out.print(printable(f"{verdict}."), style=style, soft_wrap=True)


def _rail_table(report: LinkReport) -> Table:
    table = Table(box=None, pad_edge=False)
    for title in ("Here", "There", "MTU", "Port Gb/s", "Alone, GB/s", "Result"):
        table.add_column(title, overflow="fold")
    for rail in report.rails:
        result = rail.fault.code if rail.fault else "verified" if rail.verified else "not tested"
        table.add_row(
            Text(printable(f"{rail.local_device} {rail.local_gid}")),
            Text(printable(f"{rail.remote_device} {rail.remote_gid}")),
            str(rail.mtu or "-"),
            f"{rail.rate_gbps:g}",
            "-" if rail.gb_per_s is None else f"{rail.gb_per_s:.3g}",
            Text(printable(result), "green" if rail.verified else "red"),
        )
    return table
