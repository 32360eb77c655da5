"""Puts Python's tracebacks together again, from lines that many processes wrote at once."""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from .records import Record
from .stamps import FRAME, Level

MAX_MESSAGE_CHARS = 2_000

_MAX_WRITERS = 256
_MAX_CHAIN = 16
_MAX_FRAMES = 40
_MAX_TAIL_LINES = 12

_INSTALLATION = re.compile(r"^.*/(?:\w+-packages/|(?=vllm/|sglang/srt/)|python[\d.]+/)")
_RAISED = re.compile(r"(?P<name>[A-Za-z_][\w.]{0,200})(?:\([\w.]+\))?(?::\s*(?P<message>.*))?$")
_PLAINLY_AN_EXCEPTION = re.compile(r"(?:\w(?:Error|Exception)|^Exception|Interrupt|SystemExit)$")
_CLASS_NAME = re.compile(r"(?:^|\.)_?[A-Z]\w*[a-z]\w*$|\.\w*(?:error|timeout)$")
_RAISING = re.compile(r"assert |raise (?P<name>[A-Z]\w{0,100}(?:Error|Exception))\b")
# The margin that Python draws beside an exception group.
_GROUP_MARGIN = re.compile(r"\s*[|+] ")


@dataclass
class Raised:
    """One exception, or with no `name`, one logged message."""

    line: int
    order: int
    name: str | None
    message: str
    frames: tuple[str, ...] = ()
    """`file:function`, innermost last."""
    caused_by_previous: bool = False
    source: str = ""
    """The innermost frame's line of code."""
    tail: list[str] = field(default_factory=list)
    """The lines that follow, which are the rest of the message if it was wrapped."""


@dataclass
class Chain:
    """Exceptions as Python prints them: the innermost cause first."""

    process: str
    origin: str
    level: Level | None
    fatal: bool
    aside: bool
    """It ended only a thread or a finalizer."""
    links: list[Raised] = field(default_factory=list)


@dataclass
class _Writer:
    """Where one logging call of one process has got to."""

    chain: Chain | None = None
    frames: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_FRAMES))
    in_traceback: bool = False
    source: Record | None = None
    """The line after its latest frame."""
    joint: str | None = None
    dying: bool = False
    aside: bool = False


class Tracebacks:
    """Hands each `Chain` to `finished` once no more can be added to it."""

    def __init__(self, finished: Callable[[Chain], None]) -> None:
        self._finished = finished
        self._writers: dict[tuple[str, str], _Writer] = {}
        self._wrapping: Raised | None = None

    def feed(self, record: Record) -> bool:
        """Whether the record was part of a traceback."""
        text = record.text
        if margin := _GROUP_MARGIN.match(text):
            text = text[margin.end() :]
        indented, text = text[:1].isspace(), text.strip()
        wrapping, self._wrapping = self._wrapping, None
        if "Traceback (most recent call last)" in text:
            self._begin(self._writer(record))
            return True
        if frame := FRAME.match(text):
            writer = self._writer(record)
            if not writer.in_traceback:
                self._begin(writer)
            writer.source = None
            function = (frame["function"] or "").partition(" ")[0]
            writer.frames.append(f"{installed_path(frame['file'])}:{function}")
            return True
        if text.startswith(("The above exception was the direct", "During handling of the above")):
            self._writer(record).joint = "cause" if text.startswith("The") else "context"
            return True
        writer = self._writers.get((record.process, record.origin))
        in_traceback = writer is not None and writer.in_traceback
        if raised := _exception(text, expected=in_traceback and not indented):
            self._add(record, *raised)
            return True
        if writer and in_traceback and writer.frames:
            writer.source = writer.source or record._replace(text=text)
        # A terminal wraps without repeating the prefix; a logger repeats it.
        if wrapping and text and len(wrapping.tail) < _MAX_TAIL_LINES:
            own = writer is not None and writer.chain and writer.chain.links[-1] is wrapping
            if own or not (record.process or record.level):
                wrapping.tail.append(text[:MAX_MESSAGE_CHARS])
                self._wrapping = wrapping
        return in_traceback and indented

    def expect_fatal(self, record: Record) -> None:
        """The record announces a death, so the traceback that it brings is the reason."""
        writer = self._writer(record)
        self._release(writer)
        writer.dying = True

    def expect_aside(self, record: Record) -> None:
        writer = self._writer(record)
        self._release(writer)
        writer.aside = True

    def flush(self) -> None:
        """Hand over the chains that are complete. One that is still being printed stays."""
        self._wrapping = None
        for key, writer in list(self._writers.items()):
            if writer.chain and not (writer.in_traceback or writer.joint):
                self._release(writer)
                del self._writers[key]

    def close(self) -> bool:
        """Hand over everything, and say whether the text ended inside a traceback."""
        for writer in list(self._writers.values()):
            source = writer.source if writer.in_traceback else None
            # People often paste up to the line that raises.
            if source and (raising := _RAISING.match(source.text)):
                self._add(
                    source, raising["name"] or "AssertionError", source.text[:MAX_MESSAGE_CHARS]
                )
            self._release(writer)
        return any(writer.in_traceback for writer in self._writers.values())

    def _writer(self, record: Record) -> _Writer:
        key = (record.process, record.origin)
        if key not in self._writers:
            if len(self._writers) >= _MAX_WRITERS:
                self._release(self._writers.pop(next(iter(self._writers))))
            self._writers[key] = _Writer()
        return self._writers[key]

    def _begin(self, writer: _Writer) -> None:
        writer.in_traceback, writer.source = True, None
        writer.frames.clear()

    def _add(self, record: Record, name: str, message: str) -> None:
        writer = self._writer(record)
        if writer.joint is None:
            self._release(writer)
        if writer.chain is None:
            writer.chain = Chain(
                record.process, record.origin, record.level, writer.dying, writer.aside
            )
        frames, caused = tuple(writer.frames), writer.joint == "cause"
        source = writer.source.text[:MAX_MESSAGE_CHARS] if writer.source and frames else ""
        # A bare assertion says what it demands.
        message = message or (source if source.startswith("assert ") else "")
        raised = Raised(record.line, record.order, name, message, frames, caused, source)
        writer.chain.links[_MAX_CHAIN - 1 :] = [raised]
        writer.frames.clear()
        writer.in_traceback = writer.dying = writer.aside = False
        writer.joint = None
        self._wrapping = raised

    def _release(self, writer: _Writer) -> None:
        if writer.chain:
            self._finished(writer.chain)
        writer.chain = None


def installed_path(path: str) -> str:
    """An environment may be named after a connector, which says nothing of the code in it."""
    return _INSTALLATION.sub("", path)


def _exception(text: str, *, expected: bool) -> tuple[str, str] | None:
    """The name and message, if `text` is a traceback's last line."""
    found = _RAISED.match(text)
    if found is None:
        return None
    name = found["name"]
    if _PLAINLY_AN_EXCEPTION.search(name) or (expected and _CLASS_NAME.search(name)):
        return name.rpartition(".")[2], (found["message"] or "")[:MAX_MESSAGE_CHARS]
    return None
