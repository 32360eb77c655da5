"""The settings of PyTorch's CUDA allocator, read without importing torch."""

import os
import re
from collections.abc import Mapping

VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")

_EXPANDABLE = re.compile(r"(?:^|,)\s*expandable_segments\s*:\s*True\s*(?:,|$)")


def expandable_segment_variables(environ: Mapping[str, str] = os.environ) -> list[str]:
    """The variables that ask for expandable segments. Which one wins varies with the release."""
    return [name for name in VARIABLES if _EXPANDABLE.search(environ.get(name, ""))]
