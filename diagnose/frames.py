"""The symptom of one exception, from its words and from where it was raised."""

import re
from itertools import islice

from .capacity import read_capacity
from .hints import find_hint
from .signatures import SIGNATURES
from .symptoms import TRANSPORTS, Symptom, library_of, read_shortage, read_symptom
from .tracebacks import MAX_MESSAGE_CHARS, Raised

IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError")

_CONNECTOR = re.compile(
    r"kv_connector|kv_transfer|kv_xfer|disaggregation|nixl|mooncake|\bmori|kvrail|lmcache", re.I
)
# A download or a checkpoint fails in the same words, so the frames must be a transfer's.
_ANYONES_WORDS = (
    "dial",
    "resolve",
    "metadata",
    "mismatch",
    "unequal",
    "peer_lost",
    "timeout",
    "transfer",
)
_BY_FRAME = {
    "unregistered": re.compile(r"^nixl\w*/_api.py:prep_xfer_dlist$"),
    "register": re.compile(
        r":(?:batch_)?register(?:_memory|_local_tensor|_torch_tensor|_buffer\w*)$"
    ),
    "handshake": re.compile(r":(?:\w*_handshake\w*|add_remote_agent)$"),
    "backend": re.compile(r":create_backend$|^nixl\w*/_api.py:__init__$"),
}
_HANDLING_A_REQUEST = re.compile(
    r":(?:get_num_new_matched_tokens|update_state_after_alloc|build_connector_meta|add_new_req\w*"
    r"|request_finished\w*|start_load_kv|_read_blocks\w*|get_finished|_update_from_kv_xfer_finished"
    r"|_update_waiting_for_remote_kv|_update_requests_with_invalid_blocks"
    r"|_add_request_to_queue|pop_(?:preallocated|transferred|bootstrapped)|send_kv_chunk"
    r"|process_batch_result_disagg_prefill|process_disagg_\w+_queue|wait_for_save"
    r"|update_from_output)$"
)
_SETTING_UP = re.compile(
    r":(?:__init__|__post_init__|register_kv_caches|create_\w*connector\w*|\w*connector_class\w*)$"
)
# Its one assertion, on the depth of its queues, has no message.
_DISPATCHING = re.compile(r"^deep_ep/.*:low_latency_(?:dispatch|combine)$")
_REFUSALS = ("AssertionError", "ValueError", "NotImplementedError")
# One package calls another as it was in some other release.
_OTHER_INTERFACE = re.compile(
    r"unexpected keyword argument|required (?:positional|keyword-only) argument"
    r"|positional arguments? but"
    r"|incompatible function arguments|abstract (?:class|method)"
    r"|^(?:module|type object) .{1,200} has no attr"
)
_REQUEST_FIELDS = re.compile(r"'(?:remote_\w+|do_remote_\w+|transfer_id)'|kv_transfer_params")
_READING_PARAMETERS = re.compile(
    r"structured_output|guided_decoding|xgrammar|outlines|llguidance|lmformatenforcer|/constrained/"
    r"|sampling_params\.py|_regex_core|\bre/_parser|sre_parse|:(?:preprocess_)?add_request$"
)
_PINNING = re.compile(r"pin_memory|(?i:host_?(?:register|alloc))")
_REFUSED_MEMORY = re.compile(r"invalid argument|out of memory|OS call failed")
_CHECKING_SETTINGS = re.compile(r"(?:server_args|arg_utils|^vllm/config(?:/\w+)?)\.py:")
_UNSUPPORTED = re.compile(r"(?i)not (?:yet )?support|unsupported|only supports?|not implemented")
_OTHER_SHAPE = re.compile(r"shape .{1,200} is invalid for input|too many values to unpack")
_STARTING = re.compile(r"(?:engine/core|managers/scheduler)\.py:__init__$")
_BAD_GRAMMAR = re.compile(r"(?i)regex|regular expression|grammar|json.?schema|\bebnf")
# pydantic gives the field and the reason on the next lines.
_INVALID_FIELDS = re.compile(r"\d+ validation errors? for \w+$")
# A request's id has a prefix, and an engine's has none.
_ENGINE_ID = re.compile(r"'[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}(?:_dp\d+)?'")


