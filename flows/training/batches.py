"""Which images a run reads, and in what order."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from flows.data.store import ImageSet

_ORDER, _INIT = range(2)  # keys that keep the random streams apart
_BLOCK_BYTES, _BLOCK_BATCHES = 1 << 20, 16
_DROPPED_LABELS = 0.1  # so that the model also learns p(x), which guidance needs


class Batch(NamedTuple):
    images: np.ndarray
    labels: np.ndarray
    """int32; -1 for none."""


def init_batch(images: ImageSet, count: int, seed: int, labels: np.ndarray | None = None) -> Batch:
    """`count` different images, or all of a smaller set."""
    rng = np.random.default_rng([seed, _INIT])
    rows = np.sort(rng.choice(len(images), min(count, len(images)), replace=False))
    return Batch(images.read(rows), np.full(len(rows), -1) if labels is None else labels[rows])


class Batches:
    """This rank's part of each batch, as a pure function of the seed and the step.

    The run reads one endless sequence: a fresh permutation of the images per epoch. Batch i is its
    entries i * total_bs onwards, of which this rank takes those at `positions`. A thread reads ahead,
    in blocks of several batches when they are small, and passes the images through `convert`.
    """

    def __init__(
        self,
        images: ImageSet,
        total_bs: int,
        positions: range,
        seed: int,
        flip: bool,
        labels: np.ndarray | None = None,
        convert: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        self._images, self._total_bs, self._seed, self._flip = images, total_bs, seed, flip
        self._labels, self._convert = labels, convert
        self.positions = np.array(positions, np.int64)
        self._per_block = int(np.clip(_BLOCK_BYTES // (total_bs * np.prod(images.shape)), 1, _BLOCK_BATCHES))
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffle)
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="flows-data")
        self._blocks: dict[int, Future[list[Batch]]] = {}

    def __getitem__(self, index: int) -> Batch:
        """Batch `index`, from 0."""
        block, offset = divmod(index, self._per_block)
        if block not in self._blocks or block + 1 not in self._blocks:
            self._blocks = {
                b: self._blocks.get(b) or self._reader.submit(self._read, b) for b in (block, block + 1)
            }
        return self._blocks[block].result()[offset]

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows of an epoch in order, which of them are flipped, and their labels."""
        rng, count = np.random.default_rng([self._seed, _ORDER, epoch]), len(self._images)
        rows, flipped = rng.permutation(count), rng.integers(2, size=count, dtype=bool) & self._flip
        if self._labels is None:
            return rows, flipped, np.broadcast_to(-1, count)
        return rows, flipped, np.where(rng.random(count) < _DROPPED_LABELS, -1, self._labels[rows])

    def _read(self, block: int) -> list[Batch]:
        batches = block * self._per_block + np.arange(self._per_block)
        epochs, places = np.divmod(
            (batches[:, None] * self._total_bs + self.positions).ravel(), len(self._images)
        )
        rows, flipped, labels = (np.empty(len(places), kind) for kind in (np.int64, bool, np.int32))
        for epoch in np.unique(epochs):
            inside = epochs == epoch
            rows[inside], flipped[inside], labels[inside] = (
                a[places[inside]] for a in self._epoch(int(epoch))
            )
        images = self._images.read(rows)
        images[flipped] = images[flipped, :, ::-1]
        return list(map(Batch, np.split(self._convert(images), len(batches)), np.split(labels, len(batches))))
