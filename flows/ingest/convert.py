"""Decoding and resizing pieces in batches, on several cores.

Threads are enough, since decoders release the interpreter's lock; and unlike processes they add no memory
of their own and cannot be left behind.
"""

import collections
import io
import itertools
import sys
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import cv2
import numpy as np

from flows.data.options import MAX_SIDE, Size, parse_size, show_shape
from flows.errors import FlowsError
from flows.ingest.decode import decode, is_tiff
from flows.ingest.entry import BLOCK_BYTES, Piece, Place, Request, rows_per_block
from flows.ingest.names import printable
from flows.ingest.picture import BrokenImage, Picture, Ranges
from flows.ingest.tiff import read_tiff
from flows.machine import cores

RESIZING = "centre crop, then area resize"
MAX_THREADS = 8  # more would only wait for the one thread that reads
_MAX_PIECES = 512

Found = tuple[Place, Piece]


@dataclass
class Batch:
    """The outcome of some pieces of one part."""

    found: list[Found]
    images: np.ndarray | None = None  # [n, H, W, C], with one channel if all are grey
    runs: list[tuple[Place, Piece, int]] = field(default_factory=list)  # with counts, covering `images`
    ranges: Ranges = field(default_factory=Ranges)
    resized: int = 0
    enlarged: int = 0
    broken: list[str] = field(default_factory=list)


class Converter:
    """Brings images to `size`. Without one, the first image sets it, and all others must agree."""

    def __init__(self, request: Request, may_resize: bool):
        self._options, self._scratch, self._may_resize = request.options, request.scratch, may_resize
        size, crop = self._options.size, self._options.crop
        self._crop = None if crop is None else parse_size(crop)
        self.size = self._crop if size is None else parse_size(size)
        self._channels: dict[int, str] = {}  # each with a file that has so many
        self._first: str | None = None

    def batches(self, found: Iterable[Found]) -> Generator[Batch, None, None]:
        """Results come in the order of `found`, and only a few batches are under way at once."""
        threads = min(MAX_THREADS, len(cores()))
        pool = ThreadPoolExecutor(threads)
        waiting: collections.deque[tuple[Future[Batch], int]] = collections.deque()
        try:
            for group, size in self._groups(found):
                if self.size is None:
                    yield self._convert(group)
                    continue
                waiting.append((pool.submit(self._convert, group), size))
                while len(waiting) > 2 * threads or sum(size for _, size in waiting) > 64 * BLOCK_BYTES:
                    yield waiting.popleft()[0].result()
            for future, _ in waiting:
                yield future.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def _groups(self, found: Iterable[Found]) -> Iterator[tuple[list[Found], int]]:
        """Pieces of one part, and their bytes: about a block's worth, both before and after decoding."""
        group: list[Found] = []
        size = rows = 0
        for place, piece in found:
            if group and place.part != group[0][0].part:
                yield group, size
                group, size, rows = [], 0, 0
            most = rows_per_block(3 * self.size[0] * self.size[1]) if self.size else 1
            for part in _at_most(piece, most) if self.size else [piece]:
                group.append((place, part))
                data = part.data
                size += data.values.nbytes if isinstance(data, Picture) else sys.getsizeof(data)
                rows += len(data.values) if isinstance(data, Picture) else 1
                if rows >= most or size >= BLOCK_BYTES or len(group) >= _MAX_PIECES:
                    yield group, size
                    group, size, rows = [], 0, 0
        if group:
            yield group, size

    def _convert(self, group: list[Found]) -> Batch:
        batch, blocks = Batch(group), []
        for place, piece in group:
            for picture in self._pictures(piece.data):
                if isinstance(picture, BrokenImage):
                    problem = printable(f"{piece.label} {picture}")
                    if not self._options.skip_broken:
                        raise FlowsError(f"{problem}: {picture.advice}, or pass --skip-broken") from picture
                    batch.broken.append(problem)
                    continue
                images = batch.ranges.pixels(picture, self._options.pixel_range, piece.label)
                if images.shape[3] not in self._channels:
                    self._admit(images.shape[3], piece.label)
                if self._crop:
                    images = _centre(images, self._crop, piece.label)
                if images.shape[1:3] != self.size:
                    images = self._fit(images, piece.label, batch)
                blocks.append(images)
                batch.runs.append((place, piece, len(images)))
        if blocks:
            channels = max(block.shape[3] for block in blocks)
            # np.concatenate would give up the interpreter's lock, and wait for it again, once per image.
            data = b"".join(with_channels(block, channels).tobytes() for block in blocks)
            images = np.frombuffer(data, np.uint8).reshape(-1, *blocks[0].shape[1:3], channels)
            batch.images = (
                images[..., :1] if channels == 3 and _is_grey(images[:1]) and _is_grey(images) else images
            )
        return batch

    def _pictures(self, data: bytes | Picture | BrokenImage) -> Iterable[Picture | BrokenImage]:
        if not isinstance(data, bytes):
            return [data]
        if is_tiff(data):  # in a record or a database
            return itertools.islice(read_tiff(io.BytesIO(data), self._options.layout, self._scratch), 1)
        try:
            return [decode(data)]
        except BrokenImage as error:
            return [error]

    def _admit(self, channels: int, label: str) -> None:
        """Grey and RGB convert to each other, and nothing else does."""
        found = f"{printable(label)} has {channels} channel(s)"
        if self._options.channels and channels not in (1, 3):
            raise FlowsError(f"{found}, which --channels cannot convert: drop that flag")
        self._channels[channels] = found
        if len(self._channels) > 1 and set(self._channels) != {1, 3}:
            raise FlowsError(f"channels differ: {', but '.join(self._channels.values())}; prepare them apart")

    def _fit(self, images: np.ndarray, label: str, batch: Batch) -> np.ndarray:
        size = images.shape[1], images.shape[2]
        found = f"{printable(label)} is {show_shape(size)}"
        if self.size is None:
            if max(size) > MAX_SIDE:
                raise FlowsError(f"{found}, past the limit of {MAX_SIDE} a side: pass --size to shrink it")
            self.size, self._first = size, found
            return images
        if self._first:
            raise FlowsError(f"sizes differ: {self._first}, but {found}; pass --size to bring all to one")
        if not self._may_resize:
            raise FlowsError(f"{found}, but this set is {show_shape(self.size)}: check the source")
        batch.resized += len(images)
        batch.enlarged += len(images) * (size[0] < self.size[0] or size[1] < self.size[1])
        return np.stack([crop_and_resize(image, self.size) for image in images])


