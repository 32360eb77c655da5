"""What else the input says: facts that speak for or against a suspect, wherever they stand."""

import re
from typing import NamedTuple

from ..preflight.findings import Finding, finding
from ..preflight.machine import Machine
from ..preflight.outcome import listed
from ..preflight.pcie_checks import acs_remedy
from ..preflight.sizes import format_size
from .records import Record
from .signature import Weight
from .symptoms import DEVICE, Symptom, library_of

_MAX_NAMES = 256
_LARGE_BYTES = 1 << 30
_MANY_PAIRS = 3


class _Clue(NamedTuple):
    key: str
    """Of the suspect."""
    shows: str | None
    """None rules the suspect out."""
    word: str
    """It spares other lines the search."""
    pattern: str


_OWN_LINE = "kvrail listens on"
_SEGMENTS = r"ALLOC_CONF.{0,80}expandable_segments:\s?"
_LOCAL = r"(?:lo:|docker|virbr|veth|br-|cni|flannel|cali|usb)"
_FINITE = "the limit is finite"
_CLUES = (
    _Clue("memory_remappable", "that is set", "expandable", rf"{_SEGMENTS}True(?! unless)"),
    _Clue("memory_remappable", None, "expandable", rf"{_SEGMENTS}False"),
    _Clue("memory_remappable", "sleep mode is on", "sleep", r"enable.sleep.mode(?!\W{1,3}False)"),
    # cudaMalloc and mmap give addresses of twelve digits. Reserved ranges lie lower.
    _Clue("memory_remappable", "its low address suggests", "register memory", r"0x\w{9,11}\b"),
    _Clue("verbs_failure", "its firmware says", "limits exceeded", r"mlx5_cmd"),
    _Clue("memlock_limit", _FINITE, "locked memory", r"-l\) +\d|\(current: \d|memory +\d"),
    _Clue("memlock_limit", _FINITE, "RLIMIT_MEMLOCK", r"MEMLOCK is \d"),
    _Clue("memlock_limit", None, "lock", r"locked memory\s+(?:\(.{10}\) )?unlimited|memlock=-1"),
    # UCX adds its advice on `ulimit -l` to this line whenever there is a limit.
    _Clue("memlock_limit", None, "ibv_reg_mr(address", r"failed: Cannot allocate memory\s*$"),
    _Clue("no_gpudirect", None, "peer", r"^(?:nvidia_peermem|nv_peer_mem)\s+\d"),
    _Clue("ucx_gpu", "it takes the memory for the host's", "(host)", r"failed to register"),
    _Clue("ucx_gpu", None, "(cuda", r"failed to register"),
    _Clue("iommu_translating", None, "iommu=", r"\biommu=(?:pt|off)"),
    _Clue("iommu_translating", "the kernel says", "iommu:", r"domain type: Translated"),
    _Clue("advertise", "the settings show", "_HOST", r"SIDE_CHANNEL_HOST\W{1,4}(?:localhost|127)"),
    _Clue("advertise", "the engine dials it", "tcp://", r"on path: tcp://(?:localhost|127\.)"),
    _Clue("advertise", "remote_host shows", "remote_host", r"remote_host\W{1,5}(?:localhost|127)"),
    _Clue(
        "no_gpudirect", "UCX says", "GPUDirect RDMA is", r"cuda GPUDirect RDMA is (?:disabled|not)"
    ),
    _Clue(
        "no_gpudirect", "the module is missing", "peermem", r"peermem not found|could not insert"
    ),
    _Clue("link_layers", "NCCL lists both", "/RoCE", r"^NET/IB : Using(?=.*/IB\b)(?=.*/RoCE)"),
    _Clue("not_mlx5", "NVSHMEM cannot load libmlx5", "libmlx5", r"Unable to dlopen"),
    _Clue(
        "interface",
        "NCCL chose a local one",
        "Bootstrap",
        rf"^Bootstrap ?: Using (?:\[0\])?{_LOCAL}",
    ),
    _Clue("ibgda", "NVSHMEM skips NICs for it", "map UAR", r"GPU cannot map UAR"),
    _Clue("incompatible_peer", "the frames are for unequal TP", "hetero_tp", r", in \w*hetero_tp"),
    _Clue("compiling", "DeepGEMM's lines show", "DeepGEMM", r"JIT (?:Pre-)?Compil|warmup: "),
    _Clue("socket_copy", "Mooncake found no NIC", "Found 0 HCAs", r"Topology discovery"),
    _Clue("no_usable_gid", "it is all zeros", "GID: 00", r"^\s*GID: (?:00:){15}00\s*$"),
    _Clue("ip_family", "the settings show", "IPV6", r"MC_USE_IPV6=1"),
    _Clue("proxy", "one is set", "_proxy=", r"\bhttp_proxy=\w"),
    _Clue("peer_restarted", "a connection was lost", "callback", r"error handling callback was"),
)
WORDS = frozenset((_OWN_LINE, *(clue.word for clue in _CLUES)))
"""Without one of these, a routine line of vLLM holds no evidence."""

