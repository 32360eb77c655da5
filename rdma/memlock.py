"""How much more memory the kernel will let this process pin."""

import resource
from pathlib import Path
from typing import NamedTuple

_CAP_IPC_LOCK = 1 << 14


class Memlock(NamedTuple):
    limit: int | None
    """In bytes. None if there is no limit, or if the process is exempt."""
    pinned: int

    def allows(self, more: int) -> bool:
        return self.limit is None or self.pinned + more <= self.limit

    def __str__(self) -> str:
        limit = "unlimited" if self.limit is None else f"limited to {self.limit} bytes"
        return f"{limit}, {self.pinned} pinned"


def read_memlock(process: Path = Path("/proc/self")) -> Memlock:
    lines = (process / "status").read_text(errors="replace").splitlines()
    status = {name: value.split() for name, _, value in (line.partition(":") for line in lines)}
    pinned = int(status.get("VmPin", ["0"])[0]) * 1024
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    capable = int(status.get("CapEff", ["0"])[0], 16) & _CAP_IPC_LOCK
    exempt = limit == resource.RLIM_INFINITY or (capable and _in_first_user_namespace(process))
    return Memlock(None if exempt else limit, pinned)


def _in_first_user_namespace(process: Path) -> bool:
    """A rootless container's capabilities count for nothing against this limit."""
    try:
        return (process / "uid_map").read_text().split() == ["0", "0", "4294967295"]
    except FileNotFoundError:  # The kernel has no user namespaces.
        return True
