"""From a symptom and the evidence to its suspects, the likeliest first."""

from typing import Literal, NamedTuple

from ..core import errors
from ..preflight.report import CauseClass
from ..preflight.sizes import format_size
from ..rdma.causes import possible_causes
from . import capacity
from .evidence import Evidence
from .library_settings import COLLECTIVES
from .remedies import remedy_for
from .suspects import (
    ACS,
    COMPILING,
    FIRMWARE,
    LIBFABRIC,
    LINK_LAYERS,
    LOOPBACK,
    MIXED_NETWORKS,
    NEEDS_GRH,
    NO_GPU_SUPPORT,
    NO_PATH,
    NOT_LISTENING,
    NOT_MLX5,
    NOT_SAID,
    OLD_LIBFABRIC,
    ONE_NIC,
    PEER_DIED,
    PORT_DOWN,
    TRUNCATED,
    UNROUTED,
    WRONG_GID,
    Suspect,
)
from .symptoms import TRANSPORTS, Symptom

Progress = Literal["unknown", "started", "served"]
"""How far the log shows that the server had got."""

_MAX_SUSPECTS = 3
_REMOTE_ATOMIC = 8
_SMALL_BYTES = 64 << 20

# Drivers give these for nearly anything, so by themselves they earn only the operation's code.
_CATCH_ALLS = (
    "EINVAL",
    "EREMOTEIO",
    "IBV_WC_REM_INV_REQ_ERR",
    "IBV_WC_BAD_RESP_ERR",
    "IBV_WC_LOC_LEN_ERR",
)
_GENERAL_CODES = {
    "register": "registration_failed",
    "create": "verbs_failure",
    "connect": "verbs_failure",
    "complete": "completion_failed",
}
_OTHERWISE = (
    "If that finds nothing, look in `dmesg`, and try current releases of the NIC's firmware, "
    "its driver and {}."
)

_ATOMICS = Suspect(
    "registration_failed", "the access flags ask for atomics, which this NIC lacks", "access_flags"
)
_SILENT = NO_PATH._replace(
    why="the peer's NIC does not answer: no route joins the two NICs, or the peer stopped"
)
_CONGESTED = Suspect("rail_unreachable", "the fabric drops packets under load", "congestion")
_MTUS = Suspect("path_mtu", "the two ends use different MTUs")
_ONLY_TCP = Suspect(
    "no_rdma_device", "only TCP is left, and it fails on this memory", "socket_copy"
)
_FLUSHED = Suspect("completion_failed", "an earlier error, here or at the peer, stopped the queue")
_ODD_ERRNO = Suspect("registration_failed", "a limit of this NIC's or GPU's driver", "driver_log")
_NOT_THIS_HOST = Suspect("cannot_listen", "the address is not one of this host's", "side_host")
_NO_PORTS = Suspect("handshake_failed", "this host has run out of ephemeral ports", "ports")

# Too rare to name unless the input speaks for them. By operation or by outcome.
_IF_SHOWN = {
    PORT_DOWN: ("connect", "complete", "no_transport"),
    ONE_NIC: ("IBV_WC_RETRY_EXC_ERR",),
    NOT_MLX5: ("ibgda",),
    UNROUTED: ("peer_lost", "system_call"),
    WRONG_GID: ("peer_lost",),
    LOOPBACK: ("handshake", "unknown_peer"),
    TRUNCATED: ("unregistered", "IBV_WC_REM_ACCESS_ERR", "IBV_WC_LOC_PROT_ERR"),
    COMPILING: ("collective_timeout", "hang", "timeout", "bootstrap_timeout"),
}

_CLASSES_OF_ERRORS: tuple[tuple[type[errors.KVRailError], CauseClass], ...] = (
    (errors.RegistrationError, "memory_registration"),
    (errors.FabricError, "fabric"),
    (errors.PeerError, "handshake"),
    (errors.TicketError, "handshake"),
    (errors.TransferError, "transfer"),
    (errors.ConfigError, "configuration"),
)
_CLASSES_OF_FINDINGS: dict[str, CauseClass] = {
    "engine_capacity": "engine_capacity",
    "request_killed_engine": "request_killed_engine",
    "handshake_failed": "handshake",
    "shared_memory_full": "configuration",
    "tcp_fallback": "fabric",
    "nic_skipped": "fabric",
}


class Diagnosis(NamedTuple):
    cause_class: CauseClass
    code: str
    meaning: str
    remedy: str


