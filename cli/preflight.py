"""`kvrail preflight`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ..core.errors import InvalidInput
from ..core.settings import Settings
from .output import JsonOption, reporting_errors
from .report import HtmlOption, deliver, write_file


class Requirement(StrEnum):
    rdma = "rdma"


def preflight(
    kv_cache_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="One GPU's cache, such as 60GiB, to check the limits."),
    ] = None,
    require: Annotated[
        Requirement | None, typer.Option(help="Fail unless this transport works.")
    ] = None,
    settings: Annotated[
        str, typer.Option(metavar="JSON", help="vLLM's kv-transfer-config, or its extra config.")
    ] = "{}",
    html: HtmlOption = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a snapshot for `kvrail diagnose`.")
    ] = None,
    sysfs_root: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Read this tree for /sys, and try nothing.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0, max=86_400, metavar="SECONDS", help="For a GPU's trials.")
    ] = 120,
    as_json: JsonOption = False,
) -> None:
    """Check this node's GPUs, NICs and limits, and read memory back through each rail."""
    from ..preflight import snapshot
    from ..preflight.assess import assess
    from ..preflight.node.survey import survey
    from ..preflight.sizes import parse_size

    with reporting_errors(as_json):
        machine = survey(
            _settings(settings),
            kv_cache_bytes=None if kv_cache_size is None else parse_size(kv_cache_size),
            require_rdma=require is Requirement.rdma,
            sysfs_root=sysfs_root,
            timeout=timeout,
        )
        if save:
            write_file(save, snapshot.encode(machine))
        deliver(machine, assess(machine), html=html, as_json=as_json)


def _settings(text: str) -> Settings:
    remedy = """Quote it like this: --settings '{"rdma_devices": ["mlx5_0"]}'."""
    try:
        config = json.loads(text)
    except ValueError as error:
        raise InvalidInput(f"--settings is not JSON: {error}", remedy=remedy) from error
    if isinstance(config, dict) and any(key.startswith("kv_") for key in config):
        # Another connector's settings mean nothing here, but its node is still worth checking.
        ours = config.get("kv_connector", "KVRailConnector") == "KVRailConnector"
        config = config.get("kv_connector_extra_config", {}) if ours else {}
    if not isinstance(config, dict):
        raise InvalidInput("--settings holds no object of settings", remedy=remedy)
    return Settings.parse(config)
