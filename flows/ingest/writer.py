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
from typing import IO, Any, NamedTuple

import numpy as np

from flows.data.options import Shape
from flows.data.provenance import fingerprint, record_path, sample_rows
from flows.files import atomic
from flows.ingest.convert import with_channels
from flows.ingest.entry import BLOCK_BYTES


class Stage:
    def __init__(self, folder: Path):
        self._pixels = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._index = sqlite3.connect("")
        self._index.execute("CREATE TABLE runs (key BLOB, start INT, size INT, channels INT, part INT)")

    def close(self) -> None:
        self._index.close()
        self._pixels.close()

    def add(self, images: np.ndarray, runs: Sequence[tuple[bytes, int]], part: int) -> None:
        """Keep `images` [n, H, W, C], which are `runs` of (sort key, count) one after another."""
        rows, start, row_bytes = [], self._pixels.tell(), images[0].size
        for key, count in runs:
            rows.append((key, start, count * row_bytes, images.shape[3], part))
            start += count * row_bytes
        self._pixels.write(np.ascontiguousarray(images).data)
        self._index.executemany("INSERT INTO runs VALUES (?, ?, ?, ?, ?)", rows)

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


Record = dict[str, Any]


class Output(NamedTuple):
    path: Path
    rows: int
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


def _held_out(total: int, wanted: int, seed: int) -> Iterator[bool]:
    """For each of `total` rows, whether it is one of `wanted` drawn at random (selection sampling)."""
    uniform = random.Random(seed).random  # whose sequence Python promises to keep
    for left in range(total, 0, -1):
        taken = uniform() * left < wanted
        wanted -= taken
        yield taken


def write_outputs(
    blocks: Iterable[np.ndarray], shape: Shape, outputs: list[Output], seed: int
) -> dict[Path, Record]:
    """Deal the rows to one output, or at random to two. No file appears until all are complete."""
    counts = [output.rows for output in outputs]
    to_second = _held_out(sum(counts), sum(counts[1:]), seed)
    records = {}
    with contextlib.ExitStack() as stack:
        writers = []
        for path, count, _ in outputs:
            for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):  # of a killed run
                leftover.unlink(missing_ok=True)
            file = stack.enter_context(open(stack.enter_context(atomic(path)), "wb"))
            writers.append(_ArrayWriter(file, count, shape))
        for block in blocks:
            second = np.fromiter(to_second, bool, len(block))
            for writer, rows in zip(writers, (~second, second), strict=False):
                if rows.any():
                    writer.write(block[rows])
        for writer, (path, _, record) in zip(writers, outputs, strict=True):
            records[path] = record | writer.finish()
            partial = stack.enter_context(atomic(record_path(path)))
            partial.write_text(json.dumps(records[path], indent=2) + "\n", encoding="utf-8")
    return records
