"""Whole machines as sysfs trees. They stand in for the GPUs and NICs that the tests lack."""

import ipaddress
import itertools


def write(directory, **attributes):
    directory.mkdir(parents=True, exist_ok=True)
    for name, value in attributes.items():
        (directory / name).write_text(f"{value}\n")


def bridge_config(*, redirects):
    """4 KiB of configuration space: error reporting, which points to ACS."""
    config = bytearray(4096)
    config[0x100:0x104] = (0x0001 | 0x140 << 20).to_bytes(4, "little")
    config[0x140:0x144] = (0x000D).to_bytes(4, "little")
    config[0x146] = 0x1D if redirects else 0
    return bytes(config)


class Tree:
    def __init__(self, root, *, config=None, iommu=None, peermem=True):
        self.root, self.sys = root, root / "sys"
        self._config = config or bridge_config(redirects=False)
        self._iommu = iommu
        self._buses = itertools.count(0x10)
        self._nics = itertools.count()
        self._sockets = {}
        for directory in ("sys/bus/pci/devices", "sys/class/infiniband", "dev/infiniband"):
            write(root / directory)
        write(self.sys / ("module/nvidia_peermem" if peermem else "module/ib_core"), version="1")

    def root_port(self, socket):
        host_bridge = self.sys / f"devices/pci0000:{next(self._buses):02x}"
        self._sockets[host_bridge.name] = socket
        return self._bridge(host_bridge)

    def switch(self, socket):
        return self._bridge(self.root_port(socket))

    def slot(self, switch):
        return self._bridge(switch)

    def gpu(self, slot, **link):
        return self._device(slot, vendor="0x10de", **{"class": "0x030200"}, **link)

    def nic(self, slot, *, state="4: ACTIVE", rate=400, passed=True, address=True, **link):
        """A RoCE port with the usual table: link-local v1 and v2, then IPv4 v1 and v2."""
        number = next(self._nics)
        name, pci = f"mlx5_{number}", self._device(slot, vendor="0x15b3", **link)
        port = pci / "infiniband" / name / "ports/1"
        physical = "5: LinkUp" if "ACTIVE" in state else "3: Disabled"
        write(port, state=state, phys_state=physical, link_layer="Ethernet", lid="0x0")
        write(port, rate=f"{rate} Gb/sec (4X NDR)")
        values = [f"fe80::{number + 1}"] * 2 + [f"::ffff:a00:{number + 1}" if address else "::"] * 2
        for index, value in enumerate(values):
            write(port / "gids", **{str(index): ipaddress.IPv6Address(value).exploded})
            write(port / "gid_attrs/types", **{str(index): ("IB/RoCE v1", "RoCE v2")[index % 2]})
            write(port / "gid_attrs/ndevs", **{str(index): f"eth{number}"})
        (pci / "infiniband" / name / "device").symlink_to(pci)
        (self.sys / "class/infiniband" / name).symlink_to(pci / "infiniband" / name)
        write(self.sys / f"class/infiniband_verbs/uverbs{number}", ibdev=name)
        if passed:
            (self.root / f"dev/infiniband/uverbs{number}").touch()
        return pci

    def _bridge(self, parent):
        node = self._node(parent)
        (node / "config").write_bytes(self._config)
        return node

    def _device(self, slot, *, width=16, max_width=16, speed=32, **attributes):
        node = self._node(slot)
        socket = next(self._sockets[part] for part in node.parts if part in self._sockets)
        write(node, numa_node=socket, current_link_width=width, max_link_width=max_width)
        write(node, current_link_speed=f"{speed}.0 GT/s PCIe", max_link_speed="32.0 GT/s PCIe")
        write(node, **attributes)
        if self._iommu:
            write(node / "iommu_group", type=self._iommu)
        return node

    def _node(self, parent):
        node = parent / f"0000:{next(self._buses):02x}:00.0"
        node.mkdir(parents=True)
        (self.sys / "bus/pci/devices" / node.name).symlink_to(node)
        return node


def paired(root, count=8, *, gpus=None, nics=None, **machine):
    """A GPU and a NIC on each switch, and half of the switches on each of two sockets.

    `gpus` and `nics` give, by number, what is special about one.
    """
    tree = Tree(root, **machine)
    for number in range(count):
        switch = tree.switch(socket=2 * number // count)
        tree.gpu(tree.slot(switch), **(gpus or {}).get(number, {}))
        tree.nic(tree.slot(switch), **(nics or {}).get(number, {}))
    return tree


def cross_socket(root):
    """A GPU on each socket, and the only NIC on the second."""
    tree = Tree(root)
    tree.gpu(tree.root_port(0))
    tree.gpu(tree.root_port(1))
    tree.nic(tree.root_port(1))
    return tree


def pod(root, *, beside_gpu):
    """It sees two physical functions that it may not open, and is given one virtual function."""
    tree = Tree(root, config=bytes(64))
    slots = []
    for socket in (0, 1):
        switch = tree.switch(socket)
        if socket == 0:
            tree.gpu(tree.slot(switch))
        slots.append(tree.slot(switch))
        tree.nic(slots[-1], passed=False, address=False)
    tree.nic(slots[0 if beside_gpu else 1], width=0)
    return tree
