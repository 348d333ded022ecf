"""The words that name a split, and finding a split's file in a data folder by them."""

import re
from pathlib import Path
from typing import NamedTuple

from flows.data.options import Size, Split, show_shape
from flows.errors import FlowsError, file_errors

SPLIT_OF = {  # in order of preference
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "validation", "val"], "valid"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}
# Test images serve for validation if there are no others.
STANDS_FOR = {"train": ("train",), "valid": ("valid", "test"), "test": ("test",)}
WORDS = "|".join(SPLIT_OF)

_SPLIT = rf"(?P<word>{WORDS})"
_NAMES = [  # in order of preference
    re.compile(rf"{_SPLIT}_(?P<height>\d+)x(?P<width>\d+)\.np[yz]"),
    re.compile(rf"imagenet(?P<height>\d+)-{_SPLIT}\.np[yz]"),  # VDVAE's
    re.compile(rf"{_SPLIT}\.np[yz]"),
]


class DataFile(NamedTuple):
    path: Path
    split: Split
    size: Size | None


def _list(folder: Path) -> list[DataFile]:
    with file_errors("read", folder):
        paths = list(folder.iterdir())
    ranked = []
    for path in paths:
        for rank, pattern in enumerate(_NAMES):
            if match := pattern.fullmatch(path.name.lower()):
                height, width = map(match.groupdict().get, ("height", "width"))
                size = (int(height), int(width or height)) if height else None
                file = DataFile(path, "train" if SPLIT_OF[match["word"]] == "train" else "valid", size)
                ranked.append(((list(SPLIT_OF).index(match["word"]), rank, path.name), file))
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


def split_of_key(key: str) -> str | None:
    """The split that an array's name speaks of: Keras's `x_test`, `Xtrain`, or OpenAI's `trX`."""
    key = re.sub("value|interval|latest|strain", "", key.lower())
    abbreviated = {"tr": "train", "va": "valid", "te": "test"}.get(key[:2]) if key[2:] in ("x", "y") else None
    return abbreviated or next((split for word, split in SPLIT_OF.items() if word in key), None)
