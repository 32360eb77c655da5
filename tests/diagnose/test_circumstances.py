"""One error, and another first cause by what surrounds it. The lines are made up."""

import pytest

from tests.diagnose import logs
from tests.diagnose.findings import codes, first, likeliest
from tests.diagnose.logs import SERVING, glog, nccl, sglang, ucx

STATISTICS = (
    "(APIServer pid=41) INFO 03-02 10:00:02 [loggers.py:259] Engine 000: Avg prompt throughput: "
    "{0} tokens/s, Avg generation throughput: {0} tokens/s, Running: 0 reqs, Waiting: 0 reqs"
)
IDLE, BUSY = STATISTICS.format("0.0"), STATISTICS.format("0.4")
PREFILLING, DECODING = (sglang(f"{step} batch, #running-req: 2") for step in ("Prefill", "Decode"))
COMPILING = sglang("Try DeepGEMM JIT Compiling for <GEMM_NT_F8F8BF16> N=512")
UP = sglang("The server is fired up and ready to roll!")
SHRUNK = glog("W", "The buffer length exceeds device max_mr_size, shrink it to 4294967296")
INFINIBAND = " local address: LID 0x07 QPN 0x0101 PSN 0x5"
VERBS, SOCKETS = (nccl(f"Using network {name}", "INFO") for name in ("IB", "Socket"))
ROCE = nccl("NET/IB : Using [0]mlx5_0:1/RoCE ; OOB eth0:10.1.0.3<0>", "INFO")
TOLD = nccl("NCCL_IB_GID_INDEX set by environment to 3.", "INFO")

TRUNCATED = nccl("Message truncated : received 1024 bytes instead of 256")
UNANSWERED = nccl("NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129")
NO_QP = glog("E", "Failed to create QP: Cannot allocate memory [12]")
DEVX = ucx("ERROR", "mlx5dv_devx_obj_modify(opcode=0x503) failed, syndrome 0x1: Remote I/O error")
RETRY = glog("E", "Worker: Process failed for slice (length: 64): transport retry counter exceeded")
DENIED = glog("E", "Worker: Process failed for slice (length: 64): remote access error")
REFUSED = glog("E", "SocketHandShakePlugin: connect()10.1.0.4:15001: Connection refused [111]")
STALLED = "RuntimeError: DeepEP error: timeout (dispatch CPU)"
RTR = "Failed to modify QP 257 to RTR"
UNPINNED = (
    "ibv_reg_mr(address=0x7c0a00000000, length=8192, access=0xf) failed: Cannot allocate memory"
)


@pytest.mark.parametrize(
    ("before", "error", "cause"),
    [
        ([], NO_QP, "locked memory"),
        ([IDLE], NO_QP, "no room for another queue pair"),
        ([PREFILLING], NO_QP, "no room for another queue pair"),
        ([IDLE], DEVX, "firmware"),
        ([IDLE, IDLE, BUSY], DEVX, "the peer stopped"),
        ([PREFILLING], RETRY, "does not answer"),
        ([DECODING], RETRY, "the peer stopped"),
        ([UP], REFUSED, "nothing listens"),
        (SERVING, REFUSED, "the peer stopped"),
        ([UP], DENIED, "expandable segments"),
        ([SHRUNK, UP], DENIED, "larger than the NIC takes"),
        ([COMPILING], STALLED, "compiling kernels"),
        ([COMPILING, UP], STALLED, "another rank stopped"),
        ([UP, COMPILING], STALLED, "compiling kernels"),
        ([], RTR, "no route"),
        ([" GID: " + ":".join(["00"] * 16)], RTR, "all zeros"),
        ([ROCE, TOLD.replace("to 3", "to 1")], RTR, "link-local on most"),
        ([ROCE.replace("mlx5", "ionic"), TOLD.replace("to 3", "to 1")], RTR, "no route"),
        ([ROCE, TOLD], RTR, "no route"),
        (["NVSHMEM: Unable to dlopen libmlx5dv."], "init failed for transport: IBGDA", "only mlx5"),
        ([VERBS, SOCKETS], TRUNCATED, "others sockets"),
        ([VERBS, VERBS], TRUNCATED, "differ in NCCL release"),
        ([ROCE, VERBS, "NCCL version 2.20.5+cuda12.4"], UNANSWERED, "takes index 0"),
        ([ROCE, VERBS, "NCCL version 2.21.5+cuda12.4"], UNANSWERED, "does not answer"),
        ([ROCE, VERBS, "NCCL version 2.20.5", TOLD], UNANSWERED, "does not answer"),
        ([INFINIBAND], RTR, "addressed by GID"),
        ([INFINIBAND, " Link type : Ethernet"], RTR, "no route"),
    ],
)
def test_what_came_before_picks_the_first_cause(before, error, cause):
    assert cause in likeliest(first(before, error))


