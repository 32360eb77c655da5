"""A prefill engine: the production prefill side, under a small model of vLLM's scheduler."""

from collections import deque
from dataclasses import dataclass

from kvrail.connector.prefill import PrefillSide
from kvrail.connector.profile import Profile
from kvrail.core.errors import KVRailError
from kvrail.core.tally import Tally
from kvrail.handshake.board import TABLE_BYTES, Board
from kvrail.handshake.issuer import Issuer
from kvrail.handshake.server import Caller
from tests.simulation.world import BLOCK, SECRET, Alarm, Process, require

_STEP_SECONDS = 0.02


@dataclass(eq=False)
class Page:
    """One use of a block. A block that is freed has none, as it may hold anything at once."""

    prompt: tuple[int, ...]
    position: int | None
    """Its first token's, or None for a recurrent state."""
    computed: int = 0


class Prefiller(Process):
    def __init__(self, world, address):
        super().__init__(world)
        world.prefillers[address] = self
        self.address, self.pages = address, {}
        settings = world.weather.settings
        self.issuer = Issuer(settings, self.clock)
        self.issuer.incarnation, self.issuer.nudge = world.random.randbytes(8), self._nudge
        # So small that notices are sometimes pushed off it.
        self.board = bytearray(TABLE_BYTES + 300)
        self.issuer._table.board = Board(self.board)
        self.tally = Tally()
        profile = Profile(groups=world.weather.groups)
        self._side = PrefillSide(settings, profile, SECRET, self.issuer, address, self.tally)
        self._chunk = world.random.choice([3, BLOCK, 2 * BLOCK])
        self._free, self._blocks, self._running, self._pinned = [], {}, {}, {}
        self._in_flight, self._waiting_callers = deque(), {}
        self._stepper = Alarm(self, self._step)

    def add(self, request):
        self._side.admit(request)
        queued = self.world.random.uniform(0, 6) if self.world.random.random() < 0.05 else 0
        self.world.after(queued, self, self._run, request)

    def abort(self, request):
        self._finish(request, succeeded=False)

    def serve(self, sender, question, on_answer, on_nudge):
        caller = Caller()
        try:
            answer = self.issuer.handlers[type(question)](question, caller)
        except KVRailError as error:
            answer = error
        if caller.waiting:
            self._waiting_callers[on_nudge] = sender
        if answer:
            self.world.send(self, sender, on_answer, answer)
        self._await_lease_end()

    def require_nothing_held(self):
        held = self.pages, self._side.pinned_blocks, self.issuer.status(), self._side._hand_offs
        require(not any(held), "nothing stays pinned")

    def _nudge(self):
        callers, self._waiting_callers = self._waiting_callers, {}
        for on_nudge, sender in callers.items():
            self.world.send(self, sender, on_nudge)

    def _run(self, request):
        if request.on_end:
            self._running[request.request_id] = request
            self._stepper.set(0)

    def _step(self):
        """As with async scheduling, a step is planned while the one before it still runs."""
        if len(self._in_flight) == 2 or (self._in_flight and self.world.random.random() < 0.5):
            self._take_output(self._in_flight.popleft())
        scheduled = {}
        for name, request in self._running.items():
            if not self._disturb(request) and (count := self._allocate(request)):
                scheduled[name] = count
        self._side.step(scheduled, self._blocks.__getitem__)
        if scheduled:
            self._in_flight.append([self._launch(name, scheduled[name]) for name in scheduled])
        for name in self._side.take_frees():
            require(self._pinned.pop(name, None), "each pinned request is freed exactly once")
            self._free_blocks(name)
        oldest = next(iter(self._pinned.values()), self.clock())
        limit = self.world.weather.settings.max_lease_seconds
        require(self.clock() - oldest < limit + 1e-3, "no lease outlives its maximum age")
        if self._running or self._in_flight:
            self._stepper.set(_STEP_SECONDS)
        self._await_lease_end()

    def _await_lease_end(self):
        """Blocks are freed at the first moment that the lease allows, which is the worst."""
        if self._pinned and (checks := self.issuer._table._checks):
            self._stepper.set(self.seconds_until(checks[0][0]))

    def _disturb(self, request):
        """True if the request was preempted."""
        if not (blocks := self._blocks.get(request.request_id)):
            return False
        if self.world.befalls("preemption", 0.05):
            self._free_blocks(request.request_id)
            request.num_computed_tokens = 0
            request.num_preemptions += 1
            return True
        if not request.num_in_flight_tokens and self.world.befalls("block moved", 0.03):
            old = blocks[0][-1]
            blocks[0][-1] = self._take_block(self.pages[old])
            del self.pages[old]
            self._free.append(old)
        return False

    def _allocate(self, request):
        count = min(self._chunk, request.num_prompt_tokens - request.num_computed_tokens)
        if request.request_id not in self._blocks:
            self._blocks[request.request_id] = [[] for _ in self.world.weather.groups]
        tokens, *states = self._blocks[request.request_id]
        while len(tokens) * BLOCK < request.num_computed_tokens + count:
            tokens.append(self._take_block(Page(request.prompt, len(tokens) * BLOCK)))
            for state in states:
                # The state moves along, and leaves null blocks behind.
                running = state.pop() if state else self._take_block(Page(request.prompt, None))
                state[:] = [*[0] * (len(tokens) - 1), running]
        return count

    def _launch(self, name, count):
        request = self._running[name]
        request.num_computed_tokens += count
        request.num_in_flight_tokens += count
        pages = [self.pages[block] for ids in self._blocks[name] for block in ids if block]
        return request, count, request.num_computed_tokens, request.num_preemptions, pages

    def _take_output(self, step):
        for request, count, computed, preemptions, pages in step:
            request.num_in_flight_tokens -= count
            for page in pages:
                page.computed = computed
            if computed == request.num_prompt_tokens and (
                preemptions == request.num_preemptions or self.world.befalls("stale output", 0.5)
            ):
                self._finish(request, succeeded=True)

    def _finish(self, request, *, succeeded):
        name, on_end, request.on_end = request.request_id, request.on_end, None
        if not on_end:
            return
        self._running.pop(name, None)
        blocks = self._blocks.get(name) or [[] for _ in self.world.weather.groups]
        pinned, params = self._side.finish(name, blocks, succeeded=succeeded)
        if pinned:
            self._pinned[name] = self.clock()
            self._await_lease_end()
        else:
            self._free_blocks(name)
        on_end(params)

    def _take_block(self, page):
        block = self._free.pop() if self._free else len(self.pages) + 1
        self.pages[block] = page
        return block

    def _free_blocks(self, name):
        """In an order that often gives a preempted request the very same blocks again."""
        blocks = [block for ids in self._blocks.pop(name, ()) for block in ids if block]
        for block in reversed(blocks):
            del self.pages[block]
            self._free.append(block)
