import os

import pytest


def need(present, what):
    """Skip without `what`, except in CI, where a skip would hide a broken set-up."""
    if not present:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"needs {what}, which scripts/test.sh installs")
