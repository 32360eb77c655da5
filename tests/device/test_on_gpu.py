"""CUDA's half of GPUDirect, which needs a GPU but no NIC."""

import json
import mmap
import os
import subprocess
import sys
import textwrap

import pytest
import torch

from kvrail.device import gpudirect
from kvrail.device.allocator import VARIABLES
from kvrail.device.eligibility import ineligibility_reasons, is_registrable
from kvrail.device.gpus import describe_gpu, find_gpu

pytestmark = pytest.mark.gpu

GPU = torch.device("cuda", 0)


def test_plain_gpu_memory_and_pinned_memory_are_eligible():
    cache = torch.zeros(4, 64, 8, 16, 128, device=GPU)
    assert is_registrable(cache[1].transpose(1, 2), device=GPU)
    assert is_registrable(torch.zeros(64, pin_memory=True), device="cpu")
    assert [reason.kind for reason in ineligibility_reasons(cache, device="cpu")] == [
        "wrong_device"
    ]


def refusal_in_a_new_process(allocation, **variables):
    script = f"""
        import json, torch
        from kvrail.core.errors import KVRailError
        from kvrail.device.eligibility import require_registrable
        {allocation}
        try:
            require_registrable(cache, name="the cache", device="cuda:0")
        except KVRailError as error:
            print(json.dumps([error.code, error.message, error.context]))
        else:
            print(json.dumps([None, "", {{}}]))
    """
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    output = subprocess.check_output(command, env=environment | variables, text=True)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("variable", VARIABLES)
def test_expandable_segments_are_refused(variable):
    allocation = (
        "cache = torch.zeros(1 << 24, device='cuda'); "
        "assert torch.cuda.memory_snapshot()[0]['is_expandable'], 'torch ignores the variable'"
    )
    code, message, context = refusal_in_a_new_process(
        allocation, **{variable: "expandable_segments:True"}
    )
    assert code == "memory_remappable"
    assert f"set by {variable}" in message
    assert "physical GPU" in context["gpu"]


@pytest.mark.vllm
def test_sleep_modes_allocator_is_refused():
    allocation = (
        "from vllm.device_allocator.cumem import CuMemAllocator as A; "
        "pool = A.get_instance().use_memory_pool('kv_cache'); pool.__enter__(); "
        "cache = torch.zeros(1 << 24, device='cuda'); pool.__exit__(None, None, None)"
    )
    code, message, _ = refusal_in_a_new_process(allocation)
    assert code == "memory_remappable"
    assert "sleep mode" in message


def test_a_storage_is_exported_as_a_dma_buf():
    if not gpudirect.read_support(GPU).dma_buf:
        pytest.skip("this GPU's driver offers no dma-buf")
    # The second shares an allocation with others, and begins within a page.
    for cache in (
        torch.zeros(64 << 20, device=GPU),
        [torch.zeros(2100, device=GPU) for _ in "ab"][1],
    ):
        start = cache.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        length = -(-(cache.data_ptr() + cache.nbytes - start) // mmap.PAGESIZE) * mmap.PAGESIZE
        descriptor = gpudirect.export_dma_buf(GPU, start, length)
        try:
            assert "dmabuf" in os.readlink(f"/proc/self/fd/{descriptor}")
            assert os.fstat(descriptor).st_size == length
        finally:
            os.close(descriptor)


def test_the_calls_around_a_registration_are_accepted():
    cache = torch.zeros(1 << 20, device=GPU)
    assert not gpudirect.is_virtual_memory(GPU, cache.data_ptr())
    gpudirect.synchronize_copies(GPU, cache.data_ptr())
    if gpudirect.read_support(GPU).needs_flush:
        gpudirect.flush_writes(GPU)


def test_nvml_and_torch_mean_the_same_gpu():
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    assert find_gpu(0).uuid == uuid
    assert uuid in describe_gpu(0)
