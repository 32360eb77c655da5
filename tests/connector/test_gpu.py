"""Real vLLM engines on one GPU. Those of the selected tests start at once, as each is slow."""

import base64
import io
import json
from contextlib import ExitStack
from functools import cache

import pytest
import torch

from tests.support.checkpoints import reload_weights, write_checkpoint
from tests.support.faults import CACHED_KEYS, asleep, in_background, new_id, new_prompt, rising
from tests.support.handoff import check_hand_off, loaded
from tests.support.servers import PREFILL, Server, prompt, running
from tests.support.waiting import eventually

pytestmark = [pytest.mark.gpu, pytest.mark.vllm, pytest.mark.timeout(900)]


def layout(name):
    return {"environment": {"VLLM_KV_CACHE_LAYOUT": name}}


TCP = {"settings": {"transport": "tcp"}}
TRITON = ("--attention-backend", "TRITON_ATTN")
FP8 = ("--kv-cache-dtype", "fp8")
GDN = ("--gdn-prefill-backend", "triton")
# Tuning the gated delta kernels takes minutes, and has no bearing on what a load moves.
UNTUNED = {"environment": {"VLLM_TRITON_FORCE_FIRST_CONFIG": "1"}}
SLEEP = ("--enable-sleep-mode",)
# So that answers equal one engine's, however they are batched.
FLOAT32 = ("--dtype", "float32", *TRITON)
EVERYTHING = {
    "settings": {"overlap": True, "bidirectional": True},
    "environment": {"TRITON_F32_DEFAULT": "ieee"},
}
OFFLOADING = {
    "kv_connector": "OffloadingConnector",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 1 << 28},
}
BESIDE_OFFLOADING = {
    "kv_connector": "MultiConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {
        "connectors": [
            each | {"kv_role": "kv_both"}
            for each in ({"kv_connector": "KVRailConnector"}, OFFLOADING)
        ]
    },
}
ENGINES = {
    "plain": ("dense", ("--enable-prompt-embeds",), {}),
    "twin": ("dense", ("--enable-prompt-embeds",), {"settings": {"verify": "all"}}),
    "tcp": ("dense", (), TCP),
    "token-major 48": ("dense", ("--block-size", 48), layout("LBNHC")),
    "triton tcp 80": ("dense", ("--block-size", 80, *TRITON), TCP | layout("LHBNC")),
    "fp8": ("dense", FP8, {}),
    "fp8 32": ("dense", (*FP8, "--block-size", 32), {}),
    "window": ("swa", (), {}),
    "window 16": ("swa", ("--block-size", 16), {}),
    "hybrid": ("hybrid", (), {}),
    "hybrid twin": ("hybrid", (), {"environment": {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}}),
    **dict.fromkeys(("delta", "delta twin"), ("delta", GDN, UNTUNED)),
    "draft": ("dense", ("--speculative-config", "DRAFT"), {}),
    "draft twin": ("dense", ("--speculative-config", "DRAFT"), {}),
    **dict.fromkeys(("eagle", "eagle twin"), ("dense", ("--speculative-config", "EAGLE"), {})),
    **dict.fromkeys(("mtp", "mtp twin"), ("delta", (*GDN, "--speculative-config", "MTP"), UNTUNED)),
    "sleeper": ("dense", SLEEP, {}),
    "sleeper twin": ("dense", SLEEP, {}),
    "sleeper tcp": ("dense", SLEEP, TCP),
    **dict.fromkeys(("exact", "exact twin"), ("dense", FLOAT32, EVERYTHING)),
    "flashinfer": ("dense", ("--attention-backend", "FLASHINFER"), {}),
    "offloading": ("dense", (), {"transfer_config": BESIDE_OFFLOADING}),
}


