"""Runs the parts of one job side by side."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

_T = TypeVar("_T")

# Threads are made only when none is idle. The limit is high so that no job queues behind one
# that is waiting for a dead peer.
_MAX_THREADS = 4096


class Crew:
    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(_MAX_THREADS, name)

    def run_all(
        self, jobs: Sequence[Callable[[], _T]], on_failure: Callable[[], None] = lambda: None
    ) -> list[_T]:
        """Returns, or raises the first failure, only when every job has ended.

        That makes it a fence. `on_failure` should make the other jobs end soon.
        """
        if len(jobs) <= 1:
            return [job() for job in jobs]
        failures: list[BaseException] = []
        results: dict[int, _T] = {}

        def run(number: int) -> None:
            try:
                results[number] = jobs[number]()
            except BaseException as error:
                failures.append(error)
                on_failure()

        futures = []
        try:
            for number in range(1, len(jobs)):
                futures.append(self._executor.submit(run, number))
            run(0)
        finally:
            wait(futures)
        if failures:
            raise failures[0]
        return [results[number] for number in range(len(jobs))]

    def close(self) -> None:
        self._executor.shutdown()
