"""Calls into the CUDA driver. Nothing is loaded until the first call."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch

from ..core.errors import CudaFailure, MissingDependency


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


@contextmanager
def current(device: torch.device) -> Iterator[None]:
    """Use the context that torch uses for `device`. A new thread has none."""
    check(driver().cuCtxPushCurrent(_primary_context(device.index or 0)), "cuCtxPushCurrent")
    try:
        yield
    finally:
        driver().cuCtxPopCurrent()


@cache
def _primary_context(index: int) -> Any:
    check(driver().cuInit(0), "cuInit")
    handle = check(driver().cuDeviceGet(index), "cuDeviceGet")
    return check(driver().cuDevicePrimaryCtxRetain(handle), "cuDevicePrimaryCtxRetain")
