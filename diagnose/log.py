"""Collects the failures in one log, in one pass and bounded memory."""

import re

import msgspec

from . import capacity
from .causes import Progress
from .crashes import CrashReader
from .failures import Failure, from_chain, from_message
from .records import Record
from .signatures import SIGNATURES
from .slowness import SlownessReader
from .symptoms import Symptom
from .tracebacks import Chain, Tracebacks

_MAX_KINDS = 100

_WORDS = re.compile(r"[a-z]{3}\W+[A-Za-z]{2}")
_STARTED = re.compile(r"Application startup complete|The server is fired up")
_SERVED = re.compile(r'"POST /\S* HTTP/[\d.]+" [24]\d\d')
_INITIALISED = re.compile(
    r"Init COMPLETE|Backend \w+ was instantiated|Initialized NIXL agent|RDMA device: "
    r"|Out of bounds values : 0 OK|^Connection to .{1,100} succeeded|^\S{1,60} is (?:ready|up)$"
)
_BENCHMARK = re.compile(r"(?:BW|Latency) Test$|^# nThread \d| cfg#\d")
# Mooncake and NIXL log these as information.
_UNDERSTATED = re.compile(r"data transfer timeout|\(Endpoint timeout\)|Failed to get segment desc")
# SGLang's lines have no level.
_SGLANG_INFO = re.compile(
    r"(?:Prefill|Decode) batch|Load weight|Capture cuda graph|Memory pool end"
)
# An excerpt may lack the start and the requests. A prefill that runs has transferred nothing yet.
_STATISTICS = re.compile(
    r"Prefill batch|(?P<decoding>Decode batch|generation throughput: (?!0\.0 ))|Running: \d"
)
_DYING = re.compile(
    r"EngineCore (?:failed to start|encountered a fatal error|hit an exception)"
    r"|WorkerProc (?:failed|hit an exception)|(?:Scheduler|TpModelWorker\w*) hit an exception"
)

# vLLM says this once a minute, also while a healthy start compiles.
_WAITING = "No available shared memory broadcast block"

_PROGRESS_WORDS = (
    _WAITING,
    "KV cache memory",
    "startup complete",
    "number of descriptors",
    "NIXL agent",
    "Shutting down",
    "shutdown complete",
)

_Kind = tuple[object, ...]


