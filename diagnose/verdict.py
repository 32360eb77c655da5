"""Picks the root cause among the failures of one or more logs, and words the findings."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ..core.log import brief
from ..preflight.findings import Finding, Severity, finding
from ..preflight.report import RootCause
from .causes import Diagnosis, diagnose_symptom
from .evidence import Evidence
from .failures import Failure
from .library_settings import COLLECTIVES
from .log import LogReader
from .records import process_name
from .signature import Weight

_MAX_OTHER_FINDINGS = 8
_MAX_QUOTED_CHARS = 600
_LAST_LINES = 3
_MANY_RETRIES = 5
_BLAMING_A_PEER = ("lease", "lease_gone", "peer_unreachable", "rail_unreachable", "transfer_broken")
# What a start may run into, and get over.
_PASSING = ("dial", "resolve", "metadata", "cuda", "nvls", "overlap", "verb", "unknown")
# What a library raises when it cannot set itself up.
_SETTING_UP = ("no_transport", "no_way", "backend", "start", "system_call", "nccl_call", "unknown")
# One stray connection or impatient client, if the server then serves others.
_MISHAPS = ("stranger", "aborted")
_UNRELATED = ("no_device", "peer")
_SLIPS = ("AttributeError", "NameError", "TypeError", "UnboundLocalError")
_OVER_A_REQUEST = ("connector_request", "late_transfer")
_CONSEQUENCES = dict.fromkeys(
    ("gid", "port", "open", "misnamed"), "that NIC is skipped, and transfers may be slower"
) | {"no_device": "without one, transfers fall back to TCP"}


class _Cause(NamedTuple):
    failure: Failure
    reason: Failure
    """The failure itself, or the line that explains it."""
    last_words: Failure | None = None
    """An error without an explanation, just before a crash."""


class _Judged(NamedTuple):
    log: LogReader
    failures: list[Failure]
    cause: _Cause | None


def conclude(
    logs: list[LogReader], evidence: Evidence, *, ports_open: bool
) -> tuple[RootCause | None, list[Finding]]:
    """`ports_open` says that a pasted tool could open some device."""
    judged = sorted((_judge(log, evidence, ports_open) for log in logs), key=_nearest_the_root)
    for failure in (failure for one in judged for failure in one.failures):
        evidence.add_symptom(failure.symptom, failure.line)
    findings = [found for one in judged for found in _findings(one, evidence)]
    log, _, cause = judged[0]
    if cause is None:
        return None, findings
    failure, diagnosis = cause.failure, _diagnosis(cause.reason, evidence)
    root_cause = RootCause(
        cause_class=diagnosis.cause_class,
        code=diagnosis.code,
        exception=failure.exception,
        message=failure.message,
        line=failure.line,
        process=process_name(failure.process),
        capacity=cause.reason.symptom.capacity,
        file=log.name,
    )
    return root_cause, findings


def _nearest_the_root(judged: _Judged) -> tuple[bool, ...]:
    """One engine's own fault explains why the other finds no peer."""
    if judged.cause is None:
        return (True,)
    failure, reason, _ = judged.cause
    symptom = reason.symptom
    about_peer = symptom.signature.stage == "peer" or symptom.signature.name in _BLAMING_A_PEER
    name, specific = symptom.signature.name, symptom.weight is Weight.SPECIFIC
    # A fault that its engine outlived does not explain another's death. A crash may follow one.
    stopped = name == "killed" or (failure.fatal and specific and name != "crash")
    ended = judged.log.died and (failure.aftermath or name == "crash")
    return False, about_peer, not stopped, not ended, not specific, not failure.fatal


