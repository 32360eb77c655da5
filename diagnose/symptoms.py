"""The structure of one message: the library, the operation, and how that ended."""

import errno
import os
import re
from typing import NamedTuple

from ..core import errors
from ..preflight.report import Capacity
from ..rdma.causes import possible_causes
from . import capacity, signatures
from .cuda_errors import spelled_out
from .hints import Hint, find_hint
from .signature import Signature, Weight
from .signatures import SIGNATURES
from .suspects import Suspect


class Symptom(NamedTuple):
    signature: Signature
    library: str | None = None
    outcome: str | None = None
    """The name of an errno or of an `ibv_wc_status`."""
    size: int | None = None
    flags: int | None = None
    device: str | None = None
    loopback: bool = False
    hint: Hint | None = None
    place: str | None = None
    """The innermost frame of an exception."""
    capacity: Capacity | None = None
    remedy: str | None = None
    """Set if the message is a verdict already, which no other line can overrule."""

    @property
    def weight(self) -> Weight:
        if self.outcome == "IBV_WC_WR_FLUSH_ERR":
            return Weight.SECONDARY
        decoded = possible_causes(self.signature.name, self.outcome) or (
            self.hint and self.hint.decides
        )
        return Weight.SPECIFIC if decoded else self.signature.weight


# By the words of a message, of the source file that logged it, or of a frame.
_LIBRARIES = {
    name: re.compile(pattern)
    for name, pattern in {
        "kvrail": r"\bkvrail",
        "NVSHMEM": r"nvshmem|ibgda|ibrc\.cpp",
        "NCCL": r"[nr]ccl",
        "MoRI": r"\bmori|libmori|registerrdmamemoryregion|^(?:application|io|shmem)$",
        "Mooncake": r"mooncake|rdma_?(?:context|transport|endpoint)|worker_pool\.|handshakeplugin"
        r"|transfer_(?:engine|metadata|task)|(?:tcp|multi|nvlink)_?transport|topology\.cpp|\brnic",
        "NIXL": r"nixl|ucx_(?:utils|backend)",
        "UCX": r"\bucx|\b(?:lib)?uc[pts](?:_|\.so|-[0-9a-f]{8})",
        "libfabric": r"libfabric|\bfi_[a-z]|efa_?transport",
        "SGLang": r"sglang|kvpoll|bootstrap_(?:room|addr)|kvtransfererror|from bootstrap",
        "LMCache": r"^lmcache$",
        "Gloo": r"gloo",
        "c10d": r"c10d|tcpstore|dist(?:network|store)error|socket\.cpp",
        "libibverbs": r"ibverbs|\bibv_|mlx[45]|bnxt_re|ionic|irdma",
    }.items()
}
TRANSPORTS = frozenset(_LIBRARIES)

# In the order of `enum ibv_wc_status`, with the words that libibverbs, UCX and async events use.
_STATUSES = {
    "SUCCESS": None,
    "LOC_LEN_ERR": r"local length (?:error|on )",
    "LOC_QP_OP_ERR": r"local qp operation",
    "LOC_EEC_OP_ERR": None,
    "LOC_PROT_ERR": r"local protection",
    "WR_FLUSH_ERR": r"work request flushed|wr flush",
    "MW_BIND_ERR": None,
    "BAD_RESP_ERR": r"bad response (?:error|on )",
    "LOC_ACCESS_ERR": r"local access error",
    "REM_INV_REQ_ERR": r"remote invalid request|invalid request (?:on |local work)",
    "REM_ACCESS_ERR": r"remote access (?:error|on )|local access violation"
    r"|rkey not registered|address verification failed",
    "REM_OP_ERR": r"remote op(?:eration)? (?:error|on )",
    "RETRY_EXC_ERR": r"transport retry count",
    "RNR_RETRY_EXC_ERR": r"(?:rnr|receive-no-ready) retry count",
    **dict.fromkeys(("LOC_RDD_VIOL_ERR", "REM_INV_RD_REQ_ERR", "REM_ABORT_ERR", "INV_EECN_ERR")),
    **dict.fromkeys(("INV_EEC_STATE_ERR", "FATAL_ERR", "RESP_TIMEOUT_ERR", "GENERAL_ERR")),
}
_STATUS = re.compile(
    "|".join(
        rf"(?P<{name}>(?:ibv_wc_|\b){name.lower()}\b{f'|{words}' if words else ''})"
        for name, words in _STATUSES.items()
        if words or name.endswith("ERR")
    )
)
_STATUS_NUMBER = re.compile(
    r"(?:completion|\bcqe|\bwc\b|\bfailed(?= status \d+: wr_id)).{0,160}?"
    r"(?:with error|status)[ =:]{1,3}(0x[0-9a-f]{1,2}|\d{1,2})\b"
)

# mlx5 dumps a failed completion as four rows of words. The last has the syndrome and the opcode.
_DUMP = re.compile(r"\b[0-9a-f]{8} [0-9a-f]{6}([01][0-9a-f]) [0-9a-f]{8} [0-9a-f]{6}[de][0-9a-f]$")
_SYNDROMES = {0x01: 1, 0x02: 2, 0x04: 4, 0x05: 5, 0x06: 6} | {0x10 + n: 7 + n for n in range(7)}

