"""Two hosts in network namespaces, and a switch between them in a third. Needs root.

Nothing is added to this machine's own network.
"""

import ctypes
import json
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

_PIDFD_GETFD = 438


class Host(NamedTuple):
    namespace: str
    address: str
    port: str
    """Its port on the switch."""
    mac: str


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        prefix = f"kvrail-test-{os.getpid()}"
        self._switch = f"{prefix}-switch"
        self.hosts = [
            Host(f"{prefix}-{n}", f"192.0.2.{n}", f"port{n}", f"02:00:00:00:00:0{n}")
            for n in (1, 2)
        ]

    def build(self):
        for namespace in (self._switch, *(host.namespace for host in self.hosts)):
            _run(f"ip netns add {namespace}")
            self.callback(_run, f"ip netns delete {namespace}")
        _run(f"ip -n {self._switch} link add name fabric up type bridge")
        for (namespace, address, port, mac), other in zip(
            self.hosts, self.hosts[::-1], strict=True
        ):
            peer = f"peer name cable address {mac} netns {namespace}"
            _run(f"ip -n {self._switch} link add name {port} up master fabric type veth {peer}")
            _run(f"ip -n {namespace} address add {address}/24 dev cable")
            # Packets of a wire's size, so that a queue drops some and not all.
            _run(f"ip -n {namespace} link set cable up gso_max_segs 1")
            _run(f"ip -n {namespace} link set lo up")
            # As behind a router: failed ARP would otherwise tell a host of the partition.
            _run(f"ip -n {namespace} neighbour add {other.address} lladdr {other.mac} dev cable")
        return self

    @contextmanager
    def partitioned(self):
        """Packets vanish, and both links stay up."""
        port = f"ip -n {self._switch} link set {self.hosts[0].port}"
        _run(f"{port} nomaster")
        try:
            yield
        finally:
            _run(f"{port} master fabric")

    @contextmanager
    def congested(self, host, *, megabits, queue_bytes):
        """What the queue towards `host` has no room for is lost. Yields a reader of its counts."""
        qdisc, where = f"tc -n {self._switch} -s -j qdisc", f"dev {host.port} root"
        _run(f"{qdisc} add {where} tbf rate {megabits}mbit burst 16k limit {queue_bytes}")
        try:
            yield lambda: json.loads(_run(f"{qdisc} show {where}"))[0]
        finally:
            _run(f"{qdisc} delete {where}")


def forget_connections(process, host):
    """Reset a child's TCP connections with `host`. In a partition, `host` is not told."""
    libc, nowhere, count = ctypes.CDLL(None), bytes(16), 0
    with ExitStack() as stack:
        stack.callback(os.close, pidfd := os.pidfd_open(process.pid))
        for entry in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(OSError):
                if not os.readlink(entry).startswith("socket:"):
                    continue
                if (copy := libc.syscall(_PIDFD_GETFD, pidfd, int(entry.name), 0)) < 0:
                    continue
                with socket.socket(fileno=copy) as connection:
                    if connection.getpeername()[:1] == (host.address,):
                        # Connecting to AF_UNSPEC drops a connection.
                        count += libc.connect(copy, nowhere, len(nowhere)) == 0
    return count


def _run(command):
    done = subprocess.run(command.split(), capture_output=True, text=True)
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout
