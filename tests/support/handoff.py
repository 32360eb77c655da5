"""One hand-off between two servers, with everything about it checked."""

import os

from kvrail.handshake.client import ControlClient
from kvrail.handshake.messages import AskGrant, Grant, Release
from kvrail.handshake.secret import Secret
from kvrail.handshake.ticket import Ticket
from tests.support.probe import assert_same_kv
from tests.support.waiting import eventually


def computed(server):
    return server.metric("prompt_tokens_by_source_total", source="local_compute")


def loaded(server):
    return server.metric("prompt_tokens_by_source_total", source="external_kv_transfer")


def assert_nothing_pinned(server):
    assert eventually(lambda: server.metric("kvrail_pinned_blocks") == 0)
    assert eventually(lambda: server.metric("kv_cache_usage_perc") == 0)


def check_hand_off(prefill, decode, prompt, folder, *, same_tokens=True, cached=range(1)):
    """The KV bytes are equal on both sides, and `decode` computes only the last token.

    It loads the others, but for some number in `cached`, which it has already.
    """
    params = prefill.prefill(prompt)
    secret, holder = Secret.load(), os.urandom(8)
    ticket = Ticket.open(params["kvrail_ticket"], secret)
    folder = folder / holder.hex()
    folder.mkdir()
    client = ControlClient(ticket.issuer.address, secret, 30)
    try:
        grant = client.ask(AskGrant(ticket.lease, holder, 60, ticket.origin.weights.stamp), Grant)
        prefill.call_probe("save_blocks", f"{folder}/p", [(b.ids, b.first) for b in grant.blocks])
        decode.call_probe("save_next_load", f"{folder}/d")
        before = computed(decode), loaded(decode)
        answer = decode.tokens(prompt, params)
        client.tell(Release([(ticket.lease, holder)]))
    finally:
        client.close(linger_ms=5000)
    assert_same_kv(folder / "p", folder / "d", len(prompt) - 1)
    assert eventually(lambda: computed(decode) == before[0] + 1)
    assert len(prompt) - 1 - (loaded(decode) - before[1]) in cached
    if same_tokens:
        assert answer == decode.alone(prompt)
    assert_nothing_pinned(prefill)
    return answer
