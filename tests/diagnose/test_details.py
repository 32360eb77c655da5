"""The details that tell one cause from another. The lines are made up, in the real formats."""

import pytest

from tests.diagnose import logs
from tests.diagnose.findings import codes, first, likeliest, report_of
from tests.diagnose.logs import CONNECTORS, SERVING, STARTING, glog, nccl, sglang, ucx

RETRY = nccl("NET/IB : Got completion from peer 10.1.0.4<5001> with error 12, opcode 0, len 0")
UNREACHED = "no active messages transport to a8:71: self/memory - {0}, {1} - {0}"
KVRAIL = "(EngineCore pid=60) INFO 03-02 10:00:02 [control.py:66] kvrail listens on 10.1.0.3:7470"
WORKER = f"{CONNECTORS}/nixl/worker.py"


def cuda(error, file):
    return f"a7:70:91 [0] {file}:88 NCCL WARN Cuda failure '{error}'"


def plugin(message):
    return glog("E", message, "transfer_metadata_plugin.cpp")


@pytest.mark.parametrize(
    ("line", "code", "cause", "advice"),
    [
        (
            "ImportError: libcudart.so.11: cannot open shared object file",
            "missing_dependency",
            "another CUDA release",
            "torch.version.cuda",
        ),
        (
            "OSError: /v/mooncake/a.so: undefined symbol: cuFoo",
            "missing_dependency",
            "do not fit",
            "pip check",
        ),
        (
            nccl("Call to ibv_reg_dmabuf_mr failed with error Protocol not supported"),
            "no_gpudirect",
            "does not take dma-buf",
            "NCCL_DMABUF_ENABLE=0",
        ),
        (
            "mlx5_core 0000:3b:00.0: CREATE_MKEY(0x200) failed, status no resources(0xf)",
            "region_limit",
            "memory keys",
            "max_mr",
        ),
        (
            glog("E", "Failed to create QP on rdmap16s0: Operation not supported [95]"),
            "fabric_unsupported",
            "an EFA",
            "efa protocol",
        ),
        (
            ucx("ERROR", "mlx5dv_devx_obj_create(CQ) failed, syndrome 0x1f: Remote I/O error"),
            "verbs_failure",
            "firmware",
            "fw_ver",
        ),
        (
            ucx("ERROR", "ibv_query_device(mlx5_3) failed: Protocol error"),
            "provider_mismatch",
            "no provider",
            "ibv_devices",
        ),
        (
            nccl("NET/OFI No eligible providers were found"),
            "missing_dependency",
            "libfabric",
            "fi_info",
        ),
        (
            nccl("NET/OFI Request failed: Unreachable remote"),
            "rail_unreachable",
            "security group",
            "fi_pingpong",
        ),
        (
            ucx("ERROR", UNREACHED.format("no peer failure handler", "sysv/memory")),
            "transport_unavailable",
            "handles a peer's failure",
            "Add rc or tcp",
        ),
        (
            ucx("ERROR", UNREACHED.format("Destination is unreachable", "sysv/memory")),
            "transport_unavailable",
            "within one host",
            "UCX_TLS",
        ),
        (
            ucx("ERROR", UNREACHED.format("Destination is unreachable", "rc_mlx5/mlx5_2:1")),
            "rail_unreachable",
            "different subnets",
            "REACHABILITY_MODE",
        ),
        (
            ucx("ERROR", "no valid pkey on mlx5_1:1"),
            "rail_unreachable",
            "partition key",
            "UCX_IB_PKEY",
        ),
        (
            ucx("ERROR", "exceeded transports/devices limit (up to 128 are supported)"),
            "invalid_setting",
            "more devices",
            "UCX_NET_DEVICES",
        ),
        (
            ucx("ERROR", "Invalid value for IB_GID_INDEX: 'x'. Expected: unsigned long"),
            "invalid_setting",
            "cannot read",
            "ucx_info -f",
        ),
        (
            ucx("ERROR", "cuCtxGetDevice(&dev) failed: invalid device context"),
            "cuda_failure",
            "no CUDA context",
            "set_device",
        ),
        (
            ucx("ERROR", "connect(fd=9, dest_addr=172.17.0.1:4000) failed: Connection refused"),
            "handshake_failed",
            "container bridge",
            "UCX_NET_DEVICES",
        ),
        (
            plugin("failed to get IP address of peer server prefill-3:15001"),
            "handshake_failed",
            "does not resolve",
            "getent",
        ),
        (
            plugin("failed to get IP address of peer server 10.1.0.4:15001"),
            "invalid_setting",
            "IPv4 and IPv6",
            "MC_USE_IPV6",
        ),
        (
            plugin("Error from etcd client: cannot connect to 10.1.0.2:2379"),
            "handshake_failed",
            "metadata service",
            "Start etcd",
        ),
        (
            plugin("PUT failed: Duplicate rpc_meta key not allowed"),
            "handshake_failed",
            "holds this segment's name",
            "Delete the keys",
        ),
        (plugin("malformed json in a handshake"), "bad_message", "other than the peer", "probes"),
        (
            glog("E", "put failed: invalid rpc arg", "master_client.cpp"),
            "missing_dependency",
            "do not fit",
            "pip check",
        ),
        (
            glog("E", "put failed: NO_AVAILABLE_HANDLE", "client.cpp"),
            "transfer_broken",
            "store is full",
            "Enlarge",
        ),
        (
            glog("E", "Session::readBody failed. Error: Bad address", "tcp_transport.cpp"),
            "transfer_broken",
            "given GPU memory",
            "CUDA support",
        ),
        (
            glog("E", "NvlinkTransport: cuMemCreate failed: 801", "nvlink_transport.cpp"),
            "transport_unavailable",
            "NVLink domain",
            "imex",
        ),
        (
            glog("E", "Requested address 0x7c00 to 0x7c10 not found", "nvlink_transport.cpp"),
            "registration_failed",
            "not exported",
            "MC_FORCE_MNNVL",
        ),
        (
            glog("I", "Sync data transfer timeout after 5ns", "transfer_engine_py.cpp"),
            "transfer_timeout",
            "peer failed",
            "MC_TRANSFER_TIMEOUT",
        ),
        (
            "zmq.error.ZMQError: No such device (addr='tcp://fd00::7:5600')",
            "invalid_setting",
            "IPv4 and IPv6",
            "brackets",
        ),
        (
            sglang("Error fetching from bootstrap: status: 503"),
            "handshake_failed",
            "HTTP proxy",
            "no_proxy",
        ),
        (
            sglang("Decode transfer failed: KVTransferError: Aborted by AbortReq"),
            "transfer_timeout",
            "gave up",
            "timeouts",
        ),
        (
            sglang("Error: bootstrap_room should not be None"),
            "ticket_malformed",
            "router adds",
            "router's log",
        ),
        (
            sglang("Error: the state's layout differs between prefill and decode"),
            "incompatible_peer",
            "engines differ",
            "block size",
        ),
        (
            "ValueError: Remote TP 3 is not divisible by local TP 2",
            "incompatible_peer",
            "engines differ",
            "TP sizes",
        ),
        (
            "ValueError: Unsupported connector type: Flux",
            "invalid_setting",
            "no such connector",
            "kv_connector_module_path",
        ),
        (
            "RuntimeError: The memory capacity is unbalanced.",
            "engine_capacity",
            "another process",
            "nvidia-smi",
        ),
        (
            "RuntimeError: NCCL error: invalid usage",
            "transport_unavailable",
            "omits the reason",
            "NCCL_DEBUG=INFO",
        ),
        (
            "DistStoreError: Timed out waiting for clients.",
            "handshake_failed",
            "never started",
            "both sides' logs",
        ),
        (nccl("Call to ibv_reg_mr failed"), "registration_failed", "locked memory", "ulimit -l"),
        (nccl("Error: network IB not found."), "no_rdma_device", "no RDMA device", "ibv_devinfo"),
        (
            "ValueError: Connector FluxConnector does not support HMA",
            "unsupported_configuration",
            "hybrid",
            "--disable-hybrid",
        ),
        (
            "ValueError: req_to_token_pool memory leak detected!",
            "unclassified",
            "leaked cache blocks",
            "abort",
        ),
        ("RuntimeError: can't start new thread", "transport_unavailable", "threads", "pids.max"),
        (
            "ibgda.cpp:90: NULL value cannot allocate mlx5dv_devx_uar",
            "verbs_failure",
            "doorbell pages",
            "PF_LOG_BAR_SIZE",
        ),
        (
            "cma event RDMA_CM_EVENT_ADDR_ERROR, error -19",
            "no_usable_gid",
            "no address",
            "show_gids",
        ),
        (
            nccl("Message truncated : received 64 bytes instead of 8"),
            "incompatible_peer",
            "ranks differ",
            "NCCL version",
        ),
        (
            nccl("nvmlDeviceGetHandleByPciBusId() failed: Not Found"),
            "gpu_not_usable",
            "hidden",
            "nvidia-smi -L",
        ),
        (
            nccl("Could not find real path of /sys/class/pci_bus/0000:3b"),
            "invalid_setting",
            "topology",
            "NCCL_TOPO_FILE",
        ),
        (
            "a7:70:91 [0] socket.h:9 WARN Call to connect failed : No route to host",
            "handshake_failed",
            "unreachable interface",
            "NCCL_SOCKET_IFNAME",
        ),
        (
            cuda("out of memory", "include/alloc.h"),
            "engine_capacity",
            "memory ran out",
            "--gpu-memory-utilization",
        ),
        (
            cuda("invalid argument", "transport/shm.cc"),
            "cuda_failure",
            "cuMem host",
            "NCCL_CUMEM_HOST_ENABLE=0",
        ),
        (
            cuda("invalid argument", "transport/p2p.cc"),
            "gpu_not_usable",
            "hidden",
            "NCCL_P2P_DISABLE",
        ),
        (
            "RuntimeError: CUDA error: an illegal memory access was encountered",
            "cuda_failure",
            "out of bounds",
            "CUDA_LAUNCH_BLOCKING",
        ),
        (
            "RuntimeError: CUDA error: no kernel image is available",
            "missing_dependency",
            "no code for this GPU",
            "this GPU",
        ),
        (
            "RuntimeError: CUDA error: uncorrectable ECC error encountered",
            "cuda_failure",
            "hardware fault",
            "xid",
        ),
        (
            "RuntimeError: CUDA error: invalid device ordinal",
            "gpu_not_usable",
            "no such GPU",
            "CUDA_VISIBLE_DEVICES",
        ),
        (
            "RuntimeError: NCCL error: unhandled cuda error",
            "cuda_failure",
            "omits which",
            "NCCL_DEBUG=INFO",
        ),
    ],
    ids=lambda value: value[-24:],
)
def test_a_detail_of_the_message_picks_the_cause(line, code, cause, advice):
    found = first(line)

    assert (found.severity, found.code) == ("error", code)
    assert cause in likeliest(found)
    assert advice in found.remedy


