"""The two-node test: one node serves known bytes, and the other reads and checks them."""

import re
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from ..core.address import Address
from ..core.errors import (
    ERRORS_BY_CODE,
    ChecksumMismatch,
    CudaFailure,
    IncompatiblePeer,
    InvalidInput,
    KVRailError,
    PeerUnreachable,
    WrongState,
)
from ..core.memory import CopyList, Int64s, Pieces
from ..core.settings import Settings
from ..device.allocation import cache_tensor
from ..device.pci import read_pci_device
from ..device.sysfs import SYSFS, read_integer
from ..handshake.client import ControlClient
from ..handshake.messages import AskMemory, AskStatus, Memory, Status
from ..handshake.secret import Secret
from ..rdma.placement import Placement
from ..rdma.ports import named_ports, port_fault, read_ports
from ..rdma.registry import live_regions
from ..transfer.agent import ABSENCES, concrete_device
from ..transfer.engine import TransferEngine
from ..transfer.transports.base import Completion, Read
from . import link_causes
from .link_causes import Surroundings
from .link_report import Fault, LinkReport, RailReport, SizeReport

# Both nodes make the same bytes, so the name stands for the seed and the shape too.
_LAYER = "kvrail link, pattern 1"
_PAGES, _PAGE_BYTES = 128, 256 << 10
_PIECE_SIZES = (4 << 10, 16 << 10, 64 << 10, _PAGE_BYTES)
_TIMING_SECONDS, _MAX_ROUNDS = 0.25, 9
_FEWEST_PAGES, _MOST_PAGES = 8, 512 * _PAGES


class Cache(NamedTuple):
    """What stands in for an engine's. The pattern's pages are spread over all of it."""

    size: int = 0
    virtual: bool | None = None
    """None for the kind that vLLM would give an engine with these settings."""


def devices_named(text: str | None) -> list[str]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if text is None:
        return ["cuda" if gpus else "cpu"]
    return (gpus or ["cpu"]) if text == "all" else text.split(",")


class _Listener(TransferEngine):
    """A reader's last question is for the status, so that question ends a test."""

    def __init__(self, settings: Settings, device: str) -> None:
        self.tested = threading.Event()
        super().__init__(settings, device, reads=False, allow_pageable=True)

    def status(self) -> dict[str, Any]:
        self.tested.set()
        return super().status()


def listen(
    address: Address,
    settings: Settings,
    devices: Sequence[str],
    cache: Cache,
    *,
    once: bool,
    ready: Callable[[], None],
) -> int:
    """Serve until interrupted, or for one test. Returns how many regions leaked."""
    for port in named_ports(read_ports(), settings.rdma_devices):
        if fault := port_fault(port, settings.rdma_gid_index):
            raise fault
    if cache.virtual is None:
        offers_ipc = settings.transport in ("auto", "cuda_ipc")
        cache = cache._replace(virtual=settings.extensible_cache or not offers_ipc)
    with ExitStack() as resources, suppress(KeyboardInterrupt):
        engines = []
        # The first comes last, as it is the one that a reader waits for.
        for at, device in reversed(_addresses(address, devices)):
            pages = _pages(concrete_device(device), cache, resources)
            pages.copy_(_pattern(pages.device))
            _synchronize(pages)
            own = replace(settings, bind_host=at.host, port=at.port)
            engines.append(resources.enter_context(_Listener(own, device)))
            engines[-1].register({_LAYER: pages[:, None, None]})
        ready()
        (engines[-1].tested if once else threading.Event()).wait()
    return len(live_regions())


def measure(
    address: Address, settings: Settings, devices: Sequence[str], cache: Cache, *, wait: float
) -> list[LinkReport]:
    """One for each device. Raises only if no listener answers: later faults are in the reports."""
    pairs = [(at, concrete_device(device)) for at, device in _addresses(address, devices)]
    reports = [LinkReport(peer=str(at), device=str(device)) for at, device in pairs]
    cache = cache._replace(virtual=cache.virtual is not False)
    with _meeting(address, settings, wait), ExitStack() as resources:
        readers = []
        for report, (at, device) in zip(reports, pairs, strict=True):
            with _noting(report):
                pages = _pages(device, cache, resources)
                if pages.is_cuda:
                    report.memory = "virtual" if cache.virtual else "plain"
                reader = resources.enter_context(_Reader(settings, pages, report))
                reader.test(at)
                readers += [reader] * report.verified
        if len(readers) > 1:
            with ThreadPoolExecutor(len(readers)) as pool:
                start = threading.Barrier(len(readers))
                list(pool.map(partial(_Reader.test_with_others, start=start), readers))
    for report in reports:
        report.faults += [rail.fault for rail in report.rails if rail.fault]
        _note_idle_ports(report, settings)
        report.leaked_regions = len(live_regions())
    return reports


