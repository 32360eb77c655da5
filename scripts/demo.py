"""What demo.sh runs once everything is installed."""

import json
import os
import secrets
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is the capital of France?",
    "Name three primary colours.",
    "A train leaves the station at nine and crosses the plain. " * 12 + "When does it leave?",
]
ENGINE_FLAGS = [
    # In 16 bits, the order of a sum can change a token even with identical KV.
    *("--dtype", "float32", "--enforce-eager", "--max-model-len", "2048", "--max-num-seqs", "8"),
    # Both engines share the machine, and its one GPU if it has one.
    *("--kv-cache-memory-bytes", str(256 << 20), "--gpu-memory-utilization", "0.1"),
]

http = httpx.Client(timeout=300, trust_env=False)


def free_ports() -> Iterator[int]:
    # Below the ephemeral range, in which vLLM takes dozens of ports while it starts.
    for port in range(8100, 9000):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        yield port


@contextmanager
def started(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    print(f"\n$ {shlex.join(command)}")
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(15)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for(url: str, process: subprocess.Popen[bytes], log: Path) -> None:
    print(f"Waiting for {log.stem} ", end="", flush=True)
    while process.poll() is None:
        with suppress(httpx.HTTPError):
            if http.get(f"{url}/health", timeout=5).is_success:
                print(" ready")
                return
        print(".", end="", flush=True)
        time.sleep(2)
    tail = log.read_text(errors="replace")[-3000:]
    sys.exit(f"\n{tail}\n{log.stem} stopped. For the cause, run: kvrail diagnose {log}")


def start_all(stack: ExitStack, logs: Path) -> tuple[str, str]:
    """The router's URL and the decode engine's."""
    ports, urls, engines = free_ports(), {}, {}
    for name, role in (("prefill", "kv_producer"), ("decode", "kv_consumer")):
        port, config = next(ports), {"kv_connector": "KVRailConnector", "kv_role": role}
        command = ["vllm", "serve", MODEL, "--host", "127.0.0.1", "--port", str(port)]
        command += ["--kv-transfer-config", json.dumps(config), *ENGINE_FLAGS]
        engines[name] = stack.enter_context(started(command, logs / f"{name}.log"))
        urls[name] = f"http://127.0.0.1:{port}"
    print()
    for name, process in engines.items():
        wait_for(urls[name], process, logs / f"{name}.log")

    port = next(ports)
    command = ["vllm-router", "--vllm-pd-disaggregation", "--kv-connector", "nixl"]
    command += ["--prefill", urls["prefill"], "--decode", urls["decode"]]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(next(ports))]
    router = stack.enter_context(started(command, logs / "router.log"))
    wait_for(f"http://127.0.0.1:{port}", router, logs / "router.log")
    return f"http://127.0.0.1:{port}", urls["decode"]


def ask(url: str, prompt: str, **fields: object) -> str:
    messages = [{"role": "user", "content": prompt}]
    body = {"model": MODEL, "messages": messages, "max_tokens": 24, "temperature": 0, **fields}
    reply = http.post(f"{url}/v1/chat/completions", json=body).raise_for_status()
    return reply.json()["choices"][0]["message"]["content"]


def by_transport(url: str, name: str) -> dict[str, float]:
    families = text_string_to_metric_families(http.get(f"{url}/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {s.labels["transport"]: s.value for s in samples if s.name == f"vllm:kvrail_{name}"}


def try_prompt(router: str, decode: str, prompt: str) -> bool:
    names = "bytes_total", "transfer_seconds_sum"
    before = [by_transport(decode, name) for name in names]
    answer = ask(router, prompt)
    # With a salt of its own, the decode engine cannot reuse the KV that it was just given.
    same = answer == ask(decode, prompt, cache_salt=secrets.token_hex(8))
    moved, took = (
        {way: value - earlier[way] for way, value in by_transport(decode, name).items()}
        for name, earlier in zip(names, before, strict=True)
    )
    way = max(moved, key=moved.__getitem__)
    print(f"\nPrompt: {prompt if len(prompt) < 80 else '...' + prompt[-77:]}\nAnswer: {answer!r}")
    print(f"KV:     {moved[way]:,.0f} bytes over {way} in {1000 * took[way]:.1f} ms")
    print(f"Equal to one server's answer: {'yes' if same else 'NO'}")
    return same and moved[way] > 0


def main() -> None:
    # The servers are in process groups of their own, so only this script can stop them.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "KVRAIL_SECRET": secrets.token_hex(32)}
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    logs = Path(tempfile.mkdtemp(prefix="kvrail-demo-"))
    print(f"The logs are in {logs}")
    with ExitStack() as stack:
        router, decode = start_all(stack, logs)
        passed = [try_prompt(router, decode, prompt) for prompt in PROMPTS]
        print("\nStopping the servers")
    if not all(passed):
        sys.exit("The demo failed: an answer differed, or no KV moved.")
    print("Every answer equals one server's, and kvrail moved its KV.")


if __name__ == "__main__":
    main()
