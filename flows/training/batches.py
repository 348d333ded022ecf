"""Which images a run reads, and in what order."""

import dataclasses
import functools
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from flows.data.store import ImageSet, has_split, open_images
from flows.errors import FlowsError
from flows.models.registry import presets
from flows.training.config import TrainConfig

_ORDER, _INIT = range(2)  # keys that keep the random streams apart
_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Datasets:
    whole: ImageSet
    """The training file."""
    train: ImageSet
    """The same, less any images held out."""
    valid: ImageSet | None
    """The images that choose the best checkpoint."""
    test: ImageSet | None
    """The images of the closing evaluation."""


def open_datasets(config: TrainConfig, shape: tuple[int, int, int] | None) -> Datasets:
    """`shape` is the model's, if it has one already."""
    inputs, options = config.inputs, config.arrays
    assert inputs.data is not None
    preset = presets().get(config.model or "")
    if preset and preset.shape and not (shape or options.wanted_size) and inputs.data.is_dir():
        own_size = dataclasses.replace(options, size="x".join(map(str, preset.shape[:2])))
        if any(inputs.data.glob(f"train_{own_size.size}.np[yz]")):  # settles a folder of several sizes
            options = own_size
    whole = train = open_images(inputs.data, "train", options, shape)
    valid = None
    if inputs.valid_data or has_split(inputs.data, "valid", options):
        valid = open_images(inputs.valid_data or inputs.data, "valid", options, whole.shape)
    test = open_images(inputs.test_data, "valid", options, whole.shape) if inputs.test_data else valid
    if inputs.holdout:
        kept = len(whole) - inputs.holdout
        if kept < 1:
            raise FlowsError(
                f"--holdout {inputs.holdout} leaves none of the {len(whole)} images: hold out fewer"
            )
        train, valid = whole.subset(0, kept), whole.subset(kept, len(whole))
    if valid is None and config.monitoring.valid_limit != 0:
        height, width, _ = whole.shape
        raise FlowsError(
            f"{inputs.data} has no validation images (valid_{height}x{width}.npy): give --valid-data FILE, "
            "take some from the training images with --holdout N, or do without with --valid-limit 0"
        )
    return Datasets(whole, train, valid, valid if test is None else test)


def init_batch(images: ImageSet, count: int, seed: int) -> np.ndarray:
    """`count` different images, or all of a smaller set."""
    rows = np.random.default_rng([seed, _INIT]).choice(len(images), min(count, len(images)), replace=False)
    return images.read(np.sort(rows))


class Batches:
    """This rank's part of each batch, as a pure function of the seed and the step.

    The run reads one endless sequence: a fresh permutation of the images per epoch. Batch i is its
    entries i * total_bs onwards, of which this rank takes those at `positions`. A thread reads ahead,
    in blocks of several batches when they are small.
    """

    def __init__(self, images: ImageSet, total_bs: int, positions: range, seed: int, flip: bool) -> None:
        self._images, self._total_bs, self._seed, self._flip = images, total_bs, seed, flip
        self.positions = np.array(positions, np.int64)
        self._per_block = max(1, _BLOCK_BYTES // (total_bs * int(np.prod(images.shape))))
        self._epoch = functools.lru_cache(maxsize=2)(self._shuffle)
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="flows-data")
        self._blocks: dict[int, Future[np.ndarray]] = {}

    def __getitem__(self, index: int) -> np.ndarray:
        """Batch `index`, from 0: uint8 [len(positions), H, W, C]."""
        block, offset = divmod(index, self._per_block)
        if block not in self._blocks or block + 1 not in self._blocks:
            self._blocks = {
                b: self._blocks.get(b) or self._reader.submit(self._read, b) for b in (block, block + 1)
            }
        return self._blocks[block].result()[offset]

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _shuffle(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows of an epoch in order, and which of them are flipped."""
        rng, count = np.random.default_rng([self._seed, _ORDER, epoch]), len(self._images)
        return rng.permutation(count), rng.integers(2, size=count, dtype=bool) & self._flip

    def _read(self, block: int) -> np.ndarray:
        batches = block * self._per_block + np.arange(self._per_block)
        epochs, places = np.divmod(
            (batches[:, None] * self._total_bs + self.positions).ravel(), len(self._images)
        )
        rows, flipped = np.empty(len(places), np.int64), np.empty(len(places), bool)
        for epoch in np.unique(epochs):
            order, flips = self._epoch(int(epoch))
            inside = epochs == epoch
            rows[inside], flipped[inside] = order[places[inside]], flips[places[inside]]
        images = self._images.read(rows)
        images[flipped] = images[flipped, :, ::-1]
        return images.reshape(self._per_block, len(self.positions), *self._images.shape)
