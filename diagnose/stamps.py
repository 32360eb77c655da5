"""The marks by which a program's own line begins. Whatever stands before one is a prefix."""

import re
from typing import Literal, NamedTuple

Level = Literal["info", "warning", "error"]

LEVELS: dict[str, Level] = {
    **dict.fromkeys(("TRACE", "DEBUG", "DIAG", "INFO", "I"), "info"),
    **dict.fromkeys(("WARNING", "WARN", "W"), "warning"),
    **dict.fromkeys(("ERROR", "CRITICAL", "FATAL", "E", "F"), "error"),
}
LEVEL = "TRACE|DEBUG|DIAG|INFO|WARNING|WARN|ERROR|CRITICAL|FATAL"
CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
TAG = re.compile(r"\((?P<name>[^()]{1,60}?)\s+pid=\d+[^()]{0,60}\)")
"""What vLLM and Ray call a process."""
HEAD_CHARS = 400


class Stamp(NamedTuple):
    start: int
    end: int
    level: Level
    origin: str
    library: str | None


# Each has a word that spares most lines the search. vLLM's is first, as it may quote the others.
_FORMS = tuple(
    (library, word, re.compile(pattern))
    for library, word, pattern in (
        (
            "vLLM",
            "]",
            rf"(?P<level>{LEVEL})\s{{1,8}}\d\d-\d\d\s{{1,8}}{CLOCK}\s{{1,8}}"
            r"\[?(?P<origin>[^\s\]]+)\]\s?",
        ),
        (
            "UCX",
            "UCX",
            r"(?:\[[\d.]+\]\s+\[[^\]]*\]\s+)?(?:(?<!\S)(?P<origin>[\w.]+:\d+)\s+)?"
            rf"UCX\s+(?P<level>{LEVEL})\s+",
        ),
        (
            "NCCL",
            "CCL ",
            r"(?:(?<![\w.-])[\w.-]+:\d+:\d+ \[\d+\] )?(?:(?<!\S)(?P<origin>\S+:\d+) )?"
            r"(?:\(\w+\) )?[NR]CCL (?P<level>WARN|INFO|TRACE)\s*",
        ),
        # NCCL before 2.3 does not name itself.
        (
            "NCCL",
            "] ",
            r"(?<![\w.-])[\w.-]+:\d+:\d+ \[\d+\] (?:(?P<origin>\S+:\d+) )?(?P<level>WARN|INFO) ",
        ),
        # glog, from Mooncake, NIXL and PyTorch
        (
            None,
            "]",
            rf"\[?\b(?P<level>[IWEF])(?:\d{{3,8}}\s+(?:{CLOCK}|00:00:[\d.]+)\s+(?:\d+\s+)?"
            r"|(?<=\[.) )"
            r"(?P<origin>[^\s\]]+:\d+)\]\s?",
        ),
        # spdlog, from MoRI
        (
            None,
            "]",
            rf"(?:\[[\d-]+ {CLOCK}\] )?(?:\[(?P<origin>[\w.:]+)\] )?"
            r"\[(?P<level>debug|info|warning|error|critical)\]\s?",
        ),
        # LMCache
        (None, "LMCache ", rf"\[[\d-]+ {CLOCK}\] (?P<origin>LMCache) (?P<level>{LEVEL}): ?"),
        (
            "libfabric",
            "libfabric:",
            r"libfabric:[\d.]+:(?P<origin>\S+)<(?P<level>warn|info|debug|trace)>\s?",
        ),
        # uvicorn
        (None, ":  ", rf"(?P<level>{LEVEL}):(?P<origin>) {{2,}}"),
    )
)
FRAME = re.compile(r'File "?(?P<file>[^",]{1,400})"?, line \d+(?:,? in (?P<function>.{1,100}))?')
EXCEPTION = re.compile(r"(?<![\w.\"'(=])[A-Za-z_][\w.]{0,100}(?:Error|Exception): ")


def find_stamp(line: str) -> Stamp | None:
    head = line[:HEAD_CHARS]
    for library, word, form in _FORMS:
        if word in head and (found := form.search(head)):
            level = LEVELS[found["level"].upper()]
            # NCCL has no graver level.
            level = "error" if (library, level) == ("NCCL", "warning") else level
            return Stamp(found.start(), found.end(), level, found["origin"] or "", library)
    return None


def is_logged(line: str) -> bool:
    head = line[:HEAD_CHARS]
    return bool(find_stamp(head) or FRAME.search(head) or EXCEPTION.search(head))
