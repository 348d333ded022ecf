"""The flags for reading ambiguous arrays, those of `flows prepare`, and the limits on what is read."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from flows.data.provenance import parse_version
from flows.errors import FlowsError
from flows.settings import Checked

MAX_SIDE = 4096  # of the images written
MAX_CHANNELS = 256
MAX_CLASSES = 100_000
MAX_PIXELS = 128_000_000  # of one image read
MAX_IMAGE_BYTES = 512 << 20  # of one encoded image or record
MAX_NESTING = 6  # archives and compressed files within each other
MAX_EXPANSION = 100  # unpacked bytes per byte on disk,
FREE_EXPANSION = 1 << 30  # once there are this many


class Budget:
    """How many more bytes one file on disk may unpack to, over all that is nested in it."""

    def __init__(self, path: Path, size: int):
        self.path = path
        self._left = max(FREE_EXPANSION, MAX_EXPANSION * size)

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise FlowsError(
                f"{self.path} unpacks to more than the limit ({FREE_EXPANSION >> 30} GiB, or {MAX_EXPANSION} "
                "times its size if that is more): if it really holds images, unpack it first"
            )


Shape = tuple[int, int, int]
Size = tuple[int, int]
Split = Literal["train", "valid"]
Layout = Literal["nhwc", "nchw"]
PixelRange = Literal[
    "8bit", "5bit", "unit", "signed", "9bit", "10bit", "11bit", "12bit", "13bit", "14bit", "15bit", "16bit"
]

_DATASET_SIDES = {"imagenet32": 32, "imagenet64": 64, "imagenet64_5bit": 64}


@dataclass(frozen=True)
class PixelOptions(Checked):
    """How to read an ambiguous array."""

    pixel_range: PixelRange | None = None
    """What the values mean: 8bit is 0 to 255, 12bit is 0 to 4095, unit is 0 to 1, signed is -1 to 1."""
    layout: Layout | None = None
    """Channels last (nhwc) or first (nchw), where the shape does not tell."""
    array_key: str | None = None
    """Which array holds the images, in a file that has several."""


@dataclass(frozen=True)
class ArrayOptions(PixelOptions):
    """Which arrays to read, and how. Only ambiguous data needs these."""

    dataset: Literal["imagenet32", "imagenet64", "imagenet64_5bit"] | None = None
    """Pick the 32x32 or 64x64 files of the folder; imagenet64_5bit also means 5 bits."""
    size: str | None = None
    """Pick the files of this size, S or HxW, from a folder that holds several."""

    def __post_init__(self) -> None:
        super().__post_init__()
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
class PrepareOptions(Checked):
    """What to take from the sources, and what to make of it."""

    size: str | None = None
    """S or HxW. Images of this size keep their pixels; others are centre-cropped and area-resized."""
    crop: str | None = None
    """S or HxW. Cut this much from the centre of each image first, as CelebA set-ups do with 140 or 148."""
    split: Literal["train", "valid", "test", "all"] | None = None
    """Which split of the data set to take. It is refused if nothing in the source marks one."""
    labels: bool = False
    """Keep the class labels, in NAME.labels.npy: those of the data set, or else one class for each folder."""
    set_aside: Annotated[float | None, tyro.conf.arg(aliases=["--holdout"])] = None
    """Move this many random images (below 1, this fraction) to a validation file."""
    valid_out: Path | None = None
    """That validation file. By default it is named as --out, with "valid" for "train"."""
    seed: int = 0
    """Decides which images are set aside."""
    channels: Literal[1, 3] | None = None
    """Grey or RGB. By default 1 if every image is grey, and otherwise as many as the images have."""
    pixel_range: PixelRange | None = None
    """What the values mean: 8bit is 0 to 255, 12bit is 0 to 4095, unit is 0 to 1, signed is -1 to 1."""
    layout: Literal["nhwc", "nchw", "nhw", "hwcn"] | None = None
    """The axes of an array, where its shape does not tell. nhw is grey images, and hwcn is MATLAB's order."""
    array_key: str | None = None
    """Which array holds the images, in a file that has several."""
    skip_broken: bool = False
    """Leave out images that cannot be read, instead of stopping."""
    data_version: str | None = None
    """Declare which downsampled ImageNet this is: van-den-oord, chrabaszcz or unknown."""
    overwrite: bool = False
    """Replace output files even if they were not made from these sources."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag, size in [("--size", self.size), ("--crop", self.crop)]:
            if size is not None:
                parse_size(size, flag)
        if self.data_version is not None:
            parse_version(self.data_version)
        if (share := self.set_aside) is not None and not (0 < share < 1 or (share >= 1 and share % 1 == 0)):
            raise FlowsError(
                f"--set-aside or --holdout {share:g}: give a count of images, or a fraction below 1"
            )
        if self.valid_out is not None and share is None:
            raise FlowsError("--valid-out needs --holdout or --set-aside, to say how many images go there")


def parse_size(text: str | int, flag: str = "--size") -> Size:
    """(height, width) from "S" or "HxW"."""
    match = re.fullmatch(r"([0-9]{1,9})(?:[x×]([0-9]{1,9}))?", str(text).strip().lower())
    size = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not 1 <= min(size) <= max(size) <= MAX_SIDE:
        raise FlowsError(f"{flag} {text}: give S or HxW, such as 32 or 48x64, with sides of 1 to {MAX_SIDE}")
    return size


def show_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))
