"""TCP for GPU memory, over a fake driver."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from itertools import count

import numpy as np
import pytest
import torch

from kvrail.core.errors import CudaFailure, KVRailError, TransferTimeout
from kvrail.core.settings import MIB
from kvrail.transfer import _native
from tests.support.engines import assert_moved, open_engine, paged_cache, pinned_bytes
from tests.support.tcp_frames import ACCEPTED, lattice_of, map_of, reader_and_peers
from tests.support.waiting import eventually


def pair(stack, shape, **settings):
    ends = []
    for seed in (1, None):
        engine, layers = stack.enter_context(open_engine(**settings)), paged_cache(seed, **shape)
        engine.register(layers)
        ends += engine, layers
    return ends


@pytest.mark.parametrize("fake_gpu", [12, 13], indirect=True)
@pytest.mark.parametrize("staging_bytes", [8 * MIB, 256 * MIB])
@pytest.mark.parametrize(("blocks", "content"), [(30_000, 3), (1000, 101), (30, 8192)])
def test_memory_is_staged_within_the_budget(fake_gpu, staging_bytes, blocks, content):
    shape = {"blocks": blocks, "content": content}
    ids, filled = torch.randperm(blocks)[10:].tolist(), range(blocks - 10)
    with ExitStack() as stack:
        server, source, reader, destination = pair(stack, shape, staging_bytes=staging_bytes)
        reader.read(reader.connect(server.address), ids, filled)
        assert_moved(source, ids, destination, filled)
        assert 0 < pinned_bytes(server) <= staging_bytes
        assert 0 < pinned_bytes(reader) <= staging_bytes


@pytest.mark.parametrize(("content", "on_engines"), [(16_384, True), (64, False)])
def test_large_pages_go_by_the_copy_engines(fake_gpu, content, on_engines):
    with ExitStack() as stack:
        server, _, reader, _ = pair(stack, {"content": content})
        reader.read(reader.connect(server.address), range(31, 0, -1), range(31))
    assert (fake_gpu.batches > 0, fake_gpu.launches > 0) == (on_engines, not on_engines)


def test_engines_that_read_each_other_with_one_stage_each_both_finish(fake_gpu):
    shape = {"blocks": 32, "content": 8192}
    with ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        one, ones, other, others = pair(stack, shape, staging_bytes=8 * MIB)
        for _ in range(3):
            reads = [
                threads.submit(a.read, a.connect(b.address), range(16), range(16, 32))
                for a, b in ((one, other), (other, one))
            ]
            assert all(read.result().bytes == 24 * MIB for read in reads)
        assert all(torch.equal(others[name][16:], ones[name][:16]) for name in ones)


def test_any_failing_call_fails_the_read_and_leaves_nothing_running(fake_gpu):
    shape, failures = {"blocks": 300, "content": 64}, 0
    with ExitStack() as stack:
        server, source, reader, destination = pair(stack, shape, tcp_streams=2)
        peer, ids = reader.connect(server.address), range(299, -1, -1)
        for calls in count(1):
            fake_gpu.calls_until_failure = calls
            with suppress(KVRailError):
                reader.read(peer, ids, range(300))
                break
            failures += 1
            assert eventually(lambda: fake_gpu.queued == 0)
        assert fake_gpu.calls_until_failure > 0, "a failure went unnoticed"
        assert failures > 20
        assert_moved(source, ids, destination, range(300))


def test_staging_that_cannot_be_pinned_gives_back_what_it_had(fake_gpu):
    for calls in range(1, 11):
        fake_gpu.calls_until_failure = calls
        with pytest.raises(CudaFailure, match="failed with CUDA_ERROR_LAUNCH_FAILED"):
            _native.Staging(fake_gpu.kernel, 64 * MIB, 2)


def test_only_a_stream_whose_bytes_are_coming_holds_a_stage(fake_gpu):
    pool, everything = np.zeros(MIB, np.uint8), lattice_of((0, 0, MIB))
    with ExitStack() as stack:
        staging = stack.enter_context(closing(_native.Staging(fake_gpu.kernel, 1, 0)))
        (first, (silent,)), (second, (quick,)), (third, (late,)) = (
            stack.enter_context(reader_and_peers(1, staging)) for _ in range(3)
        )
        threads = stack.enter_context(ThreadPoolExecutor(2))
        waiting = threads.submit(first.read, everything, map_of(pool), time.monotonic() + 60)
        silent.sendall(ACCEPTED)
        threads.submit(quick.sendall, ACCEPTED + b"q" * MIB)
        second.read(everything, map_of(pool), time.monotonic() + 30)
        assert pool.tobytes() == b"q" * MIB

        silent.sendall(b"s" * (MIB - 1))
        time.sleep(0.2)
        late.sendall(ACCEPTED + b"l")
        with pytest.raises(TransferTimeout, match=r"no staging buffer.*Raise staging_bytes"):
            third.read(everything, map_of(pool), time.monotonic() + 0.1)
        silent.sendall(b"s")
        assert waiting.result() == b""
        assert pool.tobytes() == b"s" * MIB
