"""A quick digest of a checkpoint, from samples of its tensors.

It tells checkpoints apart, but is no defence against a deliberate change.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

_MAX_SAMPLES = 1024
_SAMPLE_BYTES = 512
_MAX_HEADER_BYTES = 100 << 20

_Extent = tuple[str, Path, int, int]
"""A name, a file, and a range in it."""


def weights_digest(model: str, revision: str | None, download_dir: str | None) -> str | None:
    """None if the weights are not in local files that can be read."""
    try:
        extents = sorted(_extents(_local_path(model, revision, download_dir)))
        summary = hashlib.sha256()
        for name, file, start, stop in extents[:: len(extents) // _MAX_SAMPLES + 1]:
            summary.update(f"{name} {stop - start} ".encode())
            with file.open("rb", buffering=0) as stream:
                for at in (start, (start + stop) // 2):
                    summary.update(os.pread(stream.fileno(), min(_SAMPLE_BYTES, stop - at), at))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return summary.hexdigest()[:16] if extents else None


def _local_path(model: str, revision: str | None, download_dir: str | None) -> Path:
    if os.path.exists(model):
        return Path(model)
    from huggingface_hub import try_to_load_from_cache

    for name in ("model.safetensors.index.json", "model.safetensors", "config.json"):
        found = try_to_load_from_cache(model, name, cache_dir=download_dir, revision=revision)
        if isinstance(found, str):
            return Path(found).parent
    raise FileNotFoundError(model)


def _extents(path: Path) -> Iterator[_Extent]:
    if files := _safetensors_files(path):
        for file in files:
            yield from _tensors_in(file)
        return
    others = [path] if path.is_file() else [*path.glob("pytorch_model*.bin"), *path.glob("*.gguf")]
    for number, file in enumerate(sorted(others)):
        size = file.stat().st_size
        for start in range(0, size, size // 256 + 1):
            yield f"{number} {start:016}", file, start, size


def _safetensors_files(folder: Path) -> set[Path]:
    # The index comes first, as some folders hold the same weights a second time.
    index = folder / "model.safetensors.index.json"
    if index.is_file():
        return {folder / name for name in json.loads(index.read_bytes())["weight_map"].values()}
    return set(folder.glob("*.safetensors"))


def _tensors_in(file: Path) -> Iterator[_Extent]:
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(size, _MAX_HEADER_BYTES)))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        yield f"{name} {entry['dtype']}", file, 8 + size + start, 8 + size + stop
