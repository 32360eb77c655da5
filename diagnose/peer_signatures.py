"""How engines and ranks fail to find, match or hear each other."""

from .signature import SECONDARY, SPECIFIC, VAGUE, signature
from .suspects import (
    ACS,
    DIFFERS,
    IP_FAMILY,
    LOOPBACK,
    NO_PATH,
    NOT_LISTENING,
    NOT_SAID,
    OWN_PORT,
    PEER_DIED,
    RESTARTED,
    SIDE_PORT,
    SLOW_PEER,
    UNREGISTERED,
    UNRESOLVED,
    UNROUTED,
    Suspect,
)

# However it is worded, such a message names both sides, a measure of the cache, and a demand.
_UNEQUAL = (
    r"^(?=.*(?:both (?:sides|instances|endpoints)|p/d|heterogeneous.tp)"
    r"|(?=.*\b(?:local|decode|consumer)).*\b(?:remote|prefill|producer))"
    r"(?=.*(?:\b(?:tp|[dp]cp)\b|_tp\b|tp_size|parallel.size|block.(?:size|len)"
    r"|layout|geometry|heads))"
    r"(?=.*(?:must|needs|requires?|not (?:divisible|support)|differ|cannot))"
)

PEERS = (
    signature(
        "other_connector",
        "peer",
        SPECIFIC,
        r"handshake.{0,300}remote_engine_id\W{1,4}kvr\d{1,4}\.",
        Suspect("incompatible_peer", "the prefill engine runs kvrail, and this one NIXL", "bridge"),
    ),
    signature(
        "no_parameters",
        "other",
        SPECIFIC,
        r"without bootstrap.room|bootstrap_room should not be none|invalid kvtransferparams"
        r"|does not contain hostname and port|kv_transfer_params is missing|no peer zmq address"
        r"|parse (?:\w+ ){1,3}from request.id",
        Suspect(
            "ticket_malformed",
            "the request lacks the transfer's parameters, which the router adds",
            "router",
        ),
        mild=True,
    ),
    signature(
        "ranks_differ",
        "peer",
        SPECIFIC,
        # NVSHMEM's bootstrap says the first of any rank that has left.
        r"^(?!.*bootstrap_net_recv).*message truncated : received"
        r"|mismatched nccl|mismatch in (?:info|rank count)|collective mismatch",
        Suspect(
            "incompatible_peer", "the ranks differ in NCCL release, settings or calls", "same_nccl"
        ),
        UNROUTED,
    ),
    signature(
        "mismatch",
        "peer",
        SPECIFIC,
        r"(?:differs? (?:between|from)|(?:do|does) not match|disagree on)"
        r".{0,40}(?:prefill|decode\b|remote)"
        r"|(?:requires?|needs) (?:the same|equal|matching).{0,40}\b(?:tp|dcp)\b"
        r"|pd peers (?:disagree|must)"
        r"|does not support.{0,40}(?:different tp|tp-mismatch)"
        r"|pd state entry mismatch|no common pd wire|rail count mismatch"
        r"|(?:match|same).{0,40}between (?:p and d|prefill and decode)"
        r"|different descriptor list sizes|nixl_err_mismatch"
        r"|deserializ\w+ remote (?:metadata|agent)"
        r"|(?:hash|layout|geometry|size|dtype|backend|length|count|version|blocks) mismatch"
        r"(?=.{0,200}(?:prefill|decode|remote|peer))|failed to decode nixl(?:handshake|agent)"
        r"|(?:compatibility hash|kv (?:cache )?\w+|qp count) mismatch|kv block rows differ"
        r"|heterogeneous tp (?:expects|head-dimension|not supp)|does not hold the kv layers"
        r"|no counterpart here|here and \d+ on the peer|peer \S+ registered (?:no|\d+) (?:kv cache"
        r"|region)"
        r"|different (?:\w+ )?tp sizes? (?!for non-mla models)|must be a multiple of \w+ tp_size"
        r"|remote \w+ (?:worker )?(?:kv )?.{0,30}must (?:be|have|match)|tp cannot be smaller",
        DIFFERS,
    ),
    signature("unequal", "peer", SECONDARY, _UNEQUAL, DIFFERS, mild=True),
    signature(
        "block_counts",
        "peer",
        SECONDARY,
        r"^assertionerror: .{0,40}local.{0,20}block.{0,80}remote.{0,20}block",
        Suspect(
            "request_killed_engine",
            "the two engines gave one request different numbers of blocks",
            "block_counts",
        ),
    ),
    signature(
        "no_workers",
        "peer",
        VAGUE,
        r"no (?:available|healthy) (?:prefill |decode )?workers",
        Suspect("peer_unreachable", "the router has given up on its engines", "no_workers"),
    ),
    signature(
        "engine_id",
        "peer",
        SPECIFIC,
        r"engine id mismatch|received packet mismatch",
        RESTARTED,
        LOOPBACK,
    ),
    signature(
        "unknown_peer",
        "peer",
        SECONDARY,
        r"metadata for remote agent.{0,80}not found|nixl_err_not_found",
        Suspect(
            "handshake_failed", "the peer was never registered: its handshake failed", "peer_log"
        ),
        DIFFERS,
        LOOPBACK,
    ),
    signature(
        "unregistered",
        "peer",
        SECONDARY,
        r"no (?:rkey|mr descriptor) |no potential backend found|required registrations"
        r"|not registered by any|select (?:peer )?device|[lr]key not found"
        r"|(?:remote|local) index out of range|failed to prepare(?: the descriptors|$)"
        r"|segment descriptor for segment \S+ address",
        UNREGISTERED,
        DIFFERS,
    ),
    signature(
        "overlap",
        "memory",
        SPECIFIC,
        r"overlapped memory region",
        Suspect("region_limit", "the region overlaps one that is registered already", "overlap"),
        mild=True,
    ),
    signature(
        "too_large",
        "memory",
        SPECIFIC,
        r"exceeds device max_mr_size",
        Suspect("region_limit", "the region is larger than the NIC takes"),
        mild=True,
    ),
    signature(
        "bind",
        "other",
        SPECIFIC,
        r"address already in use|eaddrinuse"
        r"|(?:bind|listen|zmqerror).{0,200}cannot assign requested"
        r"|zmqerror: (?:no such device|invalid argument)",
        SIDE_PORT,
        OWN_PORT,
    ),
    signature(
        "metadata",
        "peer",
        SECONDARY,
        r"metadata not found|error from etcd|rpc_fail|invalid rpc arg|rpc call failed"
        r"|(?:retrieve|get|register) segment desc|open ?segment|get description of"
        r"|duplicate rpc_meta|metadata storage|(?:etcd|redis|http)storageplugin"
        r"|cannot publish segments|peer nic not found"
        r"|remote connection failed",
        Suspect("handshake_failed", "the metadata server lacks the peer's segment", "segments"),
        NOT_LISTENING,
    ),
    signature(
        "lease",
        "other",
        SECONDARY,
        r"freed expired request|releasing expired kv blocks"
        r"|invalid kv blocks for unrecog|unrecognized request.{0,200}may have expired"
        r"|lease (?:of request .{1,200} expire|ran out)|without being sent|after their kv expired",
        Suspect("lease_gone", "the decode engine did not read the blocks in time"),
        mild=True,
    ),
    signature(
        "resolve",
        "peer",
        SPECIFIC,
        r"name or service not known|name resolution|failed to get ip address|host not found"
        r"|no such host|gaierror|async_resolve failed"
        r"|(?:failed|unable) to resolve (?:\w+ ){0,3}host|could.?n.t resolve host",
        UNRESOLVED,
        IP_FAMILY,
    ),
    signature(
        "dial",
        "peer",
        SECONDARY,
        r"rdma_cm_event_rejected"
        r"|connection refused|no route to host|network is unreachable"
        r"|(?:connect|new connection): (?:.errno 99. )?cannot assign|proxyerror"
        r"|connect(?:fullmesh|\(|ion to| to| returned| timeout| failed).{0,200}"
        r"(?:fail|timed? ?out|cannot assign|abort)|client socket has (?:timed out|failed)"
        r"|(?:failed to|cannot|could not|unable to) connect|all connection attempts failed",
        NOT_LISTENING,
        UNROUTED,
    ),
    signature(
        "peer_lost",
        "peer",
        SECONDARY,
        r"(?:read|recv).{0,40}failed.{0,20}(?:eof|end of file)|closed by remote peer"
        r"|nixl_err_remote_disconnect|endpoint timeout|ucx error: request canceled"
        r"|lost (?:the )?connection|connection (?:reset|closed) by remote|remote process exited"
        r"|was invalidated|could be dead|session.{0,60}not alive|might be dead|now it is down"
        r"|nccl.{0,80}closed by"
        r"|(?:call to (?:recv|send)|\b(?:recv|send)\w*\(fd=).{0,80}(?:reset by peer|broken pipe)"
        r"|unhandled timeout",
        PEER_DIED,
        Suspect("rail_unreachable", "the network between the two failed"),
    ),
    signature(
        "bootstrap_timeout",
        "peer",
        VAGUE,
        r"kvpoll\.bootstrapping|timed out when bootstrapping",
        Suspect(
            "handshake_failed", "the decode engine never asked for this request's KV", "listen"
        ),
        SLOW_PEER,
    ),
    signature(
        "stranger",
        "peer",
        SPECIFIC,
        r"wrong magic|wrong type \d+ != |hdr\.type == |malformed (?:json|handshake)",
        Suspect("bad_message", "something other than the peer speaks on this port", "stranger"),
        DIFFERS,
        mild=True,
    ),
    signature(
        "handshake",
        "peer",
        VAGUE,
        r"error loading (?:remote metadata|connection info)|failed to load remote metadata"
        r"|failed to get prefill server info"
        r"|handshake(?:_setup)?[ _](?:\w+ \S+ |rpc )?(?:failed|timed out)"
        r"|loadremotemd.{0,80}(?:fail|err)"
        r"|(?:fail|error|could not).{0,400}(?:bootstrap (?:server|info|addr)|from bootstrap)"
        r"|cannot make connection|failed to exchange|^handshakeerror:"
        r"|handshake with its \w+ instance failed|handshakeplugin: ",
        Suspect("handshake_failed", "the peer's side channel does not answer", "listen"),
        DIFFERS,
    ),
    signature(
        "rendezvous",
        "peer",
        VAGUE,
        r"waiting for clients|\d clients joined|store.{0,80}wait timeout"
        r"|response from front-end process",
        Suspect("handshake_failed", "another rank died, or was never started", "peer_log"),
        UNROUTED,
    ),
    signature(
        "hang",
        "other",
        VAGUE,
        r"watchdog_timeout=|response from detokenizer",
        Suspect("unclassified", "one of the engine's steps did not end", "hang"),
    ),
    signature(
        "collective_timeout",
        "peer",
        VAGUE,
        r"deepep.{0,40}timeout|collective operation timeout|watchdog.{0,60}timeout|nccl timeout",
        Suspect("transfer_timeout", "another rank stopped, or never joined in", "peer_log"),
        ACS,
        NO_PATH,
    ),
    signature(
        "timeout",
        "peer",
        VAGUE,
        r"xfer_stalled|timed out waiting for prefill|failed to complete transfers after"
        r"|kvpoll\.waitingforinput|(?:transfers?|slice|rdma read) time(?:d )?out"
        r"|transfer done signal|receive timeout",
        Suspect("transfer_timeout", "the peer failed on its side of the transfer", "peer_log"),
        NO_PATH,
        SLOW_PEER,
    ),
    signature(
        "aborted",
        "other",
        VAGUE,
        r"aborted by abortreq",
        Suspect(
            "transfer_timeout",
            "the client or the router gave up while the request waited for KV",
            "aborted",
        ),
        NOT_LISTENING,
        mild=True,
    ),
    signature(
        "pool",
        "other",
        SECONDARY,
        r"no_available_handle|no free buffer|out of static heap|peer out of memory"
        r"|failed to allocate memory (?:block|object|for the kv|for tensor)"
        r"|tensor, out of threshold",
        Suspect("transfer_broken", "the connector's own buffer or store is full", "pool"),
        mild=True,
    ),
    signature(
        "transfer",
        "peer",
        VAGUE,
        r"transfer (?:failure|failed)|pulling kv_caches.{0,200}failed|due to kv load failure"
        r"|moriio (?:batch wait|read barrier) failed|write task (?:failed )?for request"
        r"|\d transfers failed|failed to (?:get|send) kv ?(?:cache|chunk)|kvtransfererror"
        r"|session \S+ failed|sending to \S+ failed|(?:postxferreq|getxferstatus):",
        Suspect("transfer_broken", NOT_SAID),
        mild=True,
    ),
)