def _at_most(piece: Piece, rows: int) -> list[Piece]:
    data, labels = piece.data, piece.labels
    if not isinstance(data, Picture) or len(data.values) <= rows:
        return [piece]
    parts = (slice(start, start + rows) for start in range(0, len(data.values), rows))
    return [
        piece._replace(
            data=data._replace(values=data.values[part]),
            labels=labels[part] if isinstance(labels, np.ndarray) else labels,
        )
        for part in parts
    ]


def _centre(images: np.ndarray, size: Size, label: str) -> np.ndarray:
    top, left = (images.shape[1] - size[0]) // 2, (images.shape[2] - size[1]) // 2
    if min(top, left) < 0:
        raise FlowsError(
            f"{printable(label)} is {show_shape(images.shape[1:3])}, smaller than --crop {show_shape(size)}: "
            "lower that, or remove the image"
        )
    return images[:, top : top + size[0], left : left + size[1]]


def crop_and_resize(image: np.ndarray, size: Size) -> np.ndarray:
    """The largest centred part of `image` [H, W, C] with the proportions of `size`, averaged by area."""
    height, width, channels = image.shape
    scale = min(height / size[0], width / size[1])
    kept_height, kept_width = (max(1, round(side * scale)) for side in size)
    top, left = (height - kept_height) // 2, (width - kept_width) // 2
    crop = image[top : top + kept_height, left : left + kept_width]
    fours = (crop[..., start : start + 4] for start in range(0, channels, 4))  # as many as OpenCV takes
    return np.dstack([cv2.resize(four, size[::-1], interpolation=cv2.INTER_AREA) for four in fours])


def _is_grey(images: np.ndarray) -> bool:
    """Whether all channels of `images` [n, H, W, C] are equal."""
    return all(np.array_equal(images[..., 0], images[..., c]) for c in range(1, images.shape[3]))


def with_channels(images: np.ndarray, channels: int) -> np.ndarray:
    """Grey as three copies, or RGB as luma: 0.299 R + 0.587 G + 0.114 B, rounded."""
    if images.shape[3] == channels:
        return images
    if channels == 3:
        return np.repeat(images, 3, axis=3)
    luma = (images @ np.array([299, 587, 114], np.int32) + 500) // 1000
    return luma.astype(np.uint8)[..., None]
