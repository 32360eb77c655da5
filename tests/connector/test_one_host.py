"""Engines that map each other's caches, over a fake driver: loads within a step, and sleep."""

import time

import pytest

from tests.support import media
from tests.support.checkpoints import reload_weights, write_checkpoint
from tests.support.conversations import converse
from tests.support.faults import (
    Leg,
    Target,
    asleep,
    assert_recovered,
    assert_right,
    hand_off,
    in_background,
    new_id,
    new_prompt,
    rising,
)
from tests.support.handoff import assert_nothing_pinned, check_hand_off, loaded
from tests.support.servers import Router, running
from tests.support.waiting import eventually

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

# The model, and the decode engine's flags.
SHAPES = {
    "text and images": ("llava", ()),
    "windows, sharded": ("swa", ("-tp", 2)),
    "a pipeline": ("dense", ("-pp", 2)),
}
FIRST, *OTHERS = SHAPES
only_first = pytest.mark.parametrize("engines", [FIRST], indirect=True)


@pytest.fixture(
    scope="module", params=[FIRST, *(pytest.param(n, marks=pytest.mark.long) for n in OTHERS)]
)
def engines(request, models, logs, build_driver):
    model, flags = SHAPES[request.param]

    def engine(name, *flags):
        return Target(
            models / model,
            logs / f"{model}-{name}",
            *("--worker-extension-cls", "tests.support.mapped.Mapped", *flags),
            policy="fail",
            settings={"transport": "cuda_ipc", "lease_seconds": 6, "bidirectional": True},
            environment={"FAKE_CUDA_DRIVER": str(build_driver(13))},
            cache_bytes=32 << 20,
        )

    with running(engine("p"), engine("d", *flags)) as pair:
        yield pair


@pytest.fixture
def pair(engines):
    hand_off(*engines).assert_loads()
    yield engines
    assert_recovered(*engines)


def counted(server, what):
    return [int(count) for count in server.call_probe(f"count_{what}")]


def test_a_request_loads_in_the_step_that_runs_it(pair, tmp_path):
    prefill, decode = pair
    for length in (2, 129, 300):
        with rising(decode, "in_step_loads"):
            check_hand_off(prefill, decode, new_prompt(length), tmp_path)


def test_what_it_loaded_is_cached_afterwards(pair):
    prefill, decode = pair
    tokens, before = new_prompt(100), decode.metric("prefix_cache_hits_total")
    with rising(decode, "in_step_loads"):
        decode.tokens(tokens, prefill.prefill(tokens), max_tokens=1)
    assert_right(decode, tokens, decode.post(tokens))
    assert eventually(lambda: decode.metric("prefix_cache_hits_total") == before + 96)


def test_a_copy_that_outlasts_its_notice_gives_no_token_to_any_request(pair):
    prefill, decode = pair
    tokens = new_prompt(100)
    decode.reuse_blocks()
    decode.call_probe("lose_next_notice", 0)
    before = decode.metric("kvrail_put_off_loads_total")
    # A batch comes at once, and its second prompt would find the first one's blocks.
    answers = decode.tokens([tokens, tokens], prefill.prefill(tokens))
    assert answers == decode.alone(tokens) * 2
    assert eventually(lambda: decode.metric("kvrail_put_off_loads_total") == before + 1)
    assert_right(decode, tokens, decode.post(tokens))


def test_many_at_once_beside_running_requests_all_get_their_own_answers(pair):
    prefill, decode = pair
    prompts = [new_prompt(20 + 9 * number) for number in range(12)]
    legs = [(tokens, prefill.prefill(tokens)) for tokens in prompts]
    before = decode.metric("kvrail_in_step_loads_total")
    replies = [in_background(decode.post, *leg) for leg in legs]
    for tokens, reply in zip(prompts, [each.result() for each in replies], strict=True):
        assert_right(decode, tokens, reply)
    assert eventually(lambda: decode.metric("kvrail_in_step_loads_total") > before + 1)


@only_first
def test_a_chat_is_rendered_once(pair):
    prefill, decode = pair
    words, before = new_prompt(50), loaded(decode)
    reply = media.prefill(prefill, words)
    assert reply.params["prompt_token_ids"] == reply.prompt == words
    # As when a template holds the date, and the day has just changed.
    assert media.ask(decode, [7, *words], reply.params).tokens == media.alone(decode, words)
    assert eventually(lambda: loaded(decode) == before + 49)
    with_image = [*words, media.image(new_id()), 5]
    for params in (media.prefill(prefill, with_image).params, prefill.prefill(words)):
        assert "prompt_token_ids" not in params


@only_first
def test_a_later_turn_loads_the_answer_before_it(pair, logs):
    prefill, decode = pair
    with running(Router(prefill, decode, logs / "router")) as (router,):
        converse(lambda *a, **k: media.ask(router, *a, **k).tokens, [prefill], decode, turns=2)
    assert eventually(lambda: prefill.metric("kvrail_reused_tokens_total") >= 288)


@only_first
def test_an_engine_that_waits_for_a_prefill_or_a_reader_does_not_spin(pair):
    prefill, decode = pair
    tokens, name = new_prompt(), new_id()
    leg, pinned = Leg(decode, tokens, prefill.early_params(name), name), new_prompt()
    params = prefill.prefill(pinned)
    assert eventually(lambda: decode.status()["claims"])
    for server in pair:
        began, (before,) = time.monotonic(), counted(server, "steps")
        time.sleep(0.5)
        (after,) = counted(server, "steps")
        assert 0 < after - before < 10 + 60 * (time.monotonic() - began)
    prefill.prefill(tokens, request_id=name)
    leg.assert_loads()
    decode.tokens(pinned, params)


def test_engines_let_go_of_each_others_caches_to_sleep(pair):
    prefill, decode = pair
    for sleepers in ([prefill], [decode], pair):
        assert all(counted(decode, "mappings"))
        with asleep(*sleepers):
            assert not any(counted(decode, "mappings"))
            assert not any(rank["storages"] for rank in sleepers[0].status()["ranks"])
        hand_off(prefill, decode).assert_loads()


def test_a_cache_that_was_lent_to_a_weight_update_is_found_again(pair):
    prefill, decode = pair
    with prefill.paused(preempt=True):
        prefill.call_probe("lend_cache")
    hand_off(prefill, decode).assert_loads()
    prefill.reuse_blocks()
    prefill.call_probe("lend_cache")
    hand_off(prefill, decode).assert_loads()


@only_first
def test_a_round_of_training_costs_a_request_that_waits_only_its_prefill(pair, models, tmp_path):
    prefill, decode = pair
    tokens = new_prompt()
    before, params = decode.alone(tokens), prefill.prefill(tokens)
    for weights in (write_checkpoint(models / "llava", tmp_path / "b", seed=1), models / "llava"):
        with asleep(*pair):
            for server in pair:
                server.http.post("/wake_up", params={"tags": "weights"}).raise_for_status()
                reload_weights(server, weights)
        assert (decode.alone(tokens) == before) == (weights == models / "llava")
        hand_off(prefill, decode).assert_loads()
    Leg(decode, tokens, params).assert_prefills_locally()
    assert_nothing_pinned(prefill)


@only_first
def test_a_dead_peer_fails_a_request_that_was_to_load_within_a_step(pair):
    prefill, decode = pair
    tokens = new_prompt()
    params = prefill.prefill(tokens)
    prefill.kill()
    try:
        assert eventually(lambda: not any(counted(decode, "mappings")))
        with rising(decode, "put_off_loads"):
            Leg(decode, tokens, params).assert_fails("peer_unreachable")
    finally:
        prefill.start().wait()
