"""Faults beside the fabric: CUDA's errors, shortages, settings and hangs. The lines are made up."""

import pytest

from tests.diagnose import logs
from tests.diagnose.findings import codes, first, report_of
from tests.diagnose.logs import CONNECTORS, ENGINE, SERVING, STARTING, glog, ucx

WAITING = (
    "(EngineCore pid=60) INFO 03-02 10:01:00 [shm_broadcast.py:9] No available shared memory "
    "broadcast block found in 60 seconds."
)


def lmcache(message):
    return f"[2026-03-02 10:00:07,001] LMCache WARNING: {message}"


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
        ("AssertionError: size 100 must be a multiple of 64", "invalid_setting", "allows"),
        ("zmq.error.ZMQError: ipc path is longer than 107 characters", "invalid_setting", "TMPDIR"),
        ("RuntimeError: cuFileHandleRegister failed (err=5008)", "registration_failed", "gdscheck"),
        ("ValueError: Cannot parse the peer from request_id: a", "ticket_malformed", "router"),
        ("ERROR No available decode workers", "peer_unreachable", "/health"),
        ("cannot import name 'A' from 'lmcache.b'", "missing_dependency", "pip check"),
        (lmcache("Failed to allocate memory object, retrying"), "transfer_broken", "Enlarge"),
        (lmcache("Remote connection failed in get"), "handshake_failed", "Redis"),
        (lmcache("cache sharing detected but PYTHONHASHSEED not set"), "invalid_setting", "same"),
        (lmcache("Failed to do something new"), "unclassified", ""),
        (ucx("WARN", "transport 'gdr_copy' is not available"), "invalid_setting", "ucx_info -d"),
        (
            ucx("ERROR", "open(file_name=/proc/9/fd/4 flags=0x0) failed: Permission denied"),
            "transport_unavailable",
            "ns/user",
        ),
        (
            glog("E", "Failed to create QP: Cannot allocate memory [12]", "rdma_endpoint.cpp"),
            "verbs_failure",
            "MC_NUM_QP_PER_EP",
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


@pytest.mark.parametrize(
    ("place", "source", "last_line", "cause"),
    [
        (
            "a.py:pin",
            "empty(n, pin_memory=True)",
            "RuntimeError: CUDA error: invalid argument",
            "host's",
        ),
        ("a.py:map", "region.madvise(23)", "OSError: [Errno 14] Bad address", "/dev/shm"),
        (
            f"{CONNECTORS}/a.py:read",
            "assert local_blocks <= remote_blocks",
            "AssertionError",
            "numbers of blocks",
        ),
        (
            f"{CONNECTORS}/a.py:save",
            "view()",
            "RuntimeError: shape '[2]' is invalid for input",
            "refuses this model",
        ),
        (
            "sglang/srt/server_args.py:check",
            "raise error",
            "ValueError: Twice",
            "a setting is refused",
        ),
    ],
)
def test_the_innermost_frame_and_its_code_say_what_the_exception_does_not(
    place, source, last_line, cause
):
    assert cause in first(logs.traceback("", place)[:-3], f"    {source}", last_line).message


def test_frames_that_happen_to_be_equally_long_are_not_taken_for_wrapped_lines():
    frame = '  File "/opt/vllm/' + CONNECTORS + '/worker.py", line 700, in {}'
    lines = [
        frame.format("start_load_kv"),
        "    go()",
        frame.format("_read_blocks1"),
        "    assert a",
    ]
    assert report_of(lines).root_cause.exception == "AssertionError"


def test_torchs_advice_after_a_cuda_error_is_no_error_of_its_own():
    lines = logs.prefixed(
        ENGINE,
        "RuntimeError: Worker failed with error 'CUDA error: no kernel image is available",
        "Search for `cudaErrorNoKernelImageForDevice' in the manual for more information.",
    )
    assert codes(lines) == [("error", "missing_dependency")]


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        (
            [
                glog("I", "Find best gid index: 0 on mlx5_1/"),
                glog("E", "Failed to query GID 0 on mlx5_1/"),
            ],
            "no_usable_gid",
        ),
        (
            ["WARN: device mlx5_1 cannot allocate buffer on the specified memory type."],
            "no_gpudirect",
        ),
    ],
)
def test_that_no_nic_is_left_is_explained_by_why_it_was_skipped(lines, code):
    assert first(lines, glog("E", "No available RNIC")).code == code


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        (
            [
                glog("W", "No suitable GID found on mlx5_1/"),
                glog("E", "Failed to create client after 9 retries"),
            ],
            "no_usable_gid",
        ),
        (
            [
                "ValidationError: 1 validation error for VllmConfig",
                "  Value error, the connector is incompatible with PYTORCH_CUDA_ALLOC_CONF",
            ],
            "memory_remappable",
        ),
    ],
)
def test_a_summary_does_not_hide_the_line_that_gives_the_reason(lines, code):
    assert first(lines).code == code


def test_the_rows_of_a_drawn_table_are_not_taken_for_wrapped_lines():
    rows = ("ctx inter-node cfg#1 | remote memory read", "0..inf | zero-copy | tcp/eth0")
    border = f"+{'-' * 52}+"
    table = [border, f"| {rows[0]:50} |", border, f"| {rows[1]:50} |", border]
    lines = logs.prefixed("[1772445603.396315] [a7:70 :0]   ", *table)
    assert codes(SERVING, lines) == [("warning", "tcp_fallback")]


def test_the_death_of_an_engines_input_thread_is_an_error():
    places = (
        f"vllm/v1/engine/core.py:{x}" for x in ("process_input_sockets", "preprocess_add_request")
    )
    lines = "Exception in thread Thread-2:", logs.traceback("AssertionError: gone", *places)
    assert codes(SERVING, *lines, STARTING[0]) == [("error", "request_killed_engine")]
