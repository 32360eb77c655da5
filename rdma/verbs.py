"""pyverbs, loaded on first use, with the differences between its releases evened out."""

import errno
import functools
import importlib
import importlib.util
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from ..core.errors import MissingDependency
from ..core.faults import MemlockExceeded, PyverbsMismatch, VerbsFailure
from .memlock import read_memlock

_EVENT_FILE = "anon_inode:[infinibandevent]"
_channel_lock = threading.Lock()


class Verbs:
    """pyverbs' modules. None of their calls releases the GIL, so none may be left to wait."""

    def __init__(self) -> None:
        self.device, self.pd, self.mr, self.cq, self.qp, self.wr, self.addr = map(
            _module, ("device", "pd", "mr", "cq", "qp", "wr", "addr")
        )
        renamed = importlib.util.find_spec("pyverbs.libibverbs_enums")
        self.enums = _module("libibverbs_enums" if renamed else "enums")
        errors = _module("pyverbs_error")
        self.Error: type[Exception] = errors.PyverbsError
        self.CallError: type[Exception] = errors.PyverbsRDMAError


@functools.cache
def load() -> Verbs:
    if importlib.util.find_spec("pyverbs") is None:
        raise MissingDependency("RDMA needs pyverbs", remedy=PyverbsMismatch.remedy)
    # Importing it calls logging.basicConfig, which leaves alone a root logger that has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        return Verbs()
    except (ImportError, ValueError) as error:  # Cython raises ValueError for a changed type.
        raise PyverbsMismatch(f"pyverbs is installed but does not load: {error}") from error
    finally:
        logging.root.removeHandler(placeholder)


def errno_of(error: BaseException | None) -> int | None:
    code = getattr(error, "error_code", None)
    return code if isinstance(code, int) and code > 0 else None


def status_name(status: int) -> str:
    """`IBV_WC_RETRY_EXC_ERR` for 12."""
    try:
        return load().enums.ibv_wc_status(status).name
    except ValueError:  # The kernel is newer than pyverbs.
        return f"status {status}"


@contextmanager
def checked(doing: str, **context: object) -> Iterator[None]:
    """Give pyverbs' errors a code, and say where they happened."""
    try:
        yield
    except load().Error as error:
        # Queues are pinned too, so a NIC without room for them is the rarer cause.
        if errno_of(error) == errno.ENOMEM and (memlock := read_memlock()).limit is not None:
            message = f"{doing} failed: {error}; suspected: locked memory is {memlock}"
            raise MemlockExceeded(message, remedy=None, **context) from error
        raise VerbsFailure(f"{doing} failed: {error}", remedy=None, **context) from error


def completion_channel(context: Any) -> tuple[Any, int]:
    """A new channel, and its descriptor."""
    channel_type = load().cq.CompChannel
    if hasattr(channel_type, "fd"):
        channel = channel_type(context)
        return channel, channel.fd
    # Older releases hide the descriptor, but it is always the lowest one free. Another thread may
    # open or close a file in between, hence the check.
    with _channel_lock:
        for _ in range(100):
            os.close(expected := os.eventfd(0))
            channel = channel_type(context)
            with suppress(OSError):
                if os.readlink(f"/proc/self/fd/{expected}") == _EVENT_FILE:
                    return channel, expected
            channel.close()
    raise PyverbsMismatch(
        "this pyverbs hides its completion descriptor, and /proc does not show it"
    )


def _module(name: str) -> Any:
    return importlib.import_module(f"pyverbs.{name}")
