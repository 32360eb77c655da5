"""The operations of verbs and libfabric, and the search for a device.

The errno or the completion status picks the causes from `rdma.causes`. Those here are for a line
with neither.
"""

from .signature import SECONDARY, SPECIFIC, VAGUE, failed, signature
from .suspects import (
    LIBFABRIC,
    LINK_LAYERS,
    MEMLOCK,
    NO_COMMON,
    NO_DEVICE,
    NO_GID,
    NO_GPU_SUPPORT,
    NO_GPUDIRECT,
    NO_PATH,
    NO_PEER_ACCESS,
    NO_ROOM,
    NO_VERBS,
    NOT_PASSED,
    NOT_SAID,
    PARTITION,
    PORT_DOWN,
    PROVIDER,
    QUEUE_FULL,
    VIRTUAL,
    WRONG_GID,
    Suspect,
)

VERBS = (
    signature(
        "link_layers",
        "peer",
        SPECIFIC,
        r"incompatible devices|(?:ib|device).{0,80}incompatible with the local"
        r"|link.?(?:type|layer) mis",
        LINK_LAYERS,
    ),
    signature(
        "partition",
        "device",
        SPECIFIC,
        r"p_?key.{0,60}(?:not found|partial membership)|(?:no valid|invalid|different) p_?key",
        PARTITION,
    ),
    signature(
        "doorbell",
        "memory",
        SPECIFIC,
        failed(r"alloc_uar|_uar\b", r"alloc\w* \S{0,30}uar\b"),
        Suspect("verbs_failure", "the NIC has run out of doorbell pages (UAR)", "doorbell"),
        Suspect("device_not_passed", "the container may not use the NIC's DevX interface", "devx"),
        mild=True,
    ),
    signature(
        "overrun",
        "peer",
        SPECIFIC,
        r"\bcq (?:overrun|overflow|error on cqn)|async\w* .{0,40}cq error|ibv_event_cq_err",
        Suspect("completion_failed", "a completion queue overflowed", "overrun"),
    ),
    signature(
        "register",
        "memory",
        VAGUE,
        r"create_mkey.{0,40}failed|"
        + failed(
            r"ibv_reg_(?:dmabuf_)?mr|fi_mr_reg|ucp_mem_map|reg_mr|registerrdmamemoryregion"
            r"|registermem:|umem_reg|fi_mr_(?:enable|bind)",
            r"(?:register|allocate|create) (?:a )?mr\b"
            r"|regist\w+ (?:\w+ ){0,2}?(?:memory|address|buffer|tensor|kv cache|mem\b)",
        )
        + r"|(?<![a-z])register ?(?:rdma)? ?mem(?:ory)? ?(?:region)?\w*:? failed"
        r"|(?:memory|mr|buffer) registration failed",
        NO_GPUDIRECT,
        NO_GPU_SUPPORT,
        MEMLOCK,
        VIRTUAL,
    ),
    signature(
        "own_buffers",
        "memory",
        SECONDARY,
        r"failed to allocate memory pool \(name=(?:rc|dc|ud|devx)",
        MEMLOCK,
    ),
    signature(
        "no_region",
        "memory",
        SECONDARY,
        r"regist\w+.{0,60}returned (?:none|null)",
        Suspect("registration_empty", "the library returned no region"),
    ),
    signature(
        "create",
        "memory",
        SECONDARY,
        failed(
            r"ibv_create_(?:qp|cq|srq|comp)|ibv_alloc_pd"
            r"|mlx5dv_(?:create_qp|devx_obj_create|devx_alloc)",
            r"(?:create|allocate) (?:\w+ ){0,2}?(?:qp|cq|srq|completion|queue pair"
            r"|protection domain|pd\b)",
        ),
        NO_ROOM,
        MEMLOCK,
        PROVIDER,
    ),
    signature(
        "connect",
        "peer",
        SECONDARY,
        r"rdma_cm_event_(?:addr_error|route_error|unreachable)|qp rtr failed"
        r"|insert (?:peer|remote) address|"
        + failed(
            r"ibv_modify_qp|ibv_create_ah|devx_obj_modify|init2rtr|fi_av_insert|rdma_resolve_\w+",
            r"modify (?:\w+ )?qp|create ah\b|connect qp",
        ),
        NO_PATH,
        WRONG_GID,
    ),
    signature(
        "post",
        "peer",
        SECONDARY,
        failed(r"ibv_post_send", r"post (?:send|wr)")
        + r"|send queue.{0,20} full|\bsq (?:is )?full",
        QUEUE_FULL,
        Suspect("verbs_failure", "a request has more inline data or parts than allowed", "inline"),
    ),
    # `symptoms` finds a completion by its status.
    signature(
        "complete",
        "peer",
        VAGUE,
        r"ibv_wc_\w+_err|process failed for slice|complet(?:ion|ed).{0,80} with error"
        r"|cqe?.{0,20}(?:failed|error)|work queue catastrophic|ibv_event_qp_fatal",
        Suspect("completion_failed", NOT_SAID),
    ),
    signature(
        "port_event",
        "peer",
        SPECIFIC,
        r"port error event|fatal error event for device|fatal (?:async )?event"
        r"|ibv_event_(?:port_err|device_fatal)"
        r"|async\w* .{0,60}(?:port error|catastrophic|port.{0,9}down)",
        Suspect("port_down", "the link or the NIC went down while in use"),
    ),
    signature(
        "gid",
        "device",
        SPECIFIC,
        r"gid is null|null gid|no (?:suitable|valid|usable|active) gid|invalid (?:peer )?gid"
        r"|gid \d+ not available|gid table.{0,20}empty|failed.{0,20}rocegetversion|"
        + failed("ibv_query_gid", r"(?:query|find|get|auto-detect|read).{0,24} gid"),
        NO_GID,
    ),
    signature(
        "port",
        "device",
        SPECIFIC,
        r"\bport(?: \S{1,20})?(?: o[fn] \S+)? (?:is )?(?:down|not active|inactive)|no active port"
        r"|port number \d+ state is (?!active)",
        PORT_DOWN,
    ),
    signature(
        "set_aside",
        "peer",
        VAGUE,
        r"context is not active|too many errors.{0,100}inactive",
        Suspect("completion_failed", "the library set this NIC aside after earlier errors"),
        PORT_DOWN,
    ),
    signature(
        "open",
        "device",
        SECONDARY,
        failed(
            r"ibv_open_device|uct_iface_open|uct_md_open|mlx5dv_open_device"
            r"|rdma_create_event_channel",
            r"open (?:rdma |ib )?device|get context for|open /dev/infiniband",
        ),
        NOT_PASSED,
        PROVIDER,
        NO_GID,
    ),
    signature(
        "only_tcp",
        "device",
        SPECIFIC,
        r"devices? \S+ (?:is|are) not available, please use one or more of:(?: '[^']+'\(tcp\),?)*$"
        r"|transports? \S{0,80}'(?:rc|ib|dc|ud)\S{0,80} (?:is|are) not available",
        Suspect(
            "tcp_fallback", "UCX sees no RDMA device here, so only TCP is left", "no_rdma_device"
        ),
        NO_VERBS,
        mild=True,
    ),
    signature(
        "absent_transport",
        "device",
        VAGUE,
        r"transports? '\S{1,80} (?:is|are) not available",
        Suspect("invalid_setting", "UCX_TLS names a transport that this UCX lacks", "transports"),
        mild=True,
    ),
    signature(
        "misnamed",
        "device",
        SPECIFIC,
        r"(?:cant|can't) found device|context not found for handshake nic"
        r"|devices? \S+ (?:is|are) not available|no matched device|ib device \S+ not found"
        r"|invalid (?:ib|rdma) device",
        Suspect("no_rdma_device", "the device named is not one of this host's", "devices"),
        PORT_DOWN,
        mild=True,
    ),
    signature(
        "no_provider",
        "device",
        SECONDARY,
        failed(
            "fi_(?:getinfo|fabric|domain|endpoint|enable)",
            "get efa|initialize libfabric|create rails",
        )
        + r"|no eligible providers|net/ofi.{0,100}(?:fail|unable|could(?:n.t| not))",
        LIBFABRIC,
        NO_DEVICE,
        NOT_PASSED,
    ),
    signature(
        "no_device",
        "device",
        SECONDARY,
        r"^0 hcas found|error: network \w+ not found"
        r"|no network devices discovered|there is no available device"
        r"|initialize any transports|assertion .\w*dev\w*\.size\(\) > 0|insufficient rdma/"
        r"|no (?:available |active |usable )?(?:rnic|(?:ib|rdma|efa|infiniband) (?:device|nic)s?)\b"
        r"|no usable transports|did not detect devices|no active (?:rdma )?device|"
        + failed("ibv_get_device_list", "get (?:ib|rdma) devices? list|find the i(?:b|nfini)"),
        NO_DEVICE,
        NOT_PASSED,
        PROVIDER,
        PORT_DOWN,
    ),
    signature(
        "many_devices",
        "device",
        SPECIFIC,
        r"exceeded (?:transports/devices|mds) limit",
        Suspect("invalid_setting", "UCX sees more devices than it can use", "devices"),
    ),
    signature(
        "skipped",
        "device",
        VAGUE,
        r"(?:disabled?|skipping(?: unavailable)?) device",
        Suspect("nic_skipped", "the library leaves this NIC out"),
        mild=True,
    ),
    signature(
        "no_interface",
        "other",
        SPECIFIC,
        r"socket creation failed : address family|is neither af_inet|no ip interface found"
        r"|no (?:socket |usable listening )?interface found|find suitable network interface"
        r"|unable to find (?:address|interface) for",
        Suspect(
            "invalid_setting", "no network interface is usable, or has the name given", "interface"
        ),
    ),
    signature(
        "no_way",
        "peer",
        SECONDARY,
        r"peer gpu \d+ is not accessible|building transport map failed",
        NO_DEVICE,
        NO_GPUDIRECT,
        NO_PEER_ACCESS,
    ),
    signature(
        "no_transport",
        "peer",
        SECONDARY,
        r"no [\w ]{0,40}transport to |cannot find remote protocol|no zero-copy protocol"
        r"|destination is unreachable|no common backend|failed to select lane",
        NO_COMMON,
        Suspect("no_rdma_device", "one side has no RDMA device, or one on another subnet"),
    ),
)
