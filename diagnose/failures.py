"""One failure in a log: a chain of exceptions or a logged message, and its symptom."""

import errno
import os
import re
from dataclasses import dataclass, field
from typing import Any, Self

from .causes import Progress
from .frames import IMPORT_ERRORS, in_connector, symptom_of
from .records import Record
from .signature import Weight
from .signatures import SIGNATURES
from .symptoms import TRANSPORTS, Symptom, library_of, quotes_input, read_symptom
from .tracebacks import MAX_MESSAGE_CHARS, Chain, Raised

# What the other processes say once one of them has died.
_AFTERMATH = re.compile(
    r"See root cause above|See stack trace|Worker failed with error|One or more workers failed"
    r"|Executor failed|Engine process failed to start|RPC call to \w+ timed out|^cancelled$"
    r"|Connection (?:closed|reset) by peer|Broken pipe|died unexpectedly|due to KV load failure"
    r"|(?:WorkerProc|Engine core) initialization failed|scheduler is dead|[Rr]eceived sigquit"
    r"|Background loop (?:is stopped|has errored)|Task finished unexpectedly|^terminate called"
    r"|AsyncLLM output_handler failed|exit ?code|Child process unexpectedly failed"
)
_AFTERMATH_EXCEPTIONS = ("EngineDeadError", "EOFError", "ChildFailedError")
_WEB_SERVER = ("starlette/", "fastapi/", "uvicorn/protocols/")
_TORCHS_ADVICE = (
    "Search for `",
    "CUDA kernel errors might",
    "For debugging cons",
    "Compile with `",
)
# A start script's tools. They may fail with no harm to the server, and say nothing of it.
_TOOL = re.compile(
    r"(?:cat|ch(?:mod|own)|cp|df|dmesg|grep|ln|ls|mkdir|mv|rm|sed|sysctl|tail|tee|touch|tr): "
    r"|RTNETLINK answers|fatal: not a git|\w*sh: cannot set terminal|pip's dependency resolver"
)
# `set -x` shows commands, which may quote any error.
_TRACED = re.compile(r"\+{1,5} [a-z\['./]")
_ORDERLY_STOPS = ("KeyboardInterrupt", "SystemExit", "CancelledError", "GeneratorExit")

_KILLED = re.compile(
    r"(?:^|\d )Killed(?:\s|$)|OOMKilled|oom[-_]kill|Out of memory: Kill|(?i:exit ?code):? (?:-9"
    r"|137)\b"
)
# Most lines without a level hold none of these, and so are spared the signatures.
_TROUBLE = re.compile(
    r"fail|err|exceed|not |no |n't|unable|mismatch|null|none|time|expire|down|incompat|larger|less"
    r"|out of mem|memlock|protection|unreach|detected|requir|expects|differ|peer|refused|invalid"
    r"|already|many|disabl|skipping|lost|dead|must|flush|full|fault|undefined|please|xid|exit"
    r"|0{8} |status|unsupported|kill|fatal|what\(|non-zero|terminate|died|cannot|kvrail|\blib"
    r"|without|neither|missing|leak|truncated|wrong|abort|insufficient|too old|uncorr|mkey|disagree"
    r"|overrun|overflow|state is"
)
# On a line without a level. Prose says "it failed", and programs say "open failed: why".
_ERROR_WORDS = re.compile(
    r"^\W{0,3}(?:[\w./-]+: ){0,2}(?:[Ee]rror\b|Failed|failed to|[Ff]atal\b|Couldn't|Unable to"
    r"|Cannot )|\binfiniband \w+: Failed"
    r"|\b(?:failed|[Ee]rror)(?::| with | for )|\b(?:ERROR|FATAL)\b|what\(\):|non-zero status"
    r"|Assertion .{1,200} failed|\w\(\) (?:returned|failed)|NULL value|\bNCCL failure|panicked at"
    r"|^terminate called"
    # The name of a function, which prose seldom has for a subject.
    r"|\b[a-z]++(?:[A-Z_]\w*+)(?: failed\b|: (?:can't|cannot|couldn't|failed|unable|error) )"
)
# `perror` prints these after words of the caller's, which need not tell of a failure.
_PERROR = tuple(f": {os.strerror(number)}" for number in errno.errorcode)
_FAILED = re.compile(r"(?i)\b(?:failed|can't|cannot|couldn't|could not|unable to)\b(?![=:] ?0)")
_WARNING_WORDS = re.compile(r"\b[Ww]arning: |\w+Warning: |\bWARN")
_FAILING_WORDS = re.compile(r"(?i)fail|error|\berr: |unable|cannot|timed out|unreachable")
_CARRIES_ON = re.compile(r"(?i)retrying|will retry|fall(?:ing|s)? ?back|ignor(?:ed|ing)|skipping")

