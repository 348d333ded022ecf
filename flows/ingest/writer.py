"""Decoded images on their way to the output.

Archives are read in the order of storage, but rows are written in the order of names, and the count and the
channels are known only at the end. So pixels wait in a nameless file, and their names in a temporary SQLite
table, which sorts on disk. Neither takes more memory for more images, or outlives the process.
"""

import contextlib
import glob
import hashlib
import json
import os
import random
import sqlite3
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from flows.data.labels import labels_path
from flows.data.options import Shape
from flows.data.provenance import Record, checksum, digest, fingerprint, record_path, sample_rows
from flows.files import atomic
from flows.ingest.convert import with_channels
from flows.ingest.entry import BLOCK_BYTES


class Stage:
    def __init__(self, folder: Path):
        self._pixels = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._index = sqlite3.connect("")
        self._index.execute(
            "CREATE TABLE runs (key BLOB, start INT, size INT, channels INT, part INT, codes BLOB)"
        )

    def close(self) -> None:
        self._index.close()
        self._pixels.close()

    def add(self, images: np.ndarray, runs: Sequence[tuple[bytes, int, bytes]], part: int) -> None:
        """Keep `images` [n, H, W, C], which are `runs` of (sort key, count, label codes) in turn."""
        rows, start, row_bytes = [], self._pixels.tell(), images[0].size
        for key, count, codes in runs:
            rows.append((key, start, count * row_bytes, images.shape[3], part, codes))
            start += count * row_bytes
        self._pixels.write(np.ascontiguousarray(images).data)
        self._index.executemany("INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?)", rows)

    def codes(self, parts: Collection[int]) -> np.ndarray:
        """The label codes of these parts, int64, in the order of `blocks`."""
        data = bytearray()
        for codes, part in self._index.execute("SELECT codes, part FROM runs ORDER BY key, start"):
            data += codes * (part in parts)
        return np.frombuffer(data, np.int64)

    def blocks(self, parts: Collection[int], shape: Shape) -> Iterator[np.ndarray]:
        """The images of these parts as blocks [n, *shape]: by key, and as they were added where keys tie."""
        self._pixels.flush()
        height, width, wanted_channels = shape
        block = bytearray()
        query = "SELECT start, size, channels, part FROM runs ORDER BY key, start"
        for start, size, channels, part in self._index.execute(query):
            if part not in parts:
                continue
            data = os.pread(self._pixels.fileno(), size, start)
            if channels != wanted_channels:
                run = np.frombuffer(data, np.uint8).reshape(-1, height, width, channels)
                data = with_channels(run, wanted_channels).tobytes()
            block += data
            if len(block) >= BLOCK_BYTES:
                yield np.frombuffer(block, np.uint8).reshape(-1, *shape)
                block = bytearray()
        if block:
            yield np.frombuffer(block, np.uint8).reshape(-1, *shape)


class Output(NamedTuple):
    path: Path
    rows: np.ndarray  # for each image, whether it goes here
    record: Record  # all but what the writing itself finds out


class _ArrayWriter:
    def __init__(self, file: IO[bytes], count: int, shape: Shape):
        header = {"descr": "|u1", "fortran_order": False, "shape": (count, *shape)}
        np.lib.format.write_array_header_1_0(file, header)
        self._file, self._shape, self._count = file, shape, 0
        self._digest, self._rows = hashlib.sha256(), sample_rows(count, shape)
        self._sample: list[np.ndarray] = []

    def write(self, images: np.ndarray) -> None:
        self._file.write(images.data)
        self._digest.update(images.data)
        rows = self._rows - self._count
        self._sample.append(images[rows[(rows >= 0) & (rows < len(images))]])
        self._count += len(images)

    def finish(self) -> Record:
        self._file.close()
        mark = fingerprint(self._count, np.concatenate(self._sample))
        return {
            "count": self._count,
            "shape": list(self._shape),
            "sha256": self._digest.hexdigest(),
            "fingerprint": mark,
        }


def draw_aside(blocks: Iterable[np.ndarray], wanted: int, seed: int) -> np.ndarray:
    """For each image, whether it is among `wanted` drawn at random, or as nearly so many as can be while
    equal images stay together. This is selection sampling, in which an image stands for all its copies."""
    checksums = np.fromiter((checksum(image) for block in blocks for image in block), np.uint64)
    _, first, group_of, sizes = np.unique(
        checksums, return_index=True, return_inverse=True, return_counts=True
    )
    uniform = random.Random(seed).random  # whose sequence Python promises to keep
    taken, left = np.zeros(len(sizes), bool), len(checksums)
    for group in np.argsort(first):
        size = int(sizes[group])
        if uniform() * left < wanted and size <= wanted:
            taken[group], wanted = True, wanted - size
        left -= size
    for group in np.flatnonzero(~taken) if wanted else ():  # in the order of checksums, which is random
        if sizes[group] <= wanted:
            taken[group], wanted = True, wanted - sizes[group]
    if not taken.any():
        taken[sizes.argmin()] = True
    return taken[group_of]


def write_outputs(
    blocks: Iterable[np.ndarray], shape: Shape, outputs: list[Output], labels: np.ndarray | None
) -> dict[Path, Record]:
    """Deal the rows to the outputs. No file appears until all are complete."""
    records, start = {}, 0
    with contextlib.ExitStack() as stack:

        def create(path: Path) -> IO[bytes]:
            for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):  # of a killed run
                leftover.unlink(missing_ok=True)
            return stack.enter_context(open(stack.enter_context(atomic(path)), "wb"))

        # Files appear in the reverse order, so no labels ever lie beside other images than their own.
        label_files = [create(labels_path(output.path)) for output in outputs if labels is not None]
        writers = [_ArrayWriter(create(path), int(rows.sum()), shape) for path, rows, _ in outputs]
        for block in blocks:
            for writer, output in zip(writers, outputs, strict=True):
                if (rows := output.rows[start : start + len(block)]).any():
                    writer.write(block[rows])
            start += len(block)
        for number, (path, rows, record) in enumerate(outputs):
            if labels is not None:
                np.save(label_files[number], labels[rows])
                label_files[number].close()
                record = record | {"labels_digest": digest(labels[rows])}
            records[path] = record | writers[number].finish()
            with create(record_path(path)) as file:
                file.write(json.dumps(records[path], indent=2).encode() + b"\n")
        for output in outputs:
            labels_path(output.path).unlink(missing_ok=True)
    return records
