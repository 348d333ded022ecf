"""Drawing samples on all ranks. A sample depends on its number and the seed, never on who draws it."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from flows.distributed import Group
from flows.errors import FlowsError
from flows.meter import Meter
from flows.models.model import Model
from flows.using.inputs import CHUNK, chunks
from flows.using.outputs import check_images, write_images

DEFAULT_COUNT, DEFAULT_PER_CLASS = 64, 8


def draw_samples(
    model: Model,
    group: Group,
    count: int,
    temperature: float = 1.0,
    seed: int = 0,
    start: int = 0,
    labels: Any = None,
    **guidance: Any,
) -> np.ndarray | None:
    """Samples number `start` onwards, uint8 [count, H, W, C], on rank 0; None on the other ranks."""
    mine = group.share(count)
    labels = labels if labels is None else np.broadcast_to(labels, count)[mine.start : mine.stop]
    return group.gather_arrays(
        model.sample(len(mine), temperature, seed, start + mine.start, labels, **guidance)
    )


def write_samples(
    model: Model,
    group: Group,
    path: Path,
    count: int | None = None,
    temperature: float = 1.0,
    seed: int = 0,
    columns: int | None = None,
    label: int | Literal["all"] | None = None,
    overwrite: bool = False,
    **guidance: Any,
) -> int:
    """Write samples to a .png grid, a .npy file or a folder of PNGs, a chunk at a time. Returns how many."""
    if label == "all":
        count, columns = _row_per_class(model.spec.classes, count, columns)
    count = count or DEFAULT_COUNT
    shape, asked = (count, *model.shape), dict(count=count, temperature=temperature, seed=seed, label=label)
    group.require_same("the samples asked for", asked | guidance)

    def draw(numbers: range, group: Group) -> Any:
        labels = np.array(numbers) // (columns or 1) if label == "all" else label
        return draw_samples(model, group, len(numbers), temperature, seed, numbers.start, labels, **guidance)

    def holds_these(found: np.ndarray) -> bool:
        return found.shape == shape and np.array_equal(found[:8], draw(range(count)[:8], Group()))

    def drawn() -> Iterator[np.ndarray]:
        with Meter(0, count, "samples", shown=group.is_chief) as meter:
            for numbers in chunks(count, CHUNK * group.size):
                images = draw(numbers, group)
                meter.advance(len(numbers))
                if images is not None:
                    yield images

    model.sample(0, labels=0 if label == "all" else label, **guidance)  # refuses what the model cannot do
    inputs = [model.source and model.source.path]
    group.on_chief(lambda: check_images(path, shape, inputs, overwrite, holds_these))
    if group.is_chief:
        write_images(path, drawn(), shape, columns)
    else:
        list(drawn())  # draws this rank's part, and yields nothing
    group.broadcast(None)  # the file exists when any rank returns
    return count


def _row_per_class(classes: int | None, count: int | None, columns: int | None) -> tuple[int, int]:
    """The count, rounded up to fill the rows, and the length of a row."""
    if not classes:
        raise FlowsError("--label all needs classes, and this model was trained without --labels")
    each = math.ceil(count / classes) if count else columns or DEFAULT_PER_CLASS
    if columns not in (None, each):
        raise FlowsError(
            f"--count {count} makes {classes} rows of {each}, one for each class: drop --columns"
        )
    return classes * each, each
