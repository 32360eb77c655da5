"""The thread that renews and releases a decode engine's claims, whatever its scheduler is doing."""

import logging
import threading
import time
from typing import Any

from ..core.address import Address
from ..core.log import Throttle
from .claims import Claim, ClaimTable
from .client import ControlClient
from .messages import Message
from .secret import Secret
from .ticket import Ticket

_SWEEP_SECONDS = 5.0
_LAST_WORDS_MS = 200


class ClaimKeeper:
    def __init__(self, secret: Secret, timeout: float) -> None:
        self._secret, self._timeout = secret, timeout
        self._table = ClaimTable()
        self._changed = threading.Condition()
        self._closing = False
        self._clients: dict[Address, ControlClient] = {}
        self._throttle = Throttle()
        self._thread = threading.Thread(target=self._run, name="kvrail-claims", daemon=True)
        self._thread.start()

    def join(self, ticket: Ticket, request_id: str) -> Claim | None:
        with self._changed:
            self._changed.notify()
            return self._table.join(ticket, request_id)

    def leave(self, claim: Claim, request_id: str) -> None:
        with self._changed:
            self._changed.notify()
            self._table.leave(claim, request_id)

    def status(self) -> list[dict[str, Any]]:
        with self._changed:
            return [
                {"peer": str(claim.ticket.issuer.address), "request_ids": sorted(claim.requests)}
                for claim in self._table.claims.values()
            ]

    def close(self) -> None:
        """Claims that are still open are left to lapse: a worker might still be reading."""
        with self._changed:
            self._changed.notify()
            self._closing = True
        self._thread.join()

    def _run(self) -> None:
        closing, next_sweep = False, 0.0
        while not closing:
            with self._changed:
                wait = min(self._table.next_due() - time.monotonic(), _SWEEP_SECONDS)
                if wait > 0 and not self._closing:
                    self._changed.wait(wait)
                due, closing = self._table.due(time.monotonic()), self._closing
            for address, message in due:
                self._tell(address, message)
            if time.monotonic() > next_sweep:
                next_sweep = time.monotonic() + _SWEEP_SECONDS
                for address in list(self._clients):
                    self._drop_if_broken(address)
        for client in self._clients.values():
            client.close(linger_ms=_LAST_WORDS_MS)

    def _tell(self, address: Address, message: Message) -> None:
        try:
            self._drop_if_broken(address)
            if address not in self._clients:
                self._clients[address] = ControlClient(address, self._secret, self._timeout)
            self._clients[address].tell(message)
        except Exception as error:
            what = f"kvrail could not send {type(message).__name__} to {address}: {error}"
            self._throttle.log(logging.WARNING, "tell", what)

    def _drop_if_broken(self, address: Address) -> None:
        if address in self._clients and self._clients[address].fault():
            self._clients.pop(address).close()
