"""Messages that state a fault of an engine's settings, or a shortage in it."""

from .signature import SECONDARY, SPECIFIC, signature
from .suspects import GPU_FULL, HOST_FULL, REFUSED, Suspect

ENGINE = (
    signature(
        "hybrid",
        "other",
        SPECIFIC,
        r"does not support hma|failed to convert the kv cache specs",
        Suspect(
            "unsupported_configuration",
            "the connector does not support vLLM's hybrid KV cache manager",
            "hybrid",
        ),
    ),
    signature(
        "cache_shape",
        "other",
        SPECIFIC,
        r"kv cache tensors must have|no common block size",
        REFUSED,
    ),
    signature(
        "leak",
        "other",
        SPECIFIC,
        r"memory leak detected",
        Suspect(
            "unclassified",
            "the engine leaked cache blocks, often of an aborted or failed request",
            "leak",
        ),
    ),
    signature(
        "connector_name",
        "other",
        SPECIFIC,
        r"unsupported (?:connector type|kv_role)|specify kv_(?:disagg_)?role|no kvconnector found",
        Suspect(
            "invalid_setting",
            "the engine knows no such connector or role, or has none",
            "connector",
        ),
        mild=True,
    ),
    signature(
        "no_cache",
        "other",
        SPECIFIC,
        r"not enough memory.{0,40}increase --mem-fraction",
        Suspect(
            "engine_capacity",
            "the weights or another process leave no room for the cache",
            "no_cache",
        ),
    ),
    signature(
        "expert_buffer",
        "other",
        SPECIFIC,
        r"<= num_(?:max_dispatch_tokens_per_rank|rdma_bytes|nvl_bytes)",
        Suspect("invalid_setting", "DeepEP's buffers are too small for the batch", "expert_buffer"),
    ),
    signature(
        "expert_queues",
        "other",
        SPECIFIC,
        r"assertion.{0,200}num_rc_per_pe",
        Suspect(
            "invalid_setting", "DeepEP has too few queue pairs for its kernel", "expert_queues"
        ),
    ),
    signature(
        "gpu_full",
        "other",
        SPECIFIC,
        r"(?:cuda|hip)(?: error| failure)?.{0,8}out of memory"
        r"|(?:cuda_?error_?|hiperror)out_?of_?memory|failed to cuda [cm]alloc"
        r"|(?:cublas|cudnn|cusolver)_status_alloc_failed",
        GPU_FULL,
    ),
    signature(
        "host_full",
        "other",
        SPECIFIC,
        r"defaultcpuallocator|not enough (?:host|cpu) memory|std::bad_alloc|^memoryerror"
        r"|available memory on node \d.{0,100}is less than",
        HOST_FULL,
    ),
    signature(
        "no_tokens",
        "other",
        SPECIFIC,
        r"(?:prefill|decode) out of memory\. try|exceeds the maximum number of tokens",
        Suspect("engine_capacity", "the KV cache has no room for these requests", "retracted"),
        mild=True,
    ),
    signature(
        "shared_gpu",
        "other",
        SPECIFIC,
        r"error in memory profiling|memory capacity is unbalanced",
        Suspect(
            "engine_capacity",
            "another process used the GPU while the cache was sized",
            "shared_gpu",
        ),
    ),
    signature(
        "no_model",
        "other",
        SPECIFIC,
        r"repo id must be in the form|is not a local folder|invalid repository id or local dir"
        r"|repository ?not ?found|gated ?repo",
        Suspect("invalid_setting", "no model can be read under this path or name", "model"),
    ),
    signature(
        "long_path",
        "other",
        SPECIFIC,
        r"is longer than 10\d characters|af_unix path too long",
        Suspect("invalid_setting", "a Unix socket's path is too long", "long_path"),
    ),
    signature(
        "storage",
        "other",
        SPECIFIC,
        r"cufile(?:handleregister|driveropen|bufregister).{0,40}(?:fail|err)"
        r"|\bgds\w*: .{0,80}register error",
        Suspect(
            "registration_failed", "GPUDirect Storage refuses the file or the buffer", "storage"
        ),
    ),
    signature(
        "hash_seed",
        "other",
        SPECIFIC,
        r"sharing detected but pythonhashseed",
        Suspect("invalid_setting", "each process hashes prompts differently, so none hits", "seed"),
        mild=True,
    ),
    signature(
        "negative_count",
        "other",
        SECONDARY,
        r"counters can only be incremented by non-negative",
        Suspect(
            "request_killed_engine",
            "a request's count of cached tokens went negative, as after a failed or preempted load",
            "connector_bug",
        ),
    ),
    signature(
        "parallelism",
        "other",
        SPECIFIC,
        r"must be divisible by (?:the )?(?:tensor|pipeline|expert|[et]p_size)|required gpus exceeds"
        r"|world size.{0,40}larger than the number of available",
        Suspect("invalid_setting", "the parallel sizes do not fit the model or the GPUs", "sizes"),
    ),
    signature(
        "arguments",
        "other",
        SPECIFIC,
        r"error: (?:unrecognized arguments|argument --)",
        Suspect("invalid_setting", "this release does not take the command line", "arguments"),
    ),
    signature(
        "forked",
        "other",
        SPECIFIC,
        r"re-initialize cuda in forked",
        Suspect("cuda_failure", "something used CUDA before the workers were forked", "forked"),
    ),
)
