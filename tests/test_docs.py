"""The manual against the code."""

import re
import subprocess
import sys

import pytest

from kvrail.core.settings import Settings
from tests.support.servers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
def test_the_engines_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/engine.md").read_text(), re.S)
    output = subprocess.check_output([sys.executable, "-c", example], text=True)
    assert output.startswith("786432 bytes in 12 pieces over ")


def test_every_setting_is_described():
    described = re.findall(
        r"^\| `([a-z_]+)` \|", (ROOT / "docs/configuration.md").read_text(), re.M
    )
    assert sorted(described) == sorted(Settings.__struct_fields__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
