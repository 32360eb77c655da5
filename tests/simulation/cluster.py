"""A router, its clients and their mischief, and one whole run."""

import base64
import logging
from collections import deque
from functools import partial

from kvrail.connector.requests import TICKET_KEY, digest
from kvrail.core.address import Address
from kvrail.core.log import logger
from tests.simulation.decoder import Decoder
from tests.simulation.prefiller import Prefiller
from tests.simulation.world import BLOCK, Request, Violation, World, require

REQUESTS_PER_RUN = 100

_ARRIVALS_PER_SECOND = 4
_SECONDS_TO_SETTLE = 300


def simulate(seed):
    """What happened, counted. Raises `Violation` if a promise was broken."""
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        return _Cluster(World(seed)).run()
    except Exception as error:
        what = f"it is not true that {error}" if isinstance(error, Violation) else repr(error)
        raise Violation(
            f"seed {seed}: {what} (python -m tests.simulation --seed {seed})"
        ) from error
    finally:
        logger.setLevel(level)


class _Cluster:
    def __init__(self, world):
        self._world, self._random = world, world.random
        for port in range(1, world.random.randint(2, 3) + 1):
            Prefiller(world, Address("prefill", port))
        self._decoders = [Decoder(world) for _ in range(world.random.randint(2, 3))]
        self._cached_replies = {}
        self._history = deque(maxlen=4)
        self._tickets = deque(maxlen=4)
        self._open = {}

    def run(self):
        world, at = self._world, 0.0
        for number in range(REQUESTS_PER_RUN):
            at += self._random.expovariate(_ARRIVALS_PER_SECOND)
            world.after(at, None, self._arrive, number)
        world.run(until=at + _SECONDS_TO_SETTLE)
        require(not any(decoder.alive for decoder in self._open.values()), "every request ends")
        for engine in (*world.prefillers.values(), *self._decoders):
            engine.require_nothing_held()
            expired = engine.tally.snapshot()["counters"].get("expired_leases", 0)
            require(world.weather.trouble or not expired, "without faults no lease expires")
            world.counts["expired leases"] += expired
        return world.counts

    def _arrive(self, number):
        world = self._world
        world.counts["requests"] += 1
        self._harm_an_engine()
        header, prompt = f"r{number}", (number, *range(self._random.randint(2, 5 * BLOCK)))
        address = self._random.choice(list(world.prefillers))
        if self._history and world.befalls("reused request id", 0.1):
            address, header, earlier = self._random.choice(self._history)
            prompt = self._random.choice([prompt, earlier])
        self._history.append((address, header, prompt))
        self._route(address, header, prompt)

    def _route(self, address, header, prompt):
        world = self._world
        siblings = self._random.choice([1, 1, 1, 1, 1, 2, 3]) if world.weather.trouble else 1
        decode = partial(self._send_decode_leg, address, header, prompt, siblings)
        cached = self._cached_replies.get(address)
        # Some routers pass the whole reply on, one leg after the other, whatever it offers.
        if at_once := cached and self._random.random() < 0.8:
            params = {"do_remote_prefill": True, "remote_engine_id": cached}
            decode({**params, "remote_request_id": header})
        replies = []

        def on_reply(params):
            replies.append(params)
            if params and world.weather.settings.overlap:
                self._cached_replies.setdefault(address, params["remote_engine_id"])
            if len(replies) == siblings and all(replies) and not at_once:
                decode(self._meddle_with(self._random.choice(replies), prompt))

        if not world.befalls("prefill leg missing", 0.01):
            legs = self._requests(header, prompt, siblings, {"do_remote_decode": True})
            self._deliver(world.prefillers[address], legs, on_reply)

    def _send_decode_leg(self, address, header, prompt, siblings, params):
        world = self._world
        if world.befalls("decode leg missing", 0.01):
            return

        def on_end(request, outcome):
            del self._open[request]
            world.counts[outcome] += 1
            require(
                world.weather.trouble or outcome == "loaded", "without faults all requests load"
            )
            if self._random.random() < 0.05:
                world.counts["retries"] += 1
                world.after(0.5, None, self._route, address, header, prompt)

        for _ in range(1 + world.befalls("replayed leg", 0.05)):
            decoder = self._random.choice(self._decoders)
            legs = self._requests(header, prompt, siblings, params)
            legs[0].abort_immediately = world.befalls("rejection", 0.02)
            self._open.update(dict.fromkeys(legs, decoder))
            self._deliver(decoder, legs, on_end, named=True)

    def _requests(self, header, prompt, siblings, params):
        name = f"cmpl-{header}-0-{self._random.getrandbits(32):08x}"
        names = [f"{n}_{name}" for n in range(siblings)] if siblings > 1 else [name]
        return [Request(name, prompt, params, None) for name in names]

    def _deliver(self, engine, legs, on_end, *, named=False):
        world = self._world
        delay = self._random.uniform(0, 6 if world.befalls("late leg", 0.05) else 0.05)
        for request in legs:
            request.on_end = partial(on_end, request) if named else on_end
            delay += self._random.uniform(0, 0.01)
            world.after(delay, engine, engine.add, request)
            if world.befalls("abort", 0.04):
                patience = self._random.expovariate(self._random.choice([0.5, 20]))
                world.after(delay + patience, engine, engine.abort, request)

    def _meddle_with(self, params, prompt):
        self._tickets.append((params[TICKET_KEY], prompt))
        text, its_prompt = self._random.choice(self._tickets)
        if self._world.befalls("swapped ticket", 0.03):
            return {**params, TICKET_KEY: text}
        if self._world.befalls("altered ticket", 0.03):
            theirs, ours = (digest(Request("", each, {}, None)) for each in (its_prompt, prompt))
            raw = base64.urlsafe_b64decode(text[5:] + "==").replace(theirs, ours)
            forged = text[:5] + base64.urlsafe_b64encode(raw).decode().rstrip("=")
            return {**params, TICKET_KEY: forged}
        return params

    def _harm_an_engine(self):
        world, choose = self._world, self._random
        prefiller = choose.choice(list(world.prefillers.values()))
        decoder = choose.choice(self._decoders)
        process = choose.choice([prefiller, decoder, choose.choice(decoder.ranks)])
        if world.befalls("pause", 0.03):
            process.paused_until = max(process.paused_until, world.now + choose.uniform(0, 8))
        if world.befalls("partition", 0.03):
            process.cut_off_until = world.now + choose.uniform(0, 8)
        if world.befalls("prefiller restart", 0.01):
            prefiller.alive = False
            Prefiller(world, prefiller.address)
        if world.befalls("decoder restart", 0.01):
            for process in (decoder, *decoder.ranks):
                process.alive = False
            self._decoders[self._decoders.index(decoder)] = Decoder(world)