def diagnose_symptom(symptom: Symptom, progress: Progress, evidence: Evidence) -> Diagnosis:
    suspects = _suspects(symptom, progress, evidence)
    if hint := symptom.hint:
        usual = [one for one in suspects if one.why != NOT_SAID and not hint.decides]
        suspects = [*hint.suspects, *usual]
        if progress == "served" and symptom.signature.name == "connect":
            # The NIC has connected others, so what is new is the peer.
            suspects.sort(key=lambda one: one is not PEER_DIED)
    suspects = _weighed(suspects, evidence)
    code = suspects[0].code
    if symptom.remedy:
        meaning = capacity.describe(symptom.capacity) if symptom.capacity else ""
        return Diagnosis(_class_of(code), code, meaning, symptom.remedy)
    decoded = bool(possible_causes(symptom.signature.name, symptom.outcome))
    whys = [
        f"{one.why}, as {shows}" if (shows := evidence.supports.get(one.key)) else one.why
        for one in suspects
    ]
    remedies = [remedy_for(one, symptom.library, evidence.libraries) for one in suspects]
    decided = symptom.hint and symptom.hint.decides
    guessed = suspects[0].key not in evidence.supports and not decided
    if len(suspects) == 1:
        meaning, remedy = f"suspected: {whys[0]}" if decoded else suspects[0].why, remedies[0]
    else:
        meaning = f"likeliest first: {'; '.join(_numbered(whys))}"
        meaning = f"the log does not decide; {meaning}" if guessed else meaning
        remedy = " ".join(_numbered(remedies))
    if decoded and guessed and FIRMWARE not in suspects:
        remedy += f" {_OTHERWISE.format(symptom.library or 'the library')}"
    if decoded or (symptom.outcome or "").startswith("IBV_WC"):
        size = symptom.size if symptom.signature.name == "register" else None
        meaning = f"{symptom.outcome}{f' for {format_size(size)}' if size else ''}; {meaning}"
    mute = symptom.signature.name == "register" and not decoded
    if guessed and not symptom.hint and (mute or symptom.outcome in _CATCH_ALLS):
        code = _GENERAL_CODES.get(symptom.signature.name, code)
    # kvrail listens for its own settings' sake, and other connectors for their handshake.
    side_channel = suspects[0].key in ("side_port", "side_host")
    return Diagnosis("handshake" if side_channel else _class_of(code), code, meaning, remedy)


def _suspects(symptom: Symptom, progress: Progress, evidence: Evidence) -> list[Suspect]:
    operation, outcome = symptom.signature.name, symptom.outcome
    usual = list(symptom.signature.suspects)
    if operation == "bind":
        if outcome != "EADDRINUSE":
            return [_NOT_THIS_HOST]
        # The frames tell whose socket it is.
        connectors = symptom.library in TRANSPORTS.difference(COLLECTIVES)
        return usual if symptom.library is None else usual[:1] if connectors else usual[1:]
    if operation == "engine_id" and progress != "served":
        return usual[::-1]
    if operation == "dial":
        if outcome == "EADDRNOTAVAIL":
            return [_NO_PORTS, UNROUTED]
        if symptom.library in COLLECTIVES:
            return [UNROUTED, PEER_DIED]
        if symptom.library == "UCX":  # It offers every interface, and listens on each.
            return [PEER_DIED, UNROUTED] if progress == "served" else [UNROUTED, PEER_DIED]
        # A refusal comes from the host, so there is a route to it.
        refused = outcome == "ECONNREFUSED"
        usual = [NOT_LISTENING, PEER_DIED] if refused else [UNROUTED, NOT_LISTENING]
        # Mooncake's ports are drawn at random, and it dials only one that the peer has published.
        if refused and progress == "served" and symptom.library == "Mooncake":
            usual.reverse()
        return [LOOPBACK, NOT_LISTENING] if symptom.loopback else usual
    suspects = [Suspect(kind.code, why) for kind, why in possible_causes(operation, outcome)]
    suspects = suspects or usual
    suspects += (
        one
        for one, failures in _IF_SHOWN.items()
        if one.key in evidence.supports and (operation in failures or outcome in failures)
    )
    if operation == "connect" and outcome in (None, "EINVAL") and evidence.infiniband:
        # There the step sends nothing, so it is the address that was refused.
        suspects = [NEEDS_GRH, LINK_LAYERS, *suspects]
    if operation in ("connect", "complete") and LINK_LAYERS.key in evidence.supports:
        suspects += [LINK_LAYERS] if suspects[0].code in (NO_PATH.code, "no_usable_gid") else []
    if operation == "complete":
        suspects = _for_completion(symptom, suspects, progress, evidence)
    mixed = symptom.library == "NCCL" and MIXED_NETWORKS.key in evidence.supports
    if mixed and symptom.signature.stage != "memory":
        suspects.append(MIXED_NETWORKS)
    if operation == "transfer" and progress != "served" and _ONLY_TCP.key in evidence.supports:
        suspects = [_ONLY_TCP, PEER_DIED]
    if symptom.library == "libfabric":
        suspects.insert(1, OLD_LIBFABRIC if operation == "register" else LIBFABRIC)
    if operation in ("register", "create") and outcome is None and symptom.library == "NCCL":
        # It tries GPU memory only where it has found GPUDirect, and containers cap locked memory.
        return sorted(_without_ucx(suspects), key=lambda one: one.code != "memlock_limit")
    if operation == "register":
        return _for_registration(symptom, suspects, evidence)
    # What has worked before is not set up wrongly, and what never has was not withdrawn.
    unlikely = {"memlock_limit"} if progress != "unknown" else set()
    if progress == "served":
        unlikely.add("no_usable_gid")
    elif progress == "started" and outcome == "IBV_WC_REM_ACCESS_ERR":
        unlikely.add("remote_access_denied")
    return sorted(suspects, key=lambda one: one.code in unlikely)


