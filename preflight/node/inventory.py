"""A machine's GPUs and NICs, from sysfs and NVML. Starts neither CUDA nor verbs."""

import os
from pathlib import Path

import msgspec

from ...core.errors import InvalidInput
from ...device.gpus import Gpu, visible_gpus
from ...device.pci import path_class, read_pci_device
from ...device.sysfs import children, read_integer
from ...rdma.ports import read_ports
from ..machine import SeenGpu, SeenNic, SeenPort

_NVIDIA = 0x10DE
_DISPLAY_CONTROLLER = 0x03


def find_tree(root: Path) -> tuple[Path, Path | None]:
    """The sysfs tree that is, or lies in, `root`, and the dev directory that belongs to it."""
    for sysfs in (root.absolute(), root.absolute() / "sys"):
        if os.path.isdir(sysfs / "class") or os.path.isdir(sysfs / "bus"):
            dev = sysfs.parent / "dev"
            return sysfs, dev if sysfs.name == "sys" and os.path.isdir(dev) else None
    raise InvalidInput(
        f"{root} is not a sysfs tree: it has neither class nor bus",
        remedy="Give the directory that stands for /sys, or the one that holds sys and dev.",
    )


def gpus_on_bus(sysfs: Path) -> list[Gpu]:
    """In the order of their addresses, which is how NVML numbers them."""
    addresses = sorted(
        node.name
        for node in children(sysfs / "bus/pci/devices")
        if read_integer(node / "vendor") == _NVIDIA
        and (read_integer(node / "class") or 0) >> 16 == _DISPLAY_CONTROLLER
    )
    return [Gpu(index=index, uuid="", pci_address=at) for index, at in enumerate(addresses)]


def see_ports(sysfs: Path, dev: Path | None) -> tuple[dict[str, SeenNic], list[SeenPort]]:
    found = read_ports(sysfs, dev or Path(os.devnull))
    ports = [SeenPort(**msgspec.structs.asdict(port)) for port in found]
    if dev is None:
        ports = [msgspec.structs.replace(port, device_file_problem=None) for port in ports]
    nics = {port.device: SeenNic(pci=read_pci_device(port.pci_address, sysfs)) for port in ports}
    return nics, ports


def see_gpus(
    gpus: list[Gpu], nics: dict[str, SeenNic], sysfs: Path, cuda_visible_devices: str | None
) -> list[SeenGpu]:
    visible = visible_gpus(gpus, cuda_visible_devices)
    seen = []
    for gpu in gpus:
        pci = read_pci_device(gpu.pci_address, sysfs)
        seen.append(
            SeenGpu(
                index=gpu.index,
                paths={n: pci and nic.pci and path_class(pci, nic.pci) for n, nic in nics.items()},
                numa_node=pci and pci.numa_node,
                pci=pci,
                details=gpu,
                visible=gpu in visible,
            )
        )
    return seen
