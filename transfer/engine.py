"""The transfer engine: moves blocks of a paged cache between processes, without vLLM.

docs/engine.md has an example and the rules.
"""

import threading
import time
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch

from ..core.address import Address, Hosts
from ..core.errors import InvalidBlocks, InvalidInput, WrongState
from ..core.geometry import BlockList, Geometry, Group
from ..core.log import logger, printable
from ..core.settings import Settings
from ..handshake.secret import Secret
from .cache import Cache, concrete_device
from .layers import attention_layer
from .peer import Peer, Receipt
from .transports.base import Context

__all__ = ["Connection", "Receipt", "Settings", "TransferEngine"]


class Connection:
    """A peer, from `TransferEngine.connect`.

    It mends a broken connection by itself, but does not follow a peer that restarted: block ids
    would then name other data. Reads raise `PeerRestarted` until `connect` is called again.
    """

    def __init__(self, cache: Cache, address: Address) -> None:
        self.address = str(address)
        self._cache, self._address = cache, address
        self._lock = threading.Lock()
        self._peer: Peer | None = None
        self._planned_for: Geometry | None = None
        self._incarnation: bytes | None = None

    def close(self) -> None:
        """Let go of the peer. A later read connects again."""
        with self._lock:
            self._disconnect()

    def _connected(self) -> Peer:
        geometry = self._cache.geometry
        if self._peer and (self._peer.fault() or self._planned_for is not geometry):
            self._disconnect()
        if not self._peer:
            self._peer = Peer(self._cache.node, geometry, [(self._address, self._incarnation)])
            self._planned_for, self._incarnation = geometry, self._peer.incarnation
        return self._peer

    def _disconnect(self) -> None:
        peer, self._peer = self._peer, None
        if peer:
            peer.close()


class TransferEngine:
    """Register a cache, then `connect` and `read`, or let peers do so.

    Threads may read at the same time, but not while another registers or closes.
    """

    def __init__(
        self,
        settings: Settings | Mapping[str, object] | None = None,
        device: torch.device | str = "cpu",
        *,
        secret: Secret | None = None,
        serves: bool = True,
        reads: bool = True,
        allow_pageable: bool = False,
    ) -> None:
        """An engine that only `serves` or only `reads` asks for less access and memory."""
        given = settings or {}
        settings = given.checked() if isinstance(given, Settings) else Settings.parse(given)
        hosts, secret = Hosts.of(settings), secret or Secret.load()
        context = Context(settings, concrete_device(device), hosts, secret, serves, reads)
        self._connections: dict[Address, Connection] = {}
        status = weakref.WeakMethod(self.status)
        self._cache = Cache(
            context,
            lambda: (status() or dict)(),
            port=settings.port,
            allow_pageable=allow_pageable,
        )
        self._finalizer = weakref.finalize(self, _close_forgotten, self._cache, self._connections)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def address(self) -> str:
        """What peers pass to `connect`."""
        return str(self._cache.service.address)

    def register_local_tensor(self, tensor: torch.Tensor) -> bytes:
        """Register the tensor's whole storage, once, and return its packed `MemoryDesc`."""
        cache = self._open_cache()
        cache.withdraw_moved()
        storage = cache.register(cache.check(tensor, "the tensor"), "the tensor")
        return cache.node.describe(storage).pack()

    def register(self, layers: Mapping[str, torch.Tensor]) -> None:
        """Make these the cache. Each is `[blocks, heads, tokens, content]`, with any strides."""
        cache = self._open_cache()
        cache.withdraw_moved()
        tensors = {name: cache.check(tensor, f"layer {name}") for name, tensor in layers.items()}
        pagings = {(t.shape[0], t.shape[2]) if t.dim() == 4 else None for t in tensors.values()}
        if len(pagings) != 1 or not (paging := pagings.pop()):
            shapes = {name: list(tensor.shape) for name, tensor in list(tensors.items())[:8]}
            raise InvalidInput(
                f"the layers' shapes do not make a paged cache: {shapes}",
                remedy="Pass [blocks, heads, tokens, content] tensors, alike in blocks and tokens.",
            )
        described = tuple(
            attention_layer(name, tensor, cache.locate(tensor, f"layer {name}"))
            for name, tensor in tensors.items()
        )
        groups = (Group(block_size=paging[1]),)
        cache.publish(Geometry(num_blocks=paging[0], groups=groups, layers=described))

    def connect(self, address: str) -> Connection:
        """Shake hands with the engine at `HOST:PORT`, and pick a transport."""
        cache, parsed = self._open_cache(), Address.parse(address)
        if not cache.node.context.reads:
            raise WrongState("the engine was built with reads=False", remedy="Pass reads=True.")
        connection = self._connections.get(parsed) or Connection(cache, parsed)
        with connection._lock:
            connection._incarnation = None
            connection._connected()
        kept = self._connections.setdefault(parsed, connection)
        if kept is not connection:
            connection.close()
        return kept

    def read(
        self,
        peer: Connection,
        source_blocks: Sequence[int],
        destination_blocks: Sequence[int],
        *,
        tokens: int | None = None,
    ) -> Receipt:
        """Fill `destination_blocks`, or their first `tokens`, from the peer's `source_blocks`.

        Whether it returns or raises, nothing writes the blocks afterwards.
        """
        cache = self._open_cache()
        if peer._cache is not cache:
            raise WrongState(f"the connection to {peer.address} is another engine's")
        context = cache.node.context
        deadline = time.monotonic() + context.settings.read_timeout_seconds
        cache.withdraw_moved()
        if tokens is None:
            tokens = len(destination_blocks) * cache.geometry.groups[0].block_size
        elif tokens < 0:
            raise InvalidBlocks(f"cannot read {tokens} tokens")
        if context.device.type == "cuda":
            # The caller's earlier writes to the destination must not land after ours.
            torch.cuda.current_stream(context.device).synchronize()
        source, destination = BlockList(list(source_blocks)), BlockList(list(destination_blocks))
        with peer._lock:
            return peer._connected().read([source], [destination], range(tokens), deadline)

    def status(self) -> dict[str, Any]:
        """Transports, peers, memory regions and counters, as JSON."""
        peers = [connection._peer for connection in list(self._connections.values())]
        ranks = [rank for peer in peers if peer for rank in peer.status()]
        return {**self._cache.status(), "peers": ranks}

    def close(self) -> None:
        if self._finalizer.detach():
            _close(self._cache, self._connections)

    def _open_cache(self) -> Cache:
        if not self._finalizer.alive:
            raise WrongState("the engine is closed")
        return self._cache


def _close(cache: Cache, connections: dict[Address, Connection]) -> None:
    while connections:
        connections.popitem()[1].close()
    cache.close()


def _close_forgotten(cache: Cache, connections: dict[Address, Connection]) -> None:
    held = "".join(f"; {s.label}, registered at {s.call_site}" for s in cache.node.storages)
    text = f"the kvrail engine at {cache.service.address} was never closed{held}"
    # The collector can run on one of the engine's own threads, which cannot wait for itself.
    if threading.current_thread().name.startswith("kvrail"):
        threading.Thread(target=_close, args=(cache, connections), daemon=True).start()
    else:
        _close(cache, connections)
    logger.warning("%s", printable(text))
    warnings.warn(text, ResourceWarning, stacklevel=1)