class LogReader:
    """Keeps the first failure of each kind.

    A failure is `recent` until the server shows that it lived on, by starting or by serving a
    request. Only recent failures can explain a death.
    """

    def __init__(self, name: str | None) -> None:
        self.name = name
        self.recognised = False
        self.timed = False
        self.died = False
        self.cut_off = False
        self.one_node = False
        self.last_info = self.last_warning = 0
        self.last_sign_of_life = 0
        """The last routine line before the first death."""
        self.last_start = 0
        """Where the server, or a library in it, last said that it was up."""
        self.server_start = 0
        self.last_served = 0
        self.orderly_stop = range(0)
        """The lines between the server's notice that it stops, and the one that it has."""
        self.recent: dict[_Kind, Failure] = {}
        self.outlived: dict[_Kind, Failure] = {}
        self._tracebacks = Tracebacks(self._add_chain)
        self._crashes = CrashReader(self._add_death)
        self._slowness = SlownessReader()
        self._stopping: int | None = None
        self._progress: Progress = "unknown"
        self._restarted = False
        self._waiting: Failure | None = None
        self._available_gib: float | None = None

    @property
    def words(self) -> tuple[str, ...]:
        """Without one of these, an INFO line of vLLM says nothing here."""
        if self._progress == "served":
            return _PROGRESS_WORDS
        return (*_PROGRESS_WORDS, "generation throughput")

    def feed(self, record: Record) -> None:
        self.recognised |= record.level is not None or "pid=" in record.process
        self.timed = self.timed or (record.timed and bool(_WORDS.search(record.text)))
        if record.level == "info" and _UNDERSTATED.search(record.text):
            record = record._replace(level="error")
        if _WAITING in record.text:
            self._wait(record)
            return
        if record.level == "warning":
            self.last_warning = record.order
        elif record.level in ("info", None):
            self._note_progress(record)
        if slow := self._slowness.feed(record):
            self._add(Failure.of(record, slow, warned=True))
        elif record.level == "info" or (record.timed and _SGLANG_INFO.match(record.text)):
            self.last_info = max(self.last_info, record.order)
        elif self._crashes.feed(record):
            self.recognised = True
        elif _DYING.search(record.text):
            self._tracebacks.expect_fatal(record)
            self._tracebacks.feed(record)
            self._add_death(from_message(record, death=True))
        elif self._tracebacks.feed(record):
            self.recognised = True
        elif record.text.startswith(("Exception in thread", "Exception ignored")):
            self._tracebacks.expect_aside(record)
        elif failure := from_message(record):
            dead = failure.symptom.signature.name == "killed" or "died unexp" in failure.message
            (self._add_death if dead else self._add)(failure)

    def close(self) -> None:
        self._crashes.close()
        self.cut_off = self._tracebacks.close()
        if (waiting := self._waiting) and waiting.count > 1 and waiting.last > self.alive_until:
            self._add(waiting)

    @property
    def alive_until(self) -> int:
        return self.last_sign_of_life if self.died else max(self.last_info, self.last_start)

    def _wait(self, record: Record) -> None:
        self.recognised = True
        if self._waiting and self._waiting.last > self.alive_until:
            self._waiting.count, self._waiting.last = self._waiting.count + 1, record.order
        else:
            self._waiting = Failure.of(record, Symptom(SIGNATURES["hang"], "vLLM"), warned=True)

    def _note_progress(self, record: Record) -> None:
        text = record.text
        self.recognised |= bool(_BENCHMARK.search(text))
        self.one_node |= " nNodes 1 " in text
        if (available := capacity.available_gib(text)) is not None:
            # The worker with the least decides.
            known = self._available_gib
            self._available_gib = available if known is None else min(known, available)
        elif text.startswith("Shutting down") and not self.died:
            self._stopping = self._stopping or record.order
        elif text.startswith("Application shutdown complete") and self._stopping:
            self.orderly_stop, self._stopping = range(self._stopping, record.order), None
        elif _INITIALISED.search(text):
            self.recognised, self.last_start = True, record.order
        elif self._progress != "served" and not self.died and (busy := _STATISTICS.search(text)):
            self._progress = "served" if busy["decoding"] else "started"
        elif (started := _STARTED.search(text)) or _SERVED.search(text):
            self.recognised = True
            self._tracebacks.flush()
            self._crashes.close()
            if self.died:
                self._restarted |= bool(started)
                return
            self._available_gib = None
            self._progress = "started" if started else "served"
            self._stopping = None
            if started:
                self.last_start = self.server_start = record.order
            else:
                self.last_served = record.order
            for failure in self.recent.values():
                _keep(self.outlived, failure)
            self.recent.clear()

    def _add_chain(self, chain: Chain) -> None:
        self._add(from_chain(chain))

    def _add_death(self, failure: Failure | None) -> None:
        self.last_sign_of_life = self.alive_until
        self._add(failure)
        self.died = True

    def _add(self, failure: Failure | None) -> None:
        if failure is None:
            return
        self.recognised = True
        failure.progress = self._progress
        shortage = failure.symptom.capacity
        if shortage and shortage.kind == "empty_kv_cache":
            shortage = msgspec.structs.replace(shortage, available=self._available_gib)
            failure.symptom = failure.symptom._replace(capacity=shortage)
        _keep(self.outlived if self._restarted else self.recent, failure)


def _keep(failures: dict[_Kind, Failure], new: Failure) -> None:
    symptom = new.symptom
    device = symptom.device if symptom.signature.stage == "device" else None
    kind = (symptom.signature.name, symptom.weight, symptom.outcome, symptom.library, device)
    kind += (symptom.hint, new.exception, new.fatal, new.warned, new.aftermath, new.optional)
    if old := failures.get(kind):
        # Chains arrive when they are complete, which is not the order of their lines.
        first = failures[kind] = min(old, new, key=lambda failure: failure.order)
        first.count, first.last = old.count + new.count, max(old.last, new.last)
    elif len(failures) < _MAX_KINDS * (2 if new.fatal else 1):
        failures[kind] = new
