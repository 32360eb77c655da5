"""What the tests run on each node: an engine with a paged cache whose bytes follow from a seed."""

import importlib
import logging
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch

from kvrail.core.errors import KVRailError
from kvrail.rdma import verbs
from kvrail.rdma.nic import Nic
from kvrail.rdma.registry import live_regions
from kvrail.transfer.engine import TransferEngine
from kvrail.transfer.transports.rdma_link import RdmaLink

LAYERS, HEADS, TOKENS, CONTENT = 2, 4, 16, 128
BLOCK_BYTES = LAYERS * HEADS * TOKENS * CONTENT * 2

# Emulated guests on a loaded machine are slow, and no test is about these two.
PATIENT = {"connect_timeout_seconds": 30, "read_timeout_seconds": 240}
# Many tests wait for a NIC to give up.
HASTY = {"rdma_retry_seconds": 2}


def seeded_cache(seed, blocks):
    """[layer, block, head, token, content]"""
    shape = LAYERS, blocks, HEADS, TOKENS, CONTENT
    words = np.random.SFC64(seed).random_raw(blocks * BLOCK_BYTES // 8)
    return torch.from_numpy(words.view(np.int16)).view(shape).clone()


def set_links(node, state, rails):
    node.shell("; ".join(f"ip link set {rail.interface} {state}" for rail in rails))


def use_pyverbs(directory):
    for name in [name for name in sys.modules if name.partition(".")[0] == "pyverbs"]:
        del sys.modules[name]
    verbs.load.cache_clear()
    sys.path.insert(0, directory)


def use_release(packages):
    global TransferEngine
    for name in [name for name in sys.modules if name.partition(".")[0] == "kvrail"]:
        del sys.modules[name]
    sys.path.insert(0, packages)
    TransferEngine = importlib.import_module("kvrail.transfer.engine").TransferEngine
    HASTY.clear()


def pretend_limits(**limits):
    """Soft-RoCE's own limits are out of reach, so NICs report these."""
    open_nic = Nic.__init__

    def open_with_limits(nic, ports):
        open_nic(nic, ports)
        nic.limits = nic.limits._replace(**limits)

    Nic.__init__ = open_with_limits


class Side(logging.Handler):
    def __init__(
        self,
        host,
        seed,
        *,
        blocks=128,
        token_major=False,
        prepare=None,
        **settings,
    ):
        """`prepare` changes the process before the engine starts."""
        super().__init__(logging.INFO)
        self._log = []
        logging.getLogger("vllm.kvrail").addHandler(self)
        logging.getLogger("vllm.kvrail").setLevel(logging.INFO)
        if prepare:
            prepare()
        self._seed, self._blocks = seed, blocks
        self.cache = seeded_cache(seed, blocks)
        if token_major:
            self.cache = self.cache.transpose(2, 3).contiguous().transpose(2, 3)
        self.settings = {"transport": "rdma", "bind_host": host, **PATIENT, **HASTY, **settings}
        self.open()

    def open(self):
        self.engine = TransferEngine(self.settings, allow_pageable=True)
        try:
            self.register()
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

    def connect_others(self, *addresses):
        self._others = [self.engine.connect(address) for address in addresses]

    def begin_reads_of_others(self):
        """Leaves a read of the whole cache under way with each."""
        loader, blocks = self.engine._agent.loader, range(self._blocks)
        for peer in self._others:
            ThreadPoolExecutor().submit(self.engine.read, peer, blocks, blocks)
            while not loader.peer(peer._endpoint).ranks[0].link.reads:
                time.sleep(0.01)

    def reconnect(self, address):
        self.peer.close()
        self.connect(address)

    def read(self, count=None, *, peer_seed=1):
        """Read scattered blocks, and check every byte of the cache: read or not."""
        order = np.random.default_rng(count).permutation
        source, destination = (order(self._blocks)[:count].tolist() for _ in range(2))
        self.cache.copy_(expected := seeded_cache(self._seed, self._blocks))
        receipt = self.engine.read(self.peer, source, destination)
        expected[:, destination] = seeded_cache(peer_seed, self._blocks)[:, source]
        assert torch.equal(self.cache, expected), "the cache does not hold the right bytes"
        return receipt

    def begin_read(self, count=None):
        """Start a read, and hold it at its link's door, so that it meets a fault unprepared."""
        held, self._resume = threading.Event(), threading.Event()
        submit = RdmaLink.submit

        def hold_and_submit(*arguments):
            del RdmaLink.submit
            held.set()
            self._resume.wait()
            return submit(*arguments)

        RdmaLink.submit = hold_and_submit
        self._reading = ThreadPoolExecutor().submit(self.read, count)
        assert held.wait(120)

    def release_read(self):
        self._resume.set()

    def finish_read(self):
        self.release_read()
        return self._reading.result()

    def count_work_requests(self, count):
        before = self._completed_requests()
        self.read(count)
        return self._completed_requests() - before

    def _completed_requests(self):
        counters = self.status()["counters"]
        return sum(value for name, value in counters.items() if name.startswith("rail_pieces/"))

    def register(self):
        self.engine.register({f"layer{n}": layer for n, layer in enumerate(self.cache)})

    def unregister(self):
        self.engine._agent.unregister()
        return live_regions()

    def call(self, function, *arguments):
        return function(self, *arguments)

    def tries_to_read(self, count):
        with suppress(KVRailError):
            return self.read(count)

    def open_descriptors(self):
        return len(os.listdir("/proc/self/fd"))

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

    def engine_file(self):
        return self.engine.read.__code__.co_filename

    def pyverbs_directory(self):
        return os.path.dirname(os.path.realpath(verbs.load().qp.__file__))

    def shut(self):
        """Close the engine, and return the regions that outlive it."""
        self.engine.close()
        return live_regions()
