"""One NIXL agent, and the only fences that it has: a transfer's success, and its own end.

Releasing a transfer does not stop it, and an error is of one of its pieces, not of all.
"""

import logging
import os
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
import torch

from ...core.errors import KVRailError, MissingDependency, TransferBroken, TransportUnavailable
from ...core.faults import RegistrationFailed
from ...core.memory import Pieces
from ...device import cuda
from ...device.storage import Storage

_T = TypeVar("_T")

DRAIN_SECONDS = 2.0
"""How long transfers get to finish by themselves, before their agent is ended under them."""
POLL_SECONDS = 0.0001

# This back end greets an agent only once, so a peer that was removed can never be met again.
_GREETS_ONCE = "LIBFABRIC"
_IDLE_PEERS_KEPT = 128

_REMEDY = "NIXL's own log has more. Check nixl_backends, and the UCX_ or FI_ variables."


class NixlAgent:
    """Any thread may call it. NIXL's objects never leave it, as each keeps the agent alive."""

    def __init__(self, backends: Sequence[str], device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._regions: dict[Storage, Any] = {}
        self._transfers: dict[int, Any] = {}
        self._peers: Counter[str] = Counter()
        self._idle_kept = _IDLE_PEERS_KEPT if _GREETS_ONCE in backends else 0
        self._count = 0
        self.ended = self._gone = False
        nixl = _load()
        strict = nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT
        config = nixl.nixl_agent_config(backends=list(backends), sync_mode=strict)
        self._nixl: Any = self._call(
            f"starting {' and '.join(backends)}",
            lambda: nixl.nixl_agent(f"kvrail-{secrets.token_hex(8)}", config),
            TransportUnavailable,
        )
        if missing := [name for name in backends if name not in self._nixl.backends]:
            offered = ", ".join(self._nixl.plugin_list)
            self.end()
            what = f"NIXL has no back end {' or '.join(missing)}, but {offered}"
            raise TransportUnavailable(what, remedy="Correct nixl_backends.")

    def register(self, storage: Storage) -> None:
        extent = storage.base, storage.length, self._device.index or 0, ""
        self._regions[storage] = self._call(
            f"registering {storage.label}",
            lambda: self._nixl.register_memory([extent], _kind(str(self._device))),
            RegistrationFailed,
        )

    def deregister(self, storage: Storage) -> None:
        if (region := self._regions.pop(storage, None)) is not None:
            with suppress(KVRailError):  # It has ended.
                self._call("deregistering", lambda: self._nixl.deregister_memory(region))

    def metadata(self) -> bytes:
        return self._call("describing itself", lambda: self._nixl.get_agent_metadata())

    def meet(self, metadata: bytes) -> str:
        """The peer's name. Each call needs a `part`."""

        def add() -> str:
            name = os.fsdecode(self._nixl.add_remote_agent(metadata))
            self._peers[name] += 1
            return name

        return self._call("meeting the peer", add)

    def part(self, peer: str) -> None:
        def remove() -> None:
            self._peers[peer] = self._peers.pop(peer) - 1
            idle = [name for name, links in self._peers.items() if not links]
            if len(idle) > self._idle_kept:
                del self._peers[idle[0]]
                self._nixl.remove_remote_agent(idle[0])

        with suppress(KVRailError):  # NIXL forgets a peer that has gone.
            self._call("leaving the peer", remove)

    def start(
        self, peer: str, device: str, pointers: Pieces, started: Callable[[int], None]
    ) -> None:
        """`device` is the peer's. Once `started` has the transfer's number, NIXL may write."""

        def listed(addresses: Any, where: str) -> Any:
            index = np.full(len(addresses), torch.device(where).index or 0)
            table = np.stack([addresses, pointers.length, index], axis=1).astype(np.uint64)
            return self._nixl.get_xfer_descs(table, _kind(where))

        def begin() -> str:
            ours = listed(pointers.destination, str(self._device))
            handle = self._nixl.initialize_xfer("READ", ours, listed(pointers.source, device), peer)
            self._count += 1
            self._transfers[self._count] = handle
            started(self._count)
            return self._nixl.transfer(handle)

        if self.ended or self._call("starting a read", begin) == "ERR":
            raise TransferBroken("NIXL did not start a read", remedy=_REMEDY)

    def finish(self, transfer: int) -> bool:
        """Whether it has succeeded, and is then forgotten. If this raises, only `end` fences it."""

        def look() -> str:
            if (state := self._nixl.check_xfer_state(self._transfers[transfer])) == "DONE":
                self._transfers.pop(transfer).release()
            return state

        if (state := self._call("a read", look)) == "ERR":
            raise TransferBroken("a read failed in NIXL", remedy=_REMEDY)
        return state == "DONE"

    def end(self, hopeless: Sequence[int] = ()) -> None:
        """On return it reads and writes nothing. Other transfers first get time to finish."""
        self.ended, until = True, time.monotonic() + DRAIN_SECONDS
        while set(self._transfers) - set(hopeless) and time.monotonic() < until:
            time.sleep(10 * POLL_SECONDS)
        with self._lock, self._context():
            while self._transfers:
                with suppress(Exception):
                    self._transfers.popitem()[1].release()
            self._regions.clear()
            # The last reference to the native agent, whose destructor closes its connections.
            self._gone, self._nixl.agent = True, None

    def _call(
        self, doing: str, function: Callable[[], _T], kind: type[KVRailError] = TransferBroken
    ) -> _T:
        with self._lock, self._context():
            problem = "its agent was ended, to stop a read from another peer"
            try:
                if not self._gone:
                    return function()
            except Exception as error:  # Its errors have no common base.
                problem = str(error)
        # Not chained: the traceback would keep the agent alive.
        raise kind(f"{doing} failed in NIXL: {problem}", remedy=_REMEDY)

    def _context(self) -> Any:
        return cuda.current(self._device) if self._device.type == "cuda" else nullcontext()


def _kind(device: str) -> str:
    return "VRAM" if device.startswith("cuda") else "DRAM"


def _load() -> Any:
    try:
        nixl = import_module("nixl")
    except ImportError as error:
        raise MissingDependency(
            f"NIXL cannot be imported: {error}", remedy="Run `pip install nixl`."
        ) from error
    if "NIXL_LOG_LEVEL" not in os.environ:
        # It would print to standard output, amid `--json`.
        logging.getLogger("nixl").setLevel(logging.ERROR)
    return nixl