def _judge(log: LogReader, evidence: Evidence, ports_open: bool) -> _Judged:
    def standing(failures: Iterable[Failure]) -> list[Failure]:
        kept = (_as_it_turned_out(one, log, evidence, ports_open) for one in failures)
        return sorted(filter(None, kept), key=lambda failure: failure.order)

    recent, outlived = standing(log.recent.values()), standing(log.outlived.values())
    every = sorted(recent + outlived, key=lambda failure: failure.order)
    if kill := next((one for one in recent if one.symptom.signature.name == "killed"), None):
        recent = [one for one in recent if _bears_on(kill, one, log)]
    culprit = _culprit(recent, outlived, log.died)
    if culprit is None:
        return _Judged(log, every, None)
    if kill and culprit.aftermath and kill.order < culprit.order:
        culprit = kill
    # Memory that failed to register at the start fails its transfers much later.
    lasting = [one for one in outlived if one.symptom.signature.stage == "memory"]
    others = [*recent, *(lasting if culprit.in_transport else [])] if log.died else every
    cause = _explain(culprit, others)
    if cause.reason.symptom.signature.name == "crash":
        near = (one for one in recent if 0 < cause.reason.order - one.order <= _LAST_LINES)
        cause = cause._replace(last_words=next((one for one in near if not one.known), None))
    elif cause.failure.aftermath and not cause.reason.known:
        # A process that dies without an error may have given its reason as a warning.
        last = (one for one in recent if _is_last_word(one, log) and _states_a_fault(one))
        cause = cause._replace(reason=next(last, cause.reason))
    return _Judged(log, every, cause)


def _is_last_word(warning: Failure, log: LogReader) -> bool:
    """A library comes up with a fault in its memory, and fails when the cache is registered."""
    lasting = log.cut_off and warning.symptom.signature.stage == "memory"
    return lasting or warning.last > log.last_sign_of_life


def _states_a_fault(warning: Failure) -> bool:
    symptom = warning.symptom
    starting = warning.progress == "unknown" and symptom.signature.stage in ("device", "memory")
    return starting and symptom.weight is Weight.SPECIFIC and not warning.carries_on


def _as_it_turned_out(
    failure: Failure, log: LogReader, evidence: Evidence, ports_open: bool
) -> Failure | None:
    """A later success cancels a failure, or leaves a warning of it."""
    symptom = failure.symptom
    name, stage = symptom.signature.name, symptom.signature.stage
    carried_on = not failure.fatal and failure.last < log.last_info
    # A log that was filtered for errors and warnings has no frames, and no routine lines.
    filtered = symptom.place is None and failure.last < log.last_warning
    caught = (filtered or failure.message.startswith("Failed to import")) and not log.died
    if failure.optional and (carried_on or (caught and not failure.in_transport)):
        return None  # vLLM prints these for optional modules.
    if name == "killed" and log.orderly_stop and failure.order > log.orderly_stop.stop:
        return None
    starting = failure.progress == "unknown" and log.last_info
    if failure.exception and failure.warned and starting and not failure.in_transport:
        return None  # And its telemetry's thread dies where it cannot write.
    if name == "gid" and evidence.working.get(symptom.device or "", 0) > failure.last:
        return None  # An empty slot of a table in which a GID was then found.
    retried = failure.count >= _MANY_RETRIES and "retry" in failure.message.lower()
    at_the_end = not log.died and failure.order > log.alive_until
    if retried and failure.known and at_the_end:
        return replace(failure, warned=False)  # It still tries when the log ends.
    if name == "tcp_fallback" and symptom.library == "NCCL" and log.one_node:
        return None
    # One rank's library may come up after another rank has raised.
    start = log.server_start if failure.exception else log.last_start
    came_up = not failure.fatal and failure.progress == "unknown" and failure.last < start
    pasted_another = ports_open and symptom.library is None and "port_down" not in evidence.supports
    working = (one != symptom.device or at > failure.last for one, at in evidence.working.items())
    has_another = any(working) or pasted_another
    if name in ("gid", "port", "open") and has_another:
        return replace(failure, warned=True)
    served_on = name in _MISHAPS and failure.last < log.last_served
    stopping = stage == "peer" and failure.order in log.orderly_stop
    # A script, or a rank, waits for a peer's port before the server starts.
    dialled = name == "dial" and symptom.library in (None, "c10d") and not failure.exception
    waited = dialled and carried_on and failure.progress == "unknown" and not log.died
    if served_on or stopping or waited or (came_up and (stage == "device" or name in _PASSING)):
        mild = symptom.signature._replace(mild=True)
        return replace(failure, warned=True, symptom=symptom._replace(signature=mild))
    if carried_on and not (failure.known or failure.in_transport or failure.exception):
        return replace(failure, warned=True)
    return failure


