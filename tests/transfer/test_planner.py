"""The planner against plain torch indexing, which shares no code with it."""

import random
from array import array
from dataclasses import dataclass

import msgspec
import numpy as np
import pytest
import torch

from kvrail.core.errors import IncompatiblePeer, InvalidBlocks, OutOfBounds
from kvrail.core.geometry import BlockList, Geometry, Group, Layer
from kvrail.core.memory import AddressMap
from kvrail.transfer import _native
from kvrail.transfer.planner import Planner

LAYOUTS = ["LBNHC", "LBHNC", "BLHNC", "BLNHC", "LHBNC", "BHLNC"]
BLOCKS = 48


@dataclass
class Kind:
    """Layers of a model that are alike."""

    names: list
    heads: int
    content: int
    group: int


@dataclass
class Rank:
    geometry: Geometry
    pools: list
    views: dict
    """By layer: (bytes as [block, head, token, content], first head)."""


def build_rank(kinds, groups, layout, split, shard, shards, stage=(0, 1), padding=0):
    pools, views, layers = [], {}, []
    for kind in kinds:
        names = kind.names[stage[0] :: stage[1]]
        if not names:
            continue
        group = groups[kind.group]
        rows = 1 if group.recurrent or group.block_size % split else split
        heads = max(kind.heads // shards, 1)
        first_head = shard * kind.heads // shards
        slots = 3 if group.recurrent else group.block_size // rows
        sizes = {"L": len(names), "B": BLOCKS * rows, "H": heads, "N": slots}
        shape = [sizes[axis] for axis in layout[:-1]] + [kind.content + padding]
        pool = torch.randint(1, 256, shape, dtype=torch.uint8)
        logical = pool.permute([layout.index(axis) for axis in "LBHNC"])[..., : kind.content]
        for name, view in zip(names, logical, strict=True):
            views[name] = view.unflatten(0, (BLOCKS, rows)), first_head
            layers.append(
                Layer(
                    name=name,
                    group=kind.group,
                    format="bytes",
                    address=len(pools) << 44 | view.storage_offset(),
                    cell_bytes=kind.content,
                    rows_per_block=rows,
                    row_stride=view.stride(0),
                    head_stride=view.stride(1),
                    slot_stride=view.stride(2),
                    slots=slots,
                    heads=heads,
                    first_head=first_head,
                    total_heads=kind.heads,
                )
            )
        pools.append(pool)
    geometry = Geometry(
        num_blocks=BLOCKS, groups=tuple(groups), layers=tuple(layers), shard=shard, shards=shards
    )
    geometry.check_within(AddressMap([(0, pool.numel()) for pool in pools], "a test"), "a test")
    return Rank(geometry, pools, views)


def cell(rank, name, blocks, group, head, position):
    view, first_head = rank.views[name]
    slots = view.shape[3]
    block, within = (0, position) if group.recurrent else divmod(position, group.block_size)
    block_id = blocks.ids[block - blocks.first]
    return view[block_id, within // slots, head - first_head, within % slots]


def carry_out(pieces, source, destination):
    for theirs, ours, length in zip(*(words.tolist() for words in pieces), strict=True):
        target = destination.pools[ours >> 44].view(-1).numpy()[ours % 2**44 :]
        assert len(target) >= length
        origin = source and source.pools[theirs >> 44].view(-1).numpy()[theirs % 2**44 :]
        target[:length] = origin[:length] if source else 0


def draw_blocks(draw, groups, tokens, starts):
    free = draw.sample(range(BLOCKS), BLOCKS)
    lists = []
    for group, start in zip(groups, starts, strict=True):
        first = 0 if group.recurrent else start // group.block_size
        count = 1 if group.recurrent else -(-tokens // group.block_size) - first
        lists.append(BlockList([free.pop() for _ in range(count)], first))
    return lists


@pytest.mark.parametrize("seed", range(150))
def test_a_plan_does_what_indexing_does(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kinds = [Kind(["a0", "a1", "a2"], draw.choice([1, 2, 4]), draw.choice([1, 4, 6]), 0)]
    extras = [Kind(["latent"], 1, 9, 0), Kind(["w0", "w1"], 2, 4, 1), Kind(["s0", "s1"], 4, 2, 2)]
    kinds += [kind for kind in extras if draw.random() < 0.5]
    our_window = draw.choice([4, 8])

    def draw_groups(window_block):
        return [
            Group(block_size=draw.choice([3, 4, 6, 8, 16])),
            Group(block_size=window_block, windowed=True),
            Group(block_size=64, recurrent=True),
        ]

    their_groups, our_groups = (
        draw_groups(our_window * draw.choice([1, 2])),
        draw_groups(our_window),
    )
    their_tp, their_pp, our_tp = draw.choice([1, 2, 4]), draw.choice([1, 2]), draw.choice([1, 2, 4])
    layout, split, padding = draw.choice(LAYOUTS), draw.choice([1, 2]), draw.choice([0, 0, 3])
    sources = [
        build_rank(kinds, their_groups, layout, split, shard, their_tp, (stage, their_pp), padding)
        for stage in range(their_pp)
        for shard in range(their_tp)
    ]
    holders = {}
    for source in sources:
        for name, (view, first) in source.views.items():
            for head in range(view.shape[2]):
                # Replicas hold the same bytes.
                original = holders.setdefault((name, first + head), source).views[name]
                view[:, :, head] = original[0][:, :, first + head - original[1]]

    ours = (kinds, our_groups, draw.choice(LAYOUTS), draw.choice([1, 2]), draw.randrange(our_tp))
    stage = draw.choice([(0, 1), (0, 2), (1, 2)])
    local, expected = (build_rank(*ours, our_tp, stage) for _ in range(2))
    for pool, copy in zip(local.pools, expected.pools, strict=True):
        copy.copy_(pool)

    tokens = draw.randint(1, 60)
    cached = draw.randrange(tokens) // our_groups[0].block_size * our_groups[0].block_size
    window_start = draw.randrange(tokens)
    theirs = draw_blocks(draw, their_groups, tokens, [0, window_start, 0])
    target = draw_blocks(draw, our_groups, tokens, [cached, max(cached, window_start), 0])
    zero_rest = draw.random() < 0.5

    needed = 0
    for layer in local.geometry.layers:
        group, blocks = our_groups[layer.group], target[layer.group]
        listed = range(
            blocks.first * group.block_size, (blocks.first + len(blocks.ids)) * group.block_size
        )
        for head in range(layer.first_head, layer.first_head + layer.heads):
            for position in range(3) if group.recurrent else listed:
                here = cell(expected, layer.name, blocks, group, head, position)
                if group.recurrent or cached <= position < tokens:
                    side = theirs[layer.group], their_groups[layer.group]
                    here[:] = cell(holders[layer.name, head], layer.name, *side, head, position)
                    needed += len(here)
                elif position >= tokens and zero_rest:
                    here[:] = 0

    planner = Planner([source.geometry for source in sources], local.geometry)
    plan = planner.plan(theirs, target, range(cached, tokens), zero_rest=zero_rest)
    for rank, pieces in plan.reads.items():
        carry_out(pieces.pieces(), sources[rank], local)
    carry_out(plan.zeros, None, local)
    assert all(map(torch.equal, local.pools, expected.pools))
    assert sum(pieces.total_bytes for pieces in plan.reads.values()) == needed


@pytest.mark.parametrize("seed", range(100))
def test_context_parallel_ranks_get_the_tokens_that_are_dealt_to_them(seed):
    draw = random.Random(seed)
    kinds, tokens = [Kind(["a0", "a1"], 1, 4, 0)], draw.randint(1, 90)

    def draw_side():
        """Its ranks, its blocks, and for each token the rank and the position there."""
        among, run = draw.choice([1, 2, 3, 4]), draw.choice([1, 2, 4])
        group = Group(block_size=draw.choice([4, 8, 12]), token_shards=among, interleave=run)
        layout, split = draw.choice(LAYOUTS), draw.choice([1, 2])
        ranks = [build_rank(kinds, [group], layout, split, shard, among) for shard in range(among)]
        for shard, rank in enumerate(ranks):
            rank.geometry = msgspec.structs.replace(rank.geometry, token_shard=shard)
        owners = [token // run % among for token in range(tokens)]
        places = [(ranks[one], owners[:token].count(one)) for token, one in enumerate(owners)]
        return ranks, BlockList(draw.sample(range(BLOCKS), -(-tokens // group.span))), places

    def cells(place, blocks):
        rank, position = place
        group = rank.geometry.groups[0]
        return [cell(rank, name, blocks, group, 0, position).tolist() for name in kinds[0].names]

    (sources, theirs, origins), (targets, ours, places) = draw_side(), draw_side()
    start, moved = draw.randrange(tokens), 0
    expected = [cells(place, ours) for place in places[:start]]
    expected += [cells(place, theirs) for place in origins[start:]]
    for local in targets:
        planner = Planner([source.geometry for source in sources], local.geometry)
        for rank, pieces in planner.plan([theirs], [ours], range(start, tokens)).reads.items():
            carry_out(pieces.pieces(), sources[rank], local)
            moved += pieces.total_bytes
    assert [cells(place, ours) for place in places] == expected
    assert moved == (tokens - start) * 2 * 4


def dense(layout="LBHNC", block_size=4, heads=2, layers=4, shard=0, shards=1):
    kinds = [Kind([f"a{index}" for index in range(layers)], heads, 8, 0)]
    return build_rank(kinds, [Group(block_size=block_size)], layout, 1, shard, shards).geometry


def count_pieces(source, local, theirs, ours):
    plan = Planner([source], local).plan(
        [BlockList(theirs)], [BlockList(ours)], range(4 * len(ours))
    )
    return plan.reads[0].size


def test_adjacent_bytes_become_one_piece():
    assert count_pieces(dense(), dense(), [5, 9, 2], [1, 7, 3]) == 3 * 4
    assert count_pieces(dense(), dense(), [5, 6, 7], [1, 2, 3]) == 4
    assert count_pieces(dense("BLHNC"), dense("BLHNC"), [5, 9, 2], [1, 7, 3]) == 3
    assert count_pieces(dense("BLHNC"), dense("BLHNC"), [5, 6, 7], [1, 2, 3]) == 1


def test_replicated_heads_are_read_once_and_spread_over_the_replicas():
    sources = [dense(heads=1, shard=shard, shards=4) for shard in range(4)]
    plan = Planner(sources, dense(heads=1)).plan([BlockList([1])], [BlockList([2])], range(4))
    assert [pieces.total_bytes for pieces in plan.reads.values()] == [32] * 4


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        ([-1, 2], "block -1 is outside the pool of 48"),
        ([2, BLOCKS], "block 48 is outside the pool of 48"),
        ([2, 2**62], f"block {2**62} is outside"),
        ([47, 47], "block 47 is listed twice"),
        ([2**70, 1], "integers from 0 to 47"),
        ([1.0, 2.0], "integers from 0 to 47"),
        ([1], "hold positions 0 to 4, but 0 to 8 are needed"),
    ],
)
@pytest.mark.parametrize("side", ["source", "destination"])
def test_bad_ids_are_refused(bad, fault, side):
    lists = {
        "source": [BlockList([1, 2])],
        "destination": [BlockList([1, 2])],
        side: [BlockList(bad)],
    }
    with pytest.raises(InvalidBlocks, match=f"{side}.*{fault}"):
        Planner([dense()], dense()).plan(**lists, tokens=range(8))


def test_two_groups_may_not_list_one_block():
    kinds = [Kind(["a"], 1, 8, 0), Kind(["b"], 1, 8, 1)]
    geometry = build_rank(kinds, [Group(block_size=4)] * 2, "LBHNC", 1, 0, 1).geometry
    apart, overlapping = [BlockList([0]), BlockList([8])], [BlockList([8]), BlockList([8])]
    with pytest.raises(InvalidBlocks, match="destination block 8 is listed twice"):
        Planner([geometry], geometry).plan(apart, overlapping, range(4))


@pytest.mark.parametrize(
    ("ids", "first", "rows", "error", "message"),
    [
        (array("q", [1]), 0, (1, 32, 4, 8, (0, 1, 4)), ValueError, "no listed block"),
        (array("q", [1, 2]), 1, (1, 32, 4, 8, (0, 1, 4)), ValueError, "no listed block"),
        (array("q", [1, 2]), 0, (1, 32, 0, 8, (0, 1, 4)), ValueError, "must be positive"),
        (array("q", [1, 2]), 0, (1, 32, 4, 8, (0, 0, 4)), ValueError, "must be positive"),
        (array("i", [1, 2]), 0, (1, 32, 4, 8, (0, 1, 4)), TypeError, "int64"),
    ],
)
def test_the_native_walk_does_not_rely_on_the_planners_checks(ids, first, rows, error, message):
    good, bad = (array("q", [3, 4]), 0, (1, 32, 4, 8, (0, 1, 4))), (ids, first, rows)
    for sides in ((good, bad), (bad, good)):
        with pytest.raises(error, match=message):
            _native.find_segments(*sides, 0, 8)


def changed(geometry, **fields):
    layers = tuple(msgspec.structs.replace(layer, **fields) for layer in geometry.layers)
    return msgspec.structs.replace(geometry, layers=layers)


def test_pages_that_cannot_be_cut_move_whole_or_not_at_all():
    whole = changed(dense(), cuttable=False)
    plan = Planner([whole], whole).plan([BlockList([1, 5])], [BlockList([7, 2])], range(5))
    assert np.array_equal(plan.reads[0].pieces().length, [2 * 4 * 8] * 8)
    with pytest.raises(IncompatiblePeer, match="cannot be cut, is 4 here and 8 there"):
        Planner([changed(dense(block_size=8), cuttable=False)], whole)


def test_every_differing_field_is_named():
    theirs = msgspec.structs.replace(changed(dense(), format="fp8"), fingerprint={"revision": "b"})
    ours = msgspec.structs.replace(dense(layers=5), fingerprint={"revision": "a"})
    with pytest.raises(IncompatiblePeer) as refusal:
        Planner([theirs], ours)
    for part in (
        "revision is a here and b there",
        "format is bytes here and fp8",
        "a4 exists only",
    ):
        assert part in str(refusal.value)


@pytest.mark.parametrize("field", ["fingerprint", "model"])
def test_a_key_that_only_one_side_has_is_a_difference_unless_it_may_be_unknown(field):
    plain, overridden, located = (
        msgspec.structs.replace(dense(), **{field: {"dtype": "float32", **more}})
        for more in ({}, {"config.scale": "2"}, {"weights": "0123", "config.scale": "null"})
    )
    for pair in ((plain, overridden), (overridden, plain)):
        with pytest.raises(IncompatiblePeer, match=r"config\.scale is (2|null) here"):
            Planner([pair[0]], pair[1])
    assert Planner([plain], located).plan([BlockList([1])], [BlockList([2])], range(1)).reads


@pytest.mark.parametrize("windowed", [False, True])
def test_a_windows_size_can_be_ignored_only_if_no_layer_has_a_window(windowed):
    field, groups = "config.sliding_window", (Group(block_size=4, windowed=windowed),)
    theirs, ours = (
        msgspec.structs.replace(dense(), groups=groups, model={field: size})
        for size in ("40", "128")
    )
    if windowed:
        with pytest.raises(IncompatiblePeer, match="is 128 here and 40 there") as refusal:
            Planner([theirs], ours, [field])
        assert "ignore_differences" not in refusal.value.remedy
    else:
        assert Planner([theirs], ours, [field]).ranks == [0]


def test_a_geometry_that_leaves_its_storage_is_refused():
    size = 4 * BLOCKS * 2 * 4 * 8
    dense().check_within(AddressMap([(0, size)], "it"), "it")
    with pytest.raises(OutOfBounds, match="layer a3"):
        dense().check_within(AddressMap([(0, size - 1)], "it"), "it")


def test_layers_that_share_their_kv_move_once():
    geometry = dense(layers=1)
    alias = msgspec.structs.replace(geometry.layers[0], name="borrower")
    sharing = msgspec.structs.replace(geometry, layers=(*geometry.layers, alias))
    assert count_pieces(sharing, sharing, [5, 9], [1, 7]) == 2


def test_windows_and_states_wait_for_the_closing_read():
    kinds = [Kind(["full"], 1, 8, 0), Kind(["window"], 1, 8, 1), Kind(["state"], 1, 8, 2)]
    groups = [Group(block_size=4, **kind) for kind in ({}, {"windowed": True}, {"recurrent": True})]
    geometry = build_rank(kinds, groups, "LBHNC", 1, 0, 1).geometry
    blocks = [BlockList([1, 2, 3]), BlockList([4, 5], 1), BlockList([6])]

    def bytes_by_group(tokens, closing):
        plan = Planner([geometry], geometry).plan(blocks, blocks, tokens, closing=closing)
        pieces = plan.reads[0].pieces()
        return [int(pieces.length[pieces.source >> 44 == group].sum()) for group in range(3)]

    assert bytes_by_group(range(6), closing=range(0)) == [6 * 8, 0, 0]
    assert bytes_by_group(range(6, 10), closing=range(10)) == [4 * 8, 6 * 8, 3 * 8]
