"""Where a GPU and a NIC lie, and what in the machine can come between them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..core.errors import KVRailError
from ..core.faults import AcsRedirect, CrossSocketPath, TranslatingIommu
from ..device.gpus import Gpu, describe_gpu, find_gpu
from ..device.pci import (
    PathClass,
    bridges_between,
    path_class,
    read_pci_device,
    redirecting_bridges,
)
from ..device.sysfs import SYSFS


@dataclass(frozen=True)
class Placement:
    nic: str
    gpu: str | None = None
    """None for host memory."""
    path: PathClass | None = None
    bridges: tuple[str, ...] = ()
    redirecting: tuple[str, ...] = ()
    iommu: str | None = None
    """The type of the NIC's IOMMU group, if it translates."""
    bar1_free: int | None = None

    @classmethod
    def read(
        cls,
        nic: str,
        nic_address: str | None,
        torch_index: int | None,
        gpus: list[Gpu] | None = None,
        sysfs: Path = SYSFS,
    ) -> Self:
        nic_pci = read_pci_device(nic_address, sysfs)
        if nic_pci and nic_pci.numa_node is not None:
            nic += f", NUMA node {nic_pci.numa_node}"
        if torch_index is None:
            return cls(nic)
        gpu = find_gpu(torch_index, gpus)
        description = describe_gpu(torch_index, gpus, sysfs)
        gpu_pci = read_pci_device(gpu.pci_address, sysfs) if gpu else None
        bar1_free = gpu.bar1_free if gpu else None
        if not (gpu_pci and nic_pci):
            return cls(nic, description, bar1_free=bar1_free)
        return cls(
            nic,
            description,
            path_class(gpu_pci, nic_pci),
            tuple(bridge.address for bridge in bridges_between(gpu_pci, nic_pci)),
            tuple(redirecting_bridges(gpu_pci, nic_pci)),
            nic_pci.iommu if nic_pci.iommu_translates else None,
            bar1_free,
        )

    def context(self) -> dict[str, str]:
        if self.gpu is None:
            return {"nic": self.nic}
        through = f" through {' '.join(self.bridges)}" if self.bridges else ""
        return {"gpu": self.gpu, "nic": self.nic, "pcie_path": f"{self.path or 'unknown'}{through}"}

    def suspect(self, *, transferring: bool) -> tuple[type[KVRailError], str] | None:
        """The likeliest obstacle between the two. ACS acts on packets, so not on registration."""
        if transferring and self.redirecting:
            return AcsRedirect, f"ACS redirects traffic at {', '.join(self.redirecting)}"
        if self.iommu:
            return TranslatingIommu, f"the NIC's IOMMU group is of type {self.iommu}, not identity"
        if self.path == "SYS":
            return CrossSocketPath, "the path crosses CPU sockets"
        return None
