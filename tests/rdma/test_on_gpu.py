"""The transport's GPU work that needs no NIC."""

import mmap
import os
from unittest import mock

import numpy as np
import pytest
import torch

from kvrail.core.memory import AddressMap, Lattice, Pieces
from kvrail.device import gpudirect
from kvrail.rdma.keys import Keys
from kvrail.transfer.transports import rdma_buffers

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)


def test_scratch_memory_is_whole_pages_that_cuda_exports():
    with rdma_buffers.scratch_memory(GPU, 8192) as scratch:
        assert (scratch.device, scratch.base % mmap.PAGESIZE) == (GPU, 0)
        if gpudirect.read_support(GPU).dma_buf:
            os.close(gpudirect.export_dma_buf(GPU, scratch.base, scratch.length))


def test_tiny_pieces_are_scattered_from_the_host_buffer(monkeypatch):
    # The buffer's registration is faked, and the test writes what a NIC would.
    registry = mock.Mock(**{"keys.return_value": Keys([0], {})})
    monkeypatch.setattr(rdma_buffers, "Registry", lambda *_, **__: registry)
    bounce = rdma_buffers.Bounce([], GPU, 1 << 20)
    try:
        buffer = registry.add.call_args.args[0].tensor.random_(1, 256).view(16, 16, 4096)
        cache = torch.zeros(16, 16, 256, dtype=torch.uint8, device=GPU)
        steps, lengths = np.arange(16), np.full(16, 256)
        tokens = Pieces(steps * 4096 + 512, steps * 256, lengths)
        blocks = Pieces(steps * 65_536, (15 - steps) * 4096, lengths)
        bounce.scatter(Lattice(tokens, blocks), AddressMap([(cache.data_ptr(), 65_536)], "it"))
        assert torch.equal(cache.cpu(), buffer[..., 512:768].flip(0))
    finally:
        bounce.close()