def test_ucx_names_the_limit_on_locked_memory_whenever_there_is_one():
    advice = " : Please set max locked memory (ulimit -l) to 'unlimited' (current: 64 kbytes)"

    assert first(ucx("ERROR", UNPINNED)).code == "region_limit"
    assert first(ucx("ERROR", UNPINNED + advice)).code == "memlock_limit"


def test_nccls_access_error_may_be_of_unequal_mtus_on_roce_only():
    denied = nccl("NET/IB : Got completion with error 10, opcode 0, len 0")

    assert "MTU" in first(ROCE, denied).message
    assert "MTU" not in first(ROCE.replace("RoCE", "IB"), denied).message


def test_a_pasted_port_that_is_down_too_does_not_excuse_a_benchmarks():
    ibstat = ["CA 'mlx5_1'", "\tNumber of ports: 1", "\tPort 1:", "\t\tState: Down"]
    found = first(" Port number 1 state is Down", " Couldn't set the link layer", ibstat)

    assert (found.severity, found.code) == ("error", "port_down")


def test_a_session_that_sglang_gave_up_is_explained_by_its_first_failure():
    no_port = glog("E", "TcpTransport: connect: Cannot assign requested address")
    given_up = sglang("Prefill transfer failed: remote mooncake session a8:15001 is not alive")

    assert "ephemeral ports" in likeliest(first(no_port, given_up))


@pytest.mark.parametrize(
    ("pairs", "ending"),
    [
        ("01 12", "they are on different rails"),
        ("01", "or the peer stopped"),
        ("01 11", "or the peer stopped"),
        ("01 02 03", "every failure is of this side's nic0"),
        ("03 13 33", "every failure is of the peer's nic3"),
    ],
)
def test_the_pairs_that_fail_tell_a_faulty_nic_from_rails_that_do_not_cross(pairs, ending):
    slices = (f"local_nic: nic{ours}, peer_nic: a8:1@nic{theirs}" for ours, theirs in pairs.split())
    lines = [RETRY.replace("length: 64", one) for one in slices]

    assert likeliest(first(lines)).endswith(ending)


def test_a_warning_explains_a_silent_death_only_as_the_last_words():
    warning = "libibverbs: Warning: Driver irdma does not support the kernel ABI of 9"
    died = f"{logs.ENGINE}Worker proc VllmWorker-0 died unexpectedly, shutting down executor."

    assert first(logs.STARTING, warning, died).code == "provider_mismatch"
    assert first(warning, logs.STARTING, died).code == "unclassified"


def test_no_two_causes_say_that_packets_are_dropped():
    assert first(SERVING, RETRY).message.count("drops packets") == 1


@pytest.mark.parametrize(
    ("lines", "code", "advice"),
    [
        ([glog("E", "Failed to create QP: Bad address [14]")], "provider_mismatch", "ibv_devices"),
        (
            ["relocation error: symbol c, version MLX5_1.9 not defined in file libmlx5.so.1"],
            "provider_mismatch",
            "ibv_devices",
        ),
        (
            [glog("I", "Failed to get segment descriptor for segment a8:1 address 0x10--0x20")],
            "out_of_bounds",
            "failed registration",
        ),
        (
            ["Assertion failed: internode.cu:400, condition: state->num_rc_per_pe >= num_channels"],
            "invalid_setting",
            "num_qps_per_rank",
        ),
        (
            [
                "ibrc.cpp: neither nv_peer_mem, or nvidia_peermem detected. Skipping transport.",
                "nvshmem/init.cu:900: non-zero status: 3 building transport map failed",
                "uid.cpp:bootstrap_net_recv:90: Message truncated : received 40 bytes instead of 8",
            ],
            "no_gpudirect",
            "lsmod",
        ),
        ([nccl("socketFinalizeAccept: wrong type 3 != 4")], "no_rdma_device", "Using network"),
        ([nccl("socketFinalizeAccept: wrong type 1 != 2")], "bad_message", "who connects"),
        (
            [" Port number 1 state is Down", " Couldn't set the link layer"],
            "port_down",
            "rdma link",
        ),
        (
            [nccl("NET/OFI Unable to insert remote address into address vector for device 0")],
            "rail_unreachable",
            "security group",
        ),
        (
            [glog("E", "ibv_post_send failed: Cannot allocate memory")],
            "verbs_failure",
            "Try one small request",
        ),
        (
            [glog("E", "no backend had the required registrations", "nixl_agent.cpp")],
            "incompatible_peer",
            "same releases, model, dtype",
        ),
        (
            logs.death("RuntimeError: Failed: CUDA error csrc/deep_ep.cpp:200 'invalid argument'"),
            "engine_capacity",
            "--mem-fraction-static",
        ),
        (
            [
                glog("I", "Topology discovery complete. Found 0 HCAs.", "transfer_engine.cpp"),
                UP,
                sglang("Prefill transfer failed for request rank=0"),
            ],
            "no_rdma_device",
            "why TCP is in use",
        ),
        (
            [
                nccl(
                    "NET/OFI Unable to register memory (type = 2). RC: -22, Error: Invalid argument"
                )
            ],
            "missing_dependency",
            "fi_info",
        ),
        (
            [
                "WARN: device irdma0 is not enumerated as an mlx5 device. Skipping...",
                "src/host/transport/transport.cpp:275: init failed for transport: IBGDA",
            ],
            "fabric_unsupported",
            "needs no IBGDA",
        ),
        (
            ["NVSHMEM device library version (3.1.7) does not match with host library version"],
            "missing_dependency",
            "pip check",
        ),
        (
            logs.death(
                "RuntimeError: Failed: Assertion error deep_ep.cpp:900 "
                "'x.size(0) <= num_max_dispatch_tokens_per_rank'"
            ),
            "invalid_setting",
            "NUM_MAX_DISPATCH_TOKENS_PER_RANK",
        ),
        (
            logs.death("AssertionError", "deep_ep/buffer.py:low_latency_dispatch"),
            "invalid_setting",
            "NVSHMEM_QP_DEPTH",
        ),
        (
            [
                sglang(
                    "Prefill transfer failed: remote mooncake session 10.1.0.4:15001 is not alive"
                )
            ],
            "transfer_broken",
            "Find the first failure",
        ),
        (
            [ucx("ERROR", "UD endpoint 0x5a to <no debug data>: unhandled timeout error")],
            "rail_unreachable",
            "UCX_IB_GID_INDEX",
        ),
    ],
)
def test_a_failure_has_its_own_remedy(lines, code, advice):
    found = first(lines)

    assert (found.severity, found.code) == ("error", code)
    assert advice in found.remedy


