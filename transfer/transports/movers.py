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
        # Two budgets, or two engines that read from each other could each hold all of theirs.
        budget = context.settings.staging_bytes // max(context.serves + context.reads, 1)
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
            stream.send(stage.buffer[:size].data, deadline)
            return filling.popleft()[0]

        try:
            for chunk in chunks(addresses, lengths):
                if not filling:
                    stage = self._sending.take(deadline)
                else:
                    stage = (len(filling) == 1 and self._sending.take_spare()) or send_oldest()
                filling.append((stage, chunk.total_bytes))
                stage.start_gather(chunk, pool)
            while filling:
                self._sending.give_back(send_oldest())
        finally:
            for stage, _ in filling:
                self._sending.give_back(stage)

    def receive(
        self, stream: Stream, addresses: Int64s, lengths: Int64s, pool: AddressMap, deadline: float
    ) -> None:
        held = deque([self._receiving.take(deadline)])
        try:
            for number, chunk in enumerate(chunks(addresses, lengths)):
                if number == 1 and (spare := self._receiving.take_spare()):
                    held.appendleft(spare)
                stage = held[0]
                stage.wait()
                stream.receive_into(stage.buffer[: chunk.total_bytes].data, deadline)
                stage.start_scatter(chunk, pool)
                held.rotate()
            for stage in held:
                stage.wait()
        finally:
            for stage in held:
                self._receiving.give_back(stage)

    def close(self) -> None:
        self._sending.close()
        self._receiving.close()