@pytest.fixture(scope="module")
def engine(request, models, logs):
    made_up = {"num_speculative_tokens": 2, "draft_load_config": {"load_format": "dummy"}}
    drafters = {
        "DRAFT": {
            "method": "draft_model",
            "model": str(models / "dense"),
            "num_speculative_tokens": 3,
        },
        "EAGLE": {"method": "eagle3", "model": str(models / "eagle"), **made_up},
        "MTP": {"method": "mtp", **made_up},
    }
    with ExitStack() as stack:

        @cache
        def started(name):
            model, flags, options = ENGINES[name]
            flags = [json.dumps(drafters[flag]) if flag in drafters else flag for flag in flags]
            server = Server(models / model, logs / name, *flags, **options).start()
            stack.callback(server.kill)
            return server

        for test in request.session.items:
            if test.module is request.module and hasattr(test, "callspec"):
                started(test.callspec.params["source"])
                started(test.callspec.params["target"])
        yield lambda name: started(name).wait()


@pytest.mark.parametrize(
    ("source", "target", "transport"),
    [
        ("plain", "twin", "cuda_ipc"),
        ("plain", "tcp", "tcp"),
        ("tcp", "plain", "tcp"),
        ("plain", "token-major 48", "cuda_ipc"),
        ("token-major 48", "plain", "cuda_ipc"),
        ("token-major 48", "triton tcp 80", "tcp"),
        ("triton tcp 80", "token-major 48", "tcp"),
        ("fp8", "fp8 32", "cuda_ipc"),
        ("window", "window 16", "cuda_ipc"),
        ("hybrid", "hybrid twin", "cuda_ipc"),
        ("delta", "delta twin", "cuda_ipc"),
        ("draft", "draft twin", "cuda_ipc"),
        ("eagle", "eagle twin", "cuda_ipc"),
        ("mtp", "mtp twin", "cuda_ipc"),
        ("window 16", "window", "cuda_ipc"),
        ("plain", "flashinfer", "cuda_ipc"),
    ],
)
def test_the_kv_bytes_are_equal_on_both_sides(engine, source, target, transport, tmp_path):
    prefill, decode = engine(source), engine(target)
    before = decode.metric("kvrail_loads_total", transport=transport)
    express_before, agreeing = decode.metric("kvrail_express_loads_total"), 0
    for length in (2, 65, 300, 1111):
        tokens = prompt(length, seed=f"{source} {target} {length}")
        # In 16 bits, the order of a sum can change a later token although every byte is right.
        (answer,) = check_hand_off(prefill, decode, tokens, tmp_path, same_tokens=False)
        agreeing += answer[0] == decode.alone(tokens)[0][0]
    assert agreeing >= 3
    assert eventually(
        lambda: decode.metric("kvrail_loads_total", transport=transport) == before + 4
    )
    # "twin" asks its peer for checksums.
    express = 4 if transport == "cuda_ipc" and target != "twin" else 0
    assert decode.metric("kvrail_express_loads_total") == express_before + express


@pytest.mark.parametrize(("source", "target"), [("exact", "exact twin")])
def test_loads_within_steps_beside_running_requests_give_one_engines_answers(
    engine, source, target
):
    prefill, decode = engine(source), engine(target)
    prompts = [new_prompt(20 + 37 * number) for number in range(32)]

    def answer(tokens):
        return decode.tokens(tokens, prefill.prefill(tokens), max_tokens=16)

    answers = [reply.result() for reply in [in_background(answer, each) for each in prompts]]
    assert answers == [decode.alone(tokens, max_tokens=16) for tokens in prompts]
    assert decode.metric("kvrail_in_step_loads_total") > 8


