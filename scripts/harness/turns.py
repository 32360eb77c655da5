"""The time to the first token of each turn of a conversation, with and without reuse.

Each first token is timed on quiet engines. The answers, which take far longer, are then generated
all at once.
"""

import json
import os
import statistics
import time
from pathlib import Path

from .lineup import ON_CPU, Lineup, Pair, new_prompt, show, threads
from .servers import Process, Proxy, hosts_and_ports, running

_TURNS, _MESSAGE = 8, 24
_ANSWER = 104 if ON_CPU else 1024
_ROUNDS = 3


class _Conversation:
    def __init__(self, name: str, pair: Pair, front: Process) -> None:
        self.name, self.pair, self._front = name, pair, front
        self._history: list[int] = []
        self._id = os.urandom(8).hex()
        self.seconds: list[float] = []
        self.reused = 0.0

    def ask(self) -> None:
        self._history += new_prompt(_MESSAGE)
        before = self._loaded()
        self.seconds.append(self._complete(1)[0])
        self.reused += self._loaded() - before

    def answer(self, length: int) -> None:
        # Or the proxy would offer the KV of the timed request.
        self._id = os.urandom(8).hex()
        self._history += self._complete(length)[1]

    def _loaded(self) -> float:
        source = "external_kv_transfer"
        return self.pair.prefill.metric("prompt_tokens_by_source_total", source=source)

    def _complete(self, length: int) -> tuple[float, list[int]]:
        body = {"model": "model", "prompt": self._history, "max_tokens": length, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "return_token_ids": True}
        if isinstance(self._front, Proxy):
            body["conversation_id"] = self._id
        began, arrivals, tokens = time.perf_counter(), [], []
        with self._front.http.stream("POST", "/v1/completions", json=body) as reply:
            for line in reply.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    arrivals.append(time.perf_counter())
                    tokens += json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]
        return arrivals[0] - began, tokens


def run(folder: Path, proxy: Path | None) -> None:
    # These keep the conversations of several fronts.
    lineup = Lineup(folder, {"prefill": 3, "decode, auto": 2}, bidirectional=True)
    reusing, plain = lineup.kvrail("auto"), lineup.kvrail("auto", bidirectional=False)
    fronts: dict[str, tuple[Pair, Process]] = {
        name: (pair, lineup.router(name, pair))
        for name, pair in {"kvrail": reusing, "kvrail without reuse": plain}.items()
    }
    if proxy:
        nixl = lineup.nixl(bidirectional_kv_xfer=True)
        for name, pair in {"kvrail, proxy": reusing, "nixl, proxy": nixl}.items():
            fronts[name] = pair, Proxy(proxy, folder / name, *hosts_and_ports(*pair[:2]))
    warm_up, *rounds = (
        [_Conversation(name, *each) for name, each in fronts.items()] for _ in range(1 + _ROUNDS)
    )
    with running(*lineup.engines.values()), running(*(front for _, front in fronts.values())):
        _converse(lineup, warm_up, 2, min(_ANSWER, 256))
        _converse(lineup, [each for row in rounds for each in row], _TURNS, _ANSWER)
    for alike in zip(*rounds, strict=True):
        by_turn = zip(*(each.seconds for each in alike), strict=True)
        medians = [round(1e3 * statistics.median(turn), 1) for turn in by_turn]
        share = statistics.mean(each.reused for each in alike) / (_ANSWER * (_TURNS - 1))
        show(alike[0].name, {"first_token_ms": medians, "loaded of generated": round(share, 3)})


def _converse(lineup: Lineup, conversations: list[_Conversation], turns: int, answer: int) -> None:
    for turn in range(turns):
        if turn:
            list(threads.map(lambda each: each.answer(answer), conversations))
        for each in conversations:
            with lineup.turn_of(each.pair):
                each.ask()
