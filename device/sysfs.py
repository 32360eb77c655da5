"""Reading sysfs, where any attribute may be absent, forbidden or refuse to be read."""

from pathlib import Path

SYSFS = Path("/sys")


def read_text(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip() or None
    except OSError:
        return None


def read_number(path: Path) -> float | None:
    """The number that the attribute starts with, as in `16.0 GT/s PCIe` or `0x1f`."""
    word = (read_text(path) or "unknown").split()[0]
    try:
        return int(word, 16) if word.startswith("0x") else float(word)
    except ValueError:
        return None


def read_integer(path: Path) -> int | None:
    number = read_number(path)
    return None if number is None else int(number)


def children(directory: Path) -> list[Path]:
    """In natural order for names of one family: mlx5_2 comes before mlx5_10."""
    try:
        return sorted(directory.iterdir(), key=lambda path: (len(path.name), path.name))
    except OSError:
        return []
