"""Resolving a RoCE peer's next hop without waiting in verbs.

Connecting a queue pair makes the kernel look up the next hop's MAC address. On a dead link that
takes a second, during which pyverbs holds the GIL and the engine stands still. So the look-up is
started beforehand with an empty datagram, which stays in its socket's send queue until it is done.
"""

import errno
import fcntl
import os
import socket
import termios
import time
from contextlib import suppress

from ..core.faults import RailUnreachable
from .pairing import IpAddress

_DISCARD_PORT = 9
# The kernel gives up after three seconds. A datagram held for longer has been sent, by a driver
# that frees its buffers late.
_PATIENCE_SECONDS = 4.0
# Python names these only from 3.14 on.
_REPORT_ERRORS = {4: (socket.IPPROTO_IP, 11), 6: (socket.IPPROTO_IPV6, 25)}


class NextHop:
    def __init__(self, source: IpAddress, interface: str | None, destination: IpAddress) -> None:
        self._route = f"{destination} from {source}" + (f" on {interface}" if interface else "")
        self._patience = time.monotonic() + _PATIENCE_SECONDS
        family = socket.AF_INET if source.version == 4 else socket.AF_INET6
        self._socket = socket.socket(family, socket.SOCK_DGRAM)
        try:
            self._socket.setblocking(False)
            self._socket.setsockopt(*_REPORT_ERRORS[source.version], 1)
            if interface:
                with suppress(PermissionError):  # Before Linux 5.7 this needs CAP_NET_RAW.
                    self._socket.setsockopt(
                        socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(interface)
                    )
            self._socket.bind((str(source), 0))
            self._socket.sendto(b"", (str(destination), _DISCARD_PORT))
        except PermissionError:
            pass  # A firewall's rules do not bind RDMA, so only verbs can tell.
        except OSError as error:
            self.close()
            raise RailUnreachable(f"no route leads to {self._route}: {error.strerror}") from error

    def resolved(self) -> bool:
        """Does not wait. Raises once the kernel has given up."""
        waiting = any(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4)))
        if self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.EHOSTUNREACH:
            raise RailUnreachable(f"no neighbour answers for {self._route}")
        return not waiting or time.monotonic() > self._patience

    def close(self) -> None:
        self._socket.close()
