"""Two servers, one for each failure policy, that take turns as the decoder."""

import os
import re
from contextlib import ExitStack

import pytest

from tests.support.faults import Target, assert_recovered
from tests.support.relay import Relays
from tests.support.servers import running


@pytest.fixture(scope="package")
def servers(models, tmp_path_factory):
    logs, by_policy = tmp_path_factory.mktemp("logs"), {}
    with ExitStack() as stack:
        for policy, verify in (("fail", "off"), ("recompute", "all")):
            relays = Relays()
            stack.callback(relays.close)
            settings = {**relays.settings, "verify": verify}
            server = Target(models / "dense", logs / policy, policy=policy, settings=settings)
            server.relays, by_policy[policy] = relays, server
        stack.enter_context(running(*by_policy.values()))
        yield by_policy
    for server in by_policy.values():
        assert os.environ["KVRAIL_SECRET"] not in server.log
        assert not re.search(r"kvr1\.[\w-]{40}", server.log)


@pytest.fixture(params=["fail", "recompute"])
def pair(request, servers):
    """(prefill, decode). Whatever the test did to them, the next request must work."""
    (prefill,) = (server for policy, server in servers.items() if policy != request.param)
    decode = servers[request.param]
    yield prefill, decode
    assert_recovered(prefill, decode)
    for server in (prefill, decode):
        report = server.status()
        assert (report["leases"], report["claims"], report["ranks"][0]["loads"]) == ([], [], [])