def test_an_errno_that_drivers_give_for_anything_earns_only_the_operations_code():
    invalid = nccl("Call to ibv_reg_mr failed with error Invalid argument")

    guess, shown = first(invalid), first("PYTORCH_ALLOC_CONF=expandable_segments:True", invalid)

    assert (guess.code, shown.code) == ("registration_failed", "memory_remappable")
    assert "the log does not decide; likeliest first: (1) the NIC has no GPUDirect" in guess.message
    assert guess.remedy.endswith("the NIC's firmware, its driver and NCCL.")
    assert "does not decide" not in shown.message
    assert "firmware, its driver" not in shown.remedy


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([RETRY], "no route joins the two NICs"),
        ([*SERVING, RETRY], "the peer stopped or restarted"),
        ([f"{RETRY} localGid fe80::1 remoteGids fe80::2"], "link-local"),
        (
            [nccl("NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/RoCE", "INFO"), RETRY],
            "NCCL lists both",
        ),
        (
            [
                nccl("Bootstrap : Using docker0:172.20.0.1<0>", "INFO"),
                nccl("Connection closed by remote peer"),
            ],
            "NCCL chose a local one",
        ),
        (
            [
                "[W Gloo.cpp:7] Unable to resolve host. Using the loopback address as fallback.",
                "RuntimeError: Gloo connectFullMesh failed",
            ],
            "Gloo uses loopback",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_rest_of_the_log_says_why_a_peer_is_silent(lines, cause):
    assert cause in likeliest(first(lines))


@pytest.mark.parametrize(
    ("error", "places", "code", "words"),
    [
        (
            "ValueError: odd stride",
            [f"{WORKER}:register_kv_caches"],
            "unsupported_configuration",
            "refuses",
        ),
        (
            "RuntimeError: flux is not supported",
            [f"{WORKER}:plan"],
            "unsupported_configuration",
            "refuses",
        ),
        (
            "TypeError: f() got an unexpected keyword argument 'n'",
            [f"{WORKER}:__init__"],
            "missing_dependency",
            "do not fit",
        ),
        (
            "ModuleNotFoundError: No module named 'flux'",
            ["vllm/a.py:load"],
            "missing_dependency",
            "not installed",
        ),
        (
            "nixlNotFoundError: NIXL_ERR_NOT_FOUND",
            [f"{WORKER}:register_kv_caches", "nixl/_api.py:prep_xfer_dlist"],
            "out_of_bounds",
            "no registered region",
        ),
        (
            "AssertionError",
            ["vllm/scheduler.py:_update_from_kv_xfer_finished"],
            "request_killed_engine",
            "already aborted",
        ),
        (
            "IndexError: 3",
            [f"{WORKER}:start_load_kv"],
            "request_killed_engine",
            "a bug in the connector",
        ),
        (
            "KeyError: 'remote_host'",
            [f"{WORKER}:start_load_kv"],
            "request_killed_engine",
            "kv_transfer_params killed",
        ),
        (
            "NameError: name 'x' is not defined",
            ["vllm/a.py:load"],
            "unclassified",
            "at vllm/a.py:load; suspected: a bug",
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_where_an_exception_was_raised_tells_its_kind(error, places, code, words):
    found = first(logs.death(error, *places))

    assert found.code == code
    assert words in likeliest(found)


def test_an_excerpt_without_the_notice_of_death_is_still_a_death():
    def excerpt(*places):
        return logs.prefixed(logs.ENGINE, *logs.traceback("IndexError: 3", *places))

    loading = f"{WORKER}:start_load_kv"

    assert first(excerpt(loading)).code == "request_killed_engine"
    assert first(excerpt("vllm/core.py:_invoke_utility_method", loading)).code == "unclassified"


def test_under_kvrail_a_remedy_names_the_settings_that_its_nixl_transport_reads():
    def remedy(line, *before):
        return first(STARTING, *before, line).remedy

    refused = glog("E", "connect to 10.1.0.4 failed: Connection refused", "nixl_listener.cpp")
    unpinned = ucx("ERROR", "ibv_reg_mr(length=4096) failed: Bad address")
    efa = ucx("ERROR", "ibv_create_qp on rdmap16s0 failed: Operation not supported")

    assert "VLLM_NIXL_SIDE_CHANNEL_HOST" in remedy(refused)
    assert "advertise_host" in remedy(refused, KVRAIL)
    assert "rdma_staging" in remedy(unpinned, KVRAIL)
    assert ("sleep" in remedy(unpinned), "sleep" in remedy(unpinned, KVRAIL)) == (True, False)
    assert "nixl_backends" in remedy(efa, KVRAIL)
    assert "UCX_IB_PKEY" in remedy(ucx("ERROR", "no valid pkey"), KVRAIL)


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["kvrail: no valid pkey"], "rdma_pkey"),
        (["kvrail: ibv_create_qp failed: No space left on device"], "rdma_queue_pairs"),
        ([*SERVING, "kvrail: IBV_WC_RETRY_EXC_ERR"], "rdma_retry_seconds"),
    ],
)
def test_kvrails_own_verbs_get_its_own_settings(lines, words):
    assert words in first(lines).remedy


@pytest.mark.parametrize(
    ("lines", "found"),
    [
        (
            [
                "[W302 10:00:03.5 socket.cpp:7] The IPv6 network addresses of (a7, 1) "
                "cannot be retrieved: "
                "Name or service not known"
            ],
            [],
        ),
        (["# nThread 1 nGpus 1 minBytes 8", "# Out of bounds values : 0 OK"], []),
        (["    RDMA_Read BW Test", " Link type : Ethernet"], []),
        ([nccl("NET/IB : Got async event : client reregistration")], [("warning", "unclassified")]),
        (
            [ucx("ERROR", "ibv_destroy_qp() failed: Device or resource busy")],
            [("warning", "unclassified")],
        ),
        ([nccl("Failed to open libibverbs.so[.1]")], [("warning", "tcp_fallback")]),
        ([sglang("KV cache pool is full. Retract requests.")], [("warning", "engine_capacity")]),
        ([sglang("Failed to import flux: No module named 'flux'"), sglang("Load weight end.")], []),
    ],
)
def test_what_a_working_system_prints_is_no_error(lines, found):
    assert codes(lines) == found


def test_a_line_that_is_as_long_as_a_terminal_does_not_swallow_the_next():
    warning = "libibverbs: Warning: couldn't load driver 'libflux-rdmav34.so' for ".ljust(100, "x")

    assert report_of(warning, "No IB devices found").root_cause.code == "provider_mismatch"
