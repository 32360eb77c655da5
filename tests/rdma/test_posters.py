"""What the two posters hand to a NIC, and what they do when it fails. The NICs are made up."""

import errno
import hashlib
import logging
import shutil
import time
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from kvrail.core.errors import KVRailError, OutOfBounds, TransferTimeout
from kvrail.core.memory import STORAGE_BITS, AddressMap, Lattice, Pieces
from kvrail.rdma import native, posters, verbs
from kvrail.rdma.covering import may_be_covered
from kvrail.rdma.keys import KeyMap, Keys, Pool
from tests.rdma import stand_in
from tests.rdma.stand_in import NICS, POSTERS, address_and_key, device, hogged_gil, pool, stripe

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
SECOND = 1 << STORAGE_BITS
RDMA_READ, SIGNALED, RETRY_EXC_ERR, REM_ACCESS_ERR = 4, 2, 12, 10

both_posters = pytest.mark.parametrize("poster", POSTERS)


@pytest.fixture(scope="module")
def call():
    with stand_in.process() as call:
        yield call


def read(rails, lattice, remote=None, local=None, seconds=60):
    whole = pool([0, 64 * GIB])
    return rails.read(lattice, remote or whole, local or whole, time.monotonic() + seconds)


def pages(count, size=16 * KIB):
    starts = np.arange(count) * size
    return Lattice.of(Pieces(starts[::-1].copy(), starts, np.full(count, size)))


def noted():
    return device.notes[: device.totals.noted[0]].copy()


def as_a_nic_would(storages, notes, addresses, keys):
    """The pool addresses that the requests name. Each must lie in the region of its key."""
    regions = [
        (index << STORAGE_BITS | start, end - start)
        for index, edges in enumerate(storages)
        for start, end in pairwise(edges)
    ]
    starts, sizes = np.array(regions)[keys & 0xFFFFFF].T
    first_addresses, right_keys = address_and_key(notes.nic, keys & 0xFFFFFF)
    offsets = addresses - first_addresses
    assert (keys == right_keys).all()
    assert ((offsets >= 0) & (offsets + notes.length <= sizes)).all()
    return starts + offsets


def merged(source, destination, length):
    """In a form that does not depend on order or on cuts."""
    runs = []
    for there, here, size in sorted(zip(destination, source, length, strict=True)):
        if runs and (runs[-1][0] + runs[-1][2], runs[-1][1] + runs[-1][2]) == (there, here):
            runs[-1][2] += size
        else:
            runs.append([there, here, size])
    return runs


def check_random_reads(poster, rails, depth):
    with stripe(poster, [0] * rails, depth) as both:
        for seed in range(40):
            random, size = np.random.default_rng(seed), 64 * MIB
            remote, local = (
                [
                    [0, *np.unique(random.integers(1, size, seams)).tolist(), size]
                    for seams in (0, 9)
                ]
                for _ in range(2)
            )
            parts = []
            for count, lengths, first in (
                (random.choice([0, 1, 700]), [1, 512, 9000], 0),
                (random.choice([0, 1, 3]), [7, 300 * KIB, 9 * MIB], 32 * MIB),
            ):
                length = random.choice(lengths, count)
                source = random.integers(0, 32 * MIB, count)
                parts.append(Pieces(source, first + np.cumsum(length) - length, length))
            loose = parts[1]._replace(destination=parts[1].destination + SECOND)
            rows = Pieces(*np.array([[SECOND, 0, 0], [MIB, SECOND, 0], [SECOND + 5, 8 * MIB, 0]]).T)
            lattice = Lattice(rows.take(slice(seed % 4)), parts[0], loose)

            device.totals.noted = 0
            moved = read(both, lattice, pool(*remote), pool(*local))
            notes = noted()
            source = as_a_nic_would(remote, notes, notes.remote_address, notes.remote_key)
            destination = as_a_nic_would(local, notes, notes.local_address, notes.local_key)
            assert merged(source, destination, notes.length) == merged(*lattice.pieces())
            assert (notes.opcode == RDMA_READ).all()
            assert ((notes.length > 0) & (notes.length <= 8 * MIB)).all()
            assert sum(moved.values()) == lattice.total_bytes
            for name, size in moved.items():
                assert notes.length[notes.nic == int(name[3])].sum() == size
        assert device.nics.most_requests.max() <= depth


@both_posters
@pytest.mark.parametrize(("rails", "depth"), [(1, 32768), (2, 32768), (2, 16)])
def test_the_requests_name_the_pieces_and_nothing_else(call, poster, rails, depth):
    call(check_random_reads, poster, rails, depth)


def flags_and_peaks(poster, count, size):
    with stripe(poster, [400]) as rails:
        read(rails, pages(count, size))
        return noted()["flags"], device.nics.most_requests[0], device.nics.most_bytes[0]