_ERRNOS = {os.strerror(number).lower(): name for number, name in errno.errorcode.items()}
_ERRNOS |= {name.lower(): name for name in errno.errorcode.values()}
_ERRNOS |= {"address not valid": "EADDRNOTAVAIL"}  # UCX's word for it.
_ERRNOS |= dict.fromkeys(("operation not supported", "enotsup", "eopnotsupp"), "EOPNOTSUPP")
_ERRNO = re.compile(rf"\b(?:{'|'.join(map(re.escape, sorted(_ERRNOS, key=len, reverse=True)))})\b")
_ERRNO_NUMBER = re.compile(
    r"(?:errno|err(?:or)?(?: code)?|failed with|non-zero status|\brc)[ =:(]{1,3}-?(\d{1,3})\b"
    r"|\[-?(\d{1,3})\]$"
)
_SIZE = re.compile(r"\b(?:(?:length|size|len)[ =:]{1,2}|(?=\d{1,15} bytes))(\d{1,15})\b")
_FLAGS = re.compile(r"access_?(?:flags?)?[ =:]{1,2}(0x[0-9a-f]{1,8}|\d{1,9})\b")
DEVICE = re.compile(r"\b(?:mlx\d|bnxt_re|ionic|irdma|erdma|rdmap|rocep|ibp|efa_|rxe|hns_)\w{1,20}")
_LOOPBACK = re.compile(r"localhost|\b127\.\d+\.\d+\.\d+|\b0\.0\.0\.0|\[::1\]")
# No engine reaches its peers over HTTPS.
_DOWNLOAD = re.compile(r"https|huggingface")

_OWN_ERROR = re.compile(r"\[kvrail:(?P<code>[a-z0-9_]{1,60})\]")
# Advice names errors that have not happened.
_FORETOLD = re.compile(r"\b(?:can|could|may|might|will) (?:cause|lead to|result in) .*")
# These quote settings and prompts, which may hold any words.
_QUOTES = re.compile(
    r"server_args=|Namespace\(|Dumping |non-default args|with config:|Receive(?:d request|: obj)"
)


def read_symptom(message: str, library: str | None = None, origin: str = "") -> Symptom | None:
    """`library` is what the stamp or the frames say, and `origin` is the logging call."""
    if own := _OWN_ERROR.search(message):
        return _own_error(own["code"], message)
    lowered = spelled_out(_FORETOLD.sub("", message.lower()))
    if quotes_input(message):
        return None
    if shortage := read_shortage(message):
        return shortage
    status = _status(lowered)
    signature = SIGNATURES["complete"] if status else signatures.match(lowered)
    if signature is None or (signature.name in ("dial", "resolve") and _DOWNLOAD.search(lowered)):
        return None
    library = library if library in TRANSPORTS else library_of(lowered) or library
    size, flags, device = (form.search(lowered) for form in (_SIZE, _FLAGS, DEVICE))
    return Symptom(
        signature,
        library,
        status or _errno(lowered, library),
        size=size and int(size[1]),
        flags=flags and _number(flags[1]),
        device=device and device[0],
        loopback=bool(_LOOPBACK.search(lowered)),
        hint=find_hint(signature.name, f"{origin.lower()} {lowered}".lstrip()),
    )


def read_shortage(message: str) -> Symptom | None:
    if (shortage := capacity.read_capacity(message)) is None:
        return None
    advice = capacity.remedy(shortage, message)
    return Symptom(_verdict("engine_capacity"), capacity=shortage, remedy=advice)


def library_of(text: str) -> str | None:
    lowered = text.lower()
    return next((name for name, words in _LIBRARIES.items() if words.search(lowered)), None)


def quotes_input(message: str) -> bool:
    return bool(_QUOTES.search(message, 0, 200))


def _status(lowered: str) -> str | None:
    if named := _STATUS.search(lowered):
        return f"IBV_WC_{named.lastgroup}"
    number = 0
    if found := _STATUS_NUMBER.search(lowered):
        number = _number(found[1])
    elif found := _DUMP.search(lowered):
        number = _SYNDROMES.get(int(found[1], 16), 0)
    return f"IBV_WC_{list(_STATUSES)[number]}" if 0 < number < len(_STATUSES) else None


def _errno(lowered: str, library: str | None) -> str | None:
    if named := _ERRNO.search(lowered):
        name = _ERRNOS[named[0]]
        # That is what UCX calls every failure of a driver, once it has logged the real one.
        ucx_status = name == "EIO" and library in ("UCX", "NIXL") and "ibv_" not in lowered
        return None if ucx_status else name
    found = _ERRNO_NUMBER.search(lowered)
    # -1 is a call's result, not EPERM.
    number = int(found[1] or found[2]) if found and not found[0].endswith(("-1", "-1]")) else 0
    return _ERRNOS.get(errno.errorcode.get(number, "").lower())


def _number(text: str) -> int:
    return int(text, 16 if text.startswith("0x") else 10)


def _verdict(code: str) -> Signature:
    return Signature(code, "other", Weight.SPECIFIC, (Suspect(code, ""),), mild=True)


def _own_error(code: str, message: str) -> Symptom:
    printed = message.partition(" Remedy: ")[2]
    # A later release's code is unknown here, but its message still brings a remedy.
    error = errors.ERRORS_BY_CODE.get(code, errors.KVRailError)
    # Anyone can write a log, so a command in it is not passed off as kvrail's advice.
    remedy = error.remedy if error.remedy.startswith(printed) else f"The log says: {printed}"
    return Symptom(_verdict(code), "kvrail", remedy=remedy)
