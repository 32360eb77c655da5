"""Describes cache tensors by their strides alone."""

import torch

from ..core.errors import Unsupported
from ..core.geometry import Layer


def attention_layer(name: str, tensor: torch.Tensor, address: int) -> Layer:
    """`tensor` is `[rows, heads, tokens, content]`, and is taken to hold all of a layer's heads."""
    _, heads, slots, content = tensor.shape
    if content > 1 and tensor.stride(3) != 1:
        raise Unsupported(
            f"the last dimension of layer {name} has the stride {tensor.stride(3)}",
            remedy="Keep the values of one head and token next to each other.",
        )
    size = tensor.element_size()
    return Layer(
        name=name,
        format=str(tensor.dtype).removeprefix("torch."),
        address=address,
        cell_bytes=content * size,
        row_stride=tensor.stride(0) * size,
        heads=heads,
        head_stride=tensor.stride(1) * size,
        slots=slots,
        slot_stride=tensor.stride(2) * size,
        total_heads=heads,
    )
