import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrail.core.faults import IneligibleTensor
from kvrail.device.eligibility import ineligibility_reasons, is_registrable, require_registrable


def kinds(candidate, **rules):
    rules = {"allow_pageable": True, **rules}
    return [reason.kind for reason in ineligibility_reasons(candidate, **rules)]


def with_storage_of(size):
    tensor = torch.zeros(64)
    tensor.untyped_storage().resize_(size)
    return tensor


REFUSED = {
    "not_a_tensor": lambda: [1, 2],
    "empty": lambda: torch.zeros(0, 4),
    "null_pointer": lambda: with_storage_of(0),
    "outside_storage": lambda: with_storage_of(16),
    "meta": lambda: torch.zeros(4, device="meta"),
    "not_strided": lambda: torch.eye(4).to_sparse(),
    "requires_grad": lambda: torch.zeros(4, requires_grad=True),
    "overlapping": lambda: torch.zeros(4).expand(3, 4),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_each_reason_alone(kind):
    candidate = REFUSED[kind]()
    assert kinds(candidate) == [kind]
    assert not is_registrable(candidate, allow_pageable=True)
    with pytest.raises(IneligibleTensor, match="layer 3 cannot be registered"):
        require_registrable(candidate, name="layer 3", allow_pageable=True)


def test_every_reason_is_listed():
    tensor = torch.zeros(4, requires_grad=True).expand(2, 4)
    rules = {"device": "cuda:0", "allow_pageable": False}
    assert kinds(tensor, **rules) == ["requires_grad", "overlapping", "wrong_device", "pageable"]
    with pytest.raises(IneligibleTensor, match=r"grad.*overlap.*cuda:0.*pageable") as refusal:
        require_registrable(tensor, name="it", **rules)
    assert refusal.value.context["tensor"] == "it [2, 4] torch.float32 on cpu"


@pytest.mark.parametrize("order", list(itertools.permutations(range(4))), ids=str)
def test_a_layers_view_of_a_shared_storage_is_accepted_in_any_layout(order):
    # Layers, blocks, heads and tokens lie in `order`, with padding after each cell.
    sizes = (3, 5, 2, 4)
    storage = torch.zeros(*(sizes[axis] for axis in order), 10)
    layer = storage.permute(*(order.index(axis) for axis in range(4)), 4)[1, ..., :8]
    assert is_registrable(layer, device="cpu", allow_pageable=True)


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), min_size=1, max_size=3))
@settings(max_examples=60, deadline=None)
def test_no_overlap_goes_unnoticed(dimensions):
    offsets = torch.arange(200).as_strided(*zip(*dimensions, strict=True))
    assert offsets.unique().numel() == offsets.numel() or kinds(offsets) == ["overlapping"]
