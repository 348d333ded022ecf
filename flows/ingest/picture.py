"""What every decoder and reader gives, with all its bits, and the one rule that makes 8-bit pixels of it."""

import importlib
from types import ModuleType
from typing import NamedTuple

import numpy as np

from flows.data.options import MAX_CHANNELS, MAX_PIXELS, PixelRange
from flows.data.pixels import Scale, declared_scale, find_scale
from flows.errors import FlowsError


class BrokenImage(Exception):
    """Why one image cannot be read, worded to follow its name."""

    def __init__(self, problem: str, advice: str = "mend or remove it"):
        super().__init__(problem)
        self.advice = advice


class Picture(NamedTuple):
    values: np.ndarray
    """[n, H, W, C]."""
    depth: int | None = 8
    """The bits per value that the file states. Floats, signed numbers and arrays state none."""
    has_alpha: bool = False
    """Whether the last channel is opacity."""
    is_settled: bool = False
    """Whether these are 8-bit pixels already, from an array whose range was judged as a whole."""

    def upright(self, orientation: object) -> "Picture":
        """As the EXIF or TIFF `orientation`, 1 to 8, says to show it."""
        if not isinstance(orientation, int) or not 2 <= orientation <= 8:
            return self
        values = self.values.swapaxes(1, 2) if orientation > 4 else self.values
        return self._replace(values=np.flip(values, [(), (2,), (1, 2), (1,)][(orientation - 1) % 4]))


def check_size(height: int, width: int, channels: int = 1) -> None:
    """To be called before anything is decoded. Four channels count as one."""
    advice = "shrink or remove it"
    if channels > MAX_CHANNELS:
        raise BrokenImage(f"has {channels:,} channels, more than the limit of {MAX_CHANNELS}", advice)
    if height * width * max(4, channels) > 4 * MAX_PIXELS:
        size = f"{height}x{width}" + f"x{channels}" * (channels > 4)
        raise BrokenImage(f"is {size}, more than the limit of {MAX_PIXELS:,} pixels", advice)


def import_extra(module: str, extra: str, needed_for: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FlowsError(f"reading {needed_for} needs the extra {extra}: pip install '.[{extra}]'") from error


class Ranges(dict[int, tuple[float, str]]):
    """For each depth, the highest value seen, and where. A dark image is fine, but a dark set is suspect."""

    rounded = False

    def note(self, depth: int, peak: float, label: str) -> None:
        self[depth] = max(self.get(depth, (peak, label)), (peak, label))

    def __add__(self, other: "Ranges") -> "Ranges":
        both = Ranges(self)
        for depth, (peak, label) in other.items():
            both.note(depth, peak, label)
        return both

    def pixels(self, picture: Picture, declared: PixelRange | None, label: str) -> np.ndarray:
        """uint8 [n, H, W, C]: by the declared range or else the top bits of the stated depth, over white."""
        if picture.is_settled:
            return picture.values
        values = picture.values[..., :-1] if picture.has_alpha else picture.values
        if values.dtype == bool:
            values, declared = values * np.uint8(255), "8bit" if declared == "unit" else declared
        depth = picture.depth or 8
        if declared:
            scale = declared_scale(values, declared) or find_scale(values, declared, label)  # which says why
            self.rounded |= scale.rounds
            pixels = scale.convert(values, label)
        elif depth == 8 and values.dtype == np.uint8:
            pixels = values
        elif (fitting := Scale(f"{depth}bit").pixels(values)) is not None:
            pixels = fitting
        else:
            pixels = find_scale(values, None, label).convert(values, label)  # which says why it does not fit
        if picture.has_alpha:
            pixels = _over_white(pixels, picture.values[..., -1:], picture.depth)
        if not declared and (depth > 8 or self.get(8, (0,))[0] < 32):  # most sets pay for one image a batch
            self.note(depth, float((values if depth > 8 else pixels).max()), label)
        return pixels


def _over_white(pixels: np.ndarray, alpha: np.ndarray, depth: int | None) -> np.ndarray:
    opacity = (alpha >> (depth - 8) if depth else np.rint(alpha.clip(0, 1) * 255)).astype(np.uint16)
    return (255 - ((255 - pixels) * opacity + 127) // 255).astype(np.uint8)