def _addresses(first: Address, devices: Sequence[str]) -> list[tuple[Address, str]]:
    if first.port + len(devices) > 65_536:
        raise InvalidInput(f"{len(devices)} ports do not fit from {first.port} on")
    return [(Address(first.host, first.port + n), device) for n, device in enumerate(devices)]


@contextmanager
def _noting(report: LinkReport) -> Iterator[None]:
    try:
        yield
    except KVRailError as error:
        report.faults.append(Fault.of(error))


@contextmanager
def _meeting(address: Address, settings: Settings, wait: float) -> Iterator[None]:
    """Wait for the listener, and afterwards tell it that the test is over."""
    secret = Secret.load()

    def ask(question: Any, answer: Any) -> Any:
        with closing(ControlClient(address, secret, settings.connect_timeout_seconds)) as client:
            return client.ask(question, answer)

    deadline = time.monotonic() + wait
    while True:
        try:
            memory: Memory = ask(AskMemory(), Memory)
            break
        except (PeerUnreachable, WrongState):
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.2)
    if [layer.name for layer in memory.geometry.layers] != [_LAYER]:
        raise IncompatiblePeer(
            "the peer is an engine, and not a listener for this test",
            remedy="Run `kvrail link --listen HOST:PORT` there, on a free port.",
            peer=address,
        )
    try:
        yield
    finally:
        with suppress(KVRailError):  # With --once it may be gone before its answer is.
            ask(AskStatus(), Status)


class _Reader(TransferEngine):
    def __init__(self, settings: Settings, pages: torch.Tensor, report: LinkReport) -> None:
        own = replace(settings, port=None)
        super().__init__(own, pages.device, serves=False, allow_pageable=True)
        self._pages, self._report, self._pattern = pages, report, _pattern(pages.device)
        report.cache_bytes = pages.untyped_storage().nbytes()

    def test(self, address: Address) -> None:
        report = self._report
        self.register({_LAYER: self._pages[:, None, None]})
        self._connection = self.connect(str(address))
        if not (peer := self._agent.loader.peer(self._connection._endpoint)):
            raise PeerUnreachable("the listener hung up", peer=address)
        rank = self._rank = peer.ranks[0]
        try:
            report.gb_per_s = self._time_as_an_engine()
        finally:
            report.rails = msgspec.convert(rank.link.rails(), list[RailReport])
            report.passed_over = {name: error.summary for name, error in rank.losers.items()}
        report.transport, report.bytes = rank.link.name, self._pattern.nbytes
        lost = rank.losers.get("rdma") if report.transport == "tcp" else None
        if lost and (fault := _rdma_fault(lost)):
            report.faults.append(fault)
        # What it reads in the time, so that neither a fast link nor a slow one is measured badly.
        pages = int(report.gb_per_s * 1e9 * _TIMING_SECONDS / _PAGE_BYTES)
        self._count = min(max(pages, _FEWEST_PAGES), _MOST_PAGES)
        working = [rail for rail in report.rails if rail.state == "up"]
        for rail in working:
            self._test_alone(rail)
        if all(rail.verified for rail in working):
            self._test_sizes()
            report.verified = True

    def test_with_others(self, start: threading.Barrier) -> None:
        with _noting(self._report):
            self._report.together_gb_per_s = self._time(_PAGE_BYTES, self._count, start=start)

    def _test_alone(self, rail: RailReport) -> None:
        try:
            rail.gb_per_s = self._time(_PAGE_BYTES, max(self._count, _PAGES), rail.name)
        except KVRailError as error:
            error.context.setdefault("rail", rail.name)
            rail.fault = Fault.of(error)
        else:
            rail.share, rail.verified = _share(rail.gb_per_s, rail.rate_gbps), True

    def _test_sizes(self) -> None:
        report, device = self._report, self._pages.device
        names = {rail.local_device for rail in report.rails}
        ports = [port for port in read_ports() if port.name in names] if names else []
        before = [_counters(port.device, port.number) for port in ports]
        for size in _PIECE_SIZES:
            rate = self._time(size, self._count)
            share = _share(rate, link_causes.port_gbps(report.rails))
            report.sizes.append(SizeReport(piece_bytes=size, gb_per_s=rate, share=share))
        seen = {
            port.name: Surroundings(
                Placement.read(port.name, port.pci_address, device.index),
                read_pci_device(port.pci_address),
                {n: value - old[n] for n, value in _counters(port.device, port.number).items()},
            )
            for port, old in zip(ports, before, strict=True)
        }
        best = max(size.share or 0 for size in report.sizes)
        for size in report.sizes:
            if size.share is not None:
                size.likely_cause = link_causes.likely_cause(size.share, best, report.rails, seen)

    def _time_as_an_engine(self) -> float:
        """The median rate of some reads of every page, with their planning."""
        seconds: list[float] = []
        while sum(seconds) < _TIMING_SECONDS and len(seconds) < _MAX_ROUNDS:
            with self._checked(_PAGES) as order:
                start = time.monotonic()
                self.read(self._connection, order.tolist(), range(_PAGES))
                seconds.append(time.monotonic() - start)
        return round(self._pattern.nbytes / statistics.median(seconds) / 1e9, 4)

    def _time(
        self,
        piece: int,
        count: int,
        rail: str | None = None,
        start: threading.Barrier | None = None,
    ) -> float:
        """The rate of one read of `count` pages, each in pieces. Past the last they begin again."""
        (theirs,), (ours,) = self._rank.geometry.layers, self._agent.geometry.layers
        ended: Future[Completion] = Future()
        with self._checked(min(count, _PAGES)) as order:
            pages, offsets = np.arange(count) % _PAGES, np.arange(0, _PAGE_BYTES, piece)
            sources = theirs.address + order[pages] * theirs.row_stride
            rows = Pieces(sources, ours.address + pages * ours.row_stride, pages)
            copies = CopyList(rows, Pieces(offsets, offsets, np.full(len(offsets), piece)))
            patience = self._agent.context.settings.read_timeout_seconds
            if start:
                with suppress(threading.BrokenBarrierError):
                    start.wait(patience)
            began = time.monotonic()
            self._rank.link.submit(Read(copies, began + patience, rail=rail), ended.set_result)
            if error := ended.result().error:
                raise error
            seconds = time.monotonic() - began
        return round(copies.total_bytes / seconds / 1e9, 4)

    @contextmanager
    def _checked(self, count: int) -> Iterator[Int64s]:
        """The source of each page. The first `count` must then hold theirs, to the byte."""
        order = np.random.default_rng().permutation(_PAGES)
        expected, pages = self._pattern[torch.from_numpy(order[:count])], self._pages[:count]
        # Every byte starts out wrong, so none can pass without having been read.
        torch.bitwise_not(expected, out=pages)
        _synchronize(pages)
        yield order
        if not torch.equal(pages, expected):
            wrong = int((pages != expected).any(dim=1).sum())
            raise ChecksumMismatch(f"{wrong} of {count} pages are wrong", peer=self._report.peer)


