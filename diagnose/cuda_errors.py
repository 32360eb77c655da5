"""CUDA's errors in the runtime's own words, as logs also give them by number or by name."""

import re

# The driver and the runtime share these numbers.
_WORDS = {
    (1, "invalid_value"): "invalid argument",
    (2, "out_of_memory"): "out of memory",
    (4, "deinitialized"): "driver shutting down",
    (35, "insufficient_driver"): "driver version is insufficient",
    (46, "device_unavailable"): "busy or unavailable",
    (100, "no_device"): "no cuda-capable device",
    (101, "invalid_device"): "invalid device ordinal",
    (201, "invalid_context"): "invalid device context",
    (209, "no_binary_for_gpu"): "no kernel image",
    (214, "ecc_uncorrectable"): "uncorrectable ecc error",
    (217, "peer_access_unsupported"): "peer access is not supported",
    (222, "unsupported_ptx_version"): "unsupported toolchain",
    (400, "invalid_handle"): "invalid resource handle",
    (700, "illegal_address"): "illegal memory access",
    (719, "launch_failed"): "unspecified launch failure",
    (802, "system_not_ready"): "system not yet initialized",
    (803, "system_driver_mismatch"): "unsupported display driver",
}
_BY_KEY = {str(key): words for keys, words in _WORDS.items() for key in keys}
_CALL = r"\bcu(?:da)?(?:mem|malloc|ipc|ctx|init|stream|event|device|pointer|host)\w{0,40}"
_ERROR = re.compile(
    r"\bcuda_error_([a-z_]{1,40})"
    rf"|status:? (\d{{1,3}}) {_CALL}"
    rf"|(?:{_CALL}(?:\(.{{0,160}}\))? (?:failed|returned)|\bcuda (?:error|failure))"
    r"(?:[ :,=(]|with|error|code|result|ret|status){1,12}(\d{1,3})\b(?![.:]\d)"
)


def spelled_out(lowered: str) -> str:
    found = _ERROR.search(lowered)
    words = found and _BY_KEY.get(found[found.lastindex or 0])
    return f"{lowered} (cuda error: {words})" if words else lowered
