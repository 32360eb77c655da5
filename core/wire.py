"""Bytes on the wire: msgpack with size limits, checked against a msgspec schema.

Structs travel as maps and unknown keys are ignored, so a later release may add fields that have
defaults without a new version.
"""

from typing import Any, TypeVar, overload

import msgpack
import msgspec

from .errors import BadMessage

# The geometry of a 128-layer hybrid model packs to about 300 KiB, and the block list of ten
# million tokens to 3 MiB.
MAX_MESSAGE_BYTES = 8 << 20

_T = TypeVar("_T")


def pack(value: object) -> bytes:
    packed = msgpack.packb(msgspec.to_builtins(value, builtin_types=(bytes,)))
    assert packed is not None
    return packed


@overload
def unpack(data: bytes, schema: type[_T], *, limit: int = ...) -> _T: ...
@overload
def unpack(data: bytes, schema: Any, *, limit: int = ...) -> Any: ...
def unpack(data: bytes, schema: Any, *, limit: int = MAX_MESSAGE_BYTES) -> Any:
    name = getattr(schema, "__name__", "message")
    if len(data) > limit:
        raise BadMessage(f"a {name} of {len(data)} bytes is over the limit of {limit}")
    try:
        # unpackb refuses any length field that the input is too short to honour.
        plain = msgpack.unpackb(data, max_ext_len=0)
        return msgspec.convert(plain, schema, builtin_types=(bytes,))
    except (ValueError, TypeError, msgpack.UnpackException, msgspec.ValidationError) as error:
        reason = str(error)[:200] or type(error).__name__
        raise BadMessage(f"not a valid {name}: {reason!r}") from error
