"""Where this user's engines on this host listen, so that `kvrail status` needs no address."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from ..core.address import Address
from ..core.errors import InvalidInput
from ..core.log import logger


def enrol(address: Address) -> Path | None:
    """Returns the file to remove at shutdown. An engine works as well without one."""
    try:
        folder = _folder()
        folder.mkdir(mode=0o700, exist_ok=True)
        _require_private(folder)
        entry = folder / f"{_process_name(os.getpid())}-{address.port}"
        entry.write_text(str(address))
    except OSError as error:
        logger.info("`kvrail status` will need the address %s: %s", address, error)
        return None
    return entry


def enrolled() -> list[Address]:
    """Also clears away the entries of engines that were killed."""
    found = []
    with suppress(OSError):
        _require_private(_folder())
        for entry in sorted(_folder().iterdir()):
            with suppress(OSError, ValueError, InvalidInput):
                if entry.name.startswith(_process_name(int(entry.name.partition("-")[0])) + "-"):
                    found.append(Address.parse(entry.read_text()))
                else:
                    entry.unlink()
    return found


def _folder() -> Path:
    return Path(tempfile.gettempdir(), f"kvrail-{os.getuid()}")


def _require_private(folder: Path) -> None:
    about = folder.lstat()
    if not stat.S_ISDIR(about.st_mode) or about.st_uid != os.getuid() or about.st_mode & 0o077:
        raise PermissionError(f"{folder} is not a folder of this user alone")


def _process_name(pid: int) -> str:
    """With its start time, as process ids are reused."""
    try:
        return f"{pid}-{psutil.Process(pid).create_time() - psutil.boot_time():.0f}"
    except psutil.Error:
        return "gone"
