"""What a start script, and a start itself, print around a server. The lines are made up."""

import pytest

from tests.diagnose import logs
from tests.diagnose.findings import codes, first, report_of
from tests.diagnose.logs import ENGINE, SERVER, SERVING, STARTING

REFUSED = "nc: connect to p0 port 8100 (tcp) failed: Connection refused"
MISSING = "ModuleNotFoundError: No module named 'extra'"
STOPPED = [
    f"{SERVER}INFO:     {words}" for words in ("Shutting down", "Application shutdown complete.")
]


@pytest.mark.parametrize(
    "lines",
    [
        [REFUSED, "Connection to p0 8100 port [tcp/*] succeeded!"],
        [REFUSED, "p0 is ready"],
        [REFUSED, *STARTING],
        [*SERVING, "rm: cannot remove '/run/up': No such file or directory"],
        ["cat: /sys/class/infiniband/mlx5_4/ports/1/gids/5: Invalid argument", *STARTING],
    ],
)
def test_a_scripts_failure_that_does_no_harm_is_a_warning(lines):
    assert [severity for severity, _ in codes(lines)] == ["warning"]


def test_a_wait_that_never_ends_is_an_error():
    assert codes(STARTING, [REFUSED] * 2) == [("error", "handshake_failed")]


@pytest.mark.parametrize(
    "lines",
    [
        ["+ grep -q 'CUDA out of memory' p0.log"],
        [*STOPPED, "run.sh: line 3: 41 Killed     nvidia-smi dmon"],
        [f"{ENGINE}Failed to import some kernels. Error: No module named 'kernels'"],
        [MISSING, STARTING[1]],
        ['  File "<frozen importlib.util>", line 9, in find_spec', MISSING],
        ["Mar 02 10:00:01 a7 vllm[9]: Module extra was found but failed to import"],
    ],
)
def test_a_line_that_only_looks_like_a_failure_is_none(lines):
    assert codes(SERVING, lines) == []


def test_an_import_that_the_start_got_past_is_not_its_cause():
    assert report_of(MISSING, "main.py: error: unrecognized arguments: --x").root_cause.line == 2


def test_a_warning_at_exit_does_not_hide_an_import_that_failed():
    assert codes(logs.traceback(MISSING), STARTING[1]) == [("error", "missing_dependency")]


def test_an_optional_import_does_not_hide_a_later_error():
    optional = "Failed to import some kernels. Error: No module named 'kernels'"
    assert report_of(optional, "main.py: error: something new").root_cause.line == 2


def test_a_killed_worker_explains_the_engines_last_words():
    killed = f"{ENGINE}Worker proc VllmWorker-0 died unexpectedly (exit code: -9)"
    assert first(SERVING, killed, logs.death("RuntimeError: cancelled")).code == "process_killed"


def test_a_refused_setting_is_quoted_with_its_reason():
    lines = logs.traceback("pydantic_core.ValidationError: 1 validation error for ModelConfig")
    found = first(lines, "  Value error, 9 is too long", "    For further information visit")
    assert found.message.endswith("ModelConfig: Value error, 9 is too long (a setting is refused)")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("HFValidationError: Repo id must be in the form 'a/b': '/models/x'", "config.json"),
        ("ValueError: Available memory on node 0 (1/2 GiB) is less than requested", "free -g"),
        ("vllm serve: error: argument --kv-transfer-config: 1 validation error for X", "after it"),
    ],
)
def test_an_ordinary_mistake_has_its_remedy(line, advice):
    assert advice in first(line).remedy
