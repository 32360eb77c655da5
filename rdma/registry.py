"""The one owner of every memory region."""

import atexit
import time
import warnings
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.faults import MemlockExceeded, RegionLimit
from ..core.log import logger, printable
from ..device.storage import Storage
from . import verbs
from .keys import Keys
from .memlock import read_memlock
from .nic import Nic
from .registration import PAGE, Registration, fault_context, register


@dataclass(frozen=True, eq=False)
class Region:
    """Whole pages of a storage, registered with one NIC. It keeps the storage's tensor alive."""

    storage: Storage
    nic: Nic
    start: int
    length: int
    registration: Registration
    created: float = field(default_factory=time.monotonic)

    def snapshot(self) -> dict[str, Any]:
        return {
            "tensor": self.storage.label,
            "bytes": self.length,
            "device": str(self.storage.device),
            "nic": self.nic.name,
            "route": self.registration.route,
            "age_seconds": round(time.monotonic() - self.created, 3),
            "call_site": self.storage.call_site,
        }


_live: dict[Region, None] = {}


def live_regions() -> list[dict[str, Any]]:
    """Every region that this process holds, oldest first, whether or not its owner lives."""
    return [region.snapshot() for region in list(_live)]


class Registry:
    """Registers each storage with all of its NICs, or with none.

    One thread changes it at a time. Any may look.
    """

    def __init__(self, nics: Sequence[Nic], *, remote_read: bool, local_write: bool) -> None:
        self._nics = nics
        self._rights = remote_read, local_write
        self._regions: dict[Storage, list[Region]] = {}
        self._finalizer = weakref.finalize(self, _release_abandoned, self._regions)
        self._finalizer.atexit = False

    def add(self, storage: Storage) -> None:
        if storage in self._regions:
            return
        ranges = self._page_ranges(storage)
        self._check_limits(storage, ranges)
        regions: list[Region] = []
        try:
            for nic in self._nics:
                for start, length in ranges:
                    registration = register(nic, storage, start, length, self._access())
                    regions.append(Region(storage, nic, start, length, registration))
                    _live[regions[-1]] = None
        except BaseException:
            _release(regions)
            raise
        self._regions[storage] = regions

    def keys(self, storage: Storage, *, remote: bool) -> Keys:
        keys = Keys([max(start - storage.base, 0) for start, _ in self._page_ranges(storage)], {})
        for region in self._regions[storage]:
            padding = max(storage.base - region.start, 0)
            address, mr = region.registration.address + padding, region.registration.mr
            entries = keys.nics.setdefault(region.nic.name, [])
            entries.append((address, mr.rkey if remote else mr.lkey))
        return keys

    def remove(self, storage: Storage) -> None:
        _release(self._regions.pop(storage, []))

    def snapshot(self) -> list[dict[str, Any]]:
        return [region.snapshot() for region in _flatten(self._regions)]

    def close(self) -> None:
        """Release, and report, whatever was not removed."""
        self._finalizer.detach()
        if leaked := _flatten(self._regions):
            logger.warning("%s", _leak_report(leaked, "when their engine closed"))
        self._regions.clear()
        _release(leaked)

    def _access(self) -> int:
        flags = verbs.load().enums.ibv_access_flags
        remote_read, local_write = self._rights
        return (
            remote_read * flags.IBV_ACCESS_REMOTE_READ | local_write * flags.IBV_ACCESS_LOCAL_WRITE
        )

    def _page_ranges(self, storage: Storage) -> list[tuple[int, int]]:
        start = storage.base // PAGE * PAGE
        end = -(-(storage.base + storage.length) // PAGE) * PAGE
        step = max(min(nic.limits.max_mr_size for nic in self._nics) // PAGE, 1) * PAGE
        return [(first, min(step, end - first)) for first in range(start, end, step)]

    def _check_limits(self, storage: Storage, ranges: list[tuple[int, int]]) -> None:
        for nic in self._nics:
            held = sum(region.nic.name == nic.name for region in list(_live))
            if held + len(ranges) > nic.limits.max_mr:
                raise RegionLimit(
                    f"{len(ranges)} more regions on top of {held} would exceed "
                    f"max_mr ({nic.limits.max_mr})",
                    **fault_context(nic, storage),
                )
        each = sum(length for _, length in ranges)
        # Whether GPU memory counts depends on the driver, so there only trying tells.
        if storage.device.type == "cpu" and not (memlock := read_memlock()).allows(
            each * len(self._nics)
        ):
            raise MemlockExceeded(
                f"pinning {each} bytes for each of {len(self._nics)} NICs would exceed the limit: "
                f"locked memory is {memlock}",
                tensor=storage.label,
                nic=" and ".join(nic.description for nic in self._nics),
            )


def _flatten(regions: dict[Storage, list[Region]]) -> list[Region]:
    return [region for group in list(regions.values()) for region in group]


def _release(regions: Iterable[Region]) -> None:
    for region in regions:
        try:
            region.registration.mr.close()
        except verbs.load().Error as error:
            # It stays listed, and keeps its tensor: the NIC can still reach those pages.
            logger.error("%s: %s", _leak_report([region], "after deregistration failed"), error)
        else:
            del _live[region]


def _release_abandoned(regions: dict[Storage, list[Region]]) -> None:
    if leaked := _flatten(regions):
        report = _leak_report(leaked, "when their engine was collected unclosed")
        _release(leaked)
        logger.warning("%s", report)
        warnings.warn(report, ResourceWarning, stacklevel=1)


@atexit.register
def _report_at_exit() -> None:
    if leaked := list(_live):
        logger.warning("%s", _leak_report(leaked, "at exit"))


def _leak_report(regions: Sequence[Region], when: str, most: int = 8) -> str:
    entries = [
        "{tensor} on {nic}, {bytes} bytes, {age_seconds:.0f} s old, from {call_site}".format(
            **region.snapshot()
        )
        for region in regions[:most]
    ]
    more = f"; and {len(regions) - most} more" if len(regions) > most else ""
    return printable(f"{len(regions)} RDMA regions were live {when}: {'; '.join(entries)}{more}")
