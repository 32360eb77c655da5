"""Every signature, in the order in which they are tried."""

from .engine_signatures import ENGINE
from .host_signatures import HOST
from .peer_signatures import PEERS
from .signature import SECONDARY, SPECIFIC, UNKNOWN, VAGUE, Signature, signature
from .suspects import (
    BAD_SETTING,
    FIRMWARE,
    MEMLOCK,
    NOT_INSTALLED,
    NOT_SAID,
    PROVIDER,
    REFUSED,
    SKEW,
    SMALL_SHM,
    UCX_BUILD,
    Suspect,
)
from .verbs_signatures import VERBS

# These say little, so every other signature has its turn first.
_GENERAL = (
    # Also found by an exception's frames. Callers often catch it, and log only its words.
    signature(
        "skew",
        "other",
        SECONDARY,
        r"'(?:mooncake|nixl|mori)\w*\.[\w.]{1,200}' (?:object )?has no attribute"
        r"|(?:library|plugin|abi|bootstrap) version.{0,40}(?:not match|mismatch|(?:in|not )compat)"
        r"|^cannot import name .{1,100} from .(?:vllm|sglang|lmcache|nixl|mooncake|dynamo)",
        SKEW,
    ),
    signature(
        "setting",
        "other",
        SECONDARY,
        r"^(?:value|assertion)error: .{0,200}\d must be (?:a multiple of|divisible by)"
        r"|\b[a-z]+_[a-z_]*size\w* is too (?:small|large)|validation errors? for \w*config\b",
        BAD_SETTING,
    ),
    signature(
        "backend",
        "other",
        VAGUE,
        r"backend (?:creation failed|initialization error)|failed to create uc[px]",
        Suspect("transport_unavailable", "UCX cannot use one of the NICs that it tries", "devices"),
        UCX_BUILD,
        MEMLOCK,
    ),
    signature(
        "start",
        "other",
        VAGUE,
        r"transfer engine initiali[sz]ation failed"
        r"|failed to (?:create|install|initialize) (?:engine|rdma|transport|any net)"
        r"|cannot initialize rdma|failed to create client after",
        Suspect("transport_unavailable", NOT_SAID, "debug"),
    ),
    signature(
        "system_call",
        "other",
        VAGUE,
        r"unhandled system error|ncclsystemerror",
        Suspect(
            "transport_unavailable", "a call to the network failed, and NCCL omits which", "debug"
        ),
        SMALL_SHM,
        MEMLOCK,
    ),
    signature(
        "nccl_call",
        "other",
        VAGUE,
        r"nccl.{0,160}(?:invalid usage|internal error)|nccl(?:internalerror|invalidusage)",
        Suspect(
            "transport_unavailable", "NCCL omits the reason unless it is asked to log", "debug"
        ),
    ),
    signature(
        "verb",
        "other",
        VAGUE,
        r"\b(?:ibv|mlx5dv|efadv)_(?!\w*(?:destroy|dealloc|dereg|close|free|fork"
        r"|ece))\w{1,40}.{0,80}failed",
        PROVIDER,
        FIRMWARE,
        mild=True,
    ),
    signature(
        "cuda",
        "other",
        SECONDARY,
        r"(?:cuda|hip) (?:driver |runtime )?(?:error|failure)|unhandled cuda|nvrm: xid"
        r"|no (?:cuda|hip) gpus are available|found no nvidia driver|failed to infer device type"
        r"|memory access fault by gpu"
        r"|\bcu(?!rl|rr|st)[a-z_0-9]{5,40}\(.{0,160}\) (?:is )?failed",
        Suspect("cuda_failure", "a call to the GPU failed", "gpu_call"),
    ),
)
_BY_FRAMES = (
    signature(
        "connector_request",
        "other",
        VAGUE,
        "",
        Suspect(
            "request_killed_engine",
            "one request killed the engine, by a bug in the connector",
            "connector_bug",
        ),
        Suspect("request_killed_engine", "its transfer parameters were malformed"),
    ),
    signature(
        "late_transfer",
        "other",
        VAGUE,
        "",
        Suspect(
            "request_killed_engine",
            "a transfer ended for a request that was already aborted or freed",
            "late_transfer",
        ),
    ),
    signature(
        "request",
        "other",
        SPECIFIC,
        "",
        Suspect("request_killed_engine", "one request's parameters killed the engine", "validate"),
    ),
    signature("refused", "other", VAGUE, "", REFUSED),
    signature("import", "other", VAGUE, "", NOT_INSTALLED, SKEW),
    signature(
        "killed", "other", SECONDARY, "", Suspect("process_killed", "the process got SIGKILL")
    ),
    signature("unknown", "other", UNKNOWN, "", Suspect("unclassified", "")),
)

# The first match wins, so lines that state a cause stand above the operations.
SIGNATURES = {one.name: one for one in (*HOST, *ENGINE, *VERBS, *PEERS, *_GENERAL, *_BY_FRAMES)}


def match(lowered: str) -> Signature | None:
    worded = (one for one in SIGNATURES.values() if one.pattern and one.pattern.search(lowered))
    return next(worded, None)