# Libraries log these as errors while they probe or tidy up, and then work.
_HARMLESS = re.compile(
    r"nv_get_p2p_free_callback|telemetry is not enabled|gdrcopy\w*_init failed|libgdrapi"
    r"|Unable to dlopen libmlx5"
    r"|Unable to register cu\w+ factory|network addresses of .{1,300} cannot be retrieved"
    r"|client socket cannot be (?:initialized|retrieved)|^Ignore import error"
    r"|^Custom allreduce is disabled|load plugin from \S{0,200}libplugin_(?:GDS|GPUNETIO|HF3FS|OBJ)"
    r"|async event ?: (?:client rereg|GID table change|communication est|port active|\w+ change)"
    r"|couldn't load driver '\S{0,200}(?:pvrdma|mthca|ipath|hfi1|ocrdma|cxgb|libnes|i40iw)"
    r"|^Module \S+ was found but failed to import|^(?:mbind|[gs]et_mempolicy): "
    r"|fi_getinfo: provider \S+ returned|_(?:destroy|dealloc|dereg)\w*\(.{0,40}failed"
)

_MAIN_LOOP = re.compile(r"(?:^|/)(?:core|multiproc_executor)\.py:")
_INPUT_THREAD = "core.py:process_input_sockets"
_SIDE_CALL = re.compile(
    r":(?:process_input_sockets|_invoke_utility_method|_handle_client_request)$"
)


@dataclass
class Failure:
    line: int
    order: int
    process: str
    exception: str | None
    message: str
    symptom: Symptom
    fatal: bool = False
    """Its process announced that it was dying of it."""
    warned: bool = False
    """It was logged as a warning only, or the server showed that it did not matter."""
    aftermath: bool = False
    progress: Progress = "unknown"
    count: int = 1
    last: int = field(init=False)
    """The order of the last of its kind."""

    def __post_init__(self) -> None:
        self.last = self.order

    @classmethod
    def of(cls, record: Record, symptom: Symptom, **flags: Any) -> Self:
        message = record.text.strip()[:MAX_MESSAGE_CHARS]
        return cls(record.line, record.order, record.process, None, message, symptom, **flags)

    @property
    def known(self) -> bool:
        return self.symptom.weight is not Weight.UNKNOWN

    @property
    def in_transport(self) -> bool:
        return self.symptom.library in TRANSPORTS

    @property
    def optional(self) -> bool:
        """An import that the engine may well do without."""
        importing = self.exception in IMPORT_ERRORS or "No module named" in self.message
        return importing and self.symptom.signature.name in ("import", "unknown")

    @property
    def carries_on(self) -> bool:
        """By its own words."""
        return not self.symptom.remedy and bool(_CARRIES_ON.search(self.message))

    @property
    def quoted(self) -> str:
        return ": ".join(filter(None, (self.exception, self.message)))


