"""The settings: `kv_connector_extra_config` as one typed object."""

import difflib
import re
import reprlib
from collections.abc import Mapping
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta

from .errors import InvalidSetting
from .log import brief

TransportName = Literal["cuda_ipc", "rdma", "nixl", "tcp"]
FASTEST_FIRST: tuple[TransportName, ...] = ("cuda_ipc", "rdma", "nixl", "tcp")
MAX_QUEUE_PAIRS = 16

MIB = 1 << 20

# What stands in for each of NixlConnector's settings.
NIXL_SETTINGS = {
    "backends": 'leave transport to "auto", or set it to "nixl" and list them in nixl_backends',
    "ucx_backend_params": "set the rdma_ settings, if their defaults do not suit",
    "num_threads": "none is needed; tcp_streams is the nearest",
    "kv_lease_duration": "set lease_seconds",
    "push_registration_timeout": "set max_lease_seconds",
    "transfer_mode": 'for "push", set overlap on prefill engines; for "pull", none is needed',
    "engine_ttl": "none is needed, as a peer is let go when its connection ends",
    "enforce_handshake_compat": "none is needed for another path, TP, block size or layout; "
    "ignore_differences names any other field that may differ",
    "mamba_checkpoint_backoff": "none is needed, as kvrail always hands over all but one token",
    "bidirectional_kv_xfer": "set bidirectional",
    "decoder_kv_blocks_ttl": "set reuse_seconds",
    "kv_recompute_threshold": "set reuse_min_tokens",
}

# The fields that two engines compare, and that do not say where the bytes lie.
_IGNORABLE = (
    *("dtype", "quantization", "cache dtype", "attention backend", "scales", "GPU generation"),
    *("format", "max_model_len above the original"),
    *("weights", "revision", "draft weights", "draft revision"),
)

_HEXADECIMAL = re.compile("0[xX][0-9a-fA-F]{1,8}")

_Seconds = Annotated[float, Meta(gt=0, le=86_400)]
_Host = Annotated[str, Meta(min_length=1, max_length=253)]
_Port = Annotated[int, Meta(ge=1, le=65_535)]
_Byte = Annotated[int, Meta(ge=0, le=255)]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """docs/configuration.md describes each field."""

    transport: Literal["auto", "cuda_ipc", "rdma", "nixl", "tcp"] = "auto"
    overlap: bool = False
    verify: Literal["off", "sampled", "all"] = "off"
    send_token_ids: bool = True
    ignore_differences: tuple[str, ...] = ()

    bidirectional: bool = False
    reuse_min_tokens: Annotated[int, Meta(ge=1)] = 64
    reuse_seconds: _Seconds = 480.0

    lease_seconds: _Seconds = 30.0
    max_lease_seconds: _Seconds = 600.0
    connect_timeout_seconds: _Seconds = 5.0
    read_timeout_seconds: _Seconds = 30.0

    bind_host: _Host | None = None
    advertise_host: _Host | None = None
    port: _Port | None = None
    port_range: tuple[_Port, _Port] | None = None

    tcp_streams: Annotated[int, Meta(ge=1, le=64)] = 8
    staging_bytes: Annotated[int, Meta(ge=8 * MIB)] = 256 * MIB
    extensible_cache: bool = False
    ipc_directory: Annotated[str, Meta(min_length=1, max_length=4000)] | None = None
    nixl_backends: tuple[str, ...] = ()

    rdma_devices: tuple[str, ...] = ()
    rdma_gid_index: _Byte | None = None
    rdma_traffic_class: _Byte | None = None
    rdma_service_level: Annotated[int, Meta(ge=0, le=15)] = 0
    rdma_pkey: Annotated[int, Meta(ge=1, le=0xFFFF)] | None = None
    rdma_retry_seconds: _Seconds = 7.5
    rdma_queue_pairs: Annotated[int, Meta(ge=1, le=MAX_QUEUE_PAIRS)] = 4
    rdma_staging: Literal["auto", "always", "never"] = "auto"

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """Check users' values, naming the first that is unknown or out of range."""
        if theirs := [key for key in values if key in NIXL_SETTINGS]:
            raise InvalidSetting(
                f"these settings are NixlConnector's: {', '.join(theirs)}",
                remedy=" ".join(f"Remove {key}: {NIXL_SETTINGS[key]}." for key in theirs),
            )
        for key, value in values.items():
            if key not in cls.__struct_fields__:
                raise _unknown(str(key), cls.__struct_fields__)
            # JSON can spell half of a surrogate pair, which nothing can encode.
            items = value if isinstance(value, list | tuple) else [value]
            if any(isinstance(item, str) and not item.isprintable() for item in items):
                raise _refused(key, value, "Expected printable text")
        values = dict(values)
        # Partition keys are written in hexadecimal everywhere else, which JSON's numbers lack.
        if isinstance(pkey := values.get("rdma_pkey"), str) and _HEXADECIMAL.fullmatch(pkey):
            values["rdma_pkey"] = int(pkey, 16)
        try:
            # Not strict: command lines and Helm charts turn numbers into strings.
            settings = msgspec.convert(values, cls, strict=False)
        except msgspec.ValidationError as error:
            raise _invalid(error, values) from error
        settings._check_together()
        return settings

    def checked(self) -> Self:
        """The constructor checks nothing, so whoever is handed an instance calls this."""
        return self.parse(msgspec.structs.asdict(self))

    def _check_together(self) -> None:
        if self.max_lease_seconds < self.lease_seconds:
            raise InvalidSetting(
                f"max_lease_seconds ({self.max_lease_seconds:g}) is below "
                f"lease_seconds ({self.lease_seconds:g})"
            )
        if self.port_range and self.port_range[0] > self.port_range[1]:
            raise InvalidSetting(f"port_range {list(self.port_range)} must be [first, last]")
        for field in self.ignore_differences:
            if not is_ignorable(field):
                raise InvalidSetting(
                    f"ignore_differences cannot name {brief(field)!r}",
                    remedy=f"{_guess(field, _IGNORABLE)}It takes config.KEY for a key of the "
                    f"model's, and: {', '.join(_IGNORABLE)}.",
                )


def is_ignorable(field: str) -> bool:
    return field in _IGNORABLE or field.startswith("config.")


def _guess(word: str, known: tuple[str, ...]) -> str:
    near = difflib.get_close_matches(word.lower(), known, n=1, cutoff=0.75)
    return f"Did you mean {near[0]!r}? " if near else ""


def _unknown(key: str, known: tuple[str, ...]) -> InvalidSetting:
    remedy = f"{_guess(key, known)}The settings are: {', '.join(known)}."
    return InvalidSetting(f"unknown setting {brief(key)!r}", remedy=remedy)


def _invalid(error: msgspec.ValidationError, values: Mapping[str, object]) -> InvalidSetting:
    problem, _, path = str(error).rpartition(" - at `$.")
    key = path.rstrip("`").partition("[")[0]
    field = next(f for f in msgspec.inspect.type_info(Settings).fields if f.name == key)  # pyright: ignore[reportAttributeAccessIssue]
    if isinstance(field.type, msgspec.inspect.LiteralType):
        problem = f"Expected one of {', '.join(map(str, field.type.values))}"
    return _refused(key, values[key], problem)


def _refused(key: str, value: object, problem: str) -> InvalidSetting:
    # A plain repr overflows the stack on a deeply nested value.
    return InvalidSetting(f"setting {key} cannot be {brief(reprlib.repr(value))}: {problem}")
