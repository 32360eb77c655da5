"""An open RDMA device."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from ..core.faults import ProviderMismatch
from . import verbs
from .ports import Port


class Limits(NamedTuple):
    max_mr: int
    max_mr_size: int
    max_qp_wr: int
    max_cqe: int
    max_qp_rd_atom: int
    """The READs that one queue pair can answer at once."""
    max_qp_init_rd_atom: int
    """The READs that one queue pair can have outstanding."""


class Nic:
    """A device's context and protection domain. Its regions and queues must close before it."""

    def __init__(self, ports: Sequence[Port]) -> None:
        """`ports` are those of one device that will be used."""
        api = verbs.load()
        self.name = ports[0].device
        self.pci_address = ports[0].pci_address
        self.description = " and ".join(port.describe() for port in ports)
        with ExitStack() as stack, verbs.checked("opening the device", nic=self.description):
            offered = [os.fsdecode(device.name) for device in api.device.get_device_list()]
            if self.name not in offered:
                raise ProviderMismatch(
                    f"the kernel has {self.name}, but libibverbs offers "
                    f"{', '.join(offered) or 'no device'}",
                    nic=self.description,
                )
            self.context = stack.enter_context(api.device.Context(name=self.name))
            self.domain = stack.enter_context(api.pd.PD(self.context))
            attributes = self.context.query_device()
            self.limits = Limits(*(getattr(attributes, name) for name in Limits._fields))
            self._resources = stack.pop_all()

    def close(self) -> None:
        with verbs.checked("closing the device", nic=self.description):
            self._resources.close()
