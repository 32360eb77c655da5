"""Restores a log that was exported, listed newest first, wrapped or flattened."""

import marshal
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, pairwise
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

from .exports import unpacked
from .stamps import CLOCK, EXCEPTION, FRAME, TAG, find_stamp, is_logged
from .symptoms import quotes_input
from .text import Line

_SAMPLE = 500
_SPOOLED_BYTES = 8 << 20
_MAX_WRAPPED_LINES = 200
_MAX_FLAT_CHARS = 1 << 16
_MAX_GAP = 12  # UCX pads its columns with up to this many spaces.
_WIDTHS = range(60, 301)
_TERMINAL_WIDTHS = (72, 76, 78, 80, 100, 120, 132)

# An export's entry may have several times, which their keys keep apart.
_TIME = re.compile(
    rf'(?:"(?P<key>\w{{1,40}})":\s?")?(?P<time>(?:\d{{4}}-\d\d-\d\d[T ])?{CLOCK})'
    r"|(?<=\[)(?P<epoch>\d{10}\.\d{6})"
    r'|"(?P<nanoseconds>\d{19})"'
)
_TRACEBACK = "Traceback (most recent call last)"
_START = re.compile(
    r'Traceback \(|  File "|\[\d{4}-\d\d-\d\d |libibverbs: |[$#] |[*=]{3,} \w|\w+@[\w.-]+:[~/]'
)
_WHOLE_FRAME = re.compile(r'", line \d+, in \S+$')
_EDGES = ("|", "-+")
_SPELT_BREAK = re.compile(r"#012|(?:\\r)?\\n")
_LOST_BREAK = re.compile(rf'(?<! ) (?= *+File ")| (?={EXCEPTION.pattern})')
_WORDS = re.compile(r"[a-z]+(?:[ ,]|$)")
_SENTENCE = re.compile(r"[A-Z][a-z]+ \w")
_DIGITS = re.compile(r"\d+")


class _Wrapping(NamedTuple):
    width: int
    anywhere: bool
    """As a terminal wraps. An editor or a mail program wraps between words."""
    trimmed: bool
    """A space at the end of a line was lost."""
    openings: frozenset[str]
    """How the log's own lines begin."""

    def glue(self, line: str, following: str) -> str | None:
        """What joins the two, or None if `following` is a line of its own."""
        room = self.width - len(line.rstrip())
        if not following.strip() or room < 0 or len(following.rstrip()) > self.width:
            return None
        word = following.split(None, 1)[0]
        if self.anywhere:
            spaces = _MAX_GAP if len(line) >= self.width else 1 if self.trimmed else 0
            full = room <= spaces
        else:
            full = room <= len(word) and not following[0].isspace() and bool(line.strip())
        if not full or _opening(following) in self.openings or _starts_a_line(following):
            return None
        # Frames of one file are often equally long, and each has its code below it.
        if following.startswith("  ") and _WHOLE_FRAME.search(line):
            return None
        # So are the rows of a drawn table.
        if len(line) == len(following) and line.endswith(_EDGES) and following.endswith(_EDGES):
            return None
        too_long = len(line.rstrip().rpartition(" ")[2] + word) > self.width
        return " " * room if self.anywhere else "" if room == 0 and too_long else " "


def restored(blocks: Iterator[list[Line]]) -> Iterator[list[Line]]:
    """Whole lines, oldest first. The first block decides what the input needs."""
    raw = next(blocks)
    blocks = unpacked(chain([raw], blocks))
    head = next(blocks)
    blocks = chain([head], blocks)
    texts = [text[:1000] for _, text in head[:_SAMPLE]]
    if _newest_first([text[: 1 << 16] for _, text in raw[:_SAMPLE]], texts):
        blocks = _reversed(blocks)
    elif wrapping := _find_wrapping(texts):
        blocks = _unwrapped(blocks, wrapping)
    for block in blocks:
        yield [(number, part) for number, text in block for part in _unflattened(text).split("\n")]


def _unflattened(text: str) -> str:
    """Gives back its line breaks to a traceback that lost them, or has them spelt out."""
    if _TRACEBACK not in text or len(text) > _MAX_FLAT_CHARS:
        return text
    prefix, heading, rest = text.partition(_TRACEBACK)
    stamp = find_stamp(prefix)
    if "\n" in text or "File " not in rest or quotes_input(prefix):
        return text
    if stamp and stamp.level == "info":
        return text
    # Each line keeps the logger's level, as a warning's traceback is no death.
    lead = prefix[: stamp.end] if stamp else ""
    if lead and lead in rest:
        return text.replace(lead, f"\n{lead}")
    lines = (_SPELT_BREAK if _SPELT_BREAK.search(rest) else _LOST_BREAK).split(heading + rest)
    return "\n".join([prefix, *(lead + line.replace('\\"', '"') for line in lines)])


