import subprocess
import sys

import pytest

from tests.support.servers import ROOT


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder of the tiny models."""
    folder = tmp_path_factory.mktemp("models")
    script = ROOT / "scripts" / "tiny-models.py"
    subprocess.run([sys.executable, script, folder], check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return tmp_path_factory.mktemp("logs")
