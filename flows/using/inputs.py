"""Opening the images and conditions that a trained model is run on. None of this loads TensorFlow."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flows.data.arrays import map_array, open_array, read_header
from flows.data.options import ArrayOptions, Split
from flows.data.readers import ConditionReader
from flows.data.store import ImageSet, choose_rows, open_images
from flows.errors import FlowsError, file_errors
from flows.files import PathLike
from flows.ingest.image_files import find_images, is_image_files, read_image
from flows.models.spec import ModelSpec
from flows.settings import convert

Data = PathLike | ImageSet | np.ndarray

CHUNK = 256  # images in memory at a time


class Conditions(NamedTuple):
    """What --label or --condition gives the model for each row of a command's data or output."""

    read: Callable[[np.ndarray], Any] = lambda rows: None
    """From row numbers to the model's `condition` argument."""
    length: int | None = None
    """The rows of the file. None if one label, or none, serves for all."""
    path: Path | None = None

    def require_rows(self, count: int, what: str) -> None:
        """Refuse a file that has neither one row for all, nor `count` rows."""
        if self.length not in (None, 1, count):
            raise FlowsError(
                f"--condition {self.path} has {self.length:,} rows for {count:,} {what}: give one row for "
                "each, or a single row for all"
            )


def open_conditions(spec: ModelSpec, label: int | None, path: Path | None) -> Conditions:
    """The conditions for the model of `spec`. Row numbers past the end of the file start from 0 again."""
    wanted = spec.condition_shape
    if not wanted:
        if path:
            raise FlowsError(f"--condition {path}: this model was trained without --condition")
        return Conditions(lambda rows: label)
    if label is not None:
        raise FlowsError("--label: this model was trained with --condition, so give that")
    if not path:
        raise FlowsError(f"this model needs --condition FILE, with rows of shape {list(wanted)}")
    array, _ = open_array(path, None, None)
    file = ConditionReader(array, str(path), "nhwc" if array.shape[1:] == wanted else None)
    if file.shape != wanted:
        raise FlowsError(
            f"--condition {path} has rows of shape {list(file.shape)}, but the model takes {list(wanted)}"
        )
    return Conditions(lambda rows: file.read(np.asarray(rows) % file.count), file.count, path)


def open_for(spec: ModelSpec, data: Data, split: Split, arrays: ArrayOptions) -> ImageSet:
    """`data` as the model of `spec` reads it. A folder with several sizes gives the model's own."""
    convert("--split", split, Split)
    if arrays.implied_bits not in (None, spec.bits):
        raise FlowsError(
            f"--dataset or --pixel-range asks for {arrays.implied_bits} bits, but the model has {spec.bits}: "
            f"use a {arrays.implied_bits}-bit model, or 8-bit data without that flag"
        )
    return open_images(data, split, arrays, spec.shape, any_size=True, continuous=spec.continuous)


class NamedImages:
    """A sample of `limit` images, from prepared data or from image files of any sizes."""

    def __init__(self, spec: ModelSpec, data: Path, split: Split, arrays: ArrayOptions, limit: int | None):
        self._channels, self._pixel_range = spec.shape[2], arrays.pixel_range
        self.files = find_images(data) if is_image_files(data) else {}
        self._names = list(self.files)
        self._set = None if self.files else open_for(spec, data, split, arrays)
        self.paths = list(self.files.values()) if self._set is None else [self._set.path]
        self.total = len(self.files) if self._set is None else len(self._set)
        self.rows = choose_rows(np.arange(self.total), limit)

    def name(self, position: int) -> str:
        return self._names[self.rows[position]] if self.files else f"row {self.rows[position]}"

    def read(self, positions: range) -> np.ndarray:
        """[n, H, W, C]. The images at these positions must have one shape."""
        if self._set is not None:
            return self._set.read(self.rows[positions])
        paths = [self.files[self.name(position)] for position in positions]
        return np.stack([read_image(path, self._channels, self._pixel_range) for path in paths])

    def shapes(self) -> list[tuple[int, ...]]:
        """Files are decoded for this, so a broken one is refused before any is scored."""
        if self._set is not None:
            return [self._set.shape] * len(self.rows)
        paths = [self.files[self._names[row]] for row in self.rows]
        return [(*read_image(path, None, self._pixel_range).shape[:2], self._channels) for path in paths]


def open_latents(path: Path) -> np.ndarray:
    """The floats [N, latents] in a .npy file, memory-mapped."""
    with file_errors("read", path, "`flows encode` writes latents"), path.open("rb") as file:
        header = read_header(file, path)
        if header.dtype.kind != "f" or len(header.shape) != 2 or 0 in header.shape:
            raise FlowsError(
                f"{path} holds {header.dtype} {list(header.shape)}, but latents are "
                "floats with one row per image, as `flows encode` writes them"
            )
        return map_array(file, header, path)


def chunks(count: int, size: int = CHUNK) -> Iterator[range]:
    return (range(start, min(start + size, count)) for start in range(0, count, size))