def _newest_first(raw: list[str], texts: list[str]) -> bool:
    # A traceback's heading stands above its frames, whatever the clocks say.
    frames = [bool(FRAME.search(text)) for text in ("", *texts, "")]
    headings = [at for at, text in enumerate(texts) if _TRACEBACK in text and "\n" not in text]
    if upside_down := sum(frames[at] - frames[at + 2] for at in headings):
        return upside_down > 0
    times: dict[tuple[str | None, int], list[str]] = {}
    for line in raw:
        for found in _TIME.finditer(line):
            time = found["time"] or found["epoch"] or found["nanoseconds"]
            times.setdefault((found["key"], len(time)), []).append(time)
    steps = Counter((a > b) - (a < b) for series in times.values() for a, b in pairwise(series))
    mostly_timed = 2 * sum(map(len, times.values())) > sum(map(bool, texts))
    return mostly_timed and steps[1] >= 2 and steps[1] > 2 * steps[-1]


def _reversed(blocks: Iterator[list[Line]]) -> Iterator[list[Line]]:
    with SpooledTemporaryFile(_SPOOLED_BYTES) as spool:
        places = [(spool.tell(), spool.write(marshal.dumps(block))) for block in blocks]
        for start, size in reversed(places):
            spool.seek(start)
            yield marshal.loads(spool.read(size))[::-1]


def _find_wrapping(padded: list[str]) -> _Wrapping | None:
    lines = [line.rstrip() for line in padded]
    lengths = Counter(map(len, lines))
    # Prose may stand beside the log, so its own lines show the width, if it has any.
    longest = max((len(line) for line in lines if is_logged(line) or TAG.search(line)), default=0)
    width = max(range(longest, longest + 30), key=lambda one: lengths[one] > 1 and one)
    if not longest:
        width = max(lengths, default=0)
    if lengths[width] == 1 and width + 1 in _TERMINAL_WIDTHS:
        width += 1  # It was cut after a space.
    if width not in (_WIDTHS if longest else _TERMINAL_WIDTHS):
        return None
    starts = (line for above, line in pairwise(["", *lines]) if len(above) < width // 2)
    stamped = (line for line in lines if _starts_a_line(line) or TAG.match(line))
    openings = frozenset(map(_opening, chain(starts, stamped)))
    full = {line for line in lines if len(line) == width}
    trimmed = not any(line.endswith(" ") for line in padded if len(line) >= width)
    cut = (line for line, rest in pairwise(lines) if _opening(rest) not in openings)
    near = {line for line in cut if width - 8 <= len(line) < width - 1}
    for anywhere in (True, False) if len(full) >= len(near) else (False,):
        wrapping = _Wrapping(width, anywhere, trimmed, openings)
        glues = {pair: wrapping.glue(*pair) for pair in pairwise(padded)}
        # A line that is whole in one place only happens to be that long.
        whole = {line for (line, _), glue in glues.items() if glue is None}
        joined = [pair for pair in glues if pair[0] not in whole]
        # One line of a terminal's width is chance, if a sentence of its own follows.
        lone_cut = width in _TERMINAL_WIDTHS and not all(_SENTENCE.match(b) for _, b in joined)
        # A message that comes again has its length again, which shows no width.
        cuts = {_DIGITS.sub("0", line) for line, _ in joined}
        if anywhere and len(cuts) >= (1 if lone_cut else 2):
            return wrapping
        mid_sentence = any(find_stamp(line) and _WORDS.match(rest) for line, rest in joined)
        enough = max(1 if mid_sentence else 2, len(set(lines)) / 4)
        if not anywhere and longest and len(cuts) >= enough:
            return wrapping
    return None


def _unwrapped(blocks: Iterator[list[Line]], wrapping: _Wrapping) -> Iterator[list[Line]]:
    number, parts = 0, list[str]()
    for block in blocks:
        whole = []
        for line in block:
            short = 0 < len(parts) < 2 * _MAX_WRAPPED_LINES
            if short and (glue := wrapping.glue(parts[-1], line[1])) is not None:
                parts[-1:] = (parts[-1].rstrip(), glue, line[1])
                continue
            whole += [(number, "".join(parts))] if parts else []
            number, parts = line[0], [line[1]]
        yield whole
    yield [(number, "".join(parts))]


def _opening(line: str) -> str:
    return _DIGITS.sub("0", line[:16])[:5]


def _starts_a_line(line: str) -> bool:
    stamp = find_stamp(line)
    return bool(_START.match(line) or (stamp and stamp.start == 0 and stamp.origin))
