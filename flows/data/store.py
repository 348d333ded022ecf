"""The images that training and evaluation read: a memory-mapped array, seen as uint8 [N, H, W, C]."""

import copy
import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from flows.data import splits
from flows.data.arrays import holds_split, open_array, take_scattered
from flows.data.options import ArrayOptions, PixelOptions, Shape, Split, show_shape
from flows.data.pixels import channels_last, find_scale
from flows.data.provenance import (
    Identity,
    declared_identity,
    fingerprint,
    provenance_warnings,
    read_record,
    same_data,
    sample_rows,
    sketch,
)
from flows.errors import FlowsError
from flows.files import PathLike

__all__ = [
    "ArrayOptions",
    "ImageSet",
    "declared_identity",
    "has_split",
    "open_images",
    "provenance_warnings",
    "same_data",
]

log = logging.getLogger("flows")

_DEFAULTS = ArrayOptions()


class ImageSet:
    """Rows of an array, converted to 8-bit pixels as they are read. Opening reads at most 1,024 of them."""

    def __init__(
        self,
        array: np.ndarray,
        options: PixelOptions = _DEFAULTS,
        path: Path | None = None,
        name: str = "the array",
    ):
        self.path = path
        self._name = path or name
        if array.dtype.kind not in "biuf":
            raise FlowsError(f"{self._name} holds dtype {array.dtype}, not pixels: use uint8 [N, H, W, C]")
        self._array = channels_last(array, options.layout, self._name)
        sample, pixel_range = self._sample(), options.pixel_range
        self._record = read_record(path, fingerprint(len(self), sample)) if path else None
        if self._record and pixel_range is None:
            pixel_range = "8bit"  # however dark it is
        self._scale = find_scale(sample, pixel_range, self._name)
        self._whole: ImageSet | None = None  # the set that this one is a part of,
        self._start = 0  # and where in it this one starts

    @classmethod
    def from_array(cls, array: np.ndarray, options: PixelOptions = _DEFAULTS) -> "ImageSet":
        return cls(np.asarray(array), options)

    def __len__(self) -> int:
        return len(self._array)

    @property
    def shape(self) -> Shape:
        _, height, width, channels = self._array.shape
        return height, width, channels

    def read(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """A copy of these rows, uint8 [n, H, W, C]."""
        return self._scale.convert(self._array[np.asarray(indices, np.int64)], self._name)

    def subset(self, start: int, stop: int) -> "ImageSet":
        """Rows `start` to `stop`, renumbered from 0. Like a slice, it ends where the set does."""
        start, stop, _ = slice(start, stop).indices(len(self))
        if (start, stop) == (0, len(self)):
            return self
        part = copy.copy(self)
        vars(part).pop("_identity", None)
        part._array, part._start = self._array[start:stop], self._start + start
        part._whole = self if self._whole is None else self._whole
        return part

    def identity(self) -> Identity:
        """What checkpoints and results keep of this set, as JSON values."""
        return copy.deepcopy(self._identity)

    def _sample(self) -> np.ndarray:
        return take_scattered(self._array, sample_rows(len(self), self.shape))

    @functools.cached_property
    def _identity(self) -> Identity:
        sample = self._scale.convert(self._sample(), self._name)
        mark = fingerprint(len(self), sample)
        own = {
            "count": len(self),
            "shape": list(self.shape),
            "fingerprint": mark,
            "sketch": sketch(sample),
            "record": self._record,
        }
        if self._whole is None:
            return own
        rows = [self._start, self._start + len(self)]
        return own | {"part_of": self._whole.identity()["fingerprint"], "rows": rows}


def open_images(
    path: PathLike, split: Split, options: ArrayOptions = _DEFAULTS, shape: Shape | None = None
) -> ImageSet:
    """Open one file, or the file of `split` in a folder. `shape` is the model's, if there is one yet."""
    path, size = Path(path), options.wanted_size
    reason = f"--dataset {options.dataset}" if options.dataset else f"--size {options.size}"
    if path.is_dir():
        wanted = size or (shape and (shape[0], shape[1]))
        file = splits.find_file(path, split, wanted)
        if file is None:
            raise splits.missing(path, split, wanted)
        path = file.path
        if size is None:
            size, reason = file.size, "its name"
    elif not path.exists():
        raise FlowsError(f"{path} does not exist: give a folder of .npy files, or one such file")
    images = ImageSet(open_array(path, split, options.array_key), options, path)
    found = f"{path} holds {show_shape(images.shape)} images"
    if shape and images.shape != tuple(shape):
        raise FlowsError(
            f"{found}, but the model takes {show_shape(shape)}: convert them with `flows prepare` "
            "(--size, --channels)"
        )
    if size and images.shape[:2] != size:
        raise FlowsError(f"{found}, but {reason} says {show_shape(size)}: change that, or use another file")
    if (images.identity()["record"] or {}).get("pixel_range") == "5bit" and not options.implied_bits:
        log.warning(
            "%s was prepared from 5-bit levels: only a 5-bit model's score on it means anything", path
        )
    return images


def has_split(path: PathLike, split: Split, options: ArrayOptions = _DEFAULTS) -> bool:
    """Whether `path` has this split. A lone array is training data, and never its own validation data."""
    path = Path(path)
    if path.is_dir():
        return splits.find_file(path, split, options.wanted_size) is not None
    if split == "train":
        return path.exists()
    return options.array_key is None and holds_split(path, split)
