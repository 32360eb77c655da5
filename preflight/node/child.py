"""Runs a probe in a process of its own.

A broken driver can crash its caller, or hang it with the GIL held. That is a finding, and must
not cost the rest of the report.
"""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from ..findings import Finding, finding

_REAP_SECONDS = 2


class Answers(NamedTuple):
    messages: list[Any]
    crash: Finding | None
    """How the process ended, if not by finishing."""


def ask(
    module: str,
    job: object,
    message_type: Any,
    timeout: float,
    environment: Mapping[str, str] | None = None,
) -> Answers:
    """Run `module`, which calls `answer`. What it said before a crash is kept."""
    command = [sys.executable, "-P", "-m", module, msgspec.json.encode(job).decode()]
    # Files, as nobody reads a pipe while we wait, and a stuck process would hold one open.
    with tempfile.TemporaryFile() as said, tempfile.TemporaryFile() as printed:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=said, stderr=printed, env=environment
        )
        ending = _wait(process, timeout)
        said.seek(0)
        printed.seek(0)
        *lines, _ = said.read().split(b"\n")
        last_words = printed.read().decode(errors="replace").strip().splitlines()[-1:]
    messages = [msgspec.json.decode(line, type=message_type) for line in lines if line[:1] == b"{"]
    if ending is None:
        return Answers(messages, None)
    message = ": ".join([f"its process {ending}", *(line[:300] for line in last_words)])
    return Answers(messages, finding("trial_crashed", "error", "", message))


def answer(job_type: Any, probe: Callable[[Any], Iterable[object]]) -> None:
    # Native libraries print to stdout too.
    with os.fdopen(os.dup(1), "wb", buffering=0) as messages:
        os.dup2(2, 1)
        for message in probe(msgspec.json.decode(sys.argv[1], type=job_type)):
            messages.write(msgspec.json.encode(message) + b"\n")


def _wait(process: subprocess.Popen[bytes], timeout: float) -> str | None:
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        return f"did not finish in {timeout:g} s"
    finally:
        process.kill()
        # A process that is stuck in a driver outlives SIGKILL.
        with suppress(subprocess.TimeoutExpired):
            process.wait(_REAP_SECONDS)
    if status < 0:
        return f"died of signal {-status} ({signal.strsignal(-status)})"
    return f"exited with status {status}" if status else None
