"""Details of one message that tell the causes of its failure apart."""

import re
from typing import NamedTuple

from .suspects import (
    BAD_SETTING,
    CUDA_RELEASE,
    DIFFERS,
    FABRIC_MANAGER,
    FIRMWARE,
    GPU_FULL,
    HIDDEN_GPU,
    HOST_CUMEM,
    HOST_FULL,
    IP_FAMILY,
    LOOPBACK,
    MEMLOCK,
    MIXED_NETWORKS,
    NAMESPACES,
    NO_COMMON,
    NO_CONTEXT,
    NO_DEVICE,
    NO_DOORBELL,
    NO_GID,
    NO_GPU_SUPPORT,
    NO_GPUDIRECT,
    NO_PATH,
    NO_PEER_ACCESS,
    NO_ROOM,
    NO_VERBS,
    NOT_LISTENING,
    OLD_DRIVER,
    OLD_LIBFABRIC,
    OWN_PORT,
    PARTITION,
    PEER_DIED,
    PROVIDER,
    QUEUE_FULL,
    SIDE_PORT,
    SKEW,
    UNREGISTERED,
    UNROUTED,
    VIRTUAL,
    WRONG_GID,
    Suspect,
)


class Hint(NamedTuple):
    suspects: tuple[Suspect, ...]
    decides: bool
    """They replace the failure's usual suspects. Otherwise they go first."""


def _first(*suspects: Suspect) -> Hint:
    return Hint(suspects, decides=False)


def _only(*suspects: Suspect) -> Hint:
    return Hint(suspects, decides=True)


_EFA = r"\b(?:rdmap\d|efa)"
_DEVX = r"devx.{0,100}syndrome.{0,40}remote i/o"
_NO_RC = Suspect("fabric_unsupported", "the NIC is an EFA, without reliable connections", "efa")
_FIREWALL = Suspect("rail_unreachable", "EFA's security group blocks its traffic", "security_group")
_NO_DMA_BUF = Suspect("no_gpudirect", "the NIC's driver does not take dma-buf", "dma_buf")
_NO_KEYS = Suspect("region_limit", "the NIC has run out of memory keys")
_NO_DOMAIN = Suspect("transport_unavailable", "only transports within one host are left", "local")
_NO_HANDLER = Suspect(
    "transport_unavailable", "no allowed transport handles a peer's failure", "peer_failure"
)
_SUBNETS = Suspect(
    "rail_unreachable", "UCX takes the NICs for different subnets or fabrics", "subnets"
)
_BRIDGE = Suspect(
    "handshake_failed", "the address is of a container bridge's interface", "interface"
)
_FELL_BACK = Suspect(
    "handshake_failed", "Gloo uses loopback, which no other node reaches", "interface"
)
_NAME_TAKEN = Suspect(
    "handshake_failed", "another process, or a dead one, holds this segment's name", "segments"
)
_PARAMETERS = Suspect("request_killed_engine", "one request's kv_transfer_params killed the engine")
_PROXY = Suspect("handshake_failed", "an HTTP proxy is in the way", "proxy")
_SERVICE = Suspect("handshake_failed", "the metadata service cannot be reached", "service")
_LOCAL_ENGINE = Suspect("peer_unreachable", "the engine behind this proxy is not up", "peer_log")
_BAD_ACCESS = Suspect("cuda_failure", "a kernel touched memory out of bounds", "kernel")
_NO_KERNEL = Suspect("missing_dependency", "the build has no code for this GPU", "wheel")
_HARDWARE = Suspect("cuda_failure", "the GPU or its link has a hardware fault", "hardware")
_NO_GPU = Suspect("gpu_not_usable", "the process sees no such GPU, or another holds it")
_WITHHELD = Suspect("cuda_failure", "a call to the GPU failed, and NCCL omits which", "debug")
_EXITING = Suspect("cuda_failure", "CUDA had shut down, as the process was exiting", "exiting")
_OPENED_TWICE = Suspect(
    "transport_unavailable", "this process has that IPC handle open already", "opened_twice"
)
_GIVEN_UP = Suspect(
    "transfer_broken", "one transfer to this peer failed, and SGLang refuses it since", "session"
)
_NO_NVSHMEM = Suspect("transport_unavailable", "NVSHMEM could not set itself up", "debug")
_OTHER_NODE = Suspect(
    "transport_unavailable", "a CUDA IPC handle came from another node", "other_node"
)
_CAPTURING = Suspect("cuda_failure", "a call is not allowed while a graph is captured", "capturing")
_OTHER_GPU = Suspect("gpu_not_usable", "the backend was not set up for this GPU", "other_gpu")
_NO_DATAGRAMS = Suspect("fabric_unsupported", "the NIC refuses UD queue pairs", "datagrams")
_DATA_PORT = Suspect("cannot_listen", "another process holds Mooncake's own port", "data_port")
_NO_PLUGIN = Suspect(
    "missing_dependency", "the build lacks this metadata service", "metadata_plugin"
)
_OTHER_USER = Suspect(
    "transport_unavailable", "the two processes differ in user or user namespace", "other_user"
)
_NO_SUCH_PORT = Suspect("verbs_failure", "the NIC lacks that port or partition key", "port_number")
_FOREIGN_SLOTS = Suspect(
    "no_usable_gid", "NCCL trips over the empty slots of a pod's GID table", "foreign_slots"
)
_HOST_SHORT = Suspect("memlock_limit", "the host cannot pin that much memory")

