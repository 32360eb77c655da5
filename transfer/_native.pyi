"""The data path, in C so that it never needs the GIL. Its source is in transfer/native.

Sockets raise `TimeoutError` at a deadline and another `OSError` when they break. All else raises a
`KVRailError`.
"""

from array import array
from typing import NoReturn

from ..core.memory import AddressMap, Lattice
from .copier import Kernel

class Copier:
    def __init__(self, kernel: Kernel, capacity: int, /) -> None: ...
    def start(
        self, lattice: Lattice, source: AddressMap, destination: AddressMap, to_the_end: bool, /
    ) -> int: ...
    def reached(self, mark: int, seconds: float, /) -> bool: ...
    def drain(self) -> None: ...
    def close(self) -> None: ...

class Staging:
    def __init__(self, kernel: Kernel, budget_bytes: int, ready: int, /) -> None: ...
    def pinned_bytes(self) -> int: ...
    def close(self) -> None: ...

class Reader:
    def __init__(self, sockets: array[int], staging: Staging | None, /) -> None: ...
    def read(self, lattice: Lattice, pool: AddressMap, deadline: float, /) -> bytes:
        """The peer's packed `Refusal`, or nothing. Nothing writes the pool afterwards."""

    def close(self) -> None: ...

def serve(socket: int, pool: AddressMap, staging: Staging | None, patience: float, /) -> NoReturn:
    """Answer requests until something goes wrong, as it does when the reader leaves."""
