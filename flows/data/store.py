"""The images that training and evaluation read: an array on disk or in memory, seen as uint8 [N, H, W, C]."""

import contextlib
import copy
import functools
import logging
import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flows.data import splits
from flows.data.arrays import DataChanged, FileRows, holds_split, open_array, take_scattered
from flows.data.labels import checked_labels, read_labels
from flows.data.options import MAX_CHANNELS, ArrayOptions, PixelOptions, Shape, Split, show_shape
from flows.data.pixels import channels_last, find_scale
from flows.data.provenance import (
    Identity,
    checksum,
    declared_identity,
    digest,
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
    "DataChanged",
    "ImageSet",
    "declared_identity",
    "has_split",
    "open_images",
    "provenance_warnings",
    "same_data",
]

log = logging.getLogger("flows")

QUICK_BYTES = 1 << 30  # nobody is kept waiting while a larger set is read through
_BLOCK_BYTES = 1 << 20
_DEFAULTS = ArrayOptions()


class ImageSet:
    """Rows of an array, converted to 8-bit pixels as they are read. Opening reads at most 1,024 of them.

    The checksum of every image read is kept, so an image that reads differently later raises `DataChanged`.
    """

    def __init__(
        self,
        array: np.ndarray | FileRows,
        options: PixelOptions = _DEFAULTS,
        path: Path | None = None,
        name: str = "the array",
        key: str | None = None,
    ):
        self.path, self._name, self._array, self._key = path, path or name, array, key
        if array.dtype.kind not in "biuf":
            raise FlowsError(f"{self._name} holds dtype {array.dtype}, not pixels: use uint8 [N, H, W, C]")
        if 0 in array.shape:
            raise FlowsError(f"{self._name} has shape {array.shape}, so it holds no images")
        record = read_record(path) if path else None
        self._found_record = record or {}
        is_prepared = self._found_record.get("shape") == list(array.shape[1:])
        self._layout = options.layout or ("nhwc" if is_prepared else None)
        outline = channels_last(np.broadcast_to(0, array.shape), self._layout, self._name)
        count, height, width, channels = outline.shape
        if channels > MAX_CHANNELS:
            raise FlowsError(
                f"{self._name} has {channels} channels, past the limit of {MAX_CHANNELS}: check --layout"
            )
        self.shape: Shape = (height, width, channels)
        self._whole: ImageSet | None = None
        self._start, self._checksums = 0, np.zeros(count, np.uint64)  # 0 for an image not yet read
        self._labels: np.ndarray | None = None
        self._reader: threading.Thread | None = None

        sample = self._values(sample_rows(count, self.shape))
        self.record = record if record and record["fingerprint"] == fingerprint(count, sample) else None
        if record is not None and not self.record:
            log.warning(
                "ignoring %s.json, which does not describe it; `flows prepare` writes a new one", path
            )
        self._pixel_range = options.pixel_range or ("8bit" if self.record else None)  # however dark it is
        self._scale = find_scale(sample, self._pixel_range, self._name)

    @classmethod
    def from_array(cls, array: Any, options: PixelOptions = _DEFAULTS, labels: Any = None) -> "ImageSet":
        images = cls(np.asarray(array), options)
        if labels is not None:
            images._labels = checked_labels(labels, len(images), "the array of labels")
        return images

    def __len__(self) -> int:
        return len(self._checksums)

    @property
    def whole(self) -> "ImageSet":
        """The set that this one is a part of, or itself."""
        return self if self._whole is None else self._whole

    def read(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """A copy of these rows, uint8 [n, H, W, C]."""
        rows = np.asarray(indices, np.int64)
        before = self._checksums[rows]
        images = self._scale.convert(self._values(rows % len(self)), self._name)
        now = np.fromiter(map(checksum, images), np.uint64, len(images))
        if ((before != now) & (before != 0)).any():
            raise DataChanged(f"{self._name} was changed while it was in use: restore it, and run again")
        self._checksums[rows] = now
        return images

    def _values(self, rows: np.ndarray) -> np.ndarray:
        array, rows = self._array, self._start + rows
        stored = array[rows] if isinstance(array, FileRows) else take_scattered(array, rows)
        return channels_last(stored, self._layout, self._name)

    def subset(self, start: int, stop: int) -> "ImageSet":
        """Rows `start` to `stop`, renumbered from 0. Like a slice, it ends where the set does."""
        start, stop, _ = slice(start, stop).indices(len(self))
        if (start, stop) == (0, len(self)):
            return self
        part = copy.copy(self)
        vars(part).pop("_identity", None)
        part._checksums, part._start, part._reader = self._checksums[start:stop], self._start + start, None
        part._whole = self.whole
        return part

    def labels(self) -> np.ndarray:
        """The class of each image, int64 [N]."""
        whole = self.whole
        if whole._labels is None:
            if self.path is None:
                raise FlowsError("the array of images has no labels: give them with it")
            whole._labels = read_labels(
                self.path, self._key, len(whole), self._found_record, bool(self.record)
            )
        return whole._labels[self._start : self._start + len(self)].copy()

    @property
    def class_names(self) -> list[str] | None:
        return (self.record or {}).get("class_names")

    @property
    def classes(self) -> int:
        """How many classes the whole set has, by its names or else by its highest label."""
        return max(len(self.class_names or ()), int(self.whole.labels().max()) + 1)

    def checksums(self, wait: float = math.inf) -> np.ndarray:
        """The `checksum` of each image. Of a large set, only the first ones, as many as a thread in the
        background has read after `wait` more seconds."""
        if wait == math.inf or len(self) * math.prod(self.shape) <= QUICK_BYTES:
            self._read_the_rest()
            return self._checksums.copy()
        if self._reader is None:
            self._reader = threading.Thread(target=self._read_quietly, name="flows-checksums", daemon=True)
            self._reader.start()
        self._reader.join(wait)
        known = self._checksums.copy()
        return known if known.all() else known[: (known == 0).argmax()]

    def _read_the_rest(self) -> None:
        step = max(1, _BLOCK_BYTES // math.prod(self.shape))
        for start in range(0, len(self), step):
            if not self._checksums[start : start + step].all():
                self.read(np.arange(start, min(start + step, len(self))))

    def _read_quietly(self) -> None:
        with contextlib.suppress(FlowsError):  # whoever needs those rows will meet the same error
            self._read_the_rest()

    def identity(self) -> Identity:
        """What results keep of this set, as JSON values. It rests on a sample, and names no path."""
        return copy.deepcopy(self._identity)

    def full_identity(self) -> Identity:
        """What checkpoints keep, for `verify` and for counting leaks. Ask again for each one: that of a large
        set covers the rows that have been read so far. It covers the labels if they are in use."""
        checksums, has_labels = self.checksums(wait=0), self.whole._labels is not None
        content = {"rows": len(checksums), "digest": digest(checksums)}
        reading = {"pixel_range": self._pixel_range, "layout": self._layout, "array_key": self._key}
        return self.identity() | {
            "content": content | ({"labels": digest(self.labels())} if has_labels else {}),
            "file": self.path and {"path": os.path.abspath(self.path), **reading},
        }

    def verify(self, stored: Identity) -> None:
        """Raise `DataChanged` unless these are the images of `stored`. It reads all that `stored` covers."""
        content, changed = stored.get("content") or {}, None
        covered = self.subset(0, content.get("rows", 0))
        if len(covered) * math.prod(self.shape) > QUICK_BYTES:
            log.info("checking that %s is unchanged", self._name)
        if content and len(covered) < len(self):
            log.info("past row %s, only a sample of %s can be checked", f"{len(covered):,}", self._name)
        if not same_data(stored, self._identity) or (
            content and digest(covered.checksums()) != content["digest"]
        ):
            changed = "images"
        elif "labels" in content and digest(self.labels()) != content["labels"]:
            changed = "labels"
        if changed:
            raise DataChanged(
                f"the {changed} of {self._name} have changed since this run read them: restore them, or "
                "start a new run"
            )

    @functools.cached_property
    def _identity(self) -> Identity:
        sample = self.read(sample_rows(len(self), self.shape))
        own = {
            "count": len(self),
            "shape": list(self.shape),
            "fingerprint": fingerprint(len(self), sample),
            "sketch": sketch(sample),
            "record": self.record,
        }
        if self.whole is self:
            return own
        rows = [self._start, self._start + len(self)]
        return own | {"part_of": self.whole.identity()["fingerprint"], "rows": rows}


def open_images(
    path: PathLike,
    split: Split,
    options: ArrayOptions = _DEFAULTS,
    shape: Shape | None = None,
    any_size: bool = False,
) -> ImageSet:
    """Open one file, or the file of `split` in a folder. `shape` is the model's, if there is one yet.

    With `any_size` that shape only chooses among a folder's files.
    """
    path, size = Path(path), options.wanted_size
    reason = f"--dataset {options.dataset}" if options.dataset else f"--size {options.size}"
    if path.is_dir():
        wanted = size or (shape and (shape[0], shape[1]))
        file = splits.find_file(path, split, wanted)
        if file is None and any_size and not size:
            file = splits.find_file(path, split, None)
        if file is None:
            raise splits.missing(path, split, wanted)
        path = file.path
        if size is None:
            size, reason = file.size, "its name"
    elif not path.exists():
        raise FlowsError(f"{path} does not exist: give a folder of .npy files, or one such file")
    array, key = open_array(path, split, options.array_key)
    images = ImageSet(array, options, path, key=key)
    found = f"{path} holds {show_shape(images.shape)} images"
    if shape and not any_size and images.shape != tuple(shape):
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
