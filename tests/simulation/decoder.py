"""A decode engine: the production decode side, under a small model of vLLM's scheduler."""

import math
from dataclasses import dataclass, field
from functools import partial

from kvrail.connector.decode import DecodeSide
from kvrail.connector.profile import Profile
from kvrail.core.tally import Tally
from kvrail.handshake.claims import ClaimTable
from tests.simulation.rank import Rank
from tests.simulation.world import BLOCK, SECRET, Alarm, Process, Request, require


@dataclass
class _Parked:
    """A request whose blocks wait for its ranks' reports."""

    request: Request
    tokens: range
    reports: dict[Rank, bool] = field(default_factory=dict)


class Decoder(Process):
    def __init__(self, world):
        super().__init__(world)
        weather = world.weather
        self._claims = ClaimTable(
            weather.settings.max_lease_seconds, partial(world.random.randbytes, 8)
        )
        profile = Profile(groups=weather.groups, recomputes=weather.recomputes)
        self.tally = Tally()
        self._side = DecodeSide(profile, SECRET, self._claims, self.tally)
        self.ranks = [Rank(self) for _ in range(weather.ranks)]
        self._undecided, self.parked = {}, {}
        self._keeper = Alarm(self, self._keep_claims)
        self._nudged = {address: partial(self._on_nudge, address) for address in world.prefillers}

    def add(self, request):
        world = self.world
        self._side.admit(request)
        self._keeper.set(0)
        if request.abort_immediately:
            self.abort(request)
            return
        queued = world.random.uniform(0, 9) if world.random.random() < 0.1 else 0
        if world.befalls("stuck queue", 0.02):
            queued = world.random.uniform(14, 22)
        world.after(queued, self, self._schedule, request)

    def abort(self, request):
        if request.on_end:
            self._end(request, "aborted")
            for rank in self.ranks:
                self.world.after(0.001, rank, rank.cancel, request.request_id)

    def hear_report(self, rank, name, loaded):
        parked = self.parked.get(name)
        require(parked and rank not in parked.reports, "each rank reports a request exactly once")
        parked.reports[rank] = loaded
        if len(parked.reports) < len(self.ranks):
            return
        request, accepted = parked.request, all(parked.reports.values())
        for each in self.ranks:
            each.give_back(name, parked.tokens if accepted else None)
        del self.parked[name]
        self._side.reported([name])
        self._keeper.set(0)
        if request.on_end:
            self._end(request, "loaded" if accepted else "failed")

    def require_nothing_held(self):
        require(not self.parked, "each rank reports a request exactly once")
        side = self._side
        require(not (self._claims.claims or side._waiting or side._loading), "no claim is left")

    def _schedule(self, request):
        if not request.on_end:
            return
        name, choose = request.request_id, self.world.random
        most = (request.num_prompt_tokens - 2) // BLOCK
        cached = BLOCK * choose.randint(0, most) if choose.random() < 0.2 else 0
        count = self._side.match(request, cached)
        self._keeper.set(0)
        if count is None:
            self._undecided[name] = request
        elif not count:
            self._side.allocated(name, (), 0)
            self._end(request, "computed locally")
        else:
            # vLLM puts a load off while an earlier step may still write its blocks.
            tokens = range(cached, cached + count)
            self.world.after(choose.choice([0, 0.02]), self, self._start_load, request, tokens)

    def _start_load(self, request, tokens):
        if not request.on_end:
            return
        name, ids = request.request_id, range(1, -(-tokens.stop // BLOCK) + 1)
        self.parked[name] = _Parked(request, tokens)
        self._side.allocated(name, [ids] * len(self.world.weather.groups), len(tokens))
        loads, refusals = self._side.take_work()
        for rank in self.ranks:
            self.world.after(0.001, rank, rank.start, loads, refusals)

    def _end(self, request, outcome):
        on_end, request.on_end = request.on_end, None
        self._side.drop(request.request_id)
        self._keeper.set(0)
        on_end(outcome)

    def _keep_claims(self):
        for address, message in self._claims.due(self.clock()):
            prefiller = self.world.prefillers[address]
            answers = partial(self._on_standings, address), self._nudged[address]
            self.world.send(self, prefiller, prefiller.serve, self, message, *answers)
        self._schedule_undecided()
        if (due := self._claims.next_due()) < math.inf:
            self._keeper.set(self.seconds_until(due))

    def _on_standings(self, address, standings):
        self._claims.hear(address, standings, self.clock())
        self._schedule_undecided()

    def _on_nudge(self, address):
        self._claims.ask_again(address)
        self._keeper.set(0)

    def _schedule_undecided(self):
        for name, request in list(self._undecided.items()):
            if not (request.on_end and self._side._waiting[name].claim.waiting):
                self._schedule(self._undecided.pop(name))
