"""The flags for reading ambiguous arrays, and those of `flows prepare`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from flows.data.limits import MAX_SIDE
from flows.data.provenance import parse_version
from flows.errors import FlowsError, unknown

Shape = tuple[int, int, int]
Size = tuple[int, int]
Split = Literal["train", "valid"]
Layout = Literal["nhwc", "nchw"]
PixelRange = Literal["8bit", "5bit", "unit", "signed"]

_DATASET_SIDES = {"imagenet32": 32, "imagenet64": 64, "imagenet64_5bit": 64}


@dataclass(frozen=True)
class PixelOptions:
    """How to read an ambiguous array."""

    pixel_range: PixelRange | None = None
    """What the values mean: 8bit is 0 to 255, 5bit is 0 to 31, unit is 0 to 1, signed is -1 to 1."""
    layout: Layout | None = None
    """Channels last (nhwc) or first (nchw), where the shape does not tell."""
    array_key: str | None = None
    """Which array holds the images, in a file that has several."""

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


@dataclass(frozen=True)
class PrepareOptions(PixelOptions):
    """What to take from the sources, and what to make of it."""

    size: str | None = None
    """S or HxW. Images of this size keep their pixels; others are centre-cropped and area-resized."""
    split: Literal["train", "valid", "all"] | None = None
    """Which split to take, from a source that holds both."""
    channels: Literal[1, 3] | None = None
    """Grey or RGB. By default 1 if every image is grey, and 3 otherwise."""
    skip_broken: bool = False
    """Leave out images that cannot be read, instead of stopping."""
    holdout: float | None = None
    """Move this many random images (below 1, this fraction) to a validation file."""
    valid_out: Path | None = None
    """That validation file. By default it is named as --out, with "valid" for "train"."""
    seed: int = 0
    """Decides which images are held out."""
    data_version: str | None = None
    """Declare which downsampled ImageNet this is: van-den-oord, chrabaszcz or unknown."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("--split", self.split, ("train", "valid", "all"))
        require_choice("--channels", self.channels, (1, 3))
        if self.size is not None:
            parse_size(self.size)
        if self.data_version is not None:
            parse_version(self.data_version)
        if self.holdout is not None and not (
            0 < self.holdout < 1 or (self.holdout >= 1 and self.holdout % 1 == 0)
        ):
            raise FlowsError(f"--holdout {self.holdout:g}: give a count of images, or a fraction below 1")
        if self.valid_out is not None and self.holdout is None:
            raise FlowsError("--valid-out needs --holdout, to say how many images go there")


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
