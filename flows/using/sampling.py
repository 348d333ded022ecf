"""Drawing samples on all ranks. A sample depends on its number and the seed, never on who draws it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from flows.distributed import Group
from flows.meter import Meter
from flows.models.model import Model
from flows.using.inputs import CHUNK, chunks
from flows.using.outputs import check_images, write_images


def draw_samples(
    model: Model, group: Group, count: int, temperature: float = 1.0, seed: int = 0, start: int = 0
) -> np.ndarray | None:
    """Samples number `start` onwards, uint8 [count, H, W, C], on rank 0; None on the other ranks."""
    mine = group.share(count)
    if not mine:
        return group.gather_arrays(np.empty((0, *model.shape), np.uint8))
    images = model.sample(len(mine), temperature=temperature, seed=seed, start=start + mine.start)
    return group.gather_arrays(images)


def write_samples(
    model: Model,
    group: Group,
    path: Path,
    count: int,
    temperature: float = 1.0,
    seed: int = 0,
    columns: int | None = None,
) -> None:
    """Write `count` samples to a .png grid, a .npy file or a folder of PNGs, a chunk at a time."""
    shape = (count, *model.shape)
    group.require_same("the samples asked for", {"count": count, "temperature": temperature, "seed": seed})
    group.on_chief(lambda: check_images(path, shape))

    def drawn() -> Iterator[np.ndarray]:
        with Meter(0, count, "samples", shown=group.is_chief) as meter:
            for numbers in chunks(count, CHUNK * group.size):
                images = draw_samples(model, group, len(numbers), temperature, seed, numbers.start)
                meter.advance(len(numbers))
                if images is not None:
                    yield images

    if group.is_chief:
        write_images(path, drawn(), shape, columns)
    else:
        list(drawn())  # draws this rank's part, and yields nothing
    group.broadcast(None)  # the file exists when any rank returns
