"""What real hardware does and Soft-RoCE does not. Each changes the process that it runs in."""

import ctypes
import mmap
import os
from dataclasses import replace

from kvrail.core import faults
from kvrail.rdma import fabric, registration, registry
from kvrail.rdma.selection import Selection
from kvrail.transfer import queue


def miss_the_gpu(*nics):
    """These NICs register the cache's memory without complaint, and then reach other pages."""
    by_route, decoys = registration._by_route, []

    def astray(route, nic, pages, flags):
        if nic.name in nics and "staging" not in pages.storage.label:
            decoys.append(mmap.mmap(-1, pages.length, mmap.MAP_PRIVATE))
            pages = replace(pages, start=ctypes.addressof(ctypes.c_char.from_buffer(decoys[-1])))
        return by_route(route, nic, pages, flags)

    registration._by_route = astray


def lack_gpudirect():
    register = registry.register

    def refuse(nic, pages, access):
        if "staging" not in pages.storage.label:
            raise faults.NoGpuDirect("host memory registers, but the cache does not")
        return register(nic, pages, access)

    registry.register = refuse


def be_near(device):
    select = fabric.select_ports

    def only_one_is_near(*arguments):
        ports, unusable, _ = select(*arguments)
        near = [port for port in ports if port.device == device]
        return Selection(near, unusable, [port for port in ports if port not in near])

    fabric.select_ports = only_one_is_near


def reset_nic(side, device):
    """As its fatal event leaves it. Soft-RoCE cannot be removed while it is open."""
    nic = side.engine._agent.transports["rdma"]._fabric._nics[device]

    def fatal():
        nic.failed = True
        return ["DEVICE_FATAL"]

    nic.take_events = fatal


def enter_pod(name):
    """Only the network namespace, so sysfs goes on showing the host's GIDs, as a pod's does."""
    descriptor = os.open(f"/run/netns/{name}", os.O_RDONLY)
    assert ctypes.CDLL(None).setns(descriptor, 0) == 0
    os.close(descriptor)


def have_a_gpus_buffers():
    queue._FEWEST_BUFFERS = 16
