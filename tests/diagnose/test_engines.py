"""Faults beside the fabric: CUDA's errors, shortages, settings and hangs. The lines are made up."""

import pytest

from tests.diagnose import logs
from tests.diagnose.findings import codes, first, report_of
from tests.diagnose.logs import CONNECTORS, ENGINE, SERVING, STARTING, glog, ucx

WAITING = (
    "(EngineCore pid=60) INFO 03-02 10:01:00 [shm_broadcast.py:9] No available shared memory "
    "broadcast block found in 60 seconds."
)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("heap.cpp:12: non-zero status: 2 cuMemCreate failed", "the GPU's memory ran out"),
        ("cuMemAlloc(&p, 4096) failed with error code 2", "the GPU's memory ran out"),
        ("cudaHostRegister failed: 2", "cannot pin"),
        ("cuStreamSynchronize failed: CUDA_ERROR_ILLEGAL_ADDRESS", "out of bounds"),
        ("CUDA error 700 in the copy", "out of bounds"),
        ("cuCtxGetDevice returned 201", "no CUDA context"),
        ("cuInit failed, result=802", "fabric manager"),
    ],
)
def test_a_cuda_error_is_known_by_its_number_or_its_name(message, cause):
    assert cause in first(glog("E", message)).message


def test_a_line_number_is_no_cuda_error():
    assert "ran out" not in first("RuntimeError: CUDA error 2:14 in a kernel of ours").message


def test_a_refused_cuda_call_is_not_blamed_on_the_hardware():
    assert first("RuntimeError: CUDA error: invalid argument").remedy.startswith("Run again")


@pytest.mark.parametrize(
    ("line", "code", "advice"),
    [
        (
            "Failed: Cuda error custom_all_reduce.cuh:9 'invalid argument'",
            "memory_remappable",
            "ALLOC_CONF",
        ),
        (
            "RuntimeError: CUDA error deep_ep.cpp:9 'invalid resource handle'",
            "transport_unavailable",
            "use_fabric",
        ),
        (
            "RuntimeError: CUDA error: not permitted when stream is capturing",
            "cuda_failure",
            "eager",
        ),
        ("RuntimeError: Cannot re-initialize CUDA in forked subprocess.", "cuda_failure", "spawn"),
        ("RuntimeError: No HIP GPUs are available", "gpu_not_usable", ""),
        ("ValueError: Not enough host memory available.", "engine_capacity", "free -g"),
        ("AssertionError: Error in memory profiling.", "engine_capacity", "its own GPUs"),
        (
            "ValueError: heads (6) must be divisible by tensor parallel size",
            "invalid_setting",
            "heads",
        ),
        ("vllm serve: error: argument --kv-transfer-config: bad", "invalid_setting", "quotes"),
        ("OSError: [Errno 30] Read-only file system: '/cache'", "invalid_setting", "df -h"),
        (
            "NotImplementedError: start_nixl is not implemented",
            "unsupported_configuration",
            "without the connector",
        ),
        (glog("E", "Can't register memory for unknown device 5"), "gpu_not_usable", "each rank"),
        (glog("E", "does not support overlapped memory region"), "region_limit", "once"),
        (
            glog("E", "Unable to find metadata storage plugin etcd"),
            "missing_dependency",
            "USE_ETCD",
        ),
        (glog("E", "tcp_transport: bind: Address already in use"), "cannot_listen", "RPC port"),
        (
            ucx("ERROR", "failed to create UD QP wr:64: Invalid argument"),
            "fabric_unsupported",
            "UCX_TLS",
        ),
        (
            ucx("WARN", "UCP version is incompatible, required: 1.20"),
            "missing_dependency",
            "ucx_info -v",
        ),
    ],
)
def test_a_message_gives_its_cause_and_a_remedy_that_fits(line, code, advice):
    found = first(line)
    assert (found.code, advice in found.remedy) == (code, True), found


def test_an_uncaught_native_exception_is_never_no_fault():
    line = "terminate called after throwing an instance of 'std::runtime_error'"
    assert codes(STARTING, line) == [("error", "unclassified")]


def test_abseils_stamp_from_before_its_start_is_no_part_of_the_message():
    line = "E0000 00:00:1700000000.123456 81 backend.cpp:12] Failed to create QP"
    assert first(line).message.startswith("Failed to create QP")


@pytest.mark.parametrize(
    ("source", "exception"),
    [("assert self.side", "AssertionError"), ("raise KeyError(a)", "KeyError")],
)
def test_a_traceback_that_ends_at_the_line_that_raises_has_its_exception(source, exception):
    places = (
        "vllm/v1/core/sched/scheduler.py:update_from_output",
        f"{CONNECTORS}/a.py:get_connector_stats",
    )
    cut = [*logs.traceback("", *places)[:-3], f"    {source}"]
    cause = report_of(SERVING, logs.prefixed(ENGINE, *cut)).root_cause
    assert (cause.code, cause.exception) == ("request_killed_engine", exception)


def test_a_start_that_is_cut_off_is_explained_by_the_warning_about_memory():
    warning = ucx("WARN", "transports 'cuda_copy' are not available, please use one of: tcp")
    cut = logs.prefixed(ENGINE, "EngineCore failed to start.", *logs.traceback("")[:-1])
    assert first(warning, "Backend UCX was instantiated", cut).code == "no_gpudirect"


def test_a_wait_for_the_workers_is_a_hang_only_if_it_lasts_until_the_end():
    assert "py-spy" in first(SERVING, [WAITING] * 3).remedy
    assert codes(STARTING, [WAITING] * 3, SERVING) == codes(SERVING, WAITING) == []