def _bears_on(kill: Failure, other: Failure, log: LogReader) -> bool:
    """SIGKILL comes from outside, unless a process that is dying sends it to its own group."""
    if other.order > kill.order:
        return other.symptom.signature.stage != "peer"
    return other is kill or other.fatal or other.last > log.last_sign_of_life


def _culprit(recent: list[Failure], outlived: list[Failure], died: bool) -> Failure | None:
    suspects = [one for one in recent if not one.warned or _is_grave(one)]
    if not died and not any(one.known or one.exception for one in suspects):
        # A server can start and answer while every one of its transfers fails.
        suspects += (one for one in outlived if one.known and not one.warned)

    def precedence(one: Failure) -> tuple[object, ...]:
        # Of two deaths the first counts, unless the other states its cause.
        weight = min(one.symptom.weight, Weight.SECONDARY) if one.fatal else one.symptom.weight
        # To fail later with an errno, a library must have found some device.
        spare = one.symptom.signature.stage == "device"
        return one.aftermath, not one.fatal, one.exception is None, weight, spare, one.order

    return min(suspects, key=precedence, default=None)


def _is_grave(warning: Failure) -> bool:
    """NIXL and Mooncake log a failed operation as a warning."""
    signature = warning.symptom.signature
    failed = signature.stage in ("memory", "peer") and not signature.mild
    return failed and warning.in_transport and not warning.carries_on


def _explain(culprit: Failure, others: list[Failure]) -> _Cause:
    """The earliest specific line explains what follows, even if it is only a warning."""
    if culprit.symptom.weight is Weight.SPECIFIC:
        return _Cause(culprit, culprit)
    reasons = (other for other in others if _explains(other, culprit))
    reason = min(
        reasons,
        key=lambda one: (one.symptom.weight, one.warned and one.symptom.signature.mild, one.order),
        default=culprit,
    )
    mute_exception = culprit.exception and not reason.exception and not culprit.aftermath
    got_further = culprit.optional and reason.order > culprit.order
    over_a_request = culprit.symptom.signature.name in _OVER_A_REQUEST
    keeps_its_place = mute_exception and not (over_a_request or got_further)
    return _Cause(culprit if keeps_its_place else reason, reason)


def _explains(other: Failure, culprit: Failure) -> bool:
    symptom, effect = other.symptom, culprit.symptom
    stage, name = symptom.signature.stage, effect.signature.name
    if other is culprit or other.aftermath or not other.known:
        return False
    earlier = other.order < culprit.order
    # A library's own line says more than the exception that its binding then raises.
    beneath = earlier and culprit.exception and (name in _OVER_A_REQUEST or not other.exception)
    if symptom.weight > effect.weight or (symptom.weight == effect.weight and not beneath):
        return False
    if symptom.remedy and other.warned:
        return earlier and culprit.aftermath and symptom.library == "kvrail"
    if not (culprit.in_transport or culprit.known):
        # Nothing ties the two together, so only an error that names a cause will do.
        follows = earlier or not culprit.fatal
        telling = symptom.weight is Weight.SPECIFIC or not culprit.fatal
        return follows and telling and not other.warned and (stage != "device" or culprit.aftermath)
    if name in ("cuda", "killed", "lease"):
        return earlier and not other.warned and symptom.weight is Weight.SPECIFIC
    if symptom.signature.name == "lease" and name == "transfer":
        return True
    setting_up = name in _SETTING_UP and (culprit.progress == "unknown" or name == "no_transport")
    if other.warned and (stage == "device" or symptom.signature.mild):
        if symptom.library in COLLECTIVES and effect.library != symptom.library:
            return False  # It shares no device with the connector.
        # Healthy starts have these too, so each explains only a failure at its own stage.
        return stage in ("device", "memory") and (setting_up or stage == effect.signature.stage)
    return earlier or effect.signature.stage != "device" or stage == "device"


