"""The transfer engine, usable without vLLM."""

from importlib.util import find_spec

from ..core.errors import MissingDependency

if not find_spec(f"{__name__}._native"):
    raise MissingDependency(
        "kvrail's C extension has not been built",
        remedy="Run `pip install .` (or `pip install -e .`) in the checkout, with a C compiler.",
    )
