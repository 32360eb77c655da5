"""What the tests run on each node: an engine with a paged cache whose bytes follow from a seed."""

import logging
import os
import sys
import time

import numpy as np
import torch

from kvrail.rdma import verbs
from kvrail.rdma.registry import live_regions
from kvrail.transfer.engine import TransferEngine
from tests.support.guests_agent import limit_locked_memory

LAYERS, HEADS, TOKENS, CONTENT = 2, 4, 16, 128
BLOCK_BYTES = LAYERS * HEADS * TOKENS * CONTENT * 2

# Emulated guests on a loaded machine are slow, and no test is about these two.
PATIENT = {"connect_timeout_seconds": 30, "read_timeout_seconds": 240}


def seeded_cache(seed, blocks):
    """[layer, block, head, token, content]"""
    shape = LAYERS, blocks, HEADS, TOKENS, CONTENT
    words = np.random.SFC64(seed).random_raw(blocks * BLOCK_BYTES // 8)
    return torch.from_numpy(words.view(np.int16)).view(shape).clone()


class Side(logging.Handler):
    def __init__(
        self, host, seed, *, blocks=64, token_major=False, pyverbs=None, memlock=None, **settings
    ):
        super().__init__(logging.INFO)
        self._log = []
        logging.getLogger("vllm.kvrail").addHandler(self)
        logging.getLogger("vllm.kvrail").setLevel(logging.INFO)
        if pyverbs:
            sys.path.insert(0, pyverbs)
        if memlock is not None:
            limit_locked_memory(memlock)
        self._seed, self._blocks = seed, blocks
        self.cache = seeded_cache(seed, blocks)
        if token_major:
            self.cache = self.cache.transpose(2, 3).contiguous().transpose(2, 3)
        self.settings = {"transport": "rdma", "bind_host": host, **PATIENT, **settings}
        self.open()

    def open(self):
        self.engine = TransferEngine(self.settings, allow_pageable=True)
        try:
            self.engine.register({f"layer{n}": layer for n, layer in enumerate(self.cache)})
        except BaseException:
            self.engine.close()
            raise

    def emit(self, record):
        self._log.append((record.levelname, record.getMessage()))

    def logged(self, level):
        return "\n".join(message for name, message in self._log if name == level)

    def address(self):
        return self.engine.address

    def connect(self, address):
        self.peer = self.engine.connect(address)

    def read(self, count=None, *, peer_seed=1):
        """Read scattered blocks, and check every byte of the cache: read or not."""
        order = np.random.default_rng(count).permutation
        source, destination = (order(self._blocks)[:count].tolist() for _ in range(2))
        self.cache.copy_(expected := seeded_cache(self._seed, self._blocks))
        receipt = self.engine.read(self.peer, source, destination)
        expected[:, destination] = seeded_cache(peer_seed, self._blocks)[:, source]
        assert torch.equal(self.cache, expected), "the cache does not hold the right bytes"
        return receipt

    def stays_untouched(self, seconds):
        self.cache.zero_()
        time.sleep(seconds)
        return not self.cache.any()

    def cpu_seconds_while_idle(self, seconds):
        before = time.process_time()
        time.sleep(seconds)
        return time.process_time() - before

    def status(self):
        return self.engine.status()

    def rails(self):
        return self.status()["peers"][0]["rails"]

    def pyverbs_directory(self):
        return os.path.dirname(os.path.realpath(verbs.load().qp.__file__))

    def shut(self):
        """Close the engine, and return the regions that outlive it."""
        self.engine.close()
        return live_regions()
