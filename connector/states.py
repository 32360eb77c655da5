"""Describes a recurrent layer's page as parts that each shard by their own rule.

A page packs a convolution's recent inputs and a state matrix for each head. The convolution's
channels are several projections side by side, and tensor parallelism cuts each of them.
"""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

from msgspec.structs import replace
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.kv_cache_interface import MambaSpec

from ..core.geometry import Layer


class _Channels(NamedTuple):
    name: str
    size: int
    replicated: bool = False


def state_layers(page: Layer, spec: MambaSpec, module: Any, shard: int, shards: int) -> list[Layer]:
    if spec.tp_replicated:
        shard, shards = 0, 1
    states = list(_states(page, spec))
    channels = _convolution_channels(spec, module, shards)
    if channels is None:
        # Of an unknown kind: it can still move between ranks that hold the same share.
        return [
            replace(
                state,
                format=f"{state.format} {list(shape)}, one of {shards} shards",
                first_head=shard,
                total_heads=shards,
            )
            for state, shape in zip(states, spec.shapes, strict=True)
        ]
    convolution, matrices = states
    heads = spec.shapes[1][0]
    per_head = matrices.cell_bytes // heads
    return [
        *_convolution(convolution, spec, channels, shard, shards),
        replace(
            matrices,
            cell_bytes=per_head,
            heads=heads,
            head_stride=per_head,
            first_head=shard * heads,
            total_heads=shards * heads,
        ),
    ]


def _states(page: Layer, spec: MambaSpec) -> Iterator[Layer]:
    """Each state of the page, as one cell."""
    offset = 0
    for number, (shape, dtype) in enumerate(zip(spec.shapes, spec.dtypes, strict=True)):
        size = prod(shape) * dtype.itemsize
        yield replace(
            page,
            name=f"{page.name}[{number}]",
            format=f"{spec.mamba_type.name} {str(dtype).removeprefix('torch.')}",
            address=page.address + offset,
            cell_bytes=size,
        )
        offset += -(-size // spec.state_alignment) * spec.state_alignment


def _convolution_channels(spec: MambaSpec, module: Any, shards: int) -> list[_Channels] | None:
    if [len(shape) for shape in spec.shapes] != [2, 3]:
        return None
    width = spec.shapes[0][0 if is_conv_state_dim_first() else 1]
    heads, head_size, _ = spec.shapes[1]
    values = heads * head_size
    half, odd = divmod(width - values, 2)
    if half <= 0 or odd:
        return None
    if spec.mamba_type.name == "GDN_ATTN":
        return [_Channels("q", half), _Channels("k", half), _Channels("v", values)]
    group_size = getattr(getattr(module, "norm", None), "group_size", None)
    if spec.mamba_type.name == "MAMBA2" and group_size:
        # B and C belong to groups of heads. Every rank has a copy of a model's only group.
        shared = group_size == values * shards
        return [_Channels("x", values), _Channels("B", half, shared), _Channels("C", half, shared)]
    return None


def _convolution(
    state: Layer, spec: MambaSpec, parts: list[_Channels], shard: int, shards: int
) -> Iterator[Layer]:
    size, (outer, inner) = spec.dtypes[0].itemsize, spec.shapes[0]
    if is_conv_state_dim_first():
        steps, step_stride, channel_stride = inner, size, inner * size
    else:
        steps, step_stride, channel_stride = outer, inner * size, size
    address = state.address
    for part in parts:
        yield replace(
            state,
            name=f"{state.name}.{part.name}",
            address=address,
            cell_bytes=size,
            slots=steps,
            slot_stride=step_stride,
            heads=part.size,
            head_stride=channel_stride,
            first_head=0 if part.replicated else shard * part.size,
            total_heads=part.size if part.replicated else shards * part.size,
        )
        address += part.size * channel_stride
