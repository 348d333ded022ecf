"""The flags that say how to read an array whose meaning its shape and values leave open."""

import re
from dataclasses import dataclass
from typing import Literal

from flows.errors import FlowsError, unknown

Shape = tuple[int, int, int]
Size = tuple[int, int]
Split = Literal["train", "valid"]
Layout = Literal["nhwc", "nchw"]
PixelRange = Literal["8bit", "5bit", "unit", "signed"]

MAX_SIDE = 4096
_DATASET_SIDES = {"imagenet32": 32, "imagenet64": 64, "imagenet64_5bit": 64}


@dataclass(frozen=True)
class PixelOptions:
    """How to read an ambiguous array."""

    pixel_range: PixelRange | None = None
    """What the values mean: 8bit is 0 to 255, 5bit is 0 to 31, unit is 0 to 1, signed is -1 to 1."""
    layout: Layout | None = None
    """Channels last (nhwc) or first (nchw), where the shape does not tell."""
    array_key: str | None = None
    """Which array of an .npz file holds the images."""

    def __post_init__(self) -> None:
        require_choice("--pixel-range", self.pixel_range, ("8bit", "5bit", "unit", "signed"))
        require_choice("--layout", self.layout, ("nhwc", "nchw"))


@dataclass(frozen=True)
class ArrayOptions(PixelOptions):
    """Which arrays to read, and how. Only ambiguous data needs these."""

    dataset: Literal["imagenet32", "imagenet64", "imagenet64_5bit"] | None = None
    """Pick the 32x32 or 64x64 files of the folder; imagenet64_5bit also means 5 bits."""
    size: str | None = None
    """Pick the files of this size, S or HxW, from a folder that holds several."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("--dataset", self.dataset, tuple(_DATASET_SIDES))
        if self.dataset and self.size is not None and parse_size(self.size) != self.wanted_size:
            raise FlowsError(f"--dataset {self.dataset} and --size {self.size} disagree: drop one of them")

    @property
    def wanted_size(self) -> Size | None:
        if self.dataset:
            return _DATASET_SIDES[self.dataset], _DATASET_SIDES[self.dataset]
        return None if self.size is None else parse_size(self.size)

    @property
    def implied_bits(self) -> int | None:
        """The bits per value that a model of this data must have, if these flags fix them."""
        return 5 if self.dataset == "imagenet64_5bit" or self.pixel_range == "5bit" else None


def require_choice(flag: str, value: object, choices: tuple[object, ...]) -> None:
    if value is not None and value not in choices:
        raise unknown(flag, str(value), map(str, choices))


def parse_size(text: str | int) -> Size:
    """(height, width) from "S" or "HxW"."""
    match = re.fullmatch(r"([0-9]{1,9})(?:[x×]([0-9]{1,9}))?", str(text).strip().lower())
    size = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= min(size) <= max(size) <= MAX_SIDE:
        raise FlowsError(f"--size {text}: give S or HxW, such as 32 or 48x64, with sides of 1 to {MAX_SIDE}")
    return size


def show_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
