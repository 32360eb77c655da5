"""A real vLLM engine in each guest, and a request handed from one to the other over RDMA."""

import os

import pytest
from prometheus_client import REGISTRY

from tests.connector.conftest import models  # noqa: F401
from tests.rdma.sides import PATIENT
from tests.support.guests_agent import CREATE
from tests.support.servers import PREFILL, prompt

pytestmark = [pytest.mark.verbs, pytest.mark.vllm, pytest.mark.long, pytest.mark.timeout(3600)]

PROMPT = prompt(300, seed=1)
# Layers, keys and values, heads, head size, float32.
TOKEN_BYTES = 4 * 2 * 4 * 64 * 4


class Engine:
    """The offline API, all in one process: each import of vLLM takes a guest minutes."""

    def __init__(self, model, host, role):
        os.environ.update(
            VLLM_TARGET_DEVICE="cpu",
            VLLM_ENABLE_V1_MULTIPROCESSING="0",
            VLLM_CPU_OMP_THREADS_BIND="nobind",
            VLLM_HOST_IP="127.0.0.1",
            VLLM_NO_USAGE_STATS="1",
            GLOO_SOCKET_IFNAME="lo",
            HF_HUB_OFFLINE="1",
            TORCHDYNAMO_DISABLE="1",
        )
        from vllm import LLM, ModelRegistry
        from vllm.config import KVTransferConfig
        from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

        # Given the class, vLLM starts no second interpreter to inspect it.
        ModelRegistry.register_model("Qwen3ForCausalLM", Qwen3ForCausalLM)
        settings = {"transport": "rdma", "bind_host": host, "lease_seconds": 300, **PATIENT}
        self._llm = LLM(
            model,
            dtype="float32",
            enforce_eager=True,
            skip_tokenizer_init=True,
            disable_log_stats=False,
            enable_prefix_caching=False,
            max_model_len=512,
            max_num_seqs=2,
            kv_cache_memory_bytes=32 << 20,
            gpu_memory_utilization=0.02,
            kv_transfer_config=KVTransferConfig(
                kv_connector="KVRailConnector",
                kv_role=role,
                kv_connector_extra_config=settings,
            ),
        )

    def generate(self, tokens, count, params=None):
        """The new tokens, and the `kv_transfer_params`."""
        from vllm import SamplingParams

        extra = params and {"kv_transfer_params": params}
        greedy = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, extra_args=extra)
        (output,) = self._llm.generate({"prompt_token_ids": tokens}, greedy, use_tqdm=False)
        return list(output.outputs[0].token_ids), output.kv_transfer_params

    def metric(self, name, label):
        samples = (sample for family in REGISTRY.collect() for sample in family.samples)
        return {s.labels[label]: s.value for s in samples if s.name == f"vllm:{name}" and s.value}


def test_a_request_is_handed_off_over_rdma(request, models):  # noqa: F811
    if request.config.getoption("--rdma-hosts"):
        pytest.skip("its model and its CPU build of vLLM are on this machine")
    nodes = request.getfixturevalue("nodes")
    prefill, decode = (node.fork() for node in nodes)
    starting = [
        prefill.begin(CREATE, Engine, str(models / "dense"), nodes[0].host, "kv_producer"),
        decode.begin(CREATE, Engine, str(models / "dense"), nodes[1].host, "kv_consumer"),
    ]
    for pending in starting:
        pending.result(timeout=2400)

    _, params = prefill.generate(PROMPT, 1, PREFILL)
    alone = prefill.begin("generate", PROMPT, 8)
    handed_off, _ = decode.generate(PROMPT, 8, params)

    assert handed_off == alone.result()[0]
    assert len(set(handed_off)) > 1
    sources = decode.metric("prompt_tokens_by_source_total", "source")
    assert sources["external_kv_transfer"] >= len(PROMPT) - 1
    moved = decode.metric("kvrail_bytes_total", "transport")
    assert moved.keys() == {"rdma"}
    assert moved["rdma"] >= (len(PROMPT) - 1) * TOKEN_BYTES
    assert prefill.kernel_objects()["qp"] == decode.kernel_objects()["qp"] == 2 * 4