def _for_completion(
    symptom: Symptom, suspects: list[Suspect], progress: Progress, evidence: Evidence
) -> list[Suspect]:
    first, *others = suspects
    nccl = symptom.library == "NCCL"
    if symptom.outcome == "IBV_WC_RETRY_EXC_ERR":
        if progress != "served":
            return [_SILENT, *others]
        # A path that has carried requests is not missing.
        if "path_mtu" not in evidence.supports:
            others = [one for one in others if one.code != "path_mtu"]
        # Unless those took another pair of NICs, or had no KV to move.
        return [_SILENT] * (_SILENT.key in evidence.supports) + [PEER_DIED, _CONGESTED, *others]
    if symptom.outcome == "IBV_WC_REM_ACCESS_ERR" and nccl and not evidence.infiniband:
        # Some of its releases do not agree on an MTU with the peer.
        return [first, _MTUS, *others]
    if symptom.outcome == "IBV_WC_WR_FLUSH_ERR":
        # The error that flushed NCCL's queue is often the peer's, on GPU memory.
        return [_FLUSHED, ACS, *others] if nccl else [_FLUSHED, *others]
    return suspects


def _for_registration(
    symptom: Symptom, suspects: list[Suspect], evidence: Evidence
) -> list[Suspect]:
    ucx = symptom.library in ("UCX", "NIXL")
    # nvidia_peermem's absence gives EINVAL too, and is commoner than expandable segments.
    suspects.sort(key=lambda one: one.code != "no_gpudirect")
    if not ucx:
        suspects = _without_ucx(suspects)
    elif symptom.outcome in ("EFAULT", "EINVAL"):
        # With peermem, the NIC takes GPU memory even from a UCX that mistakes it for the host's.
        suspects.insert(
            len(suspects) if "no_gpudirect" in evidence.rules_out else 1, NO_GPU_SUPPORT
        )
    elif symptom.outcome is None:
        # Without GPUDirect, UCX would have logged the errno of its own attempt.
        suspects.sort(key=lambda one: one is not NO_GPU_SUPPORT)
    # The first two are often left over from an earlier call.
    usual = symptom.outcome in ("ENOENT", "EEXIST", None)
    if not usual and not possible_causes("register", symptom.outcome):
        suspects.insert(0, _ODD_ERRNO)
    # UCX asks for atomics only where the NIC has them.
    if symptom.outcome == "EINVAL" and (symptom.flags or 0) & _REMOTE_ATOMIC and not ucx:
        suspects.insert(0, _ATOMICS)
    if symptom.size is not None and symptom.size < _SMALL_BYTES:
        suspects = [one for one in suspects if one.code != "bar1_too_small"]
    return suspects


def _without_ucx(suspects: list[Suspect]) -> list[Suspect]:
    return [one for one in suspects if one is not NO_GPU_SUPPORT]


def _weighed(suspects: list[Suspect], evidence: Evidence) -> list[Suspect]:
    keys = [one.key for one in suspects]
    suspects = [one for at, one in enumerate(suspects) if one.key not in keys[:at]]
    excluded = evidence.rules_out - evidence.supports.keys()
    left = [one for one in suspects if one.key not in excluded] or suspects
    return sorted(left, key=lambda one: one.key not in evidence.supports)[:_MAX_SUSPECTS]


def _numbered(texts: list[str]) -> list[str]:
    return [f"({number}) {text}" for number, text in enumerate(texts, 1)]


def _class_of(code: str) -> CauseClass:
    error = errors.ERRORS_BY_CODE.get(code, errors.KVRailError)
    for category, cause_class in _CLASSES_OF_ERRORS:
        if issubclass(error, category):
            return cause_class
    return _CLASSES_OF_FINDINGS.get(code, "unclassified")