def test_ibgdas_fall_back_to_the_cpu_is_one_warning():
    lines = [
        f"WARN: {call} failed. We may need to use the CPU fallback path."
        for call in ("ibgda_nic_mem_gpu_map", "ibgda_alloc_and_map_qp_uar with GPU as handler")
    ]

    assert codes(lines) == [("warning", "transport_unavailable")]


def test_a_storage_plugin_that_nixl_cannot_load_is_no_fault():
    failed = (
        "Failed to load plugin from /p/libplugin_{}.so: libx.so: cannot open shared object file"
    )

    assert codes(glog("W", failed.format("GDS"), "nixl_plugin_manager.cpp"), UP) == []
    assert codes(glog("W", failed.format("UCX"), "nixl_plugin_manager.cpp"), UP) != []


def test_a_line_as_perror_prints_it_is_quoted():
    line = "request to allocate a mask for node 9: Invalid argument"
    found = first(logs.STARTING, line)
    assert (found.severity, line in found.message) == ("error", True)
    assert "error" not in dict(codes(line, logs.STARTING, SERVING))


def test_retries_are_an_error_only_if_they_last_until_the_end():
    line = "[2026-03-02 10:00:07,001] LMCache WARNING: Failed to allocate memory object, retrying"
    assert codes(SERVING, [line] * 9) == [("error", "transfer_broken")]
    assert codes(SERVING, [line] * 9, BUSY) == [("warning", "transfer_broken")]


def test_a_served_request_does_not_prove_pairs_of_unlike_nics():
    lines = [
        glog(
            "E",
            f"Process failed for slice (local_nic: mlx5_{ours}, peer_nic: a:1@mlx5_{theirs}): "
            "transport retry counter exceeded",
        )
        for ours, theirs in ((2, 0), (3, 1))
    ]
    assert "different rails" in likeliest(first(SERVING, lines))


def test_a_queue_pair_that_has_no_address_yet_is_not_refused_for_its_gid():
    found = first(glog("E", "Failed to modify QP to INIT: Invalid argument [22]"))
    assert ("port or partition" in likeliest(found), "GID" in found.message) == (True, False)


def test_nics_that_nvshmem_skipped_explain_deep_eps_bad_access():
    line = "RuntimeError: CUDA error deep_ep.cpp:9 'an illegal memory access was encountered'"
    assert "out of bounds" in likeliest(first(line))
    assert "IBGDA" in likeliest(first("WARN: GPU cannot map UAR of device mlx5_0.", line))


def test_torch_distributed_passes_on_the_errors_of_its_back_end():
    place = "torch/distributed/distributed_c10d.py:new_group"
    lines = logs.traceback("RuntimeError: Gloo connectFullMesh failed with no error", place)
    assert "GLOO_SOCKET_IFNAME" in first(lines).remedy


def test_a_pods_gid_table_is_suspected_where_nccl_cannot_read_a_slot():
    line = nccl("NET/IB: read failed in ncclIbRoceGetVersionNum: Invalid argument")
    assert "pod" in likeliest(first(line))
