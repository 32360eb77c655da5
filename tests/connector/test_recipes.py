"""The launches of vLLM's P/D recipes, and others, with vLLM's scheduler and a model that checks."""

import pytest

from tests.support.servers import PREFILL, free_port, prompt

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(600)]

BLOCKS_OF_ALL_LAYERS = {"layout": "BLHNC", "block": 64}

# The shape in tests/support/shapes.py, and the prefill and the decode engine's launch.
SERVED = {
    "Qwen3 MoE, GLM-4, MiniMax-M2": ("dense", {"tp": 4}, {"layout": "BLHNC"}),
    "FlashInfer with FlashAttention": ("dense", {"backend": "FLASHINFER"}, {"tp": 2}),
    "FP8 scales by head": ("scales_by_head", {"tp": 2}, {"tp": 4}),
    "NVFP4": ("nvfp4", {"tp": 2}, {"tp": 2}),
    "NVFP4 by head": ("nvfp4_by_head", {"tp": 2}, {}),
    "gpt-oss, with larger blocks": ("windows", {}, {"block": 64}),
    "gpt-oss, with odd blocks": ("windows", {"block": 32}, {"block": 48, "tp": 2}),
    "Gemma 4, above a layer's heads": ("gemma_4", {"tp": 4}, {"tp": 2}),
    "DFlash and DSpark": ("dflash", {"speculation": 1}, {"speculation": 30}),
    "MiniMax-M3": ("minimax_m3", {"tp": 4}, {"tp": 2}),
    "DeepSeek-V3 and Kimi-K2": ("mla", {"tp": 2, "block": 64}, {"backend": "TRITON_MLA"}),
    "DeepSeek-V3.2 and GLM-5": ("sparse_mla", {"tp": 2}, {"block": 32, "kernel_block": 16}),
    "DeepSeek-V3.2 in NVFP4": ("sparse_mla_nvfp4", {"tp": 2}, {}),
    "DeepSeek-V4": ("deepseek_v4", BLOCKS_OF_ALL_LAYERS | {"tp": 2}, BLOCKS_OF_ALL_LAYERS),
    "DeepSeek-V4.1": ("deepseek_v41", BLOCKS_OF_ALL_LAYERS | {"tp": 2}, BLOCKS_OF_ALL_LAYERS),
    "Qwen3.5": ("gated_delta", {"tp": 2}, {"block": 32}),
    "Kimi-K3 in FP8": ("kimi_linear", {"tp": 4}, {"block": 48}),
    "Kimi-K3 with DCP": ("kimi_linear", {"tp": 2}, {"tp": 4, "dcp": 4, "interleave": 4}),
    "GLM-5.3-Flash and Qwen3.8-Flash-Next": (
        "glm_flash",
        BLOCKS_OF_ALL_LAYERS | {"tp": 2},
        BLOCKS_OF_ALL_LAYERS,
    ),
    "equal DCP": ("sparse_mla", {"tp": 2, "dcp": 2}, {"tp": 2, "dcp": 2}),
    "DCP by whole pages": ("sparse_mla", {"tp": 2}, {"tp": 4, "dcp": 4, "interleave": 16}),
    "DCP on D": ("mla", {}, {"tp": 4, "dcp": 4}),
    "DCP on P": ("mla", {"tp": 4, "dcp": 2, "interleave": 8}, {"block": 32}),
    "unequal DCP": (
        "mla",
        {"tp": 3, "dcp": 3, "interleave": 2},
        {"tp": 2, "dcp": 2, "interleave": 16},
    ),
    "DCP of grouped heads": ("few_heads", {"tp": 2}, {"tp": 4, "dcp": 2, "interleave": 4}),
    "PCP": ("mla", {"pcp": 2}, {"tp": 2, "pcp": 2}),
}
REFUSED = {
    "kernel block size": ("sparse_mla", {}, {"block": 32}),
    "context parallelism and its interleave": ("sparse_mla", {}, {"tp": 2, "dcp": 2}),
    "packing": ("nvfp4", {"tp": 2}, {}),
    "attention backend": ("dense", {"backend": "ANOTHER"}, {"backend": "A_THIRD"}),
}


def hand_off(prefill, decode, tokens, **fields):
    return decode.serve(tokens, prefill.serve(tokens, PREFILL).params, **fields)


