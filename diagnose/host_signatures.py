"""Messages that state a fault of the installation, the host or its GPUs."""

from .signature import SECONDARY, SPECIFIC, failed, signature
from .suspects import (
    FABRIC_MANAGER,
    HIDDEN_GPU,
    MEMLOCK,
    NAMESPACES,
    NO_CONTEXT,
    NO_DOORBELL,
    NO_GPU_SUPPORT,
    NO_GPUDIRECT,
    NO_NVLINK_DOMAIN,
    NO_PEER_ACCESS,
    NOT_INSTALLED,
    NOT_MLX5,
    NOT_PASSED,
    OLD_DRIVER,
    PROVIDER,
    SMALL_SHM,
    UCX_BUILD,
    UNREGISTERED,
    VIRTUAL,
    Suspect,
)

HOST = (
    signature(
        "remappable",
        "memory",
        SPECIFIC,
        r"incompatible with pytorch_\w*alloc_conf|is a virtual-memory \(cumemcreate"
        r"|expandable.segments.{0,80}(?:incompatible|cannot be)"
        r"|pidfd_open syscall|^runtimeerror: pidfd_getfd",
        VIRTUAL,
    ),
    signature("memlock", "memory", SPECIFIC, r"warning: rlimit_memlock is", MEMLOCK, mild=True),
    signature(
        "provider",
        "device",
        SPECIFIC,
        r"no userspace device-specific driver|does not support the kernel abi|couldn't load driver"
        r"|libibverbs.{0,20}couldn't open config"
        r"|version .?(?:ibverbs|mlx5)_[\w.]+.? not (?:found|defined)"
        r"|undefined symbol: (?:ibv|mlx5dv|efadv)_",
        PROVIDER,
        mild=True,
    ),
    signature(
        "gpu_support",
        "memory",
        SPECIFIC,
        r"memory is detected as host|vram is detected as host|(?:cuda|rocm) support was not found"
        r"|invalid ucx_tls|transports? \S{0,80}'(?:cuda|rocm)\S{0,80} (?:is|are) not available"
        r"|no available backends for mem type .vram|ucx.{0,40}(?:without|no) (?:cuda|rocm) support",
        NO_GPU_SUPPORT,
        mild=True,
    ),
    signature(
        "gpudirect",
        "memory",
        SPECIFIC,
        r"neither nv_peer_mem|(?:does not support|no provider found with) fi_hmem"
        r"|gpu ?direct(?: rdma)? (?:is )?not (?:supported|available)"
        r"|requires gpudirect rdma support|dma.?buf support\w* required|couldn't enable gpudirect"
        r"|(?:peermem|peer_mem).{0,60}(?:not (?:loaded|found|detected)|invalid argument)"
        r"|please load nvidia.peermem|(?:retrieve|export|get) dma.?buf|dma.?buf is not supported",
        NO_GPUDIRECT,
        mild=True,
    ),
    # NVSHMEM skips the NIC, and later says only that none is left.
    signature(
        "gpu_buffer",
        "device",
        SPECIFIC,
        r"cannot allocate buffer on the specified memory type",
        NO_GPUDIRECT,
        mild=True,
    ),
    signature(
        "bar1",
        "memory",
        SPECIFIC,
        r"nvrm: .{0,80}can't alloc va space|-12 while calling nvidia_p2p_get_pages",
        Suspect("bar1_too_small", "the GPU's driver has no room left in BAR1"),
    ),
    signature(
        "not_mlx5",
        "device",
        SPECIFIC,
        r"not enumerated as an mlx5 device",
        NOT_MLX5,
        NO_DOORBELL,
        mild=True,
    ),
    signature(
        "ibgda",
        "device",
        SECONDARY,
        r"init failed for transport: ibgda"
        r"|ibgda.{0,100}(?:cudahostregister|nic_mem_gpu_map|uar with gpu)|peermappingoverride"
        r"|cudahostregister with iomemory|gpu cannot map uar",
        NO_DOORBELL,
        NO_GPUDIRECT,
        NOT_PASSED,
    ),
    signature(
        "socket_copy",
        "memory",
        SPECIFIC,
        r"(?:writebody|readbody|\b(?:send|recv)\w*\(\S{1,20}\)) failed.{0,200}bad address",
        Suspect(
            "transfer_broken",
            "the TCP transport was given GPU memory that it cannot copy",
            "socket_copy",
        ),
        UNREGISTERED,
    ),
    signature(
        "gdrcopy",
        "memory",
        SPECIFIC,
        r"gdr_(?:pin_buffer|map|open).{0,20}fail|failed to register.{0,80}=gdr_copy",
        Suspect("registration_failed", "GDRCopy cannot pin this GPU memory", "gdrcopy"),
    ),
    signature(
        "iommu_fault",
        "peer",
        SPECIFIC,
        r"dmar: \[dma (?:read|write).{0,100}fault|io_page_fault",
        Suspect("iommu_translating", "the IOMMU refused a device's access to memory"),
    ),
    signature(
        "plugin",
        "device",
        SPECIFIC,
        r"backend '\w+' not found|unsupported backend '|no plugins available"
        r"|(?:load|find) (?:the )?plugin.{0,200}(?:ucx|libfabric)",
        Suspect("missing_dependency", "NIXL cannot load its backend's plugin", "plugin"),
    ),
    signature(
        "library",
        "device",
        SPECIFIC,
        r"(?:lib(?:uc[pstm]|ibverbs|mlx5|rdmacm|fabric|nixl|nccl|cuda|numa|amdhip)|mooncake"
        r"|nixl|mori)"
        r"\S{0,160}: (?:cannot open shared|undefined symbol)|(?:open|load) libibverbs"
        r"|(?:nixl|mooncake|moriio) is not available|please install (?:nixl|mooncake|mori)"
        r"|no module named .(?:nixl|mooncake|mori)|could not find nvcc"
        r"|version .(?:glibc|cxxabi|fabric_)\S{1,20} not found",
        NOT_INSTALLED,
        mild=True,
    ),
    signature(
        "release",
        "other",
        SPECIFIC,
        r"ucx.{0,40}(?:not|without|no) .{0,20}multi-?thread"
        r"|(?:ucp(?: api)?|plugin api) version (?:is incompatible|mismatch)"
        r"|ucx library does not support",
        UCX_BUILD,
    ),
    signature(
        "ucx_setting",
        "other",
        SPECIFIC,
        r"invalid value for (?:ucx_)?[a-z0-9_]{2,40}: .{1,80}expected",
        Suspect(
            "invalid_setting", "a UCX_ variable has a value that UCX cannot read", "ucx_setting"
        ),
    ),
    signature(
        "fabric_handle",
        "peer",
        SPECIFIC,
        failed(r"cumem(?:importfrom|exportto)shareablehandle", "import fabric")
        + r"|(?:nvlinktransport: cumemcreate|cumemcreate\(fabric\)) failed"
        r"|mnnvl.{0,40}not (?:working|supported)|imex channel.{0,20}(?:not|fail)",
        NO_NVLINK_DOMAIN,
    ),
    signature(
        "nvlink_memory",
        "memory",
        SPECIFIC,
        r"requested address .{0,60}not found|not allocated by cumemcreate|unsupported memory type",
        Suspect(
            "registration_failed",
            "NVLink is in use, and this memory was not exported for it",
            "nvlink_pool",
        ),
        UNREGISTERED,
    ),
    signature(
        "files",
        "other",
        SPECIFIC,
        r"too many open files",
        Suspect("transport_unavailable", "the process has run out of file descriptors", "files"),
    ),
    signature(
        "unwritable",
        "other",
        SECONDARY,
        r"(?:errno (?:13|28|30|122)\]).{0,40}: ./(?!dev/|proc/|sys/)",
        Suspect("invalid_setting", "the disk is full, or the process may not write there", "disk"),
    ),
    signature(
        "threads",
        "other",
        SPECIFIC,
        r"can't start new thread"
        r"|(?:pthread_create|thread creation|fork).{0,60}temporarily unavailable",
        Suspect("transport_unavailable", "the container has run out of threads", "threads"),
    ),
    signature(
        "attach",
        "peer",
        SPECIFIC,
        r"attaching to shared memory|open\(file_name=/proc/\d+/fd.{0,60}failed"
        r"|process_vm_(?:read|write)v"
        r"|(?:shmat|shm_open)\(.{0,200}failed: (?:no such|invalid|permission)"
        r"|mm ep failed to connect",
        NAMESPACES,
    ),
    signature(
        "shared_memory",
        "other",
        SPECIFIC,
        r"uct_iface_open\((?:posix|sysv)/memory\) failed: out of|not enough memory to write total"
        r"|(?:posix_fallocate|shm).{0,200}no space left|creating shared memory segment"
        r"|(?:extend|not enough|insufficient).{0,80}/dev/shm",
        SMALL_SHM,
    ),
    signature(
        "cuda_context",
        "other",
        SPECIFIC,
        r"^(?!.*ipcopenmemhandle).*invalid device context|cuda_error_invalid_context"
        r"|context is destroyed|cumemgetaddressrange.{0,120}named symbol",
        NO_CONTEXT,
        NAMESPACES,
    ),
    signature(
        "cuda_ipc",
        "peer",
        SPECIFIC,
        failed(r"(?:cu|cuda|hip)ipc(?:open|get)memhandle", "open ipc"),
        NAMESPACES,
        HIDDEN_GPU,
        VIRTUAL,
    ),
    signature(
        "peer_access",
        "peer",
        SPECIFIC,
        r"peer access is not supported|peer mapping resources exhausted",
        NO_PEER_ACCESS,
        HIDDEN_GPU,
        NAMESPACES,
    ),
    signature(
        "nvls",
        "other",
        SPECIFIC,
        r"nvls.{0,80}(?:cuda failure|failed)|failed to bind nvlink sharp"
        r"|system not yet initialized",
        FABRIC_MANAGER,
    ),
    signature(
        "duplicate_gpu",
        "other",
        SPECIFIC,
        r"duplicate gpu detected",
        Suspect("invalid_setting", "two ranks use one GPU", "ranks"),
    ),
    signature(
        "hidden_gpu", "other", SPECIFIC, r"nvmldevicegethandlebypcibusid.{0,20}failed", HIDDEN_GPU
    ),
    signature(
        "cuda_driver",
        "other",
        SPECIFIC,
        r"driver on your system is too old|unsupported (?:toolchain|ptx)|forward compatibility was"
        r"|not supported in the installed cuda driver|driver version is insufficient"
        r"|unsupported display driver|driver/library version mismatch",
        OLD_DRIVER,
    ),
    signature(
        "topology",
        "other",
        SPECIFIC,
        r"could not find (?:real path of /sys|net with id|a path for pattern|any local path)"
        r"|attribute \w+ of node \w+ not found|xml (?:import|parse)|too many xml nodes"
        r"|find reverse path from",
        Suspect(
            "invalid_setting", "NCCL cannot work out the topology from /sys or its file", "topology"
        ),
    ),
    signature(
        "instructions",
        "other",
        SPECIFIC,
        r"but cpu does not support",
        Suspect("native_crash", "the build uses instructions that this CPU lacks", "instructions"),
    ),
)
