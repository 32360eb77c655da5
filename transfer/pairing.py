"""Decides, once for each peer, which of its ranks supplies which part of each local layer."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from math import lcm
from typing import NamedTuple

from msgspec.structs import replace

from ..core.errors import IncompatiblePeer
from ..core.geometry import Geometry, Group, Layer
from ..core.log import logger, printable
from ..core.settings import is_ignorable

_DIFFERENCES_SHOWN = 12
# As JSON has it, so a key that is absent equals one that is None.
_UNSET = "null"
# These depend on where an engine's files are, and on whether it has a drafter.
_MAY_BE_UNKNOWN = ("weights", "revision")
_WINDOWS = ("config.sliding_window", "config.attention_chunk_size")

_Holders = dict[str, list[tuple[int, Layer]]]


class Pair(NamedTuple):
    """`heads` of `source`, on the peer's rank `rank`, go to `destination`."""

    rank: int
    source: Layer
    destination: Layer
    heads: range


class _Difference(NamedTuple):
    field: str
    ours: object
    theirs: object


def in_common_terms(*geometries: Geometry) -> list[Geometry]:
    """Each layer's `detail` takes effect, unless one side is of the first release."""
    detailed = all(any(layer.detail for layer in each.layers) for each in geometries if each.layers)

    def revised(layer: Layer) -> Layer:
        if not (detailed and (detail := layer.detail)):
            return replace(layer, detail=None)
        heads = {"first_head": detail.first_head, "total_heads": detail.total_heads}
        return replace(layer, format="", cuttable=detail.cuttable, **heads)

    return [replace(each, layers=tuple(map(revised, each.layers))) for each in geometries]


def pair_layers(
    sources: Sequence[Geometry], local: Geometry, ignored: Collection[str] = ()
) -> list[Pair]:
    """Cover every local cell exactly once, or name each field that stands in the way."""
    holders: _Holders = defaultdict(list)
    for rank, source in enumerate(sources):
        for layer in source.layers:
            holders[layer.name].append((rank, layer))
    _require_compatible(sources, local, holders, ignored)

    # Layers that share their KV are the same bytes under several names.
    distinct = {(layer.group, layer.address): layer for layer in local.layers}
    pairs: list[Pair] = []
    for turn, layer in enumerate(distinct.values()):
        rank, first = holders[layer.name][0]
        theirs = sources[rank].groups[first.group]
        for shard in _token_shards_needed(theirs, local.groups[layer.group], local.token_shard):
            owners = [
                (rank, source)
                for rank, source in holders[layer.name]
                if sources[rank].token_shard % theirs.token_shards == shard
            ]
            pairs += _cover(layer, owners, sources, local, turn)
    return pairs


def _token_shards_needed(theirs: Group, ours: Group, our_shard: int) -> list[int]:
    if theirs.token_shards == 1:
        return [0]
    if ours.token_shards == 1:
        return list(range(theirs.token_shards))
    period = lcm(theirs.interleave * theirs.token_shards, ours.interleave * ours.token_shards)
    return sorted({theirs.owner_of(t) for t in range(period) if ours.owner_of(t) == our_shard})


def _cover(
    layer: Layer,
    holders: list[tuple[int, Layer]],
    sources: Sequence[Geometry],
    local: Geometry,
    turn: int,
) -> Iterator[Pair]:
    head, stop = layer.first_head, layer.first_head + layer.heads
    while head < stop:
        replicas = [(r, s) for r, s in holders if s.first_head <= head < s.first_head + s.heads]
        if not replicas:
            raise IncompatiblePeer(f"no rank of the peer holds head {head} of {layer.name}")
        opposite = [(r, s) for r, s in replicas if _face_each_other(sources[r], local)] or replicas
        rank, source = opposite[turn % len(opposite)]
        heads = range(head, min(stop, source.first_head + source.heads))
        yield Pair(rank, source, layer, heads)
        head = heads.stop


def _face_each_other(a: Geometry, b: Geometry) -> bool:
    """Whether the two ranks' shares of their tensor-parallel groups overlap."""
    return (
        a.shard * b.shards < (b.shard + 1) * a.shards
        and b.shard * a.shards < (a.shard + 1) * b.shards
    )


