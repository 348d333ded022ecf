"""What every decoder and reader gives, with all its bits, and the one rule that makes 8-bit pixels of it."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import NamedTuple

import cv2
import numpy as np

from flows.data.options import MAX_CHANNELS, PixelRange
from flows.data.pixels import Scale, declared_scale, find_scale, require_full_use
from flows.errors import FlowsError
from flows.ingest.names import printable
from flows.ingest.options import MAX_PIXELS


class BrokenImage(Exception):
    """Why one image cannot be read, worded to follow its name."""

    def __init__(self, problem: str, advice: str = "mend or remove it"):
        super().__init__(problem)
        self.advice = advice


class Decoded(NamedTuple):
    """Images with all the bits that their file has."""

    values: np.ndarray
    """[n, H, W, C]."""
    depth: int | None = 8
    """The bits per value that the file states. Floats, signed numbers and arrays state none."""
    has_alpha: bool = False
    """Whether the last channel is opacity."""
    is_final: bool = False
    """Whether these are 8-bit pixels already, from an array whose range was judged as a whole."""

    def upright(self, orientation: object) -> "Decoded":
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


@contextlib.contextmanager
def memory_errors(location: object) -> Iterator[None]:
    """Turn a lack of memory in the block, as under a scheduler's cap, into a message that names the file."""
    try:
        yield
    except (MemoryError, cv2.error) as error:
        if getattr(error, "code", cv2.Error.StsNoMem) != cv2.Error.StsNoMem:
            raise
        raise FlowsError(
            f"there is not enough memory to read {printable(str(location))}: allow more, or shrink it"
        ) from None


def import_extra(module: str, extra: str, needed_for: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FlowsError(f"reading {needed_for} needs the extra {extra}: pip install '.[{extra}]'") from error


class Quantizer:
    """Makes 8-bit pixels, and notes how much of their range the images use."""

    def __init__(self) -> None:
        self.peaks: dict[int, tuple[float, str]] = {}  # for each depth, the highest value and its file
        self.has_rounded = False

    def _note(self, depth: int, peak: tuple[float, str]) -> None:
        self.peaks[depth] = max(self.peaks.get(depth, peak), peak)

    def merge(self, other: "Quantizer") -> None:
        self.has_rounded |= other.has_rounded
        for depth, peak in other.peaks.items():
            self._note(depth, peak)

    def require_full_use(self) -> None:
        """A dark image is fine, but a dark set was probably saved with fewer bits than its files state."""
        for depth, (peak, location) in self.peaks.items():
            found = f"the {depth}-bit images have values up to {peak:g} only ({printable(location)})"
            require_full_use(peak, depth, found)

    def pixels(self, decoded: Decoded, declared: PixelRange | None, location: str) -> np.ndarray:
        """uint8 [n, H, W, C]: by the declared range or else the top bits of the stated depth, over white."""
        if decoded.is_final:
            return decoded.values
        values = decoded.values[..., :-1] if decoded.has_alpha else decoded.values
        if values.dtype == bool:
            values, declared = values * np.uint8(255), "8bit" if declared == "unit" else declared
        depth = decoded.depth or 8
        if declared:
            scale = declared_scale(values, declared) or find_scale(values, declared, location)
            self.has_rounded |= scale.rounds
            pixels = scale.convert(values, location)
        elif depth == 8 and values.dtype == np.uint8:
            pixels = values
        elif (fitting := Scale(f"{depth}bit").pixels(values)) is not None:
            pixels = fitting
        else:
            pixels = find_scale(values, None, location).convert(values, location)  # refuses, saying why
        if decoded.has_alpha:
            pixels = _over_white(pixels, decoded.values[..., -1:], decoded.depth)
        # One bright image settles the range of 8-bit files, so the others are not searched.
        if not declared and (depth > 8 or self.peaks.get(8, (0,))[0] < 32):
            self._note(depth, (float((values if depth > 8 else pixels).max()), location))
        return pixels


def _over_white(pixels: np.ndarray, alpha: np.ndarray, depth: int | None) -> np.ndarray:
    opacity = (alpha >> (depth - 8) if depth else np.rint(alpha.clip(0, 1) * 255)).astype(np.uint16)
    return (255 - ((255 - pixels) * opacity + 127) // 255).astype(np.uint8)