_WORKING = re.compile(r"RDMA device: \S+ LID|Find best gid index: \d")
_LINK_LOCAL = re.compile(r"(?i)gids?(?:_index \d+\))?[ =:]{1,3}(?:fe:?80|254:128):")
# NCCL prints the GIDs of a failed completion on RoCE only.
_ROCE = re.compile(r"RoCE|localGid|local GID fe80|LID: 0,|LID 0000 |dlid=(?:0|49152)\b|/ROCE")
_INFINIBAND = re.compile(r"LID: [1-9]|address: LID 0x|:\d/IB\b")
_ROUTABLE = re.compile(r"(?i)gids?(?:_index \d+\))?[ =:]{1,3}(?:::ffff:|(?:00:){10}ff:ff)")
_GID_INDEX = re.compile(r"(?i)(?:gid[_ ]index)(?: set by environment to|[ =:]{1,2})\s?(\d{1,3})\b")
_GID_PAIR = re.compile(
    r"(?i)local ?gid:? ::ffff:(\d+\.\d+\.\d+)\.\d+,? remote ?gids?:? ?::ffff:(\d+\.\d+\.\d+)\."
)
_UNANSWERED = re.compile(
    r"local_nic: (\w{1,30}), peer_nic: \S{1,80}@(\w{1,30}).{0,80}retry counter"
)
_NETWORK = re.compile(r"Using network (\w+)")
# Later releases choose a GID by themselves.
_OLD_NCCL = re.compile(r"NCCL version 2\.(?:1?\d|20)\.")
_LENGTH = re.compile(r"\b(?:length|size)[ =:]{1,2}(\d{4,15})\b")
_BAR1 = re.compile(r"Total\s*:\s*(\d{1,7}) MiB")
_PCI_DEVICE = re.compile(r"((?:[0-9a-f]{4}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]) [A-Z0-9]")
_ACS_CONTROL = re.compile(r"ACSCtl:\s*SrcValid[+-]")
_REDIRECTS = re.compile(r"(?:Req|Cmplt)Redir\+|SrcValid\+(?!.*Redir)")


