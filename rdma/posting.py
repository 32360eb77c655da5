"""Turning arrays into work requests, which are made once and used again."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..core.memory import Int64s
from . import verbs

# numpy gives up the GIL for arrays of over 500 elements, and a busy engine thread then keeps it
# for 5 ms.
CHAIN_LENGTH = 500


class Reads(NamedTuple):
    """At most CHAIN_LENGTH of them, in the two NICs' own addresses and keys."""

    remote_address: Int64s
    remote_key: Int64s
    local_address: Int64s
    local_key: Int64s
    length: Int64s


class Chain:
    """Linked work requests, of which only the last is signalled.

    ibv_post_send copies what it is given, so a chain is free again as soon as it is posted. A
    short batch uses the tail, and nothing is ever relinked.
    """

    def __init__(self) -> None:
        api = verbs.load()
        read = api.enums.ibv_wr_opcode.IBV_WR_RDMA_READ
        self._entries = [api.wr.SGE(0, 0, 0) for _ in range(CHAIN_LENGTH)]
        self._requests = []
        for entry in self._entries:
            request = api.wr.SendWR(opcode=read, num_sge=1, sg=[entry], send_flags=0)
            request.sg_list = entry  # The constructor only copied it.
            if self._requests:
                self._requests[-1].next_wr = request
            self._requests.append(request)
        self._requests[-1].send_flags = api.enums.ibv_send_flags.IBV_SEND_SIGNALED
        self._last: dict[str, bytes] = {}
        self._remote_keys: list[int] = []
        # From pyverbs 65 on, a request and its entry would both free the entry. So no chain is
        # ever collected, not even at exit; there is one for each thread that posts at one time.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def fill(self, reads: Reads) -> Any:
        """Return the first request, for `post_send`."""
        first = CHAIN_LENGTH - len(reads.length)
        entries, requests = self._entries[first:], self._requests[first:]
        # Lengths and keys seldom differ from the last batch's.
        for field, values in (("length", reads.length), ("lkey", reads.local_key)):
            if self._differs(field, values):
                for entry, value in zip(entries, values.tolist(), strict=True):
                    setattr(entry, field, value)
        if self._differs("rkey", reads.remote_key):
            self._remote_keys = reads.remote_key.tolist()
        addresses = reads.local_address.tolist(), reads.remote_address.tolist()
        for entry, request, key, local, remote in zip(
            entries, requests, self._remote_keys, *addresses, strict=True
        ):
            entry.addr = local
            request.set_wr_rdma(key, remote)
        return requests[0]

    def forget(self) -> None:
        self._last.clear()

    def _differs(self, field: str, values: Int64s) -> bool:
        before, self._last[field] = self._last.get(field), values.tobytes()
        return before != self._last[field]


_idle: list[Chain] = []


@contextmanager
def borrowed_chain() -> Iterator[Chain]:
    try:
        chain = _idle.pop()
    except IndexError:
        chain = Chain()
    try:
        yield chain
    except BaseException:
        chain.forget()  # It may have been interrupted half filled.
        raise
    finally:
        _idle.append(chain)