@both_posters
def test_only_the_last_of_a_batch_is_signalled_and_the_queue_is_not_overrun(call, poster):
    flags, most_requests, _ = call(flags_and_peaks, poster, 20_100, 16 * KIB)
    assert np.flatnonzero(flags).tolist() == [*range(499, 20_000, 500), 20_099]
    assert set(flags) == {0, SIGNALED}
    assert most_requests <= 8192
    # More batches than the native backlog holds.
    flags, _, most_bytes = call(flags_and_peaks, poster, 600, 8 * MIB)
    assert (flags.tolist(), most_bytes) == ([SIGNALED] * 600, 256 * MIB)


def check_refusal(poster, bad):
    good, memory = (0, 0, 8), pool([0, 100, 4096], [0, 0])
    pieces = Pieces(*np.array([good, bad, good]).T)
    with stripe(poster) as rails:
        for lattice in (Lattice.of(pieces), Lattice(Pieces(*np.zeros((3, 1), np.int64)), pieces)):
            with pytest.raises(OutOfBounds, match="lie outside the pool"):
                read(rails, lattice, memory, memory)
        assert not len(noted())
        assert sum(read(rails, Lattice.of(pieces.take(slice(1))), memory, memory).values()) == 8


@both_posters
@pytest.mark.parametrize(
    "bad",
    [
        (4089, 0, 8),
        (0, 4089, 8),
        (-8, 0, 8),
        (0, 0, 0),
        (8, 8, -8),
        (8, 8, 2**63 - 1),
        (SECOND, 0, 1),
        (0, 2 * SECOND, 1),
    ],
)
def test_nothing_is_posted_if_any_piece_is_out_of_bounds(call, poster, bad):
    call(check_refusal, poster, bad)


def check_withdrawn_storage(poster):
    whole = pool([0, 64], [0, 64], [0, 64])
    keys = {index: Keys([0], {nic: [(index << 8, index)] for nic in NICS}) for index in (0, 2)}
    memory = Pool(AddressMap([(0, 64), (0, 0), (0, 64)], "the pool"), KeyMap(keys, NICS))
    pieces = Pieces(*np.array([(2 * SECOND + 8, 0, 4), (16, 4, 4)]).T)
    with stripe(poster) as rails:
        read(rails, Lattice.of(pieces), memory, whole)
        assert noted()[["remote_address", "remote_key"]].tolist() == [(520, 2), (16, 0)]


@both_posters
def test_keys_are_found_beyond_a_withdrawn_storage(call, poster):
    call(check_withdrawn_storage, poster)


def read_through_fault(poster, nics, fault):
    with stripe(poster, [400, 400]) as rails:
        for field, value in {"good_batches": 3, **fault}.items():
            device.nics[field][nics] = value
        try:
            outcome = read(rails, pages(40_000))
        except KVRailError as error:
            outcome = error
        return outcome, rails.snapshot(), noted(), device.nics.queue_pairs.tolist()


@both_posters
@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ({"status": RETRY_EXC_ERR}, "rail_unreachable", "IBV_WC_RETRY_EXC_ERR"),
        ({"post_error": errno.EINVAL}, "verbs_failure", "post send. Errno: 22"),
    ],
)
def test_a_failed_rail_is_fenced_and_the_other_reads_the_rest(call, poster, fault, code, words):
    moved, (_, lost), notes, queue_pairs = call(read_through_fault, poster, [1], fault)
    assert (lost["fault"]["code"], queue_pairs) == (code, [1, 0])
    assert words in lost["fault"]["message"]
    arrived = moved[lost["name"]] // (16 * KIB)
    assert arrived == 1500 if "status" in fault else arrived >= 1500
    good = np.concatenate([notes[notes.nic == 1][:arrived], notes[notes.nic == 0]])
    places = good["local_address"] - address_and_key(good["nic"], 0)[0]
    assert np.array_equal(np.sort(places), pages(40_000).rest.destination)


@both_posters
def test_refused_access_fences_every_rail(call, poster):
    error, _, _, queue_pairs = call(read_through_fault, poster, [1], {"status": REM_ACCESS_ERR})
    assert (error.code, error.context["vendor_code"]) == ("remote_access_denied", "0x81")
    assert queue_pairs == [0, 0]


def check_timeout(poster):
    with stripe(poster, [1]) as rails:
        began, cpu_before = time.monotonic(), time.thread_time()
        with pytest.raises(TransferTimeout):
            read(rails, pages(2000, MIB), seconds=0.3)
        assert 0.3 < time.monotonic() - began < 5
        assert time.thread_time() - cpu_before < 0.15, "it did not sleep"
        assert not device.nics.queue_pairs.any()


@both_posters
def test_a_slow_read_sleeps_and_is_fenced_at_its_deadline(call, poster):
    call(check_timeout, poster)


