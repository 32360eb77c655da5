import pytest
from msgspec.structs import replace

from kvrail.core import errors
from kvrail.core.address import Address
from kvrail.handshake.messages import Endpoint
from kvrail.handshake.secret import Secret
from kvrail.handshake.ticket import MAX_CHARACTERS, Ticket
from tests.golden.samples import SECRET, TICKET

TEXT = TICKET.seal(SECRET)


def test_no_character_can_be_changed_or_dropped():
    for at, character in enumerate(TEXT):
        for other in ("", "A" if character != "A" else "B"):
            with pytest.raises(errors.TicketError):
                Ticket.open(TEXT[:at] + other + TEXT[at + 1 :], SECRET)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (None, errors.MalformedTicket),
        ([TEXT], errors.MalformedTicket),
        (TEXT + "\n", errors.MalformedTicket),
        (TEXT + "A" * MAX_CHARACTERS, errors.MalformedTicket),
        (replace(TICKET, tokens=-1).seal(SECRET), errors.MalformedTicket),
        (TEXT.replace("kvr1", "kvr2"), errors.NewerTicket),
        (TICKET.seal(Secret(b"quite another secret")), errors.ForeignTicket),
        (TEXT[:20] + TEXT[24:28] + TEXT[24:], errors.ForgedTicket),
    ],
)
def test_each_kind_of_bad_ticket_has_its_own_error_which_does_not_quote_it(text, error):
    with pytest.raises(error) as raised:
        Ticket.open(text, SECRET)
    assert TEXT[30:60] not in str(raised.value)


def test_the_largest_ticket_is_well_within_the_limit():
    largest = replace(
        TICKET, issuer=Endpoint(Address("h" * 253, 65_535), bytes(16)), tokens=1 << 40
    )
    assert len(largest.seal(SECRET)) < MAX_CHARACTERS / 3
    assert Ticket.open(largest.seal(SECRET), SECRET) == largest
