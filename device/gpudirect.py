"""CUDA's half of GPUDirect RDMA: what a GPU offers, dma-buf export, and write ordering."""

from typing import NamedTuple

import torch

from . import cuda


class Support(NamedTuple):
    rdma: bool
    rdma_with_virtual_memory: bool
    dma_buf: bool
    needs_flush: bool
    """The GPU does not order a NIC's writes by itself, and the host can flush them."""


def read_support(device: torch.device) -> Support:
    driver = cuda.driver()

    def attribute(name: str) -> int:
        which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        status, value = driver.cuDeviceGetAttribute(which, device.index)
        # A driver older than the attribute calls it invalid.
        if status == driver.CUresult.CUDA_ERROR_INVALID_VALUE:
            return 0
        return cuda.check((status, value), f"reading the attribute {name}")

    owner = driver.CUGPUDirectRDMAWritesOrdering.CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER
    host = driver.CUflushGPUDirectRDMAWritesOptions.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST
    with cuda.current(device):
        ordered = attribute("GPU_DIRECT_RDMA_WRITES_ORDERING") >= int(owner)
        can_flush = attribute("GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS") & int(host)
        return Support(
            rdma=bool(attribute("GPU_DIRECT_RDMA_SUPPORTED")),
            rdma_with_virtual_memory=bool(attribute("GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED")),
            dma_buf=bool(attribute("DMA_BUF_SUPPORTED")),
            # A GPU that offers neither is left with the ordering that any later launch gives.
            needs_flush=not ordered and bool(can_flush),
        )


def is_virtual_memory(device: torch.device, pointer: int) -> bool:
    """Whether `pointer` was mapped with cuMemMap, and not allocated with cudaMalloc."""
    driver = cuda.driver()
    with cuda.current(device):
        status, handle = driver.cuMemRetainAllocationHandle(pointer)
        if status != driver.CUresult.CUDA_SUCCESS:
            return False
        cuda.check(driver.cuMemRelease(handle), "releasing an allocation handle")
    return True


def export_dma_buf(device: torch.device, start: int, length: int) -> int:
    """A descriptor, which the caller closes, for a range that is aligned to host pages."""
    driver = cuda.driver()
    kind = driver.CUmemRangeHandleType.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
    with cuda.current(device):
        result = driver.cuMemGetHandleForAddressRange(start, length, kind, 0)
        return int(cuda.check(result, f"exporting {length} bytes as a dma-buf"))


def synchronize_copies(device: torch.device, pointer: int) -> None:
    """Keep cudaMemcpy from returning before a NIC could see its bytes, as GPUDirect asks."""
    if is_virtual_memory(device, pointer):  # It does not take the attribute.
        return
    driver = cuda.driver()
    attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_SYNC_MEMOPS
    with cuda.current(device):
        cuda.check(driver.cuPointerSetAttribute(1, attribute, pointer), "setting SYNC_MEMOPS")


def flush_writes(device: torch.device) -> None:
    """Return once what NICs have written is visible to the GPU's own kernels."""
    driver = cuda.driver()
    target = driver.CUflushGPUDirectRDMAWritesTarget
    scope = driver.CUflushGPUDirectRDMAWritesScope
    with cuda.current(device):
        result = driver.cuFlushGPUDirectRDMAWrites(
            target.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
            scope.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER,
        )
        cuda.check(result, "flushing a NIC's writes")
