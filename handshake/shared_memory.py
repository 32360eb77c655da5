"""Memory that one process writes and others on its host read. It goes away with the last of them.

It has no name in /dev/shm, which a killed engine would leave behind. Readers open it through /proc,
so the kernel lets in only those who could read the writer's memory anyway.
"""

import fcntl
import mmap
import os
import secrets
from contextlib import ExitStack
from pathlib import Path

from ..core.errors import TransportUnavailable
from .messages import SharedPlace


def boot_id() -> str:
    """The same in all containers of a host, unlike its name."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino


def share(size: int, resources: ExitStack) -> tuple[mmap.mmap, SharedPlace]:
    name = f"kvrail-{secrets.token_hex(8)}"
    descriptor = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    resources.callback(os.close, descriptor)
    os.ftruncate(descriptor, size)
    # A reader would die of SIGBUS if the file shrank.
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    memory = resources.enter_context(mmap.mmap(descriptor, size))
    return memory, SharedPlace(boot_id(), pid_namespace(), os.getpid(), descriptor, name)


def open_shared(place: SharedPlace) -> mmap.mmap:
    """Read-only."""
    if place.boot_id != boot_id():
        raise TransportUnavailable("it is on another host")
    if place.pid_namespace != pid_namespace():
        raise TransportUnavailable("it is in another PID namespace")
    try:
        with ExitStack() as descriptors:
            # O_PATH does not open the file, which by now could be any, of any process.
            found = os.open(f"/proc/{place.pid}/fd/{place.descriptor}", os.O_PATH)
            descriptors.callback(os.close, found)
            if os.readlink(path := f"/proc/self/fd/{found}") != f"/memfd:{place.name} (deleted)":
                raise TransportUnavailable("its process has ended")
            descriptors.callback(os.close, opened := os.open(path, os.O_RDONLY))
            return mmap.mmap(opened, 0, prot=mmap.PROT_READ)
    except OSError as error:
        raise TransportUnavailable(f"it cannot be opened: {error}") from error
