"""What one check answers."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from .findings import Finding
from .report import Check


class Outcome(NamedTuple):
    detail: str
    findings: Sequence[Finding] = ()
    known: bool = True
    """False if something that the check needs could not be read."""

    @property
    def check(self) -> Check:
        severities = {finding.severity for finding in self.findings}
        for severity in ("error", "warning"):
            if severity in severities:
                return Check(severity, self.detail)
        return Check("unknown" if not self.known else "info" if severities else "ok", self.detail)


def unknown(why: str) -> Outcome:
    return Outcome(why, known=False)


def listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for all the subjects of which the same is said."""
    subjects: dict[Finding, list[str]] = {}
    for finding in findings:
        said = msgspec.structs.replace(finding, subject="")
        subjects.setdefault(said, []).extend(finding.subject.split(", "))
    return [msgspec.structs.replace(said, subject=listed(of)) for said, of in subjects.items()]