def moved(decode):
    return sum(rank["counters"].get("bytes/tcp", 0) for rank in decode.status()["ranks"])


@pytest.mark.parametrize("name", SERVED)
def test_every_cell_that_attention_reads_is_right(start, name):
    prefill, decode = start(*SERVED[name])
    conversation = prompt(421, seed=1)
    # Each later turn finds some of its blocks in the decode engine's prefix cache.
    for length in (2, 151, 257, 420, 391):
        result = hand_off(prefill, decode, conversation[:length])
        assert result.end == "length", decode.status()
        assert result.computed == 1 or length == 391
    # A shorter prompt would find blocks that a load has filled only in part.
    for length in range(385, 421, 8):
        assert decode.serve([*conversation[:length], 7]).end == "length"
    decode.until(lambda: prefill.is_empty() and decode.is_empty())


@pytest.mark.parametrize("name", ["Qwen3.5", "DeepSeek-V4.1", "unequal DCP", "PCP"])
def test_so_it_is_when_both_legs_come_at_once(start, name):
    shape, theirs, ours = SERVED[name]
    prefill, decode = start(
        shape, theirs | {"settings": {"overlap": True, "port": free_port()}}, ours
    )
    early = prefill.serve([3], PREFILL).params | {"kvrail_ticket": None, "remote_request_id": "r"}
    tokens = prompt(700, seed=2)
    result = decode.submit(tokens, early, name="r")
    prefill.submit(tokens, PREFILL, name="r")
    prefill.step()
    decode.peers.clear()
    decode.until(lambda: moved(decode))
    decode.peers.append(prefill)
    assert (decode.finish(result).end, result.computed) == ("length", 1)


@pytest.mark.parametrize("field", REFUSED)
def test_what_cannot_fit_is_refused_by_name(start, field):
    prefill, decode = start(*REFUSED[field])
    assert hand_off(prefill, decode, prompt(50, seed=1)).end == "error"
    (failure,) = decode.status()["ranks"][0]["failures"]
    assert field in failure["message"]
    assert (f'add ["{field}"] to ignore_diff' in failure["remedy"]) == (
        field == "attention backend"
    )


def test_an_operator_can_vouch_for_a_field(start, caplog):
    shape, theirs, ours = REFUSED[field := "attention backend"]
    pair = start(shape, theirs, ours | {"settings": {"ignore_differences": [field]}})
    assert hand_off(*pair, prompt(50, seed=1)).end == "length"
    assert "by ignore_differences, though attention backend is A_THIRD here" in caplog.text


def test_scales_are_compared_head_by_head(start):
    from dataclasses import replace

    from tests.support.shapes import scales_by_head

    def one_differs(launch):
        scales = (0.5, 1.5, 2.5, 3.5 if launch.tp == 2 else 9.0)
        return {name: replace(part, scales=scales) for name, part in scales_by_head(launch).items()}

    prefill, decode = start(one_differs, {"tp": 2}, {"tp": 4})
    assert hand_off(prefill, decode, prompt(50, seed=1)).end == "error"
    assert "scales is 9.0 and 9.0 here" in decode.status()["ranks"][3]["failures"][0]["message"]


@pytest.mark.parametrize("refused", [False, True])
def test_workers_connect_ahead_only_for_a_leg_that_will_load(start, refused):
    (prefill, decode), tokens = start("gated_delta", {}, {}), prompt(50, seed=1)
    decode.submit(tokens, prefill.serve(tokens, PREFILL).params, abort_immediately=refused)
    assert len(decode.scheduler.schedule().kv_connector_metadata.peers) == (not refused)


def test_a_hybrid_model_loads_only_what_a_turn_adds(start):
    prefill, decode = start("gated_delta", {}, {})
    conversation, sizes = prompt(700, seed=3), []
    for length in (500, 600, 700, 689):
        before = moved(decode)
        assert hand_off(prefill, decode, conversation[:length]).computed == 1
        sizes.append(moved(decode) - before)
    cell, states = 2 * 4 * 32, sizes[0] - 2 * 4 * 32 * 499
    # The last is all in the cache, but for its state, which comes only with a token.
    assert [(size - states) // cell for size in sizes] == [499, 599 - 496, 699 - 592, 16]
