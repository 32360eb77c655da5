"""A made-up sysfs, as the tests have no machine with PCIe switches and NICs."""

import os

from kvrail.device.gpus import Gpu

HOLE = "0000:0000:0000:0000:0000:0000:0000:0000"


class Machine:
    def __init__(self, root):
        self.sysfs, self.gpus = root / "sys", []
        self._files = root / "dev/infiniband"
        self._files.mkdir(parents=True)

    def write(self, path, **attributes):
        directory = self.sysfs / path
        directory.mkdir(parents=True, exist_ok=True)
        for name, value in attributes.items():
            (directory / name).write_text(f"{value}\n")
        return directory

    def add_pci(self, path, numa_node=0, iommu=None):
        """`path` is a host bridge's bus, then bus:device of each bridge, then of the device."""
        bus, *hops = path.split()
        addresses = [f"0000:{hop}.0" for hop in hops]
        node = self.write("/".join([f"devices/pci0000:{bus}", *addresses]), numa_node=numa_node)
        if iommu:
            self.write(node / "iommu_group", type=iommu)
        os.symlink(node, self.write("bus/pci/devices") / node.name)
        return node

    def add_gpu(self, path, **pci):
        index, address = len(self.gpus), self.add_pci(path, **pci).name
        uuid = f"GPU-{index:02}aa-bb"
        self.gpus.append(Gpu(index=index, uuid=uuid, name="H100", pci_address=address))
        return self.gpus[-1]

    def add_nic(self, name, path, *, rate=400, state="4: ACTIVE", gids=None, passed=True, **pci):
        """`gids` has (value, type, interface) by index. Without it, the port is InfiniBand."""
        os.symlink(self.add_pci(path, **pci), self.write(f"class/infiniband/{name}") / "device")
        port = self.write(
            f"class/infiniband/{name}/ports/1",
            state=state,
            rate=f"{rate} Gb/sec (4X NDR)",
            lid="0x1f",
            link_layer="InfiniBand" if gids is None else "Ethernet",
        )
        table = {0: ("fe80:0000:0000:0000:0011:2233:4455:6677", "IB/RoCE v1", "")}
        self.set_gids(port, table if gids is None else gids)
        self.write(f"class/infiniband_verbs/uverbs_{name}", ibdev=name)
        if passed:
            (self._files / f"uverbs_{name}").touch()
        return port

    def set_gids(self, port, table):
        for index in range(8):
            value, kind, interface = table.get(index, (HOLE, "", ""))
            for where, text in (
                ("gids", value),
                ("gid_attrs/types", kind),
                ("gid_attrs/ndevs", interface),
            ):
                self.write(port / where, **{str(index): text})

    def set_acs(self, bridge, control):
        """Its extended capabilities become error reporting, then ACS."""
        config = bytearray(4096)
        config[0x100:0x104] = (0x148 << 20 | 0x01).to_bytes(4, "little")
        config[0x148], config[0x148 + 6] = 0x0D, control
        (bridge / "config").write_bytes(config)
