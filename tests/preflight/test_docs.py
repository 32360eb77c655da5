"""The docs keep up with the codes and the checks."""

import re
from pathlib import Path

from kvrail.core.errors import ERRORS_BY_CODE
from kvrail.preflight.assess import CHECKS
from kvrail.preflight.findings import FINDING_REMEDIES

ROOT = Path(__file__).parents[2]


def test_troubleshooting_has_one_entry_for_each_code():
    page = (ROOT / "docs/troubleshooting.md").read_text()
    entries = re.findall(r"^### `(\w+)`\n\n[^#\n]", page, re.MULTILINE)
    # From the source, as an error's code is known only once its module has been imported.
    sources = (file for top in ROOT.glob("*/py.typed") for file in top.parent.rglob("*.py"))
    declared = re.findall(r'class \w+\([^)]*code="(\w+)"', "".join(map(Path.read_text, sources)))

    assert sorted(entries) == sorted({"internal_error", *declared, *FINDING_REMEDIES})


def test_no_finding_takes_an_errors_code():
    assert not FINDING_REMEDIES.keys() & ERRORS_BY_CODE.keys()


def test_the_preflight_page_lists_every_check():
    section = (ROOT / "docs/preflight.md").read_text().split("## Checks")[1].split("\n## ")[0]

    assert re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE) == list(CHECKS)
