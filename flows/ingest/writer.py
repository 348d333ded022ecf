"""Writing .npy files a block at a time, each with its record."""

import contextlib
import glob
import hashlib
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from flows.data.options import Shape
from flows.data.provenance import fingerprint, record_path, sample_rows
from flows.files import atomic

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
