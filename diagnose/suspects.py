"""The causes that more than one failure can have."""

from typing import NamedTuple


class Suspect(NamedTuple):
    code: str
    why: str
    remedy: str | None = None
    """A key of `remedies.REMEDIES` and of the evidence, where the code is too broad for one."""

    @property
    def key(self) -> str:
        return self.remedy or self.code


NOT_SAID = "the library does not say why"

# The installation
CUDA_RELEASE = Suspect("missing_dependency", "a package is built for another CUDA release", "wheel")
NOT_INSTALLED = Suspect("missing_dependency", "a library is not installed, or not on the path")
SKEW = Suspect("missing_dependency", "the installed releases do not fit each other", "releases")
NO_GPU_SUPPORT = Suspect("no_gpudirect", "UCX runs without CUDA support (or ROCm's)", "ucx_gpu")
UCX_BUILD = Suspect("missing_dependency", "UCX is too old, or lacks multi-threading", "ucx_build")
NO_VERBS = Suspect("missing_dependency", "the library cannot load its verbs support", "verbs")
LIBFABRIC = Suspect("missing_dependency", "libfabric lacks a provider that fits", "libfabric")
OLD_LIBFABRIC = Suspect(
    "missing_dependency", "this libfabric is too old to register GPU memory here", "old_libfabric"
)
PROVIDER = Suspect("provider_mismatch", "libibverbs has no provider that fits the device")
FIRMWARE = Suspect("verbs_failure", "the NIC's firmware or driver refuses the command", "firmware")
BAD_SETTING = Suspect("invalid_setting", "a setting is refused", "setting")
REFUSED = Suspect(
    "unsupported_configuration", "the connector refuses this model or these settings", "refused"
)

# The host and its GPUs
SMALL_SHM = Suspect("shared_memory_full", "/dev/shm is too small")
MEMLOCK = Suspect("memlock_limit", "the limit on locked memory is too low")
NAMESPACES = Suspect("transport_unavailable", "the two processes share no IPC namespace", "ipc")
HIDDEN_GPU = Suspect("gpu_not_usable", "a peer's GPU is hidden from this process", "visible")
NO_PEER_ACCESS = Suspect("transport_unavailable", "the two GPUs have no peer access", "p2p")
NO_NVLINK_DOMAIN = Suspect(
    "transport_unavailable", "the GPUs are in no NVLink domain that this process may use", "mnnvl"
)
HOST_CUMEM = Suspect("cuda_failure", "NCCL's cuMem host buffers do not work here", "cumem")
GPU_FULL = Suspect("engine_capacity", "the GPU's memory ran out", "gpu_memory")
HOST_FULL = Suspect("engine_capacity", "the host's memory ran out", "host_memory")
OLD_DRIVER = Suspect("cuda_failure", "the GPU's driver does not fit the CUDA runtime", "driver")
FABRIC_MANAGER = Suspect("cuda_failure", "NVSwitch's fabric manager or multicast fails", "nvls")
NO_CONTEXT = Suspect("cuda_failure", "the calling thread has no CUDA context on the GPU", "context")

# Memory and the fabric
NO_GPUDIRECT = Suspect("no_gpudirect", "the NIC has no GPUDirect route to GPU memory")
VIRTUAL = Suspect("memory_remappable", "the memory comes from expandable segments (CUDA VMM)")
UNREGISTERED = Suspect("out_of_bounds", "the address is in no registered region", "regions")
TRUNCATED = Suspect("region_limit", "a region is larger than the NIC takes, and only part counts")
ACS = Suspect("acs_redirect", "ACS or an IOMMU stalls the traffic between devices")
NO_DEVICE = Suspect("no_rdma_device", "this host or container has no RDMA device")
NOT_PASSED = Suspect("device_not_passed", "the process may not open the RDMA device's file")
PORT_DOWN = Suspect("port_down", "the port is not active")
NO_GID = Suspect("no_usable_gid", "the port has no GID that the library accepts")
WRONG_GID = Suspect("no_usable_gid", "the GID in use is not one that the fabric routes")
NO_PATH = Suspect("rail_unreachable", "this NIC has no route to the peer's NIC")
ONE_NIC = Suspect("port_down", "one NIC or its link is faulty", "one_nic")
NOT_MLX5 = Suspect("fabric_unsupported", "IBGDA takes only mlx5 NICs, and finds none", "not_mlx5")
NO_DOORBELL = Suspect(
    "transport_unavailable", "the GPU may not ring the NIC's doorbell (IBGDA)", "ibgda"
)
NO_ROOM = Suspect("verbs_failure", "the NIC has no room for another queue pair or queue")
QUEUE_FULL = Suspect("verbs_failure", "more work was posted than the send queue holds", "depth")
LINK_LAYERS = Suspect("rail_unreachable", "InfiniBand and RoCE ports are mixed", "link_layers")
NEEDS_GRH = Suspect("no_usable_gid", "the port must be addressed by GID, not by LID alone", "grh")
PARTITION = Suspect("rail_unreachable", "the two ports share no partition key", "pkey")
MIXED_NETWORKS = Suspect("no_rdma_device", "some ranks use RDMA, and others sockets", "networks")
NO_COMMON = Suspect("transport_unavailable", "no allowed transport reaches the peer", "transports")

# Peers
OWN_PORT = Suspect("cannot_listen", "another process holds a port of the engine's own", "own_port")
SIDE_PORT = Suspect("cannot_listen", "another process holds the side channel's port", "side_port")
LOOPBACK = Suspect("handshake_failed", "the peer's address is left at loopback", "advertise")
NOT_LISTENING = Suspect("handshake_failed", "nothing listens at the peer's host and port", "listen")
UNROUTED = Suspect(
    "handshake_failed", "the address is of an unreachable interface, or firewalled", "interface"
)
UNRESOLVED = Suspect("handshake_failed", "the host's name does not resolve here", "resolve")
IP_FAMILY = Suspect("invalid_setting", "IPv4 and IPv6 are mixed up", "ip_family")
RESTARTED = Suspect("peer_restarted", "another engine now answers at the peer's address")
PEER_DIED = Suspect("rail_unreachable", "the peer stopped or restarted", "peer_log")
SLOW_PEER = Suspect("transfer_timeout", "the peer is overloaded", "timeout")
COMPILING = Suspect("transfer_timeout", "another rank or engine was compiling kernels", "compiling")
DIFFERS = Suspect("incompatible_peer", "the two engines differ in release, model or parallelism")
