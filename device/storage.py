"""The unit of registration."""

from dataclasses import dataclass, field

import torch


@dataclass(frozen=True, eq=False)
class Storage:
    """A tensor's whole storage, as it lay when it was registered."""

    index: int
    """Its number in pool addresses."""
    base: int
    length: int
    tensor: torch.Tensor = field(repr=False)
    """Keeps the memory alive."""
    label: str
    """The tensor's name, shape, dtype and device, for errors."""
    call_site: str
    """The `file:line` outside kvrail that registered it."""

    @property
    def device(self) -> torch.device:
        return self.tensor.device