class Evidence:
    def __init__(self) -> None:
        self.supports: dict[str, str] = {}
        """By a suspect's key, what speaks for it."""
        self.rules_out: set[str] = set()
        self.libraries: dict[str, None] = {}
        self.working: dict[str, int] = {}
        """The devices that a library opened and found a GID on, and when it last did."""
        self.lspci = False
        self.infiniband = False
        """The input shows InfiniBand, and no RoCE."""
        self._bridges: dict[str | None, None] = {}
        self._pci_device: str | None = None
        self._link_local = self._roce = self._infiniband = self._old_nccl = False
        self._routable = self._mlx5 = False
        self._over_sockets: set[bool] = set()
        self._unanswered: set[tuple[str, str]] = set()
        """This side's NIC and the peer's."""
        self._gid_index: int | None = None
        self._smallest: int | None = None
        self._previous = ""

    def feed(self, record: Record) -> None:
        text = record.text[:2000]
        for key, shows, word, pattern in _CLUES:
            if word in text and re.search(pattern, text):
                self._note(key, shows)
        if record.level and (library := record.library or library_of(record.origin)):
            self.libraries[library] = None
        if _OWN_LINE in text:
            self.libraries["kvrail"] = None
        if "fired up" in text or "server_args=" in text:
            self.libraries["SGLang"] = None
        if "fired up" in text or "startup complete" in text:
            self.supports.pop("compiling", None)  # Every start compiles, and this one got through.
        if network := _NETWORK.match(text):
            self._over_sockets.add(network[1] == "Socket")
        if (pair := _UNANSWERED.search(text)) and len(self._unanswered) < _MAX_NAMES:
            self._unanswered.add((pair[1], pair[2]))
        self._old_nccl |= bool(_OLD_NCCL.search(text))
        if "gid" in text.lower() or "/IB" in text or "RoCE" in text or "LID " in text:
            self._feed_gids(text, record.order)
        if record.level == "info" and "rdma_" in record.origin and (found := _LENGTH.search(text)):
            self._feed_region(int(found[1]))
        if record.level is None:
            self._roce |= "Link type" in text and "Ethernet" in text
            self._feed_tools(text.strip())

    def add_symptom(self, symptom: Symptom, line: int) -> None:
        """A line that states a cause speaks for it wherever else it is suspected."""
        self.libraries.setdefault(symptom.library or "")
        signature = symptom.signature
        stated = signature.weight is Weight.SPECIFIC and len(signature.suspects) == 1
        if stated and not symptom.hint and signature.stage in ("memory", "peer"):
            self._note(signature.suspects[0].key, f"line {line} says")

    def add_machine(self, machine: Machine) -> None:
        """Takes in the pasted tools' output, once the whole input has been read."""
        ports = machine.ports
        if ports:
            self.rules_out.add("no_rdma_device")
        if ports and all(port.state not in (None, "ACTIVE") for port in ports):
            self._note("port_down", "no pasted port is active")
        elif ports and all(port.state == "ACTIVE" for port in ports):
            self._note("port_down", None)
        if len(mtus := {port.mtu for port in ports if port.mtu and port.state == "ACTIVE"}) > 1:
            self._note("path_mtu", f"the ports' MTUs are {listed(map(str, sorted(mtus)))}")
        for port in ports:
            if port.infiniband or port.state not in (None, "ACTIVE") or not port.gids_known:
                continue
            best, used = port.gid(), port.gid(self._gid_index)
            if best is None:
                self._note("no_usable_gid", f"{port.name} has no routable RoCE v2 GID")
            elif not (used and used.routable and used.roce_version != 1):
                said = f"index {self._gid_index} is in use, and {port.name} routes {best.index}"
                self._note("no_usable_gid", said)
        roce = self._roce or any(port.link_layer == "Ethernet" for port in ports)
        if self._link_local and roce:
            self._note("no_usable_gid", "it is link-local")
        elif self._roce and not (self._routable or any(port.gids_known for port in ports)):
            self._weigh_gid_index()
        elif not roce and (self._infiniband or (ports and all(port.infiniband for port in ports))):
            self.infiniband = True
            self._note("no_usable_gid", None)
        self._weigh_pairs()
        if len(self._over_sockets) > 1:
            self._note("networks", "NCCL says")
        if self.lspci:
            self._note("acs_redirect", "lspci shows ACS on" if self._bridges else None)

    def findings(self) -> list[Finding]:
        if not self._bridges:
            return []
        subject = listed(filter(None, self._bridges)) or "lspci"
        message = "ACS is on, so traffic between a GPU and a NIC below it passes through the CPU"
        return [finding("acs_redirect", "warning", subject, message, acs_remedy(self._bridges))]

    def _note(self, key: str, shows: str | None) -> None:
        if shows is None:
            self.rules_out.add(key)
        else:
            self.supports.setdefault(key, shows)

    def _weigh_gid_index(self) -> None:
        if self._gid_index is None and self._old_nccl and self._over_sockets:
            self._note("no_usable_gid", "this NCCL takes index 0 unless it is told")
        elif self._gid_index in (0, 1) and self._mlx5:
            self._note("no_usable_gid", f"index {self._gid_index} is link-local on most mlx5 ports")

    def _weigh_pairs(self) -> None:
        pairs = self._unanswered
        for side, whose in enumerate(("this side's", "the peer's")):
            if len(pairs) >= _MANY_PAIRS and len(nics := {pair[side] for pair in pairs}) == 1:
                self._note("one_nic", f"every failure is of {whose} {nics.pop()}")
                return
        # One pair says little: most pairs of NICs are on different rails.
        if len(pairs) > 1 and all(ours != theirs for ours, theirs in pairs):
            self._note("rail_unreachable", "they are on different rails")

    def _feed_gids(self, text: str, order: int) -> None:
        device = DEVICE.search(text)
        if device and _WORKING.search(text) and len(self.working) < _MAX_NAMES:
            self.working[device[0]] = order
        self._link_local |= bool(_LINK_LOCAL.search(text))
        self._routable |= bool(_ROUTABLE.search(text))
        self._roce |= self._routable or bool(_ROCE.search(text))
        self._mlx5 |= "mlx5" in text
        self._infiniband |= bool(_INFINIBAND.search(text))
        if index := _GID_INDEX.search(text):
            self._gid_index = int(index[1])
        if (pair := _GID_PAIR.search(text)) and pair[1] != pair[2]:
            self._note("rail_unreachable", f"the NICs are on {pair[1]}.x and {pair[2]}.x")

    def _feed_region(self, size: int) -> None:
        if self._smallest and size >= max(_LARGE_BYTES, 8 * self._smallest):
            shows = f"{format_size(self._smallest)} registered before {format_size(size)} was tried"
            self._note("bar1_too_small", shows)
            self._note("region_limit", shows)
        self._smallest = min(size, self._smallest or size)

    def _feed_tools(self, text: str) -> None:
        previous, self._previous = self._previous, text or self._previous
        if device := _PCI_DEVICE.match(text):
            self._pci_device = device[1]
        elif "ACSCtl" in text and _ACS_CONTROL.search(text):
            self.lspci = True
            if _REDIRECTS.search(text) and len(self._bridges) < _MAX_NAMES:
                self._bridges[self._pci_device] = None
        elif previous.endswith("ulimit -l") and (text.isdigit() or text == "unlimited"):
            self._note("memlock_limit", _FINITE if text.isdigit() else None)
        elif previous.startswith("BAR1") and (total := _BAR1.match(text)):
            small = int(total[1]) << 20 <= _LARGE_BYTES
            self._note("bar1_too_small", f"BAR1 has only {total[1]} MiB" if small else None)
