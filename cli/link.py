"""`kvrail link`."""

import json
import os
import platform
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.table import Table
from rich.text import Text

from ..core.address import Address
from ..core.errors import InvalidInput, KVRailError
from ..core.log import printable
from ..core.settings import Settings
from ..preflight.link_report import LinkReport
from ..preflight.sizes import format_size, parse_size
from .output import FAULTS_FOUND, JsonOption, err, out, print_json, reporting_errors
from .settings import SettingsOption, parse_settings

_SAVE_REMEDY = "Give --save a file in a folder that exists and is writable."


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
        str | None,
        typer.Option(metavar="T", help="auto (the default), rdma, cuda_ipc, nixl or tcp."),
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(help="cpu, cuda:N, a list of those, or all. By default the first GPU."),
    ] = None,
    cache_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Register this much on each, such as 60GiB.")
    ] = None,
    memory: Annotated[
        str | None, typer.Option(metavar="KIND", help="plain or virtual. By default as vLLM would.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a report to attach to a bug.")
    ] = None,
    settings: SettingsOption = "{}",
    as_json: JsonOption = False,
) -> None:
    """Test a pair of nodes: the real handshake, then verified reads on each rail and on all.

    Run it with --listen HOST:PORT on one node and with HOST:PORT on the other, under one secret.
    """
    with reporting_errors(as_json):
        if (peer is None) == (listen is None) or (once and peer) or ((wait or save) and listen):
            raise InvalidInput(
                "a node either listens or tests",
                remedy="Run `kvrail link --listen HOST:PORT [--once]` on one node, and "
                "`kvrail link HOST:PORT [--wait SECONDS] [--save FILE]` on the other.",
            )
        address, parsed = Address.parse(peer or listen or ""), parse_settings(settings, transport)
        if memory not in (None, "plain", "virtual"):
            raise InvalidInput(f"--memory cannot be {memory!r}", remedy="Use plain or virtual.")
        # Now, and not after minutes of measuring.
        if save and (
            save.is_dir() or not os.access(save if save.exists() else save.parent, os.W_OK)
        ):
            raise InvalidInput(f"cannot write {save}", remedy=_SAVE_REMEDY)
        size = parse_size(cache_size) if cache_size else 0
        from ..preflight import link as test

        cache = test.Cache(size, None if memory is None else memory == "virtual")
        devices = test.devices_named(device)
        if listen:
            text = f"Listening. On the other node, run: kvrail link {address}"
            ready = partial(err.print, printable(text + f" --device {device}" * (len(devices) > 1)))
            leaked = test.listen(address, parsed, devices, cache, once=once, ready=ready)
            if as_json:
                print_json({"leaked_regions": leaked})
            elif leaked:
                out.print(f"{leaked} memory regions leaked.", style="bold red")
            passed = not leaked
        else:
            try:
                reports = test.measure(address, parsed, devices, cache, wait=wait)
            except InvalidInput:
                raise
            except KVRailError as error:
                if save:
                    _save(save, {"devices": [], "error": error.as_json()}, parsed)
                raise
            if save:
                _save(save, {"devices": reports}, parsed)
            if as_json:
                several = device == "all" or len(reports) > 1
                print_json({"devices": reports} if several else reports[0])
            else:
                for report in reports:
                    _show(report)
            passed = all(report.passed for report in reports)
    if not passed:
        raise typer.Exit(FAULTS_FOUND)


def _save(path: Path, outcome: dict[str, object], settings: Settings) -> None:
    from ..device.gpus import read_gpus
    from ..device.sysfs import SYSFS
    from ..preflight.node import inventory

    nics, ports = inventory.see_ports(SYSFS, Path("/dev"))
    gpus = inventory.see_gpus(read_gpus(), nics, SYSFS, None)
    versions = {name: version(name) for name in ("kvrail", "torch")} | {"linux": platform.release()}
    node = {"versions": versions, "settings": settings, "gpus": gpus, "nics": nics, "ports": ports}
    try:
        path.write_text(json.dumps(msgspec.to_builtins(outcome | node), indent=2))
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}", remedy=_SAVE_REMEDY) from error


def _show(report: LinkReport) -> None:
    if report.rails:
        out.print(_rail_table(report))
    if report.sizes:
        out.print(_size_table(report))
    causes = dict.fromkeys(size.likely_cause for size in report.sizes if size.likely_cause)
    for cause in causes:
        sizes = ", ".join(
            format_size(s.piece_bytes) for s in report.sizes if s.likely_cause == cause
        )
        out.print(
            printable(f"Slow at {sizes}; suspected: {cause}."), style="yellow", soft_wrap=True
        )
    if report.together_gb_per_s is not None:
        out.print(f"While all devices read: {report.together_gb_per_s:.3g} GB/s.")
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
    for title in ("Here", "There", "MTU", "QPs", "Gb/s", "Alone, GB/s", "Result"):
        table.add_column(title, overflow="fold")
    for rail in report.rails:
        result = rail.fault.code if rail.fault else "verified" if rail.verified else "not tested"
        table.add_row(
            Text(printable(f"{rail.local_device} {rail.local_gid}")),
            Text(printable(f"{rail.remote_device} {rail.remote_gid}")),
            str(rail.mtu or "-"),
            str(rail.queue_pairs or "-"),
            f"{rail.rate_gbps:g}",
            "-" if rail.gb_per_s is None else f"{rail.gb_per_s:.3g}",
            Text(printable(result), "green" if rail.verified else "red"),
        )
    return table


def _size_table(report: LinkReport) -> Table:
    table = Table("Piece", "GB/s", "Of the ports' rate", box=None, pad_edge=False)
    for size in report.sizes:
        share = "-" if size.share is None else f"{size.share:.0%}"
        table.add_row(format_size(size.piece_bytes), f"{size.gb_per_s:.3g}", share)
    return table
