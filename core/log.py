"""Logging that follows vLLM's format and level when kvrail runs inside it."""

import logging
import threading
import time
from collections.abc import Callable

# vLLM configures only its own logger tree. Without vLLM, records propagate to the root as usual.
logger = logging.getLogger("vllm.kvrail")

_MAX_LINE_CHARACTERS = 8000


class Throttle:
    """Lets a burst of messages of each kind through, then one for each interval."""

    def __init__(
        self, burst: int = 10, interval: float = 5.0, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._burst, self._interval, self._clock = burst, interval, clock
        self._kinds: dict[str, tuple[float, float, int]] = {}
        self._lock = threading.Lock()

    def log(self, level: int, kind: str, message: str, cause: BaseException | None = None) -> None:
        now = self._clock()
        with self._lock:
            credit, then, withheld = self._kinds.get(kind, (self._burst, now, 0))
            credit = min(self._burst, credit + (now - then) / self._interval)
            if credit < 1:
                self._kinds[kind] = (credit, now, withheld + 1)
                return
            self._kinds[kind] = (credit - 1, now, 0)
        suffix = f" ({withheld} more like this were not logged)" if withheld else ""
        text = printable(brief(message, _MAX_LINE_CHARACTERS))
        logger.log(level, "%s%s", text, suffix, exc_info=cause, stacklevel=2)


def brief(text: str, limit: int = 200) -> str:
    """Cut the middle out of a long text. A client picks its request id, and so its length."""
    if len(text) <= limit:
        return text
    kept = (limit - 3) // 2
    return f"{text[:kept]}...{text[-kept:]}"


def printable(text: str) -> str:
    """Escape control characters, so that users' text cannot forge a line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
