"""Finding a split's file in a data folder, by its name."""

import re
from pathlib import Path
from typing import NamedTuple

from flows.data.options import Size, Split, show_shape
from flows.errors import FlowsError

_SPLIT = r"(?P<word>train|valid|validation|val|test)"
_NAMES = [  # in order of preference, as are the words
    re.compile(rf"{_SPLIT}_(?P<height>\d+)x(?P<width>\d+)\.np[yz]"),
    re.compile(rf"imagenet(?P<height>\d+)-{_SPLIT}\.np[yz]"),  # VDVAE's
    re.compile(rf"{_SPLIT}\.np[yz]"),
]
_WORDS = ["train", "valid", "validation", "val", "test"]


class DataFile(NamedTuple):
    path: Path
    split: Split
    size: Size | None


def _list(folder: Path) -> list[DataFile]:
    try:
        paths = list(folder.iterdir())
    except OSError as error:
        raise FlowsError(f"cannot read {folder}: {error.strerror}") from error
    ranked = []
    for path in paths:
        for rank, pattern in enumerate(_NAMES):
            if match := pattern.fullmatch(path.name.lower()):
                word, height, width = map(match.groupdict().get, ("word", "height", "width"))
                size = (int(height), int(width or height)) if height else None
                file = DataFile(path, "train" if word == "train" else "valid", size)
                ranked.append(((_WORDS.index(match["word"]), rank, path.name), file))
    return [file for _, file in sorted(ranked)]


def find_file(folder: Path, split: Split, size: Size | None) -> DataFile | None:
    """The file of this split. Without `size`, the folder must hold one size only, so that splits agree."""
    files = _list(folder)
    sizes = sorted({file.size for file in files if file.size})
    if size is None and len(sizes) > 1:
        raise FlowsError(
            f"{folder} holds several sizes ({', '.join(map(show_shape, sizes))}): "
            f"pick one with --size {show_shape(sizes[0])} (or --dataset)"
        )
    matches = (file for file in files if file.split == split and (size is None or file.size in (size, None)))
    return next(matches, None)


def missing(folder: Path, split: Split, size: Size | None) -> FlowsError:
    others = sorted(path.name for path in folder.glob("*.np[yz]"))
    seen = f" (it has {', '.join(others[:6])})" if others else ""
    name = f"{split}_{show_shape(size) if size else 'HxW'}.npy"
    return FlowsError(f"{folder} has no {name}{seen}: make it with `flows prepare`, or give a file's path")
