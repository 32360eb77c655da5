"""Counts that any thread may add to, for metrics and `kvrail status`."""

import threading
import time
from collections import Counter, deque
from typing import Any

from .errors import KVRailError

Key = tuple[str, ...]
"""A counter's name, then its label values."""


class Tally:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: Counter[Key] = Counter()
        self._undrained: Counter[Key] = Counter()
        self._failures: deque[dict[str, Any]] = deque(maxlen=20)

    def add(self, name: str, *labels: str, amount: int = 1) -> None:
        with self._lock:
            self._totals[name, *labels] += amount
            self._undrained[name, *labels] += amount

    def note_failure(self, error: KVRailError, request_id: str) -> None:
        self.add("failures", error.code)
        entry = {"time": time.time(), "request_id": request_id, "code": error.code}
        with self._lock:
            self._failures.append({**entry, "message": error.summary, "remedy": error.remedy})

    def drain(self) -> dict[Key, int]:
        """What was added since the last call."""
        if not self._undrained:
            return {}
        with self._lock:
            drained, self._undrained = self._undrained, Counter()
        return drained

    def snapshot(self) -> dict[str, Any]:
        with self._lock:
            counters = {"/".join(key): count for key, count in sorted(self._totals.items())}
            return {"counters": counters, "failures": list(self._failures)}
