import pytest

from kvrail.device import allocator
from kvrail.preflight.node import process


@pytest.fixture
def plain_process(monkeypatch):
    """Keeps the test process's own variables and network out of a report."""
    for name in (*allocator.VARIABLES, "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(process, "address", lambda settings: ("192.0.2.1", None))
