"""Sizes in bytes, as people write and read them."""

import re
from decimal import Decimal

from ..core.errors import InvalidInput

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB")


def parse_size(text: str) -> int:
    """`60GiB` and `60Gi` are powers of two; `60GB` and `60G` are powers of ten."""
    if found := _SIZE.fullmatch(text.strip()):
        number, prefix, binary = found.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(Decimal(number) * (1024 if binary else 1000) ** power)
        # No cache is a few bytes long: `60` has lost its unit.
        if size >= 4096:
            return size
    raise InvalidInput(
        f"{text!r} is not the size of a cache", remedy="Write a number and a unit, such as 60GiB."
    )


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{Decimal(size) / 1024**power:,.2f}".rstrip("0").rstrip(".") + f" {_UNITS[power]}"
