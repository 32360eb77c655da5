"""Calls into the CUDA driver. Nothing is loaded until the first call."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from threading import current_thread, local
from typing import Any

import torch

from ..core.errors import CudaFailure, MissingDependency

_adopted = local()


@cache
def driver() -> Any:
    """`cuda.bindings.driver`, which has no type information."""
    try:
        return import_module("cuda.bindings.driver")
    except ImportError as error:
        raise MissingDependency(
            f"cuda-bindings cannot be imported: {error}", remedy="Run `pip install cuda-bindings`."
        ) from error


def check(result: tuple[Any, ...], what: str) -> Any:
    """The value of a driver call, or its values if there are several."""
    status, *values = result
    if status:
        raise CudaFailure(f"{what} failed with {status.name}")
    return values[0] if len(values) == 1 else tuple(values)


def current(device: torch.device) -> AbstractContextManager[None]:
    """Use the context that torch uses for `device`. A new thread has none."""
    if getattr(_adopted, "device", None) is None and current_thread().name.startswith("kvrail"):
        # Our own threads keep theirs, as each driver call hands the GIL to whoever wants it.
        check(driver().cuCtxSetCurrent(primary_context(device.index or 0)), "cuCtxSetCurrent")
        _adopted.device = device
    return nullcontext() if getattr(_adopted, "device", None) == device else _pushed(device)


@contextmanager
def _pushed(device: torch.device) -> Iterator[None]:
    check(driver().cuCtxPushCurrent(primary_context(device.index or 0)), "cuCtxPushCurrent")
    try:
        yield
    finally:
        driver().cuCtxPopCurrent()


@cache
def primary_context(index: int) -> Any:
    check(driver().cuInit(0), "cuInit")
    handle = check(driver().cuDeviceGet(index), "cuDeviceGet")
    return check(driver().cuDevicePrimaryCtxRetain(handle), "cuDevicePrimaryCtxRetain")
