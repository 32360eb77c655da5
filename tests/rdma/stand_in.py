"""Real rails, queue pairs, lanes and pyverbs, over the made-up NICs of stand_in.c.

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
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from kvrail.core.address import Address
from kvrail.core.memory import AddressMap
from kvrail.core.settings import MIB, Settings
from kvrail.rdma import verbs
from kvrail.rdma.keys import KeyMap, Keys
from kvrail.rdma.local_port import PortState
from kvrail.rdma.nic import Limits
from kvrail.rdma.pairing import Endpoint
from kvrail.rdma.placement import Placement
from kvrail.rdma.rail import Survey, Target
from kvrail.rdma.rails import Rails
from kvrail.rdma.responder import Loan, Responder
from kvrail.transfer.copier import loaded_kernel
from kvrail.transfer.queue import CompletionQueue
from kvrail.transfer.scratch import Scratch
from kvrail.transfer.transports import rdma_link
from kvrail.transfer.transports.base import NOWHERE
from kvrail.transfer.transports.rdma import own_storage
from tests.support.guests_agent import Outcome
from tests.support.needs import need
from tests.support.tcp_frames import read_now

NICS = ["nic0", "nic1"]

_FIELDS = {
    "notes": "nic opcode flags remote_address remote_key local_address local_key length",
    "nics": "gbps good_batches status post_error most_requests most_bytes queue_pairs",
    "totals": "noted moves_replies connected",
    "connections": "flow_label traffic_class timeout pkey_index ece",
}
_ROWS = {"notes": 1 << 17, "nics": len(NICS), "totals": 1, "connections": 1024}

device = SimpleNamespace()
"""The C file's arrays, within `process`."""


def headers():
    pyverbs = importlib.util.find_spec("pyverbs")
    package = Path(pyverbs.origin).parent.resolve() if pyverbs else Path("/")
    folder = package.parent.parent / "include"
    need((folder / "infiniband/verbs.h").exists(), "pyverbs built from source")
    return folder


@contextmanager
def process():
    """Yields `call(function, *arguments)`."""
    with tempfile.TemporaryDirectory() as directory:
        library, source = f"{directory}/stand_in.so", Path(__file__).with_suffix(".c")
        flags = ["-shared", "-fPIC", "-O2", "-I", headers(), "-o", library]
        subprocess.run(["cc", *flags, source], check=True)
        with multiprocessing.get_context("spawn").Pool(1, _install, [library]) as pool:
            yield lambda *call: pool.apply_async(Outcome.of, call).get(100).unwrap()


def _install(path):
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    verbs.function_address = lambda name: ctypes.cast(library[name], ctypes.c_void_p).value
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
    return AddressMap([(0, each[-1]) for each in storages], "the pool"), KeyMap(keys, NICS)


def address_and_key(nic, region):
    return (nic + 1) << 50, (0xF0 + nic) << 24 | region


@contextmanager
def link(
    gbps=(0, 0),
    depth=32768,
    remote=None,
    local=None,
    kernel=None,
    staging="none",
    buffers=4,
    threads=2,
    devices=("cpu", "cpu"),
    **settings,
):
    """Yields `read(copies, seconds)`, which has the `link` and its `queue`.

    There is a rail for each of `gbps`, where 0 takes no time. All say that they have the same rate.
    `devices` are the reader's and the peer's, and `kernel` is a fake GPU's, for both.
    The peer has NICs of the same names, which are not counted among `device.nics.queue_pairs`.
    """
    device.nics[:] = device.totals[:] = 0
    times = {"connect_timeout_seconds": 30, "read_timeout_seconds": 0.5}
    settings = Settings(**times | settings)
    (source, theirs), (bounds, ours) = (each or pool([0, 64 << 30]) for each in (remote, local))
    with ExitStack() as stack:

        def side(like):
            copier = loaded_kernel(like.device) if like.is_cuda else kernel
            queue = stack.enter_context(closing(CompletionQueue(copier, threads, buffers)))
            scratch = Scratch(queue, own_storage(0, like, "a cache"))
            return queue, stack.enter_context(closing(scratch))

        (queue, scratch), (lender, lent) = (side(torch.zeros(1, device=each)) for each in devices)
        ports = [_port(number, depth, queue) for number in range(len(gbps))]
        remote_ports = {f"{NICS[n]}:1": _port(n, depth, lender) for n in range(len(gbps))}

        def lend(join, queue_pairs, resources):
            counts, nic = device.nics.queue_pairs, NICS.index(queue_pairs[0].nic.name)
            counts[nic] -= len(queue_pairs)
            if not join.handle.mailbox:
                return Loan([])
            extents = [*source.table.reshape(-1, 2), lent.map.table]
            served = lender.link(AddressMap(extents, "the peer"), NOWHERE)
            resources.enter_context(closing(served))
            for each in queue_pairs:
                served.add_gathering(lambda *_: None, each.for_native_code())
            return Loan([None] * len(extents))

        def regions(here, there):
            return lambda rail: (
                there.of(rail.remote.device),
                here.of(rail.port.nic.name) if staging == "none" else None,
            )

        def probe(rail):
            for _ in rdma_link.probe(reading, scratch, None, rail):
                yield [ending() for ending in queue.poll()]

        responder = stack.enter_context(closing(Responder(remote_ports.get, settings, lend)))
        keys = regions(ours, theirs), regions(*[pool([0, MIB])[1]] * 2)
        answers = lambda: None, lambda: True
        reading = rdma_link.Reading(queue, settings, staging, *keys, *answers)
        endpoints = [port.endpoint for port in remote_ports.values()]
        peer, survey = Address("127.0.0.1", 1), lambda: Survey(ports, endpoints)
        rails = Rails(survey(), Target(peer, settings, responder.answer, probe, survey, staging))
        made = stack.enter_context(closing(rdma_link.RdmaLink(reading, rails, source, bounds)))
        device.nics.gbps[: len(gbps)] = gbps
        device.totals.noted = 0
        read = partial(read_now, queue, made)
        read.link, read.queue = made, queue
        yield read


def _port(number, depth, queue):
    api, name = verbs.load(), NICS[number]
    context = api.device.Context(name=name)
    gid = bytes([0xFD, number, *[0] * 13, 1])
    return SimpleNamespace(
        nic=SimpleNamespace(
            name=name,
            context=context,
            domain=api.pd.PD(context),
            limits=Limits(1, 1, depth, depth, 16, 16),
            staging_key=np.array([queue.staging()[0], 77]),
            held=nullcontext,
            lock=nullcontext(),
        ),
        name=f"{name}:1",
        number=1,
        endpoint=Endpoint(device=name, port=1, gid=gid, prefix_length=64, rate_gbps=400),
        placement=Placement(name),
        traffic_class=106,
        state=lambda: PortState(0, 0, 4096),
        pkey=lambda *_: (3, 0x8001),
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