def _require_compatible(
    sources: Sequence[Geometry], local: Geometry, holders: _Holders, ignored: Collection[str]
) -> None:
    found: dict[str, str] = {}
    has_window = any(group.windowed for group in local.groups)

    def may_differ(field: str) -> bool:
        # A window decides which blocks the peer still has.
        return is_ignorable(field) and not (has_window and field in _WINDOWS)

    def note(differences: Iterator[_Difference], where: str = "") -> None:
        for field, ours, theirs in differences:
            if ours != theirs and field not in found:
                found[field] = f"{field} is {ours} here and {theirs} there{where}"

    for source in sources:
        note(_model_fields(local, source))
    for layer in local.layers:
        if not holders[layer.name]:
            found.setdefault("layer", f"layer {layer.name} exists only here")
        for rank, other in holders[layer.name]:
            where = f" (layer {layer.name})"
            note(_meaning(layer, other), where)
            note(_shape(local, layer, sources[rank], other), where)
    for field in [field for field in ignored if field in found and may_differ(field)]:
        text = f"kvrail goes on, by ignore_differences, though {found.pop(field)}"
        logger.warning("%s", printable(text))
    if found:
        shown = list(found.values())[:_DIFFERENCES_SHOWN]
        error = IncompatiblePeer("the peer's cache does not fit ours: " + "; ".join(shown))
        if all(map(may_differ, found)):
            names = json.dumps(list(found)[:_DIFFERENCES_SHOWN])
            error.remedy += (
                f" If you know that the KV is the same, add {names} to ignore_differences."
            )
        if any("block size" in field for field in found):
            error.remedy += " Block sizes follow from --block-size and the attention backend."
        raise error


def _model_fields(local: Geometry, source: Geometry) -> Iterator[_Difference]:
    current = local.model and source.model
    here, there = (side.model if current else side.fingerprint for side in (local, source))
    for field in here | there:
        ours, theirs = here.get(field, _UNSET), there.get(field, _UNSET)
        if _UNSET not in (ours, theirs) or not field.endswith(_MAY_BE_UNKNOWN):
            yield _Difference(field, ours, theirs)


def _meaning(ours: Layer, theirs: Layer) -> Iterator[_Difference]:
    yield _Difference("format", ours.format, theirs.format)
    if not (ours.detail and theirs.detail):
        return
    here, there = ours.detail.traits, theirs.detail.traits
    for name in here | there:
        yield _Difference(name, here.get(name), there.get(name))
    scales = dict(enumerate(theirs.detail.scales, theirs.first_head))
    for head, scale in enumerate(ours.detail.scales, ours.first_head):
        yield _Difference("scales", scale, scales.get(head, scale))


def _shape(local: Geometry, ours: Layer, source: Geometry, theirs: Layer) -> Iterator[_Difference]:
    here, there = local.groups[ours.group], source.groups[theirs.group]
    yield _Difference("bytes per head and token", ours.cell_bytes, theirs.cell_bytes)
    yield _Difference("total heads", ours.total_heads, theirs.total_heads)
    yield _Difference("recurrent", here.recurrent, there.recurrent)
    yield _Difference("windowed", here.windowed, there.windowed)
    if here.recurrent:
        yield _Difference("state length", ours.slots, theirs.slots)
        return
    yield _Difference("pages can be cut", ours.cuttable, theirs.cuttable)
    if not ours.cuttable:
        whole = ", of pages that cannot be cut,"
        rows = here.block_size // ours.rows_per_block, there.block_size // theirs.rows_per_block
        yield _Difference(f"kernel block size{whole}", *rows)
        yield _Difference(f"cells in a kernel block{whole}", ours.slots, theirs.slots)
        yield _Difference(f"token stride{whole}", ours.slot_stride, theirs.slot_stride)
        if any(side.token_shards > 1 and side.interleave % rows[0] for side in (here, there)):
            mine, other = (f"{side.token_shards} by {side.interleave}" for side in (here, there))
            yield _Difference(f"context parallelism and its interleave{whole}", mine, other)
    if here.windowed and not here.reach and there.block_size % here.block_size:
        # Our oldest live block could begin before theirs, and no window says that it may.
        sizes = here.block_size, there.block_size
        yield _Difference("block size, which for this layer must divide the peer's,", *sizes)
