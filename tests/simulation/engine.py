"""An engine: the production connector, under the model of vLLM's scheduler."""

import math
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

from kvrail.connector.profile import Profile
from kvrail.connector.scheduler import SchedulerHalf
from kvrail.connector.step import Reports
from kvrail.connector.weights import Measurement
from kvrail.core.errors import KVRailError
from kvrail.handshake.board import TABLE_BYTES, Board
from kvrail.handshake.claims import ClaimTable
from kvrail.handshake.issuer import Issuer
from kvrail.handshake.keeper import UNHURRIED_SECONDS
from kvrail.handshake.messages import Endpoint, Progress
from kvrail.handshake.server import Caller
from tests.simulation.rank import Rank
from tests.simulation.reads import FIRST
from tests.simulation.scheduler import Scheduler
from tests.simulation.world import BLOCK, SECRET, Alarm, require


class Engine(Scheduler):
    seconds_left, has_slot = math.inf, True

    def __init__(self, world, address):
        super().__init__(world)
        world.engines[address], self.address = self, address
        weather, settings = world.weather, world.weather.settings
        self.issuer = Issuer(settings, self.clock)
        self.issuer.incarnation, self.issuer.nudge = world.random.randbytes(8), self._nudge
        world.lives[self.issuer.incarnation] = self
        self.boards = {}
        self.replace_memory()
        self._claims = ClaimTable(settings.max_lease_seconds, partial(world.random.randbytes, 8))
        control = SimpleNamespace(
            issuer=self.issuer,
            claims=SimpleNamespace(changing=self._changing_claims),
            secret=SECRET,
            address=address,
            own_address=address,
            look_after_pins=lambda: None,
        )
        profile = Profile(
            groups=weather.groups,
            recomputes=weather.recomputes,
            workers=weather.ranks,
            mark_stride=BLOCK,
        )
        self._half = SchedulerHalf(settings, profile, control, self, self.clock)
        self.counters, self._failing = self._half.counters, []
        self.ranks = [Rank(self) for _ in range(weather.ranks)]
        self._pinned, self._reports, self._waiting_callers = {}, {}, {}
        self._keeper = Alarm(self, self._keep_claims)
        self._nudged, self._latest = {}, {}

    def add(self, request):
        world, choose = self.world, self.world.random
        decodes = "do_remote_prefill" in request.kv_transfer_params
        self._half.admit(request)
        if request.abort_immediately:
            self.abort(request)
            return
        # With room for all, this stands for the queue of a busy engine.
        queued = choose.uniform(0, 6) if world.weather.roomy and choose.random() < 0.1 else 0
        if decodes and world.befalls("stuck queue", 0.02):
            queued = choose.uniform(14, 22)
        world.after(queued, self, self.enqueue, request)

    def abort(self, request):
        self.finish(request, "aborted")
        for rank in self.ranks:
            self.world.after(0.001, rank, rank.cancel, request.request_id)

    def pause(self, paused):
        self.paused = paused
        self._half.pause(paused)
        self.wake()

    def is_drained(self):
        return not (self.in_flight or self._pinned or self._half.decode.loading)

    def clear_cache(self):
        self._half.decode.discard_loaded("cache_reset")
        self.forget_prefixes()
        for request in reversed(list(self.running)):
            self.preempt(request)
        require(self.world.weather.trouble or not self.pool.pages, "a pause can clear the cache")

    def replace_memory(self):
        if board := self.issuer._table.board:
            board.clear()
        self.issuer.lend_from([Endpoint(self.address, self.world.random.randbytes(8))])
        # So small that notices are sometimes pushed off it.
        memory = self.boards[self.issuer.incarnation] = bytearray(TABLE_BYTES + 300)
        self.issuer._table.board = Board(memory)
        self.wake()

    def update_weights(self, weights):
        self.weights = weights
        self._half.identity.note_call()
        self.wake()

    def require_nothing_held(self):
        require(not (self.parked or self.copying), "each rank reports a request exactly once")
        decode, prefill = self._half.decode, self._half.prefill
        require(not (self._claims.claims or decode.legs or decode.loading), "no claim is left")
        held = self.pool.pages, prefill.pinned_blocks, self.issuer.status(), prefill._hand_offs
        require(not (any(held) or prefill._followed), "nothing stays pinned")

    # The connector's hooks.

    def match(self, request, cached):
        return self._half.match(request, cached)

    def loads_in_step(self, request):
        return self._half.decode.loads_in_step(request.request_id)

    def allocated(self, request, count):
        request.loads = range(request.cached, request.cached + count)
        if count and self.world.befalls("answer during a step", 0.1):
            # The thread that keeps the claims runs while vLLM schedules.
            self._hear_latest()
        self._half.allocated(request.request_id, self.pool.blocks[request.request_id], count)

    def build_step(self, scheduled):
        work = self._half.step(scheduled, self.pool.blocks.__getitem__)
        for rank in self.ranks if work.loads else ():
            self.world.after(0.001, rank, rank.start, work.loads)
        for name in work.frees:
            require(self._pinned.pop(name, None), "each pinned request is freed exactly once")
            self.pool.free(name)
            self.wake(0.001)
        while self._failing:
            self.finish(self._failing.pop(), "failed")
        oldest = next(iter(self._pinned.values()), self.clock())
        limit = self.world.weather.settings.max_lease_seconds
        require(self.clock() - oldest < limit + 1e-3, "no lease outlives its maximum age")
        self._await_lease_end()
        return work

    def stepped(self, requests):
        names, reports = [request.request_id for request in requests], Reports()
        copying = [self.copying.pop(name) for name in names if name in self.copying]
        for request in copying:
            for each in self._reports.pop(request.request_id, {}).values():
                reports.aggregate(each)
        self._half.stepped(names, reports)
        for request in copying:
            accepted = bool(request.on_end) and not request.undone_runs
            self.world.counts["loads in a step"] += accepted
            self.give_back(request, accepted=accepted)

    def request_finished(self, request, succeeded):
        name = request.request_id
        blocks = self.pool.blocks.get(name) or self.pool.nothing()
        pinned, params = self._half.finish(name, blocks, succeeded=succeeded)
        if pinned:
            self._pinned[name] = self.clock()
        return pinned, params

    # What the connector asks of its engine, beside `running` and `requeue`.

    @property
    def queued(self):
        return (*self.parked.values(), *self.loaded.values(), *self.waiting)

    @property
    def pool_blocks(self):
        return self.pool.size

    @property
    def free_blocks(self):
        return self.pool.size - len(self.pool.pages)

    def blocks_of(self, request):
        return len(self.pool.held_by(request.request_id))

    def blocks_to_come(self, request):
        return self.pool.need(request, request.num_prompt_tokens)

    def measure(self, *, files):
        return [Measurement({"model": [("all of it", bytes([self.weights]))]})]

    def forget_prefixes(self):
        self.pool.evict(*self.pool.cached)

    def cached_blocks(self, request):
        """Its output tokens are not known here, so only its prompt's."""
        return [self.pool.cache(request.request_id)[0][: len(request.prompt) // BLOCK]]

    def keep_uncached(self, *_, **__):
        """No request here finds another's blocks."""

    cache = keep_uncached

    def fail(self, request):
        self._failing.append(request)

    # Its ranks.

    def loading(self, name):
        return self.parked.get(name) or self.copying.get(name)

    def has_run(self, step):
        names = (load.request_id for load in step.work.loads if load.in_step)
        return all(len(self._reports.get(name, ())) == len(self.ranks) for name in names)

    def tell_progress(self, work, *, last):
        count = len(self.ranks)
        for number, rank in enumerate(self.ranks if work.stages else ()):
            progress = Progress(work.number, number, [FIRST], last, count, count)
            self.world.send(rank, self, self.serve, rank, progress, None, None)

    def hear_report(self, rank, outcome):
        name = outcome.request_id
        request, reports = self.loading(name), self._reports.setdefault(name, {})
        require(request and rank not in reports, "each rank reports a request exactly once")
        reports[rank] = Reports.of([outcome])
        if name in self.copying:
            return
        self._half.stepped((), reports[rank])
        finished = {name} if len(reports) == len(self.ranks) else set()
        if finished:
            failed = any(each.take(name).failed for each in self._reports.pop(name).values())
            if failed and not self.world.weather.recomputes:
                self.finish(request, "failed")
        self._half.reported(finished)
        if finished and request.on_end:
            self.loaded[name] = self.parked.pop(name)
        elif finished:
            self.give_back(self.parked.pop(name), accepted=False)
            self.pool.free(name)
        self.wake()

    def give_back(self, request, *, accepted):
        request.was_loaded |= accepted
        for rank in self.ranks:
            rank.give_back(request.request_id, request.loads if accepted else None)

    # Its control thread.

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

    def _nudge(self):
        callers, self._waiting_callers = self._waiting_callers, {}
        for on_nudge, sender in callers.items():
            self.world.send(self, sender, on_nudge)

    def _await_lease_end(self):
        """Blocks are freed at the first moment that the lease allows, which is the worst."""
        if self._pinned and (checks := self.issuer._table._checks):
            self.wake(self.seconds_until(checks[0][0]))

    # The thread that keeps its claims.

    @contextmanager
    def _changing_claims(self, *, urgent=True):
        yield self._claims
        self._keeper.set(0 if urgent else UNHURRIED_SECONDS)

    def _hear_latest(self):
        for address, standings in self._latest.items():
            self._claims.hear(address, standings, self.clock())
        self._await_claims()

    def _await_claims(self):
        if (due := self._claims.next_due()) < math.inf:
            self._keeper.set(self.seconds_until(due))

    def _keep_claims(self):
        for address, message in self._claims.due(self.clock()):
            peer = self.world.engines[address]
            on_nudge = self._nudged.setdefault(address, partial(self._on_nudge, address))
            answers = partial(self._on_standings, address), on_nudge
            self.world.send(self, peer, peer.serve, self, message, *answers)
        self._await_claims()

    def _on_standings(self, address, standings):
        self._latest[address] = standings
        self._claims.hear(address, standings, self.clock())
        self._await_claims()
        if not self.in_flight:
            self.wake()

    def _on_nudge(self, address):
        self._claims.ask_again(address)
        self._keeper.set(0)
