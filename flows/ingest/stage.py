"""Decoded images on their way to the output.

Archives are read in the order of storage, but rows are written in the order of names, and the count and the
channels are known only at the end. So pixels wait in a nameless file, and their names in a temporary SQLite
table, which sorts on disk. Neither takes more memory for more images, or outlives the process.
"""

import os
import sqlite3
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from flows.data.options import Shape
from flows.ingest.resize import with_channels
from flows.ingest.sources.entry import BLOCK_BYTES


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
