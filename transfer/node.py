"""This process's half of every transfer: its registered memory and its transports."""

import logging
import sys
from importlib import import_module
from pathlib import Path

import torch

from ..core.errors import KVRailError, MissingDependency, TransportUnavailable
from ..core.log import Throttle, logger
from ..core.memory import MemoryDesc
from ..core.settings import FASTEST_FIRST, TransportName
from ..core.tally import Tally
from ..device.gpus import find_gpu
from ..device.storage import Storage
from .crew import Crew
from .pool import CudaTools, HostTools, Storages
from .transports.base import Context, Transport

_CLASSES = {"cuda_ipc": "CudaIpcTransport", "rdma": "RdmaTransport", "tcp": "TcpTransport"}

# Under auto these only mean that a machine has no such hardware, or was told not to use it.
ABSENCES = ("transport_unavailable", "no_rdma_device")


class Node:
    """A forced transport that cannot work raises. Under auto it is set aside, with the reason."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.storages = Storages()
        self.tally = Tally()
        self.throttle = Throttle()
        self.crew = Crew("kvrail-read")
        self.transports: dict[TransportName, Transport] = {}
        self.unusable: dict[TransportName, KVRailError] = {}
        self._reach: dict[int, dict[str, bytes]] = {}
        self._set_aside: list[Transport] = []
        on_gpu = context.device.type == "cuda"
        gpu = find_gpu(context.device.index) if on_gpu else None
        self._pci_address = gpu.pci_address if gpu else None
        self.tools = CudaTools(context.device) if on_gpu else HostTools()
        try:
            for name in self.wanted:
                self._start(name)
        except BaseException:
            self.close()
            raise

    @property
    def wanted(self) -> tuple[TransportName, ...]:
        choice = self.context.settings.transport
        return FASTEST_FIRST if choice == "auto" else (choice,)

    def expose(self, tensor: torch.Tensor, name: str) -> Storage:
        memory = tensor.untyped_storage()
        storage = Storage(
            index=len(self.storages.by_index),
            base=memory.data_ptr(),
            length=memory.nbytes(),
            # An alias, so that `tensor.set_` cannot free memory that peers may still read.
            tensor=tensor.detach(),
            label=f"{name} {list(tensor.shape)} {tensor.dtype} on {tensor.device}",
            call_site=_call_site(),
        )
        self.storages.add(storage)
        reach = self._reach[storage.index] = {}
        try:
            for transport in list(self.transports.values()):
                try:
                    reach[transport.name] = transport.expose(storage)
                except KVRailError as error:
                    self._give_up(transport.name, error)
        except BaseException:
            self.withdraw(storage)
            raise
        return storage

    def withdraw(self, storage: Storage) -> None:
        self.storages.remove(storage)
        reach = self._reach.pop(storage.index)
        for transport in (*self.transports.values(), *self._set_aside):
            if transport.name in reach:
                transport.withdraw(storage)

    def describe(self, storage: Storage | None) -> MemoryDesc:
        if storage is None:
            return MemoryDesc(device=str(self.context.device), base=0, length=0)
        return MemoryDesc(
            device=str(storage.device),
            pci_address=self._pci_address,
            base=storage.base,
            length=storage.length,
            reach={k: v for k, v in self._reach[storage.index].items() if k in self.transports},
        )

    def close(self) -> None:
        for storage in list(self.storages):
            self.withdraw(storage)
        for transport in (*self.transports.values(), *self._set_aside):
            transport.close()
        self.transports, self._set_aside = {}, []
        self.tools.close()
        self.crew.close()

    def _start(self, name: TransportName) -> None:
        try:
            module = import_module(f"{__package__}.transports.{name}")
            self.transports[name] = getattr(module, _CLASSES[name])(self.context)
        except KVRailError as error:
            self._give_up(name, error)
        except ImportError as error:
            missing = MissingDependency(f"{name} needs a module that cannot be imported: {error}")
            missing.__cause__ = error
            self._give_up(name, missing)

    def _give_up(self, name: TransportName, error: KVRailError) -> None:
        if name == self.wanted[-1]:
            raise error
        self.unusable[name] = error
        # Links may still use it, so it is closed only with the engine.
        if transport := self.transports.pop(name, None):
            self._set_aside.append(transport)
        if error.code in ABSENCES:
            logger.debug("kvrail does not use %s: %s", name, error)
        else:
            self.throttle.log(logging.WARNING, name, f"kvrail cannot use {name}: {error}")


def no_common_transport(reasons: dict[TransportName, KVRailError], peer: object) -> KVRailError:
    if len(reasons) == 1:
        return next(iter(reasons.values()))
    listed = "; ".join(f"{name}: {error.summary}" for name, error in reasons.items())
    error = TransportUnavailable(
        f"no transport reaches the peer. {listed}",
        remedy="Mend one of the named causes. `kvrail link` tests a pair of nodes.",
        peer=peer,
    )
    error.__cause__ = reasons[next(reversed(reasons))]
    return error


def _call_site() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("kvrail.transfer."):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
