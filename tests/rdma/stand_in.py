"""Real rails, queue pairs, posters and pyverbs, over the made-up NICs of stand_in.c.

Those take libibverbs' place for a whole process, so `process` starts one to run functions in.
"""

import ctypes
import importlib.util
import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from kvrail.core.address import Address
from kvrail.core.memory import AddressMap, Lattice, Pieces
from kvrail.core.settings import Settings
from kvrail.rdma import native, posters, verbs
from kvrail.rdma.keys import KeyMap, Keys, Pool
from kvrail.rdma.local_port import PortState
from kvrail.rdma.nic import Limits
from kvrail.rdma.pairing import Endpoint
from kvrail.rdma.placement import Placement
from kvrail.rdma.rail import Target
from kvrail.rdma.responder import Joined
from kvrail.rdma.stripe import Stripe
from tests.support.guests_agent import Outcome
from tests.support.needs import need

POSTERS = ["native", "pyverbs"]
NICS = ["nic0", "nic1"]

_FIELDS = {
    "notes": "nic opcode flags remote_address remote_key local_address local_key length",
    "nics": "gbps good_batches status post_error most_requests most_bytes queue_pairs",
    "totals": "noted",
}
_ROWS = {"notes": 1 << 17, "nics": len(NICS), "totals": 1}

device = SimpleNamespace()
"""The C file's arrays, within `process`."""


@contextmanager
def process():
    """Yields `call(function, *arguments)`."""
    pyverbs = importlib.util.find_spec("pyverbs")
    package = Path(pyverbs.origin).parent.resolve() if pyverbs else Path("/")
    headers = package.parent.parent / "include"
    need((headers / "infiniband/verbs.h").exists(), "pyverbs built from source")
    with tempfile.TemporaryDirectory() as directory:
        library, source = f"{directory}/stand_in.so", Path(__file__).with_suffix(".c")
        flags = ["-shared", "-fPIC", "-O2", "-I", headers, "-o", library]
        subprocess.run(["cc", *flags, source], check=True)
        with multiprocessing.get_context("spawn").Pool(1, _install, [library]) as pool:
            yield lambda *call: pool.apply_async(Outcome.of, call).get(100).unwrap()


def _install(path):
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    for name, fields in _FIELDS.items():
        row = np.dtype([(field, np.int64) for field in fields.split()])
        memory = (ctypes.c_char * (row.itemsize * _ROWS[name])).in_dll(library, name)
        setattr(device, name, np.frombuffer(memory, row).view(np.recarray))


def pool(*storages):
    """Each storage is its regions' offsets and then its length.

    As with dma-buf, a region's addresses start afresh. `address_and_key` has the rule.
    """
    keys, count = {}, 0
    for index, (*offsets, _) in enumerate(storages):
        regions = range(count, count := count + len(offsets))
        entries = {name: [address_and_key(n, r) for r in regions] for n, name in enumerate(NICS)}
        keys[index] = Keys(offsets, entries)
    return Pool(AddressMap([(0, each[-1]) for each in storages], "the pool"), KeyMap(keys, NICS))


def address_and_key(nic, region):
    return (nic + 1) << 50, (0xF0 + nic) << 24 | region


@contextmanager
def stripe(poster, gbps=(0, 0), depth=32768):
    """A rail for each of `gbps`, where 0 takes no time. All say that they have the same rate."""
    assert native.load(), "the native poster is not built"
    device.nics[:] = 0
    ports = [_port(number, depth) for number in range(len(gbps))]
    scratch, byte = pool([0, 1]), Lattice.of(Pieces(*np.array([[0], [0], [1]])))
    with mock.patch.object(native, "load", native.load if poster == "native" else lambda: None):
        probe = posters.plan(byte, scratch, scratch)
        target = Target(
            Address("127.0.0.1", 1), Settings(), lambda join: Joined(join.handle), (probe, probe)
        )
        rails = Stripe(ports, [port.endpoint for port in ports], target)
        try:
            assert [rail["poster"] for rail in rails.snapshot()] == [poster] * len(gbps)
            device.nics.gbps[: len(gbps)] = gbps
            device.totals.noted = 0
            yield rails
        finally:
            rails.close()


def _port(number, depth):
    api, name = verbs.load(), NICS[number]
    context = api.device.Context(name=name)
    limits = Limits(1, 1, depth, depth, 16, 16)
    gid = bytes([0xFD, number, *[0] * 13, 1])
    return SimpleNamespace(
        nic=SimpleNamespace(name=name, context=context, domain=api.pd.PD(context), limits=limits),
        name=f"{name}:1",
        number=1,
        endpoint=Endpoint(device=name, port=1, gid=gid, prefix_length=64, rate_gbps=400),
        placement=Placement(name),
        state=lambda: PortState(0, 0, 4096),
        next_hop=lambda _: None,
    )


@contextmanager
def hogged_gil(switch_seconds=0.005):
    """Another thread runs Python, and lets go of the GIL only when it is made to."""
    hogging, before = True, sys.getswitchinterval()

    # On one core, the hog would miss short releases for want of the CPU, which flatters.
    first, *_, last = 2 * sorted(cores := os.sched_getaffinity(0))

    def hog():
        os.sched_setaffinity(0, [last])
        while hogging:
            pass

    sys.setswitchinterval(switch_seconds)
    thread = threading.Thread(target=hog)
    thread.start()
    os.sched_setaffinity(0, [first])
    try:
        time.sleep(0.001)  # So that the block begins with a whole turn.
        yield
    finally:
        hogging = False
        thread.join()
        sys.setswitchinterval(before)
        os.sched_setaffinity(0, cores)
