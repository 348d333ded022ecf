"""Drawing samples on all ranks. A sample depends on its number and the seed, never on who draws it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from flows.distributed import Group
    from flows.models.model import Model


def draw_samples(
    model: Model, group: Group, count: int, temperature: float = 1.0, seed: int = 0, start: int = 0
) -> np.ndarray | None:
    """Samples number `start` onwards, uint8 [count, H, W, C], on rank 0; None on the other ranks."""
    mine = group.share(count)
    if not mine:
        return group.gather_arrays(np.empty((0, *model.shape), np.uint8))
    images = model.sample(len(mine), temperature=temperature, seed=seed, start=start + mine.start)
    return group.gather_arrays(images)
