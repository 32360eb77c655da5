"""Asks running engines, and their ranks, how they are."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from ..core.address import Address
from ..core.errors import KVRailError
from .client import ControlClient
from .messages import AskStatus, Status
from .secret import Secret

# Silent processes are waited for side by side.
_AT_ONCE = 64


def ask_engines(
    addresses: Sequence[Address], secret: Secret, timeout: float
) -> list[dict[str, Any]]:
    """A report for each, with its ranks' under `ranks`. One that is silent has an `error`."""

    def ask(address: Address) -> dict[str, Any]:
        try:
            with closing(ControlClient(address, secret, timeout)) as client:
                return client.ask(AskStatus(), Status).report
        except KVRailError as error:
            return {"address": str(address), "error": error.as_json()}

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        engines = list(pool.map(ask, addresses))
        asked = [
            (engine, pool.map(ask, map(Address.parse, engine.pop("rank_addresses"))))
            for engine in engines
            if "rank_addresses" in engine
        ]
        for engine, ranks in asked:
            engine["ranks"] = list(ranks)
    return engines