@pytest.mark.parametrize(("source", "target"), [("exact", "exact twin")])
def test_a_prompt_of_one_chunk_is_read_layer_by_layer(engine, source, target, tmp_path):
    (prefill, decode), tokens, name = (engine(source), engine(target)), new_prompt(2000), new_id()
    remembered = prefill.prefill([3])
    early = {key: remembered[key] for key in CACHED_KEYS} | {"remote_request_id": name}
    before = decode.metric("kvrail_overlapped_bytes_total")
    prefill.call_probe("hold_last_layer", f"{tmp_path}/go")
    answer = in_background(decode.tokens, tokens, early, name)
    prefilled = in_background(prefill.complete, tokens, PREFILL, name, max_tokens=1)
    try:
        assert eventually(lambda: decode.metric("kvrail_overlapped_bytes_total") > before)
        assert not prefilled.done()
    finally:
        (tmp_path / "go").touch()
    assert answer.result() == decode.alone(tokens)


@pytest.mark.parametrize(("source", "target"), [("exact", "exact twin")])
def test_a_later_turn_loads_the_answer_before_it(engine, source, target):
    (prefill, decode), history = (engine(source), engine(target)), []
    before = prefill.metric("kvrail_reused_tokens_total")
    for _ in range(3):
        history += new_prompt(20)
        (answer,) = decode.tokens(history, prefill.prefill(history), max_tokens=320)
        assert [answer[:32]] == decode.alone(history, max_tokens=32)
        history += answer
    assert prefill.metric("kvrail_reused_tokens_total") - before >= 0.8 * 2 * 320


@pytest.mark.parametrize("source", ["sleeper"])
@pytest.mark.parametrize("target", ["sleeper twin", "sleeper tcp"])
def test_each_sleep_frees_both_caches(engine, source, target, tmp_path):
    pair, answers = (engine(source), engine(target)), {}
    for number in range(20):
        tokens = prompt(300, seed=f"{target} {number % 3}")
        answer = check_hand_off(*pair, tokens, tmp_path, same_tokens=False)
        assert answer == answers.setdefault(number % 3, answer)
        free = torch.cuda.mem_get_info()[0]
        with asleep(*pair):
            assert torch.cuda.mem_get_info()[0] - free >= 2 * (256 << 20)


@pytest.mark.parametrize(("source", "target"), [("sleeper", "sleeper twin")])
def test_a_round_of_training(engine, source, target, models, tmp_path):
    pair, tokens = (engine(source), engine(target)), prompt(300, seed="training")
    before = check_hand_off(*pair, tokens, tmp_path, same_tokens=False)
    for weights in (write_checkpoint(models / "dense", tmp_path / "b", 1), models / "dense"):
        with asleep(*pair, level=2):
            for server in pair:
                server.http.post("/wake_up", params={"tags": "weights"}).raise_for_status()
                reload_weights(server, weights)
        after = check_hand_off(*pair, tokens, tmp_path, same_tokens=False)
        assert (after == before) == (weights == models / "dense")


@pytest.mark.parametrize(("source", "target"), [("delta", "delta twin")])
def test_a_hybrid_models_later_turn_loads_only_what_is_new(engine, source, target, tmp_path):
    pair, tokens = (engine(source), engine(target)), prompt(2000, seed="turns")
    check_hand_off(*pair, tokens[:1800], tmp_path, same_tokens=False)
    (answer,) = check_hand_off(*pair, tokens, tmp_path, same_tokens=False, cached=range(1000, 1800))
    assert [answer[:1]] == pair[1].alone(tokens, max_tokens=1)


@pytest.mark.parametrize(("source", "target"), [("plain", "offloading")])
def test_beside_offloading_both_connectors_have_hits(engine, source, target):
    (prefill, decode), tokens = (engine(source), engine(target)), prompt(600, seed="offloaded")
    with rising(decode, "loads"):
        answer = decode.tokens(tokens, prefill.prefill(tokens), max_tokens=1)
    assert eventually(lambda: decode.http.post("/reset_prefix_cache").json()["success"])
    before = decode.metric("external_prefix_cache_hits_total")
    assert decode.tokens(tokens, max_tokens=1) == answer
    assert eventually(lambda: decode.metric("external_prefix_cache_hits_total") > before + 500)


