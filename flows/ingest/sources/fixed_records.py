"""Files of equal-sized raw records: MNIST's idx and CIFAR's binary version."""

import struct
from collections.abc import Iterator

import numpy as np

from flows.data.limits import MAX_PIXELS
from flows.errors import FlowsError
from flows.ingest.sources.entry import Entry, Piece, Request, read_exactly, rows_per_block

IDX_MAGIC = b"\0\0\x08\x03"  # unsigned bytes in three dimensions
_CIFAR_PIXELS = 3 * 32 * 32
_CIFAR_CLASSES = ((10,), (20, 100))  # a record starts with one label in CIFAR-10, and two in CIFAR-100


def read_idx(entry: Entry, request: Request) -> Iterator[Piece]:
    stream = entry.stream()
    count, height, width = struct.unpack(">4xIII", read_exactly(stream, 16))
    if not 0 < height * width <= MAX_PIXELS:
        raise FlowsError(f"{entry.label} claims {height}x{width} images; the limit is {MAX_PIXELS:,} pixels")
    step = rows_per_block(height * width)
    for start in range(0, count, step):
        data = read_exactly(stream, min(step, count - start) * height * width)
        yield Piece(entry.label, np.frombuffer(data, np.uint8).reshape(-1, height, width, 1))
    if stream.read(1):
        raise ValueError("it is longer than its header says")


def _labels_fit(data: bytes, classes: tuple[int, ...]) -> bool:
    step = len(classes) + _CIFAR_PIXELS
    return all(max(data[at::step], default=count) < count for at, count in enumerate(classes))


def cifar_classes(entry: Entry) -> tuple[int, ...] | None:
    """There is no header: a CIFAR file is a whole number of records that each start with possible labels."""
    named = entry.basename.endswith(".bin")
    if not named and not (entry.size and entry.head.strip(b"\0") and (entry.given or entry.rest)):
        return None
    for classes in _CIFAR_CLASSES:
        if (entry.size or 0) % (len(classes) + _CIFAR_PIXELS) == 0 and _labels_fit(entry.head, classes):
            return classes if len(entry.head) > _CIFAR_PIXELS else None
    return None


def read_cifar(entry: Entry, request: Request) -> Iterator[Piece]:
    classes, stream = cifar_classes(entry) or (), entry.stream()
    record_bytes = len(classes) + _CIFAR_PIXELS
    while data := stream.read(rows_per_block(record_bytes) * record_bytes):
        if len(data) % record_bytes or not _labels_fit(data, classes):
            raise ValueError("it is not made of whole CIFAR records")
        planes = np.frombuffer(data, np.uint8).reshape(-1, record_bytes)[:, len(classes) :]
        yield Piece(entry.label, planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
