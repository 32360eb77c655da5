from types import SimpleNamespace

import pytest
import torch

from kvrail.connector import requests
from kvrail.connector.requests import Family
from kvrail.core.geometry import BlockList, Group


def request(**fields):
    plain = {
        "prompt_token_ids": [1, 2, 3],
        "num_prompt_tokens": 3,
        "prompt_embeds": None,
        "prompt_is_token_ids": None,
        "lora_request": None,
        "cache_salt": None,
        "mm_features": [],
    }
    return SimpleNamespace(**plain | fields)


def image(identifier, offset=0, length=2):
    place = SimpleNamespace(offset=offset, length=length)
    return [SimpleNamespace(identifier=identifier, mm_position=place)]


def test_all_that_determines_the_kv_is_in_the_digest():
    embeds = torch.ones(3, 4, dtype=torch.bfloat16)
    variants = [
        {},
        {"prompt_token_ids": [1, 2, 4]},
        {"prompt_token_ids": [1, 2, 3, 0], "num_prompt_tokens": 4},
        {"cache_salt": "a"},
        {"cache_salt": "\ud800"},
        {"lora_request": SimpleNamespace(lora_name="a")},
        {"lora_request": SimpleNamespace(lora_name="b")},
        {"mm_features": image("cat")},
        {"mm_features": image("dog")},
        {"mm_features": image("cat", offset=1)},
        {"prompt_token_ids": None, "prompt_embeds": embeds},
        {"prompt_token_ids": None, "prompt_embeds": 2 * embeds},
        {"prompt_embeds": embeds, "prompt_is_token_ids": [True, False, True]},
        {"prompt_embeds": embeds, "prompt_is_token_ids": [True, False, False]},
    ]
    digests = [requests.digest(request(**fields)) for fields in variants]
    assert len(set(digests)) == len(variants)
    assert digests == [requests.digest(request(**fields)) for fields in variants]


@pytest.mark.parametrize(
    ("request_id", "family"),
    [
        ("cmpl-abc-0-0123abcd", ("cmpl-abc-0-0123abcd", "abc", 0)),
        ("2_cmpl-abc-12-0123abcd", ("cmpl-abc-12-0123abcd", "abc", 12)),
        ("cmpl-x-7-deadbeef-0-0123abcd", ("cmpl-x-7-deadbeef-0-0123abcd", "x-7-deadbeef", 0)),
        ("chatcmpl-1_a-3-0123abcd", ("chatcmpl-1_a-3-0123abcd", "1_a-3", 0)),
        ("cmpl--0-0123abcd", ("cmpl--0-0123abcd", "", 0)),
        ("17-0123abcd", ("17-0123abcd", "17", 0)),
    ],
)
def test_request_ids_are_taken_apart(request_id, family):
    assert Family.of(request_id) == family


def test_an_id_without_a_random_suffix_keeps_its_end():
    assert Family.of("chatcmpl-a-0123abcd", randomized=False).header == "a-0123abcd"


def test_a_prompt_is_never_cut_inside_an_image():
    assert requests.can_shorten(request(mm_features=image("cat")), 2)
    assert not requests.can_shorten(request(mm_features=image("cat", offset=1)), 2)


@pytest.mark.parametrize(
    ("ids", "kind", "tokens", "live"),
    [
        ([5, 6, 7], {}, range(40), BlockList([5, 6, 7])),
        ([5, 6, 7], {}, range(32, 40), BlockList([7], 2)),
        ([0, 0, 6, 7], {"windowed": True}, range(60), BlockList([6, 7], 2)),
        ([4, 0, 6, 7], {"windowed": True}, range(16, 60), BlockList([6, 7], 2)),
        ([0, 5, 6, 7], {"windowed": True}, range(48, 60), BlockList([7], 3)),
        ([0, 4, 9, 2, 3], {"recurrent": True}, range(48), BlockList([9])),
        ([0, 4, 9, 2, 3], {"recurrent": True}, range(16, 49), BlockList([2])),
    ],
)
def test_only_live_blocks_are_listed(ids, kind, tokens, live):
    assert requests.live_blocks(ids, Group(block_size=16, **kind), tokens) == live
