"""The RDMA benchmarks.

python -m tests.rdma.speed host                    # the CPU's share; needs only pyverbs
python -m tests.rdma.speed fabric [HOST1,HOST2]    # beside ib_read_bw, on guests by default
"""

import os
import statistics
import sys
import threading
import time
from functools import partial

import numpy as np
import torch

from kvrail.core.memory import AddressMap, Lattice, Pieces
from kvrail.rdma.covering import Covering
from kvrail.rdma.keys import KeyMap, Keys
from kvrail.rdma.posting import borrowed_chain
from kvrail.rdma.work import Work
from kvrail.transfer.engine import TransferEngine
from kvrail.transfer.transports.rdma_buffers import copy_on_host
from tests.rdma.sides import PATIENT
from tests.support.guests import two_nodes

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_ROUNDS = 7
_KEYS = KeyMap({0: Keys([0], {"nic": [(1 << 40, 7)]})}, ["nic"])


def median_seconds(job, clock=time.thread_time):
    job()
    seconds = []
    for _ in range(_ROUNDS):
        start = clock()
        job()
        seconds.append(clock() - start)
    return statistics.median(seconds)


def prepare(lattice):
    """All that a read does for its pieces, but for ibv_post_send itself and any scatter."""
    pool = AddressMap([(0, 64 * GIB)], "the pool")
    covering = Covering(lattice)
    requests = 0
    for reads in [each.reads for each in covering.rounds(16 * MIB)] or [covering.rest]:
        pool.resolve(reads.source, reads.length)
        pool.resolve(reads.destination, reads.length)
        work = Work(reads, _KEYS, _KEYS, rails=2)
        for batch in work.waiting:
            with borrowed_chain() as chain:
                chain.fill(work.reads(batch, "nic", "nic"))
            requests += batch.requests
    return requests


def host():
    order = np.random.default_rng(0).permutation
    count = GIB // (16 * KIB)
    pages = Pieces(order(count) * 16 * KIB, order(count) * 16 * KIB, np.full(count, 16 * KIB))
    pages = Lattice.of(pages)
    rate = count / median_seconds(partial(prepare, pages)) / 1e6
    print(f"1 GiB in scattered 16 KiB pieces: {rate:.1f} million work requests a CPU second")

    done = threading.Event()
    threading.Thread(target=lambda: all(iter(lambda: not done.is_set(), False))).start()
    rate = count / median_seconds(partial(prepare, pages), time.perf_counter) / 1e6
    done.set()
    print(f"  while another thread never lets go of the GIL: {rate:.1f} million a second")

    # One of eight ranks reads its head of 8,192 tokens of 32 token-major layers.
    slots, blocks = np.arange(32 * 16), order(512) * 32 * 16
    tiny = Lattice(*(Pieces(at * 4096, at * 512, np.full(512, 512)) for at in (slots, blocks)))
    rate = tiny.size / median_seconds(partial(prepare, tiny)) / 1e6
    print(f"128 MiB in 512-byte pieces: {rate:.1f} million pieces a CPU second")
    print(f"  in {prepare(tiny)} work requests")
    buffer, cache = np.ones(16 * MIB, np.uint8), np.ones(128 * MIB, np.uint8)
    maps = [AddressMap([(array.ctypes.data, array.size)], "memory") for array in (buffer, cache)]
    scatters = [each.scatter.pieces() for each in Covering(tiny).rounds(buffer.size)]
    seconds = median_seconds(lambda: [copy_on_host(pieces, *maps) for pieces in scatters])
    print(f"  scattered into host memory at {cache.size / seconds / 1e9:.1f} GB/s")


class Timed:
    """An engine on one rail, whose cache is `blocks` pages of `page` bytes."""

    def __init__(self, host, port, blocks, page, token_major=False):
        settings = {"transport": "rdma", "bind_host": host, "rdma_devices": [port], **PATIENT}
        self._engine = TransferEngine(settings, allow_pageable=True)
        self._cache = torch.zeros(blocks, 4, page // 1024, 256, dtype=torch.uint8)
        if token_major:
            self._cache = self._cache.transpose(1, 2).contiguous().transpose(1, 2)
        self._engine.register({"layer": self._cache})
        self._bytes = torch.from_numpy(np.random.SFC64(1).random_raw(blocks * page // 8).view("u1"))

    def serve(self):
        self._cache.copy_(self._bytes.view(self._cache.shape))
        return self._engine.address

    def megabytes_per_second(self, address):
        peer, blocks = self._engine.connect(address), len(self._cache)
        # Backwards, so that no two pages merge.
        source, destination = list(range(blocks))[::-1], list(range(blocks))
        self._cache.zero_()
        start = time.perf_counter()
        receipt = self._engine.read(peer, source, destination)
        seconds = time.perf_counter() - start
        assert torch.equal(self._cache, self._bytes.view(self._cache.shape).flip(0))
        return receipt.bytes / seconds / 1e6


def ib_read_bw(nodes, size, count):
    server, client = (
        f"ib_read_bw -F -d {node.rails[0].device} -x {node.rails[0].gid_index} -s {size} -n {count}"
        " -u 16 --report_gbits --output=bandwidth"
        for node in nodes
    )
    nodes[0].shell(f"{server} &>/dev/null & until ss -ltn | grep -q :18515; do sleep .3; done")
    return float(nodes[1].shell(f"{client} {nodes[0].host}").stdout.split()[-1]) * 125


def compare(nodes, total, rounds=_ROUNDS):
    print("Message     kvrail MB/s  ib_read_bw MB/s  Ratio")
    for page, tiny in ((16 * KIB, False), (256 * KIB, False), (64 * KIB, True)):
        blocks, size = total // page, 256 if tiny else page
        server, reader = (
            node.start(Timed, node.host, node.rails[0].port, blocks, page, tiny and first)
            for node, first in zip(nodes, (True, False), strict=True)
        )
        read = partial(reader.megabytes_per_second, server.serve())
        read()
        # By turns, so that both meet the same load.
        turns = [(read(), ib_read_bw(nodes, size, blocks)) for _ in range(rounds)]
        ours, theirs = map(statistics.median, zip(*turns, strict=True))
        print(f"{size:>7} B  {ours:12.1f}  {theirs:15.1f}  {ours / theirs:5.2f}", flush=True)
        server.kill()
        reader.kill()


def fabric(hosts=None):
    os.environ["KVRAIL_SECRET"] = os.urandom(16).hex()
    with two_nodes(hosts) as nodes:
        compare(nodes, GIB if hosts else 32 * MIB)


if __name__ == "__main__":
    # By the module's own name, under which the nodes find `Timed`.
    from tests.rdma import speed

    command = {"host": speed.host, "fabric": speed.fabric}.get("".join(sys.argv[1:2]))
    sys.exit(command(*sys.argv[2:]) if command else __doc__)
