"""The RDMA benchmarks.

python -m tests.rdma.speed host                    # the CPU's share, over made-up NICs
python -m tests.rdma.speed staging [cuda]          # gather and scatter, beside a plain copy
python -m tests.rdma.speed fabric [HOST1,HOST2]    # beside ib_read_bw, on guests by default
"""

import os
import select
import statistics
import sys
import time
import timeit
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

from kvrail.core.memory import STORAGE_BITS, AddressMap, CopyList, Pieces
from kvrail.transfer.engine import TransferEngine
from kvrail.transfer.transports.base import Read
from tests.rdma import stand_in
from tests.rdma.sides import PATIENT
from tests.support.guests import two_nodes
from tests.support.tcp_frames import poll_until

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_ROUNDS = 7
_LAYERS = 32


def scattered_pages(total, factored):
    """16 KiB pieces of 32 layers: as the planner gives them, or each one anywhere at all."""
    order, count = np.random.default_rng(0).permutation, total // (16 * KIB)
    layers = np.arange(_LAYERS) << STORAGE_BITS
    blocks = (order(4 * count // _LAYERS)[: count // _LAYERS] * 16 * KIB for _ in range(2))
    columns = Pieces(*blocks, np.full(count // _LAYERS, 16 * KIB))
    copy_list = CopyList(Pieces(layers, layers, layers * 0), columns)
    return copy_list if factored else CopyList.of(copy_list.pieces().take(order(count)))


def one_head_of_eight():
    """One of eight ranks reads its head of 8,192 tokens of 32 token-major layers: 128 MiB."""
    slots, blocks = (
        np.arange(_LAYERS * 16),
        np.random.default_rng(0).permutation(512) * _LAYERS * 16,
    )
    return CopyList(*(Pieces(at * 4096, at * 512, np.full(512, 512)) for at in (slots, blocks)))


def millions_a_second(copies, gbps, real_cache):
    """Pieces for each second of wall time: idle, and with the GIL hogged."""
    theirs = ours = stand_in.pool(*[[0, GIB]] * _LAYERS)
    cache = np.ones(128 * MIB if real_cache else 0, np.uint8)
    if real_cache:
        ours = AddressMap([(cache.ctypes.data, cache.size)], "the cache"), ours[1]
    with stand_in.link(gbps, remote=theirs, local=ours) as read:

        def seconds(surroundings):
            with surroundings():
                start = time.perf_counter()
                read.link.submit(Read(copies, time.monotonic() + 60), ended.append)
                select.select([read.queue], [], [])
                poll_until(read.queue, lambda: ended)
                assert not ended.pop().error
                return time.perf_counter() - start

        ended = []
        seconds(nullcontext)
        return [
            copies.size / statistics.median(seconds(surroundings) for _ in range(_ROUNDS)) / 1e6
            for surroundings in (nullcontext, stand_in.hogged_gil)
        ]


def host():
    pages, tiny = scattered_pages(GIB, True), one_head_of_eight()
    cases = {
        "1 GiB in 16 KiB pieces, one rail": (pages, [0], False),
        "  two rails": (pages, [0, 0], False),
        "  two rails, no pattern": (scattered_pages(GIB, False), [0, 0], False),
        "  one rail that takes the time of 400 Gb/s": (pages, [400], False),
        "128 MiB in 16 KiB pieces, one rail": (scattered_pages(128 * MIB, True), [0], False),
        "128 MiB in 512-byte pieces, with the scatter": (tiny, [0], True),
    }
    print("Millions of pieces a second. The NICs are tests/rdma/stand_in.c, and move no bytes.")
    print(" " * 44, *(f"{column:>15}" for column in ("idle", "GIL hogged")))
    with stand_in.process() as call:
        for name, case in cases.items():
            rates = call(millions_a_second, *case)
            print(f"{name:44}", *(f"{rate:15.2f}" for rate in rates), flush=True)
    print(f"Load average: {os.getloadavg()[0]:.1f}")


def staged_gigabytes_a_second(device, way, piece, checked=False):
    """The NICs take no time. Unless the bytes are `checked`, they move none either."""
    size, devices = 256 * MIB, ("cpu" if way == "gather" else device, device)
    ours, theirs = (
        torch.randint(256, (size // piece, piece), dtype=torch.uint8, device=each)
        for each in devices
    )
    order = np.random.default_rng(0).permutation(len(ours))
    # To time a gather alone, the reader drops every piece in one place, which the CPU has cached.
    places = np.sort(order) * piece * (way != "gather")
    copies = CopyList.of(Pieces(order * piece, places, np.full(len(order), piece)))
    remote, local = (
        (AddressMap([(each.data_ptr(), size)], "a cache"), stand_in.pool([0, size])[1])
        for each in (theirs, ours)
    )
    if theirs.is_cuda:
        torch.cuda.synchronize()
    staging, threads = "reader" if way == "scatter" else "both", len(os.sched_getaffinity(0))
    options = {"staging": staging, "buffers": 16, "threads": min(8, threads), "devices": devices}
    with stand_in.link([0], 32768, remote, local, **options) as read:
        stand_in.device.totals.moves_replies = checked
        seconds = statistics.median(timeit.repeat(partial(read, copies), number=1, repeat=_ROUNDS))
    assert not checked or torch.equal(ours, theirs[torch.from_numpy(order)])
    return size / seconds / 1e9


def staging(device="cpu"):
    host = torch.ones(256 * MIB, dtype=torch.uint8, pin_memory=device != "cpu")
    cache, ways = host.to(device, copy=True), ("scatter", "gather", "both")
    for name, target, source in (("from", cache, host), ("to", host, cache)):
        plain = timeit.repeat(partial(target.copy_, source), number=1, repeat=_ROUNDS)
        print(
            f"A plain copy {name} the host: {host.nbytes / statistics.median(plain) / 1e9:.1f} GB/s"
        )
    print("Piece    ", *(f"{way + ', GB/s':>13}" for way in ways))
    with stand_in.process() as call:
        for piece in (4 * KIB, 16 * KIB, 256 * KIB, 8 * MIB):
            rates = [call(staged_gigabytes_a_second, device, way, piece) for way in ways]
            print(f"{piece:>7} B", *(f"{rate:13.1f}" for rate in rates), flush=True)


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
        " -u 18 --report_gbits --output=bandwidth"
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
    print(f"Load average: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    # By the module's own name, under which the nodes find `Timed`.
    from tests.rdma import speed

    command = {"host": speed.host, "staging": speed.staging, "fabric": speed.fabric}.get(
        "".join(sys.argv[1:2])
    )
    sys.exit(command(*sys.argv[2:]) if command else __doc__)