def _findings(judged: _Judged, evidence: Evidence) -> Iterator[Finding]:
    log, failures, cause = judged
    said = set()
    if cause:
        first = _finding(cause, "error", log, evidence)
        said.add(first.code)
        yield first
    for failure in sorted(failures, key=lambda one: one.symptom.weight):
        explained = cause and (failure in cause or _is_detail(failure, cause))
        lone_aftermath = failure.aftermath and not cause and not failure.warned
        if explained or (failure.aftermath and not lone_aftermath):
            continue
        severity = "info" if cause and not failure.known else "warning"
        found = _finding(_Cause(failure, failure), severity, log, evidence)
        if found.code not in said and len(said) <= _MAX_OTHER_FINDINGS:
            said.add(found.code)
            yield found
    if log.cut_off and (cause is None or cause.failure.aftermath or not cause.reason.known):
        message = "the log ends inside a traceback, before the exception"
        yield finding("incomplete_input", "warning", log.name or "log", message)


def _is_detail(failure: Failure, cause: _Cause) -> bool:
    """What follows a cause and names none of its own is the same fault, told again."""
    follows = failure.order > cause.reason.order
    if failure.warned and failure.symptom.signature.stage == "other" and failure.known:
        return False
    # Neither a peer nor a service takes a device away.
    if (failure.symptom.signature.name, cause.reason.symptom.signature.stage) == _UNRELATED:
        return False
    if failure.known:
        again = follows or failure.symptom.signature is cause.reason.symptom.signature
        return again and failure.symptom.weight is not Weight.SPECIFIC
    return failure.exception is None and (follows or not failure.in_transport)


def _diagnosis(failure: Failure, evidence: Evidence) -> Diagnosis:
    return diagnose_symptom(failure.symptom, failure.progress, evidence)


def _finding(cause: _Cause, severity: Severity, log: LogReader, evidence: Evidence) -> Finding:
    failure, reason, last_words = cause
    _, code, meaning, remedy = _diagnosis(reason, evidence)
    message = brief(failure.quoted.partition(". Remedy: ")[0], _MAX_QUOTED_CHARS)
    if said := last_words if reason is failure else reason:
        message += f"; line {said.line} says: {brief(said.message, _MAX_QUOTED_CHARS)}"
    if not reason.known:
        library, place = reason.symptom.library, reason.symptom.place
        meaning = ", ".join(filter(None, (library and f"from {library}", place and f"at {place}")))
        if place and reason.exception in _SLIPS:
            meaning += "; suspected: a bug there, or releases that do not fit each other"
    if severity == "warning" and reason.symptom.signature.name in _CONSEQUENCES:
        meaning += f"; {_CONSEQUENCES[reason.symptom.signature.name]}"
    if reason.symptom.capacity:
        message = meaning
    elif meaning:
        message = f"{message} ({meaning})"
    if failure.aftermath and not reason.known:
        remedy = (
            "This only says that a process stopped. Give the whole log, with stderr. If nothing "
            "stands above it, look in `dmesg` for the out-of-memory killer or a GPU Xid."
        )
    subject = f"line {failure.line}" + (f" of {log.name}" if log.name else "")
    subject += f", {failure.count:,} times" if failure.count > 1 else ""
    return Finding(code, severity, subject, message, remedy)
