"""Sorts a machine's devices into sockets and PCIe switches, for the drawing."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..device.pci import NEAREST_FIRST, PciDevice
from .machine import Machine, SeenGpu


class Box(NamedTuple):
    label: str
    nics: frozenset[str] = frozenset()
    """Tells apart the boxes of a matrix, which gives them no names."""


@dataclass
class Members:
    gpus: list[SeenGpu] = field(default_factory=list)
    nics: list[str] = field(default_factory=list)


_NO_SOCKET = Box("NUMA node unknown")
_NO_SWITCH = Box("No shared PCIe switch known")


def sort_into_places(machine: Machine) -> dict[Box, dict[Box, Members]]:
    sockets: dict[Box, dict[Box, Members]] = {}

    def members(socket: Box, switch: Box) -> Members:
        return sockets.setdefault(socket, {}).setdefault(switch, Members())

    for gpu in machine.gpus:
        members(*_place_of_gpu(gpu)).gpus.append(gpu)
    for name, nic in machine.nics.items():
        place = _place_on_bus(nic.pci) if nic.pci else _place_by_paths(name, machine.gpus)
        members(*place).nics.append(name)
    return sockets


def _place_on_bus(pci: PciDevice) -> tuple[Box, Box]:
    socket = _NO_SOCKET if pci.numa_node is None else Box(f"NUMA node {pci.numa_node}")
    if len(pci.bridges) > 1:
        return socket, Box(f"PCIe switch {pci.bridges[1].address}")
    return socket, Box(f"Host bridge {pci.host_bridge}")


def _place_of_gpu(gpu: SeenGpu) -> tuple[Box, Box]:
    def within(*paths: str) -> frozenset[str]:
        return frozenset(nic for nic, path in (gpu.paths or {}).items() if path in paths)

    if gpu.pci:
        return _place_on_bus(gpu.pci)
    socket = Box(_NO_SOCKET.label, within("PIX", "PXB", "PHB", "NODE"))
    if gpu.numa_node is not None:
        socket = Box(f"NUMA node {gpu.numa_node}")
    if nics := within("PIX", "PXB"):
        return socket, Box("PCIe switch", nics)
    return socket, Box("Host bridge", nics) if (nics := within("PHB")) else _NO_SWITCH


def _place_by_paths(nic: str, gpus: list[SeenGpu]) -> tuple[Box, Box]:
    for path in NEAREST_FIRST[:-1]:
        for gpu in gpus:
            if (gpu.paths or {}).get(nic) == path:
                socket, switch = _place_of_gpu(gpu)
                return socket, switch if nic in switch.nics else _NO_SWITCH
    return _NO_SOCKET, _NO_SWITCH