def from_message(record: Record, *, death: bool = False) -> Failure | None:
    """None for a message that tells of no failure. `death` says that it is a notice of one."""
    message = record.text.strip()[:MAX_MESSAGE_CHARS]
    marked = record.level or death or message.endswith(_PERROR)
    if not (marked or _TROUBLE.search(message.lower())):
        return None
    # The ports' reader reports the first. The others are lspci's, and leave its listing whole.
    if not message or message.startswith(("ibpanic", "pcilib:", "lspci:")):
        return None
    if message.startswith(_TORCHS_ADVICE) or _TRACED.match(message):
        return None
    if _TOOL.match(record.text):
        return Failure.of(record, Symptom(SIGNATURES["unknown"]), warned=True)
    library = library_of(record.origin) if record.library in (None, "vLLM") else None
    # NCCL's monitor is optional, and only one job on a host gets its port.
    if _HARMLESS.search(message) or record.origin.startswith("ras/"):
        noise = Symptom(SIGNATURES["unknown"], library or record.library)
        grave = record.level == "error" or "ERROR" in message
        return Failure.of(record, noise, warned=True) if grave else None
    symptom = read_symptom(message, library or record.library, record.origin)
    level = record.level
    if level is None and _WARNING_WORDS.search(message):
        level = "warning"
    if level != "warning" and symptom is None and _KILLED.search(message):
        return Failure.of(record, Symptom(SIGNATURES["killed"]), aftermath=True)
    if symptom is None:
        library = library or library_of(message) or record.library
        if level == "warning":
            tells = library in TRANSPORTS - {"kvrail"} and _FAILING_WORDS.search(message)
        else:
            tells = marked or _ERROR_WORDS.search(message)
            # SGLang's warnings and errors look alike, so these words alone earn only a warning.
            if not tells and record.timed and _FAILED.search(message):
                tells, level = True, "warning"
        if not tells or quotes_input(message):
            return None
        symptom = Symptom(SIGNATURES["unknown"], library)
    aftermath = death or (bool(_AFTERMATH.search(message)) and symptom.weight > Weight.SECONDARY)
    failure = Failure.of(record, symptom, aftermath=aftermath)
    failure.warned = level == "warning" or failure.carries_on
    return failure


def from_chain(chain: Chain) -> Failure | None:
    links = [link for link in chain.links if link.name not in _ORDERLY_STOPS]
    if not links:
        return None
    links = [link for link in links if not _is_aftermath(link)] or links
    # The web server prints what it catches as if it were uncaught.
    caught = any(frame.startswith(_WEB_SERVER) for link in links for frame in link.frames)
    # Without its input thread, an engine lives on and takes no request.
    aside = chain.aside and not any(one.endswith(_INPUT_THREAD) for one in links[-1].frames)
    uncaught = chain.fatal or (chain.level is None and not aside and not caught)
    # An excerpt may lack the notice, but only an engine's last words come from its main loop.
    if _MAIN_LOOP.search(chain.origin) and chain.level == "error":
        uncaught |= not any(map(_SIDE_CALL.search, links[-1].frames))
    symptoms = [symptom_of(link, fatal=uncaught) for link in links]
    # kvrail wraps a library's error after finding out its cause, so its own word counts most.
    index = min(
        range(len(links)),
        key=lambda at: ("[kvrail:" not in links[at].message, symptoms[at].weight),
    )
    symptom = symptoms[index]
    if symptom.library not in TRANSPORTS:
        owners = (one.library for one in symptoms if one.library in TRANSPORTS)
        symptom = symptom._replace(library=next(owners, symptom.library))
    # `raise ... from` names the cause. An exception that was merely being handled may be harmless.
    while index and links[index].caused_by_previous:
        index -= 1
    root = links[index]
    failure = Failure(
        root.line,
        root.order,
        chain.process,
        root.name,
        root.message,
        symptom,
        fatal=chain.fatal,
        warned=chain.level == "warning",
        aftermath=_is_aftermath(root),
    )
    # vLLM prints what it catches while it looks for optional modules, even in collect_env.
    probing = any(frame.endswith((":_has_module", ":find_spec")) for frame in links[-1].frames[:1])
    harmless = failure.optional or not (failure.known or failure.in_transport)
    if probing or (harmless and failure.warned):
        return None
    failure.warned |= harmless and aside
    return failure


def _is_aftermath(raised: Raised) -> bool:
    if "[kvrail:" in raised.message:
        return False
    if raised.name in _AFTERMATH_EXCEPTIONS:
        return True
    # A connector that loses its peer has not lost a sibling process.
    lost_peer = "by peer" in raised.message and in_connector(raised)
    return bool(_AFTERMATH.search(raised.message)) and not lost_peer
