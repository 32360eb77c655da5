"""How pool memory gets into and out of a TCP stream: directly on the host, staged on a GPU."""

from collections import deque

from ...core.memory import AddressMap, Int64s
from ..staging import Stage, Staging, chunks
from .base import Context
from .stream import Stream


class HostMover:
    pinned_bytes = 0

    def send(
        self, stream: Stream, addresses: Int64s, lengths: Int64s, pool: AddressMap, deadline: float
    ) -> None:
        stream.send_from(pool.resolve(addresses, lengths), lengths, deadline)

    def receive(
        self, stream: Stream, addresses: Int64s, lengths: Int64s, pool: AddressMap, deadline: float
    ) -> None:
        stream.receive_at(pool.resolve(addresses, lengths), lengths, deadline)

    def close(self) -> None:
        """Holds nothing."""


class CudaMover:
    """A stream uses two stages where it can, so that its kernel and its socket work at once."""

    def __init__(self, context: Context) -> None:
        # Under auto, the other half is for RDMA's tiny pieces.
        ours = context.settings.staging_bytes // (2 if context.settings.transport == "auto" else 1)
        # Two budgets, or two engines that read from each other could each hold all of theirs.
        budget = ours // max(context.serves + context.reads, 1)
        self._sending = Staging(context.device, budget)
        self._receiving = Staging(context.device, budget)
        ready = 2 * context.settings.tcp_streams
        self._sending.prepare(ready * context.serves)
        self._receiving.prepare(ready * context.reads)

    @property
    def pinned_bytes(self) -> int:
        return self._sending.pinned_bytes + self._receiving.pinned_bytes

    def send(
        self, stream: Stream, addresses: Int64s, lengths: Int64s, pool: AddressMap, deadline: float
    ) -> None:
        filling: deque[tuple[Stage, int]] = deque()

        def send_oldest() -> Stage:
            stage, size = filling[0]
            stage.wait()
            stream.send(stage.buffer[:size], deadline)
            return filling.popleft()[0]

        try:
            for chunk in chunks(addresses, lengths, pool):
                if not filling:
                    stage = self._sending.take(deadline)
                else:
                    stage = (len(filling) == 1 and self._sending.take_spare()) or send_oldest()
                filling.append((stage, chunk.size))
                stage.start_gather(chunk)
            while filling:
                self._sending.give_back(send_oldest())
        finally:
            for stage, _ in filling:
                self._sending.give_back(stage)

    def receive(
        self, stream: Stream, addresses: Int64s, lengths: Int64s, pool: AddressMap, deadline: float
    ) -> None:
        held: deque[Stage] = deque()

        def give_all_back() -> None:
            while held:
                held[0].wait()
                self._receiving.give_back(held.popleft())

        try:
            for chunk in chunks(addresses, lengths, pool):
                # A stream that waits for its sender holds no stage. If it did, both sides could
                # spend their budgets on different streams, and each wait for the other.
                if not stream.has_input():
                    give_all_back()
                    stream.wait_for_input(deadline)
                if not held:
                    held.append(self._receiving.take(deadline))
                elif len(held) == 1 and (spare := self._receiving.take_spare()):
                    held.appendleft(spare)
                stage = held[0]
                stage.wait()
                stream.receive_into(stage.buffer[: chunk.size], deadline)
                stage.start_scatter(chunk)
                held.rotate()
            give_all_back()
        finally:
            for stage in held:
                self._receiving.give_back(stage)

    def close(self) -> None:
        self._sending.close()
        self._receiving.close()