def _pages(device: torch.device, cache: Cache, resources: ExitStack) -> torch.Tensor:
    stride = max(cache.size // _PAGES // 4096 * 4096, _PAGE_BYTES)
    try:
        memory = cache_tensor(device, _PAGES * stride, resources, virtual=bool(cache.virtual))
    except (RuntimeError, CudaFailure) as error:
        raise InvalidInput(
            f"{device} cannot allocate a cache of {_PAGES * stride} bytes: {error}",
            remedy="Lower --cache-size, stop the engine that has the GPU, or try --memory plain.",
        ) from error
    return memory.view(torch.int64).view(_PAGES, -1)[:, : _PAGE_BYTES // 8]


def _synchronize(tensor: torch.Tensor) -> None:
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)


def _share(gb_per_s: float, gbps: float) -> float | None:
    return round(8 * gb_per_s / gbps, 3) if gbps else None


def _counters(device: str, port: int) -> dict[str, int]:
    folder = SYSFS / f"class/infiniband/{device}/ports/{port}/hw_counters"
    names = (*link_causes.LOSS_COUNTERS, *link_causes.CONGESTION_COUNTERS)
    return {name: read_integer(folder / name) or 0 for name in names}


def _pattern(device: torch.device) -> torch.Tensor:
    # numpy promises the same stream from a bit generator in every release.
    words = np.random.SFC64(1).random_raw(_PAGES * _PAGE_BYTES // 8)
    return torch.from_numpy(words.view(np.int64)).view(_PAGES, -1).to(device)


def _rdma_fault(error: KVRailError) -> Fault | None:
    """Why RDMA lost under auto, unless that is no fault. The peer's own reason comes as text."""
    fault = Fault.of(error)
    if quoted := re.search(r"\[kvrail:(\w+)\] (.*)", error.message):
        code, message = quoted.groups()
        remedy = ERRORS_BY_CODE.get(code, type(error)).remedy
        fault = Fault(code, f"on the listener, {message}", remedy, error.context)
    return None if fault.code in ABSENCES else fault


def _note_idle_ports(report: LinkReport, settings: Settings) -> None:
    """A port without a rail is a fault only if it was asked for: most hosts have spare ones."""
    if report.transport != "rdma":
        return
    ports = read_ports()
    used = {rail.local_device for rail in report.rails}
    for port in named_ports(ports, settings.rdma_devices) if settings.rdma_devices else ports:
        if port.name not in used:
            fault = port_fault(port, settings.rdma_gid_index)
            unchosen = "it is slower or further than another, or the peer has no port for it"
            report.idle_ports[port.name] = fault.summary if fault else unchosen
            if fault and settings.rdma_devices:
                report.faults.append(Fault.of(fault))
