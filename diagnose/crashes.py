"""A death by a signal, and the library that its frames put it in."""

import re
from collections.abc import Callable

from .failures import Failure
from .records import Record
from .signature import Signature, Weight
from .signatures import SIGNATURES
from .stamps import FRAME
from .suspects import NO_CONTEXT, NO_GPU_SUPPORT, SMALL_SHM, Suspect
from .symptoms import Symptom, library_of
from .tracebacks import MAX_MESSAGE_CHARS, installed_path

_MAX_FRAMES = 16
_MAX_GAP_LINES = 8

_HEAP = re.compile(
    r"double free or corruption|(?:free|malloc)\(\): (?:invalid|corrupt|unaligned|double)"
    r"|corrupted (?:size vs|double-linked)"
)
_SIGNAL = re.compile(
    r"Fatal Python error: (?:Seg|Abort|Bus|Illegal|Floating)|Segmentation fault"
    r"|Segfault encountered|: segfault at \w+ ip "
    r"|\(core dumped\)|Caught signal \d|\bSIG(?:SEGV|BUS|ILL|ABRT)\b"
    r"|exit ?code:? (?:-6|-7|-11|13[459])\b|Illegal instruction|==== backtrace |backtrace \(tid:"
    rf"|{_HEAP.pattern}"
)
# Of UCX, gdb, glog and abseil, and c10.
_NATIVE_FRAME = re.compile(r"\s*(?:#?\d{1,3}\s+(?:0x|/|\w{1,80}\.so)|(?:PC: )?@\s+0x|frame #\d)")
# UCX catches the signals of its whole process, so these say nothing of whose crash it is.
_HANDLER = re.compile(
    r"ucs_(?:handle_error|debug|error_signal|fatal|log)|libucs[.-]|debug/debug\.c|signal handler"
    r"|libc[.-](?:so|2)|libpthread|SignalHandler"
    r"|\b_*(?:GI_+)?(?:raise|gsignal|abort|sigaction|restore_rt|pthread_kill|killpg)|\(unknown\)|segfault_h"
)
# These crash on what their caller hands them.
_RUNTIME = re.compile(
    r"libstdc\+\+|libgcc|\bstd::|mem(?:cpy|move|set)|\?\?|\b(?:free|malloc|cfree)\b"
)
# A wheel bundles its libraries, so the folder does not say whose a shared object is.
_FOLDER = re.compile(r"(?<![^\s(])\S*/(?=[^\s/]*\.so)")
_EXITING = re.compile(r"run_exit_handlers|cxa_finalize|Py_Finalize|_dl_fini")
_CUDA_CALL = re.compile(r"\bcu[A-Z]\w+")
_PROGRESS_THREAD = re.compile(r"Thread::run|progressFunc")
_ADDING_A_PEER = re.compile(r"add_remote_agent|loadRemote(?:MD|Section)|rkey_unpack")


class CrashReader:
    """Hands each crash to `finished` once its frames have ended."""

    def __init__(self, finished: Callable[[Failure], None]) -> None:
        self._finished = finished
        self._notice: Record | None = None
        self._frames: list[str] = []
        self._gap = 0
        self._in_python = self._other_thread = False

    def feed(self, record: Record) -> bool:
        """Whether the record was part of a crash's report."""
        text = record.text[:MAX_MESSAGE_CHARS]
        if record.level != "warning" and "Error: " not in text and _SIGNAL.search(text):
            self._notice, self._gap = self._notice or record, 0
            return True
        if self._notice is None:
            return False
        frame = FRAME.search(text)
        if "most recent call first" in text:
            self._other_thread = "Current" not in text and "Thread" in text
        elif "Traceback (" in text or (frame and ", in " in text and '.py"' in text):
            self.close()  # The fault handler writes no comma before a Python function.
            return False
        elif frame or _NATIVE_FRAME.match(text):
            self._add_frame(f"{frame['file']} {frame['function'] or ''}" if frame else text)
        else:
            self._gap += 1
            if self._gap > _MAX_GAP_LINES:
                self.close()
            return text.startswith("Extension modules")
        self._gap = 0
        return True

    def close(self) -> None:
        notice, frames = self._notice, self._frames
        self._notice, self._frames, self._in_python, self._other_thread = None, [], False, False
        if notice is None:
            return
        owner, suspects = _blame(notice.text, frames)
        adding_a_peer = any(map(_ADDING_A_PEER.search, frames))
        # A backtrace without a signal is UCX's own abort, for a reason that it gave above.
        signalled = not re.search(r"==== backtrace |backtrace \(tid:", notice.text)
        weight = Weight.SPECIFIC if frames and signalled else Weight.VAGUE
        symptom = Symptom(Signature("crash", "other", weight, tuple(suspects)), owner)
        self._finished(Failure.of(notice, symptom, fatal=adding_a_peer))

    def _add_frame(self, frame: str) -> None:
        # Python's outer frames only show who called, and every forward pass is inside a connector.
        wanted = not (self._other_thread or self._in_python or _HANDLER.search(frame))
        if wanted and len(self._frames) < _MAX_FRAMES:
            self._frames.append(installed_path(_FOLDER.sub("", frame)).removeprefix("<unknown> "))
            self._in_python = ".py " in frame


def _blame(notice: str, frames: list[str]) -> tuple[str | None, list[Suspect]]:
    """The library of the innermost frame that is not a runtime's, and the likely causes."""
    frame = next((one for one in frames if library_of(one) or not _RUNTIME.search(one)), "")
    owner = library_of(frame)
    caller = next(filter(None, map(library_of, frames)), None)
    why = "the process crashed in native code"
    if frame:
        why += f" inside {owner}" if owner else " outside the transfer libraries"
        why += f", at {' '.join(frame.split())[:200]}"
        why += f", which {caller} called" if caller and not owner else ""
    elif "Caught signal" in notice:
        why += "; UCX reports every crash of its process, so it need not be at fault"
    if _HEAP.search(notice):
        why += "; its heap was corrupted earlier, by any of its libraries"
    crash = Suspect("native_crash", why)
    if any(map(_ADDING_A_PEER.search, frames)):
        why += ", while it added a peer; suspected: that peer restarted at its old address"
        return caller, [Suspect("native_crash", why, "readded")]
    if any(map(_EXITING.search, frames)):
        return owner, [Suspect("native_crash", f"{why}, while it was exiting", "exiting")]
    if re.search("Bus error|SIGBUS", notice) and owner in (None, "NCCL", "UCX"):
        return owner, [SMALL_SHM, crash]
    if re.search("Illegal instruction|SIGILL", notice):
        return owner, [*SIGNATURES["instructions"].suspects, crash]
    # A GPU's addresses are reserved in the process, and the CPU may not touch them.
    if "invalid permissions for mapped" in notice and (owner == "UCX" or not frame):
        why = "UCX copied GPU memory with the CPU, as it does when it runs without CUDA support"
        return owner, [NO_GPU_SUPPORT._replace(code="native_crash", why=why), crash]
    if caller in ("UCX", "NIXL") and not owner and _CUDA_CALL.search(frame):
        # Such a thread never had the engine's context.
        if any(map(_PROGRESS_THREAD.search, frames)):
            why += "; suspected: its progress thread has no CUDA context"
            bug = crash._replace(why="another bug of that library's")
            return owner, [NO_CONTEXT._replace(code="native_crash", why=why), bug]
        return owner, [crash, NO_CONTEXT]
    return owner, [crash]
