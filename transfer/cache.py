"""One process's registered cache, served to peers and filled from them."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ..core.errors import InvalidInput, WrongState
from ..core.geometry import Geometry
from ..device.eligibility import require_registrable
from ..device.storage import Storage
from .node import Node
from .pool import pool_address
from .service import Service
from .transports.base import Context


class Cache:
    """What `TransferEngine` and the vLLM worker share. Registering is for one thread."""

    def __init__(
        self,
        context: Context,
        status: Callable[[], dict[str, Any]],
        *,
        port: int | None = None,
        allow_pageable: bool = False,
    ) -> None:
        self._allow_pageable = allow_pageable
        self._geometry: Geometry | None = None
        with ExitStack() as resources:
            self.node = Node(context)
            resources.callback(self.node.close)
            self.service = Service(self.node, port, status)
            resources.callback(self.service.close)
            self._resources = resources.pop_all()

    @property
    def geometry(self) -> Geometry:
        if not self._geometry:
            raise WrongState("no cache is registered, or its memory has moved since")
        return self._geometry

    def check(self, tensor: object, name: str) -> torch.Tensor:
        device, pageable = self.node.context.device, self._allow_pageable
        return require_registrable(tensor, name=name, device=device, allow_pageable=pageable)

    def register(self, tensor: torch.Tensor, name: str) -> Storage:
        """The storage of a tensor that passed `check`, which is registered if it is new."""
        return self.node.storages.holding(tensor) or self.node.expose(tensor, name)

    def locate(self, tensor: torch.Tensor, name: str) -> int:
        """Register `tensor`, and return the pool address of its first element."""
        return pool_address(self.register(tensor, name), tensor)

    def publish(self, geometry: Geometry) -> None:
        geometry.check_within(self.node.storages.map, "this engine")
        self._geometry = geometry
        self.service.publish(geometry)

    def withdraw_moved(self) -> None:
        if moved := self.node.storages.moved():
            gone = {storage.index for storage in moved}
            if self._geometry and gone & {layer.storage for layer in self._geometry.layers}:
                self._geometry = None
            for storage in moved:
                self.node.withdraw(storage)
            self.service.publish(self._geometry)

    def status(self) -> dict[str, Any]:
        node = self.node
        transports = list(node.transports.values())
        return {
            "address": str(self.service.address),
            "device": str(node.context.device),
            "transports": [transport.name for transport in transports],
            "unusable_transports": {name: str(error) for name, error in node.unusable.items()},
            "storages": [
                {"tensor": storage.label, "bytes": storage.length, "call_site": storage.call_site}
                for storage in node.storages
            ],
            "regions": [region for transport in transports for region in transport.regions()],
            **node.tally.snapshot(),
        }

    def close(self) -> None:
        self._geometry = None
        self._resources.close()


def concrete_device(device: torch.device | str) -> torch.device:
    """`device`, with the index of the current GPU if it names none."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InvalidInput(f"{device!r} is not a device", remedy="Use cpu or cuda:N.") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise InvalidInput(
            f"there is no device {device}: torch sees {torch.cuda.device_count()} GPUs",
            remedy="Use cpu, or cuda:N with a CUDA build of torch and a visible GPU.",
        )
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
