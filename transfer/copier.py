"""Copies pieces on a GPU: one launch for all of them, on a stream of its own."""

import ctypes
from contextlib import ExitStack, closing, suppress
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.errors import CudaFailure, MissingDependency, OutOfBounds
from ..core.memory import OFFSET_MASK, AddressMap, Lattice, Pieces
from ..device import cuda
from . import _native

MAX_STORAGES = 4096

ZEROS = AddressMap([(0, OFFSET_MASK)], "zeros")
"""As a source, makes the kernel write zeros."""


class Kernel(NamedTuple):
    """What the C code needs to launch the copy kernel, without Triton."""

    library: str
    context: int
    function: int
    threads: int
    shared_bytes: int


class Copier:
    """For one thread at a time. The kernel checks each piece against both maps by itself."""

    def __init__(self, device: torch.device, capacity: int = 1 << 17) -> None:
        """`capacity` is the most rows, columns and other pieces in a launch."""
        self._native = _native.Copier(loaded_kernel(device), capacity)

    def copy(self, lattice: Lattice, source: AddressMap, destination: AddressMap) -> None:
        """Whether it returns or raises, nothing is written afterwards."""
        self._native.start(lattice, source, destination, True)

    def start(self, lattice: Lattice, source: AddressMap, destination: AddressMap) -> int:
        """Queue a copy, and return its mark. If this or `reached` raises, call `wait`."""
        return self._native.start(lattice, source, destination, False)

    def reached(self, mark: int, seconds: float = 0) -> bool:
        """Whether all copies up to `mark` have finished, spinning for up to `seconds`."""
        return self._native.reached(mark, seconds)

    def wait(self) -> None:
        """Whether it returns or raises, nothing is written afterwards."""
        self._native.drain()

    def close(self) -> None:
        self._native.close()


def as_zero_fill(pieces: Pieces) -> Lattice:
    """To be copied from `ZEROS`."""
    return Lattice.of(pieces._replace(source=np.zeros_like(pieces.source)))


def allocate_pinned(size: int, resources: ExitStack) -> NDArray[np.uint8]:
    """Host memory that kernels reach at its own address. Unlike torch's, it is really freed."""
    driver = cuda.driver()
    flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
    pointer = int(cuda.check(driver.cuMemHostAlloc(size, flags), f"pinning {size} bytes"))
    resources.callback(driver.cuMemFreeHost, pointer)
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(pointer))


@cache
def loaded_kernel(device: torch.device) -> Kernel:
    try:
        from .kernel import HEADER_WORDS, copy_pieces
    except ImportError as error:
        raise MissingDependency(
            f"Triton cannot be imported: {error}",
            remedy="Install a CUDA build of torch, which brings Triton, and a C compiler.",
        ) from error
    with torch.cuda.device(device):
        # Triton loads a kernel at its first launch. This one has an empty piece to refuse.
        work = torch.zeros(HEADER_WORDS + 4, dtype=torch.int64, device=device)
        work[2], work[5] = 1, work[-1:].data_ptr()
        compiled = copy_pieces[(1, 1)](work, num_warps=4)  # pyright: ignore[reportCallIssue, reportIndexIssue]
        context = int(cuda.primary_context(device.index or 0))
        threads, shared = 32 * compiled.metadata.num_warps, compiled.metadata.shared
        kernel = Kernel("libcuda.so.1", context, compiled.function, threads, shared)
        _test(kernel, device)
    return kernel


def _test(kernel: Kernel, device: torch.device) -> None:
    """Another release of Triton might expect its kernels to be launched otherwise."""
    size, guarded = 40_000, True
    memory = torch.arange(2 * size, dtype=torch.int32, device=device)
    torch.cuda.current_stream(device).synchronize()
    pool = AddressMap([(memory.data_ptr(), memory.nbytes)], "a test")
    half_and_stray = Pieces(*np.array([(0, 4 * size, 4 * size), (0, memory.nbytes, 1)]).T)
    with closing(_native.Copier(kernel, 2)) as copier, suppress(OutOfBounds):
        copier.start(Lattice.of(half_and_stray), pool, pool, True)
        guarded = False
    if not (guarded and torch.equal(memory[:size], memory[size:])):
        raise CudaFailure("the copy kernel failed its self-test")