# The names of signatures, then words of the source file or the message. The first match wins.
HINTS = tuple(
    (frozenset(names.split()), re.compile(pattern), hint)
    for names, pattern, hint in (
        ("library import", r"lib(?:cudart|nvrtc|cublas\w*)\.so\.\d", _only(CUDA_RELEASE)),
        ("library import", r"libcuda\.so", _only(_NO_GPU, OLD_DRIVER)),
        ("library import", r"undefined symbol|version .\w|cannot import name", _only(SKEW)),
        ("arguments", r"validation error", _only(BAD_SETTING)),
        ("register", r"dmabuf.{0,200}(?:not supported|invalid arg)", _first(_NO_DMA_BUF)),
        ("register", r"create_mkey.{0,60}(?:no resources|status -12)", _only(_NO_KEYS)),
        # libfabric exports a dma-buf on the calling thread, and hides why that failed.
        (
            "register",
            r"(?:fi_mr_|net/ofi).{0,200}(?:not supported|invalid arg)",
            _first(OLD_LIBFABRIC, NO_GPUDIRECT, NO_CONTEXT),
        ),
        ("register", r"unknown device", _only(_OTHER_GPU)),
        # A process gets this for its own handle. In two containers, two may have one PID.
        ("cuda_ipc", r"invalid device context", _first(NAMESPACES, NO_CONTEXT)),
        ("cuda_ipc", r"already (?:exists|mapped)|already_?mapped", _only(_OPENED_TWICE)),
        ("create", rf"^(?=.*not supported).*{_EFA}", _only(_NO_RC)),
        ("create", r"\bud qp.{0,200}invalid arg", _first(_NO_DATAGRAMS)),
        # Mooncake makes these only for a transfer, long after it has pinned its memory.
        ("create", r"^rdma_endpoint.{0,80}create qp: cannot alloc", _first(NO_ROOM)),
        ("create", _DEVX, _first(FIRMWARE)),
        # No address or MTU is set before the next step.
        ("connect", r"qp to init\b|rst2init", _only(_NO_SUCH_PORT, PROVIDER)),
        ("gid", r"rocegetversion", _only(_FOREIGN_SLOTS, NO_GID)),
        ("connect", _DEVX, _first(FIRMWARE, WRONG_GID, PEER_DIED)),
        ("connect", r"net/ofi.{0,80}address vector", _first(_FIREWALL)),
        ("post", r"\bfull\b", _only(QUEUE_FULL)),
        # NCCL numbers its sockets by their use: 3 is for the socket network, and 4 for verbs.
        ("stranger", r"wrong type (?:3 != 4|4 != 3)", _only(MIXED_NETWORKS)),
        # NIXL raises where it fails to register, so these addresses were worked out wrongly.
        ("unregistered", r"required registrations|index out of range", _first(DIFFERS)),
        ("complete no_provider", r"unresponsive receiver|unreachable remote", _only(_FIREWALL)),
        ("complete", r"net/ofi.{0,160}unknown error", _first(_FIREWALL, PEER_DIED)),
        ("no_provider", r"cannot allocate memory", _first(MEMLOCK)),
        ("no_provider", r"bad address|register", _first(NO_GPUDIRECT)),
        # UCX lists each transport with its reason.
        ("no_transport", r"pkey", _only(PARTITION)),
        (
            "no_transport",
            r"\b(?:rc|dc|ud)\w*/\S+ - [^,]{0,60}(?:reach|subnet|rout)",
            _only(_SUBNETS, NO_PATH),
        ),
        ("no_transport", r"tcp/\S+ - [^,]{0,60}(?:reach|rout)", _first(NO_COMMON, UNROUTED)),
        ("no_transport", r"no peer failure handler", _only(_NO_HANDLER, NO_DEVICE)),
        ("no_transport", r"^(?!.*\b(?:rc|dc|ud|tcp)\w*/).*/memory - ", _only(_NO_DOMAIN, NO_VERBS)),
        (
            "no_transport",
            r"protocol for.{0,200}(?:cuda|rocm)",
            _first(NO_GPU_SUPPORT, NO_GPUDIRECT),
        ),
        ("resolve", r"\d+\.\d+\.\d+\.\d+:\d|[0-9a-f]:[0-9a-f]*:[0-9a-f]*:", _first(IP_FAMILY)),
        (
            "bind",
            r"(?:no such device|invalid arg).{0,40}://\[?[0-9a-f]*:[0-9a-f]*:",
            _first(IP_FAMILY),
        ),
        ("bind", r"tcp_?transport.{0,200}in use", _only(_DATA_PORT)),
        # The default ports of NIXL's side channel and of the bootstrap servers.
        ("bind", r"^(?=.*in use).*[: ](?:56[0-3]\d|8998)\b", _first(SIDE_PORT)),
        ("bind", r"attempting to bind on address.{0,80}in use", _first(OWN_PORT)),
        ("resolve", r"loopback address as fallback", _only(_FELL_BACK)),
        ("metadata", r"duplicate rpc_meta", _first(_NAME_TAKEN)),
        ("metadata", r"find metadata storage plugin", _only(_NO_PLUGIN)),
        ("metadata", r"invalid rpc arg", _only(SKEW)),
        ("metadata", r"remote connection failed", _only(_SERVICE)),
        ("metadata", r"rpc_fail|rpc call failed", _first(_SERVICE, SKEW)),
        (
            "connector_request",
            r"'(?:remote_|do_remote_|transfer_id)|transfer_params",
            _only(_PARAMETERS),
        ),
        (
            "dial handshake metadata",
            r"proxyerror|squid|(?:code|status):? 50[234]\b",
            _first(_PROXY),
        ),
        (
            "dial metadata",
            r"^(?=.*(?:connect|deadline)).*(?:etcd|\bnats|redis|master_client|mountsegment"
            r"|:50051|:2379|:4222)",
            _only(_SERVICE, _PROXY),
        ),
        ("peer_lost", r"session.{0,60}not alive", _first(_GIVEN_UP, PEER_DIED)),
        # UCX sets connections up over UD, so this is often the first packet between two nodes.
        ("peer_lost", r"\bud.{0,80}unhandled timeout", _first(NO_PATH, WRONG_GID, PEER_DIED)),
        # The router names SGLang's bootstrap server, and has its default port unless told.
        ("dial", r"/route\?.{0,400}refused", _first(NOT_LISTENING)),
        ("dial", r"dial tcp (?:127\.|\[::1)", _first(_LOCAL_ENGINE)),
        (
            "dial",
            r"\b172\.1[78]\.0\.\d|\b192\.168\.122\.1\b|%(?:docker|veth|virbr)",
            _first(_BRIDGE),
        ),
        ("dial", r"gloo.{0,300}\b127\.", _first(LOOPBACK._replace(remedy="interface"))),
        (
            "handshake",
            r"zmq\.error\.again|^again|temporarily unavailable",
            _first(NOT_LISTENING, LOOPBACK),
        ),
        ("unknown_peer", r"prep_?xfer_?dlist.{0,80}(?:local|descriptors)", _first(UNREGISTERED)),
        ("attach", r"/proc/\d+/fd.{0,60}permission denied", _only(_OTHER_USER)),
        ("attach", r"\(size 0\)", _first(HOST_CUMEM)),
        ("cuda", r"deep_ep\S* .an illegal memory", _only(_BAD_ACCESS, NO_DOORBELL)),
        ("cuda peer_access", r"\bshm\.cc", _first(HOST_CUMEM)),
        (
            "cuda",
            r"illegal (?:memory|address|instr)|device-side assert|misaligned|access fault",
            _only(_BAD_ACCESS),
        ),
        (
            "cuda",
            r"no kernel image|named symbol not found|invalid device function",
            _only(_NO_KERNEL),
        ),
        (
            "cuda",
            r"uncorrectable|fallen off the bus|xid.{0,30}: (?:48|7[49]|9[45])\b",
            _only(_HARDWARE),
        ),
        (
            "cuda",
            r"invalid device ordinal|no (?:cuda|hip)(?:-capable| gpus)|busy or unavailable"
            r"|no nvidia driver|infer device type",
            _only(_NO_GPU),
        ),
        ("cuda", r"driver shutting down|deinitialized|error code 4\b", _only(_EXITING)),
        ("cuda", r"nvls\.cc", _only(FABRIC_MANAGER)),
        # It clears its buffer without checking that NVSHMEM gave it one.
        ("cuda", r"deep_ep\.cpp:\d+ .invalid argument", _first(GPU_FULL, _NO_NVSHMEM)),
        ("cuda gpu_full", r"host(?:alloc|register)|mallochost", _only(_HOST_SHORT, HOST_FULL)),
        # These two files call CUDA to share memory, and for little else that can be refused.
        ("cuda", r"custom_all_reduce\S* .invalid argument", _only(VIRTUAL, NO_PEER_ACCESS)),
        ("cuda", r"deep_ep\.cpp:\d+ .invalid resource", _only(_OTHER_NODE, NAMESPACES)),
        ("cuda", r"launch failure", _first(_BAD_ACCESS, _HARDWARE)),
        ("cuda", r"stream is capturing|during capture", _only(_CAPTURING)),
        ("cuda", r"(?:p2p|transport)\.cc", _first(HIDDEN_GPU, VIRTUAL)),
        ("cuda", r"alloc\.h", _first(HOST_CUMEM, OLD_DRIVER)),
        ("cuda", r"unhandled cuda", _first(_WITHHELD, GPU_FULL, OLD_DRIVER)),
    )
)


def find_hint(name: str, lowered: str) -> Hint | None:
    found = (hint for names, words, hint in HINTS if name in names and words.search(lowered))
    return next(found, None)
