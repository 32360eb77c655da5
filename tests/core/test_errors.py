import pytest

from kvrail.core import errors, faults
from kvrail.core.address import Address
from kvrail.handshake.messages import Answer, Refusal, decode, encode


def test_an_error_reads_as_code_message_place_and_remedy():
    error = errors.PeerUnreachable("it is silent", remedy="Wake it.", peer="p:1", nic=None)
    assert str(error) == "[kvrail:peer_unreachable] it is silent (peer: p:1). Remedy: Wake it."


def test_only_a_bug_is_told_to_report_a_bug():
    assert faults.IneligibleTensor in errors.ERRORS_BY_CODE.values()
    kinds = errors.ERRORS_BY_CODE.items()
    assert [c for c, kind in kinds if kind.remedy == errors.KVRailError.remedy] == [
        "internal_error"
    ]


def test_a_code_cannot_be_taken_twice():
    with pytest.raises(TypeError, match="LeaseGone already has"):
        type("Twin", (errors.KVRailError,), {}, code="lease_gone")


def test_a_bug_keeps_its_cause():
    bug, known = KeyError("x"), errors.LeaseGone("gone")
    assert errors.as_kvrail_error(known) is known
    wrapped = errors.as_kvrail_error(bug)
    assert (wrapped.code, wrapped.__cause__) == ("internal_error", bug)


def test_every_error_keeps_its_kind_on_the_way_to_a_peer():
    for kind in errors.ERRORS_BY_CODE.values():
        frame = encode(1, Refusal.of(kind("why", gpu=3)))
        error = decode(frame, Answer).as_error(Address("p", 1))
        assert (type(error), error.message, error.remedy) == (kind, "why", kind.remedy)
        assert error.context == {"gpu": "3", "reported by": "p:1"}
