"""From an errno or a completion status, and what else is known, to a named fault. Pure."""

import errno
import os
from dataclasses import dataclass

from ..core import faults
from ..core.errors import KVRailError
from .memlock import Memlock
from .placement import Placement

Cause = tuple[type[KVRailError], str]

_PINNING = (errno.ENOMEM, errno.EPERM)
_EXHAUSTED = (errno.ENOMEM, errno.EAGAIN, errno.ENOSPC)
_TOO_LARGE = (*_EXHAUSTED, errno.EIO, errno.EINVAL, errno.E2BIG)


@dataclass(frozen=True, kw_only=True)
class Refusal:
    """A failed registration, and the trials made after it."""

    errno: int | None
    length: int
    memlock: Memlock
    placement: Placement
    host_page_registers: bool
    first_page_registers: bool
    """The first page of the very memory that was refused."""
    no_gpu_route: str | None = None
    """Why neither dma-buf nor peermem is there, if neither is."""

    def explain(self) -> Cause:
        kind, cause = self._cause()
        code = f"{errno.errorcode.get(self.errno, self.errno)}, " if self.errno else ""
        reason = os.strerror(self.errno) if self.errno else "no errno"
        return kind, f"registering {self.length} bytes failed ({code}{reason}): {cause}"

    def _cause(self) -> Cause:
        over_memlock = self.errno in _PINNING and not self.memlock.allows(self.length)
        on_gpu = self.placement.gpu is not None
        if on_gpu and self.host_page_registers and (cause := self._gpu_cause()):
            return cause
        if over_memlock:
            # Whether GPU memory counts against the limit depends on the driver.
            certainty = "suspected: " if on_gpu else ""
            return faults.MemlockExceeded, f"{certainty}locked memory is {self.memlock}"
        if not self.host_page_registers:
            if self.errno in _EXHAUSTED:
                return faults.RegionLimit, "one host page fails too; suspected: no keys are left"
            return faults.RegistrationFailed, "the NIC refuses even one page of host memory"
        if not self.first_page_registers:
            return faults.RegistrationFailed, "the NIC takes other memory, but no page of this"
        if self.errno in _TOO_LARGE:
            return faults.RegionLimit, "its first page registers; suspected: a cap on the size"
        return (
            faults.RegistrationFailed,
            "its first page registers, so a later one cannot be pinned",
        )

    def _gpu_cause(self) -> Cause | None:
        if self.no_gpu_route:
            return faults.NoGpuDirect, f"host memory registers, but {self.no_gpu_route}"
        if self.first_page_registers:
            free = self.placement.bar1_free
            if free is not None and free < self.length:
                return (
                    faults.SmallBar1,
                    f"one page registers; suspected: BAR1 has {free} bytes free",
                )
            return None
        kind, cause = self.placement.suspect(transferring=False) or (
            faults.NoGpuDirect,
            "the GPU's driver and the NIC's do not work together",
        )
        return kind, f"host memory registers and no GPU page does; suspected: {cause}"


def explain_completion(status: str, placement: Placement, *, small_read_passed: bool) -> Cause:
    """`status` is an `ibv_wc_status` name. `small_read_passed` is for a probe's full packets."""
    unanswered = status.endswith(("RETRY_EXC_ERR", "RESP_TIMEOUT_ERR"))
    misshapen = status in ("IBV_WC_REM_INV_REQ_ERR", "IBV_WC_BAD_RESP_ERR", "IBV_WC_LOC_LEN_ERR")
    if small_read_passed and (unanswered or misshapen):
        return faults.PathMtuTooSmall, "a small read passed; suspected: full packets are dropped"
    if unanswered:
        return faults.RailUnreachable, "the peer does not answer"
    if status == "IBV_WC_REM_ACCESS_ERR":
        return faults.RemoteAccessDenied, "the peer no longer offers this memory"
    if status == "IBV_WC_REM_OP_ERR":
        return faults.RemoteAccessDenied, "the peer's NIC could not reach the peer's memory"
    if status == "IBV_WC_LOC_PROT_ERR" and (suspect := placement.suspect(transferring=True)):
        return suspect[0], f"the NIC could not write GPU memory; suspected: {suspect[1]}"
    if status == "IBV_WC_WR_FLUSH_ERR":
        return faults.CompletionFailed, "the driver stopped the queue pair, with no earlier error"
    return faults.CompletionFailed, "the cause is unknown"