def shares(poster):
    with stripe(poster, [400, 20]) as rails:
        return list(read(rails, pages(4096, MIB)).values())


@both_posters
def test_a_rail_that_turns_out_slow_is_relieved(call, poster):
    fast, slow = call(shares, poster)
    assert fast > 3 * slow


class Watched(np.ndarray):
    """numpy's releases of the GIL can be too short for a hog to catch each time."""

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        assert max(map(np.size, inputs)) <= 500, f"{ufunc.__name__} gives up the GIL"
        return getattr(ufunc, method)(*map(np.asarray, inputs), **options)


def turns_lost(poster, factored):
    lattice, turn = pages(65_536), 0.1
    if factored:
        lattice = Lattice(pages(32, GIB).rest, pages(2048).rest)
    lattice = Lattice(*(Pieces(*(array.view(Watched) for array in part)) for part in lattice))
    with stripe(poster, [400]) as rails:
        whole = pool([0, 64 * GIB])
        with hogged_gil(turn):
            began = time.monotonic()
            assert not may_be_covered(lattice)
            rails.read(lattice, whole, whole, began + 60)
            return (time.monotonic() - began) // turn


@pytest.mark.parametrize("factored", [False, True])
def test_a_native_read_gives_up_the_gil_once(call, factored):
    # A loaded machine can add a turn's time.
    assert any(call(turns_lost, "native", factored) <= 1 for _ in range(5))


def verdicts(poster):
    with stripe(poster):
        idle = all(posters.beats_covering(100) for _ in range(20))
        with hogged_gil(0.02):
            # On a loaded machine the hog is often without a core, and so without the GIL.
            busy = [any(posters.beats_covering(100) for _ in range(500))]
            busy += [posters.beats_covering(gbps) for gbps in (0.1, 0)]
        return [idle, *busy]


def test_covering_is_skipped_only_natively_on_a_fast_port_with_the_gil_busy(call):
    assert call(verdicts, "native") == [False, True, False, False]
    assert not any(call(verdicts, "pyverbs"))


def check_copy():
    source, first, second = np.arange(200, dtype=np.uint8), *np.zeros((2, 50), np.uint8)
    maps = [
        AddressMap([(array.ctypes.data, array.size) for array in arrays], "memory")
        for arrays in ([source], [first, second])
    ]
    rows, columns, rest = (
        Pieces(*np.array(table).T)
        for table in ([(0, 0, 0), (100, SECOND, 0)], [(7, 1, 2), (3, 48, 2)], [(199, 9, 1)])
    )
    native.copy(Lattice(rows, columns, rest), *maps)
    assert {i: byte for i, byte in enumerate(first) if byte} == {1: 7, 2: 8, 9: 199, 48: 3, 49: 4}
    assert {i: byte for i, byte in enumerate(second) if byte} == {1: 107, 2: 108, 48: 103, 49: 104}
    with pytest.raises(OutOfBounds):
        native.copy(Lattice.of(Pieces(*np.array([[9], [49], [2]]))), *maps)
    assert (first[49], second[0]) == (4, 0)


def test_the_native_scatter_copies_the_pieces_within_bounds(call):
    call(check_copy)


def load_from(directory, change):
    binary = Path(verbs.load().qp.__file__)
    copy = Path(shutil.copy(binary, directory))
    source = Path(native.__file__).with_name("native_poster.pyx").read_bytes()
    built = Path(native.load().__file__)
    if change != "no poster":
        poster = Path(shutil.copy(built, directory))
    if change == "other pyverbs":
        copy.write_bytes(binary.read_bytes() + b"\0")
    elif change == "other kvrail":
        digest = hashlib.sha256(source + b"\n" + binary.read_bytes()).hexdigest()
        poster.rename(poster.with_name(f"kvrail_poster-{digest[:16]}.so"))
    elif change == "damaged":
        poster.write_bytes(b"not a library" * 100)
    api = SimpleNamespace(qp=SimpleNamespace(__file__=copy))
    with (
        mock.patch.object(verbs, "load", return_value=api),
        mock.patch.object(logging.Logger, "handle") as handle,
    ):
        loaded = native.load.__wrapped__()
    return bool(loaded), [each.args[0].getMessage() for each in handle.call_args_list]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("no poster", "is missing"),
        ("other pyverbs", "was built for another"),
        ("other kvrail", "was built for another"),
        ("damaged", "invalid ELF header"),
    ],
)
def test_a_poster_that_does_not_match_is_not_used_and_the_log_has_the_cure(
    call, tmp_path, change, words
):
    loaded, (warning,) = call(load_from, tmp_path, change)
    assert not loaded
    assert words in warning
    assert "install-pyverbs.sh --build" in warning


def test_a_poster_that_matches_loads_in_silence(call, tmp_path):
    assert call(load_from, tmp_path, None) == (True, [])