def symptom_of(raised: Raised, *, fatal: bool) -> Symptom:
    if _INVALID_FIELDS.match(raised.message):
        reasons = (line for line in raised.tail if not line.startswith("For further information"))
        raised.message = ": ".join([raised.message, *islice(reasons, 2)])[:MAX_MESSAGE_CHARS]
        raised.tail = []
    whole = " ".join([raised.message, *raised.tail])[:MAX_MESSAGE_CHARS]
    if raised.tail and (shortage := read_shortage(whole)):
        while raised.tail and read_capacity(raised.message) != shortage.capacity:
            raised.message += f" {raised.tail.pop(0)}"
        return shortage
    library, message = _owner(raised), whole if raised.message.endswith(":") else raised.message
    if by_source := _by_source(raised):
        return Symptom(SIGNATURES[by_source], library)
    symptom = read_symptom(f"{raised.name}: {message}", library)
    if symptom and symptom.signature.name in _ANYONES_WORDS and raised.frames:
        symptom = symptom if symptom.library in TRANSPORTS or in_connector(raised) else None
    name = _by_frames(raised, fatal=fatal)
    # NIXL has one status for a peer that it does not know and for memory that it does not.
    own_memory = name == "unregistered" and not any(
        map(_BY_FRAME["handshake"].search, raised.frames)
    )
    if symptom and (name == "unknown" or not (own_memory or symptom.signature.name == "transfer")):
        return symptom
    hint = find_hint(name, f"{raised.name}: {message}".lower())
    place = raised.frames[-1] if raised.frames else None
    return Symptom(SIGNATURES[name], library, hint=hint, place=place)


def _by_source(raised: Raised) -> str | None:
    """These calls fail in misleading words when they are asked for too much."""
    if _PINNING.search(raised.source) and _REFUSED_MEMORY.search(raised.message):
        return "host_full"
    return "shared_memory" if "madvise" in raised.source and "Bad addr" in raised.message else None


def _owner(raised: Raised) -> str | None:
    # Every forward pass runs inside a connector's context manager, so outer frames prove nothing.
    frames = [frame for frame in reversed(raised.frames[-4:]) if _is_transport(frame)]
    places = (raised.name or "", *frames, raised.message)
    library = next(filter(None, map(library_of, places)), None)
    if library == "c10d":  # It only passes on what its back end says.
        return library_of(raised.message) or library
    if library:
        return library
    return "vLLM" if any(frame.startswith("vllm/") for frame in raised.frames) else None


def _is_transport(frame: str) -> bool:
    return not frame.startswith("sglang/") or "disaggregation" in frame


def _by_frames(raised: Raised, *, fatal: bool) -> str:
    """For exceptions that say nothing, such as NIXL_ERR_BACKEND: judge by where it was raised."""
    if raised.name in IMPORT_ERRORS:
        return "import"
    missing_engine = raised.name == "KeyError" and _ENGINE_ID.fullmatch(raised.message)
    if missing_engine and (in_connector(raised) or not raised.frames):
        return "unknown_peer"
    if raised.name == "AssertionError" and any(map(_DISPATCHING.search, raised.frames[-1:])):
        return "expert_buffer"
    checking = any(map(_CHECKING_SETTINGS.search, raised.frames[-1:]))
    if checking and raised.name in _REFUSALS:
        return "setting"
    if not in_connector(raised):
        return "request" if fatal and _on_a_requests_parameters(raised) else "unknown"
    if _OTHER_INTERFACE.search(raised.message):
        return "skew"
    for name, place in _BY_FRAME.items():
        if any(map(place.search, raised.frames)):
            # The exchange itself asserts only that it was answered.
            worded = raised.message not in ("", raised.source)
            comparing = worded or not raised.frames[-1].endswith(":_nixl_handshake")
            asserts = (name, raised.name) == ("handshake", "AssertionError")
            return "mismatch" if asserts and comparing else name
    for_a_request = any(map(_HANDLING_A_REQUEST.search, raised.frames))
    if (raised.name or "").startswith("nixl") and for_a_request:
        return "transfer"
    innermost = raised.frames[-1] if raised.frames else ""
    if _UNSUPPORTED.search(raised.message) and _CONNECTOR.search(f"{innermost} {raised.message}"):
        return "refused"
    if _OTHER_SHAPE.search(raised.message) and _CONNECTOR.search(innermost):
        return "cache_shape"
    if fatal and innermost.endswith(":_update_from_kv_xfer_finished"):
        return "late_transfer"
    if fatal and (for_a_request or _REQUEST_FIELDS.search(raised.message)):
        return "connector_request"
    setting_up = any(_CONNECTOR.search(one) and _SETTING_UP.search(one) for one in raised.frames)
    refused = raised.name in _REFUSALS and _CONNECTOR.search(innermost)
    return "refused" if setting_up and refused else "unknown"


def _on_a_requests_parameters(raised: Raised) -> bool:
    in_engine = any(frame.startswith(("vllm/", "sglang/")) for frame in raised.frames)
    if not in_engine or any(map(_STARTING.search, raised.frames)):
        return False
    in_grammar = any(map(_READING_PARAMETERS.search, raised.frames))
    return in_grammar or bool(_BAD_GRAMMAR.search(raised.message))


def in_connector(raised: Raised) -> bool:
    places = (*raised.frames[-4:], raised.name or "", raised.message)
    return any(map(_CONNECTOR.search, places)) or bool(_REQUEST_FIELDS.search(raised.message))
