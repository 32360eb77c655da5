"""Registering one range with one NIC, and finding out why when that fails."""

import errno
import mmap
import os
from dataclasses import dataclass, field
from typing import Any, Literal

from ..core.errors import CudaFailure, KVRailError
from ..core.faults import EmptyRegistration
from ..device import gpudirect
from ..device.gpus import peermem_loaded
from ..device.storage import Storage
from . import verbs
from .causes import Refusal
from .memlock import read_memlock
from .nic import Nic
from .placement import Placement

PAGE = mmap.PAGESIZE

Route = Literal["host", "dma-buf", "peermem"]

_NO_DMA_BUF = (errno.EOPNOTSUPP, errno.EPROTONOSUPPORT)


@dataclass(frozen=True)
class Registration:
    route: Route
    address: int
    """What work requests call its first byte: the pointer, or 0 for a dma-buf."""
    mr: Any = field(repr=False)


def register(nic: Nic, storage: Storage, start: int, length: int, access: int) -> Registration:
    """Register whole pages of `storage`, by the first route that works."""
    failures: dict[Route, Exception] = {}
    registration = _try_routes(nic, storage, start, length, access, failures)
    if registration is None:
        raise _explain(nic, storage, start, length, access, failures)
    if registration.mr is None or registration.mr.length != length:
        covered = 0 if registration.mr is None else registration.mr.length
        if registration.mr is not None:
            registration.mr.close()
        raise EmptyRegistration(
            f"registering {length} bytes reported no error, and covers {covered}",
            **fault_context(nic, storage),
        )
    return registration


def fault_context(nic: Nic, storage: Storage, placement: Placement | None = None) -> dict[str, Any]:
    placement = placement or Placement.read(nic.description, nic.pci_address, _gpu(storage))
    return {"tensor": storage.label, **placement.context()}


def _gpu(storage: Storage) -> int | None:
    return storage.device.index if storage.device.type == "cuda" else None


def _try_routes(
    nic: Nic,
    storage: Storage,
    start: int,
    length: int,
    access: int,
    failures: dict[Route, Exception],
) -> Registration | None:
    routes: tuple[Route, ...] = ("host",)
    if _gpu(storage) is not None:
        # Trying peermem costs nothing, and finds modules that we do not know by name.
        offers_dma_buf = gpudirect.read_support(storage.device).dma_buf
        routes = ("dma-buf", "peermem") if offers_dma_buf else ("peermem",)
    relaxed = int(verbs.load().enums.ibv_access_flags.IBV_ACCESS_RELAXED_ORDERING)
    for route in routes:
        # Relaxed ordering is safe, as data is used only after its completion. Drivers should
        # ignore the flag if they lack it, but some answer EINVAL.
        for flags in (access | relaxed, access):
            try:
                return _by_route(route, nic, storage, start, length, flags)
            except (verbs.load().Error, CudaFailure) as error:
                failures[route] = error
                if verbs.errno_of(error) != errno.EINVAL:
                    break
    return None


def _by_route(
    route: Route, nic: Nic, storage: Storage, start: int, length: int, flags: int
) -> Registration:
    regions = verbs.load().mr
    if route != "dma-buf":
        if route == "peermem":
            gpudirect.synchronize_copies(storage.device, storage.base)
        return Registration(route, start, regions.MR(nic.domain, length, flags, address=start))
    descriptor = gpudirect.export_dma_buf(storage.device, start, length)
    try:
        return Registration(route, 0, regions.DmaBufMR(nic.domain, length, flags, descriptor))
    finally:
        os.close(descriptor)  # The region holds a reference of its own.


def _explain(
    nic: Nic,
    storage: Storage,
    start: int,
    length: int,
    access: int,
    failures: dict[Route, Exception],
) -> KVRailError:
    on_gpu = _gpu(storage) is not None
    dma_buf_obstacle = _dma_buf_obstacle(failures.get("dma-buf"))
    cause = failures["host" if not on_gpu else "peermem" if dma_buf_obstacle else "dma-buf"]
    if trial := _try_routes(nic, storage, start, PAGE, access, {}):
        trial.mr.close()
    refusal = Refusal(
        errno=verbs.errno_of(cause),
        length=length,
        memlock=read_memlock(),
        placement=Placement.read(nic.description, nic.pci_address, _gpu(storage)),
        host_page_registers=_host_page_registers(nic, access),
        first_page_registers=trial is not None,
        no_gpu_route=_missing_route(storage, dma_buf_obstacle) if on_gpu and not trial else None,
    )
    kind, message = refusal.explain()
    fault = kind(message, **fault_context(nic, storage, refusal.placement))
    fault.__cause__ = cause
    return fault


def _dma_buf_obstacle(failure: Exception | None) -> str | None:
    if failure is None:
        return "the GPU's driver offers no dma-buf"
    if isinstance(failure, CudaFailure):
        return f"CUDA exports no dma-buf ({failure.message})"
    if verbs.errno_of(failure) in _NO_DMA_BUF:
        return "the NIC's driver takes no dma-buf"
    return None


def _missing_route(storage: Storage, dma_buf_obstacle: str | None) -> str | None:
    support = gpudirect.read_support(storage.device)
    if not support.rdma:
        return "the GPU does not support GPUDirect RDMA"
    virtual = gpudirect.is_virtual_memory(storage.device, storage.base)
    if virtual and not support.rdma_with_virtual_memory:
        return "the GPU does not support GPUDirect RDMA on virtual memory, which this cache is"
    if dma_buf_obstacle and not peermem_loaded():
        return f"{dma_buf_obstacle}, and nvidia_peermem is not loaded"
    return None


def _host_page_registers(nic: Nic, access: int) -> bool:
    api = verbs.load()
    try:
        api.mr.MR(nic.domain, PAGE, access).close()
    except api.Error:
        return False
    return True
