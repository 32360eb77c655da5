"""The vLLM plugin. `KVRailConnector` is its one public name."""

from typing import Any

from ..core.errors import MissingDependency


def __getattr__(name: str) -> Any:
    # On demand, so that the package imports without vLLM.
    if name != "KVRailConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from .connector import KVRailConnector
    except ImportError as error:
        raise MissingDependency(
            f"KVRailConnector needs vLLM 0.35: {error}",
            remedy="Run `pip install 'vllm>=0.35,<0.36'`.",
        ) from error
    return KVRailConnector