def test_an_fp8_cache_is_not_read_as_bfloat16(engine):
    tokens = prompt(100, seed="fp8")
    assert engine("plain").post(tokens, engine("fp8").prefill(tokens)).status_code == 500
    assert "incompatible_peer" in engine("plain").log
    assert "cache dtype is bfloat16 here and fp8_e4m3 there" in engine("plain").log


@pytest.mark.parametrize(("source", "target"), [("plain", "token-major 48")])
def test_loads_follow_an_update_of_the_weights(engine, source, target, models, tmp_path):
    def hand_off(seed):
        tokens = prompt(300, seed=f"update {seed}")
        return decode.post(tokens, prefill.prefill(tokens)).status_code

    prefill, decode = pair = engine(source), engine(target)
    assert hand_off("first") == 200
    for checkpoint in (write_checkpoint(models / "dense", tmp_path / "b", 1), models / "dense"):
        reload_weights(prefill, checkpoint)
        with rising(decode, "failures", code="incompatible_peer"):
            assert hand_off(f"{checkpoint} on one side") == 500
        reload_weights(decode, checkpoint)
        with rising(decode, "express_loads"):
            tokens = prompt(300, seed=str(checkpoint))
            check_hand_off(*pair, tokens, tmp_path, same_tokens=False)


def test_a_ticket_holds_only_for_its_own_embeddings(engine):
    def embedded(seed):
        buffer = io.BytesIO()
        torch.save(torch.randn(40, 256, generator=torch.Generator().manual_seed(seed)), buffer)
        return {"prompt_embeds": base64.b64encode(buffer.getvalue()).decode()}

    prefill, decode = engine("plain"), engine("twin")
    params, before = prefill.prefill(None, **embedded(1)), loaded(decode)
    decode.tokens(None, params, **embedded(2))
    assert eventually(lambda: decode.metric("kvrail_local_prefills_total", reason="other_prompt"))
    decode.tokens(None, params, **embedded(1))
    assert eventually(lambda: loaded(decode) == before + 39)


def test_a_real_cache_is_eligible_and_exports_as_a_dma_buf(engine):
    (memory,) = engine("plain").call_probe("describe_memory")
    assert (memory["reasons"], memory["contiguous"], memory["virtual"]) == ([], False, False)
    assert memory["dma_buf_bytes"] > 200 << 20


def test_the_extensible_cache_is_shared_by_descriptor(engine, models, logs, tmp_path):
    # It is sized from free memory, so it starts only when the others have stopped allocating.
    decode = engine("twin")
    options = {"settings": {"extensible_cache": True}, "cache_bytes": None}
    flags = ("--gpu-memory-utilization", 0.06)
    with running(Server(models / "dense", logs / "extensible", *flags, **options)) as (prefill,):
        before = decode.metric("kvrail_loads_total", transport="cuda_ipc")
        check_hand_off(prefill, decode, prompt(500, seed="extensible"), tmp_path, same_tokens=False)
        assert decode.metric("kvrail_loads_total", transport="cuda_ipc") == before + 1
        check_hand_off(decode, prefill, prompt(500, seed="back"), tmp_path, same_tokens=False)
        (memory,) = prefill.call_probe("describe_memory")
    assert (memory["reasons"], memory["virtual"]) == ([], True)


@pytest.mark.parametrize(("source", "target"), [("fp8", "fp8 32")])
def test_a_decode_engine_outlives_its_peer_and_lets_go_of_the_mapping(engine, source, target):
    prefill, decode = engine(source), engine(target)
    first, second = prompt(300, seed="before"), prompt(300, seed="after")
    decode.tokens(first, prefill.prefill(first))
    params = prefill.prefill(second)
    assert decode.call_probe("list_peers") == [["cuda_ipc"]]
    prefill.kill()
    assert eventually(lambda: decode.call_probe("list_peers") == [[]])
    assert decode.post(second, params).status_code == 500
    assert len(decode.alone(second)[0]) == 8
