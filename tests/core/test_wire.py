import pytest

from kvrail.core import wire
from kvrail.core.errors import BadMessage
from kvrail.core.geometry import BlockList


def test_a_field_from_a_later_release_is_ignored():
    assert wire.unpack(wire.pack({"ids": [1], "novel": b"x"}), BlockList) == BlockList([1])


def test_the_limit_is_above_the_block_list_of_ten_million_tokens():
    blocks = BlockList([*range(1 << 20, (1 << 20) + 10_000_000 // 16)])
    assert len(wire.pack(blocks)) < wire.MAX_MESSAGE_BYTES / 2


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"\xdd\xff\xff\xff\xff", id="four billion items, promised"),
        pytest.param(b"\x91" * 100_000, id="nested"),
        pytest.param(b"\x81\x90\x00", id="a list as a key"),
        pytest.param(b"\xd6\xff\x00\x00\x00\x00", id="an extension"),
        pytest.param(b"\xa1\xff", id="not UTF-8"),
        pytest.param(wire.pack({"ids": []}) + b"\x00", id="more follows"),
        pytest.param(wire.pack({"ids": [], "first": -1}), id="out of range"),
        pytest.param(wire.pack({"ids": [], "x": bytes(wire.MAX_MESSAGE_BYTES)}), id="too long"),
    ],
)
def test_anything_else_is_a_bad_message(data):
    with pytest.raises(BadMessage, match="BlockList"):
        wire.unpack(data, BlockList)
