"""Drawing importance weights on all ranks. Each image belongs to one rank; they meet only now and then."""

import itertools
import time
from collections.abc import Callable, Iterator

import numpy as np

from flows.backend import on_gpu, workers
from flows.data.store import ImageSet
from flows.distributed import Group
from flows.meter import Meter
from flows.models.model import Model
from flows.models.sums import add_draws, milestones, no_draws

ROUND_SECONDS = 8.0
Update = tuple[np.ndarray, np.ndarray]
"""Rows of the data, and a record that each has reached. A row may come several times."""
Batch = tuple[int, np.ndarray, np.ndarray]
"""How many weights one call of the model drew, and its update."""


def score(
    model: Model,
    group: Group,
    images: ImageSet,
    starts: np.ndarray,
    iw_samples: int,
    seed: int,
    round_seconds: float = ROUND_SECONDS,
    should_stop: Callable[[], bool] = lambda: False,
) -> Iterator[Update]:
    """Bring the first images from their records `starts` to `iw_samples` draws.

    Every rank gets everyone's updates about every `round_seconds`. The clock decides only when the ranks
    meet, never what is computed. All end together: when done, or once `should_stop` is true on any rank.
    """
    pending = np.flatnonzero(starts["draws"] < iw_samples)
    batches = _batches(model, images, pending[group.rank :: group.size], starts, iw_samples, seed)
    done, total = int(starts["draws"].sum(dtype=np.int64)), len(starts) * iw_samples
    quota = 1
    with Meter(done, total, "draws", shown=group.is_chief) as meter:
        while done < total:
            began = time.monotonic()
            finished: list[Batch] = []
            while len(finished) < quota and not should_stop() and (batch := next(batches, None)):
                finished.append(batch)
            reports = group.allgather((finished, time.monotonic() - began, should_stop()))
            if finished := list(itertools.chain.from_iterable(report[0] for report in reports)):
                draws, rows, records = zip(*finished, strict=True)
                done += sum(draws)
                meter.advance(sum(draws))
                yield np.concatenate(rows), np.concatenate(records)
            if any(stop for _, _, stop in reports):
                return
            slowest = max(1e-6, *(seconds for _, seconds, _ in reports))
            quota = max(1, min(8 * quota, int(quota * round_seconds / slowest)))


def score_all(model: Model, group: Group, images: ImageSet, iw_samples: int, seed: int) -> np.ndarray:
    """Every image's record after `iw_samples` draws, on every rank. Nothing is saved on the way."""
    final = no_draws(len(images))
    for rows, records in score(model, group, images, final.copy(), iw_samples, seed):
        complete = records["draws"] == iw_samples
        final[rows[complete]] = records[complete]
    return final


def batch_size(model: Model) -> int:
    """How many passes through the model one call makes: enough to be fast, few enough to stop soon."""
    if on_gpu():
        return 1024
    affordable = 2**38 * workers() // max(1, model.layout.size * model.dims)
    return 2 ** (min(max(affordable, max(8, model.micro_batch) * workers()), 1024).bit_length() - 1)


def _batches(
    model: Model, images: ImageSet, mine: np.ndarray, starts: np.ndarray, iw_samples: int, seed: int
) -> Iterator[Batch]:
    """This rank's work on the rows `mine`, one call of the model at a time, finishing begun images first."""
    size, wanted = batch_size(model), milestones(iw_samples)
    for start in map(int, np.unique(starts["draws"][mine])[::-1]):
        alike = mine[starts["draws"][mine] == start]
        draws_per_call = min(size, iw_samples - start)
        images_per_call = size // draws_per_call
        for first_row in range(0, len(alike), images_per_call):
            rows = alike[first_row : first_row + images_per_call]
            levels, sums = model.to_levels(images.read(rows)), starts[rows]
            for first_draw in range(start, iw_samples, draws_per_call):
                draws = range(first_draw, min(first_draw + draws_per_call, iw_samples))
                running = add_draws(sums, model.draw_terms(levels, rows, draws, seed))
                sums = running[:, -1]
                kept = running[:, np.isin(running["draws"][0], [*wanted, draws.stop])]
                yield running.size, np.repeat(rows, kept.shape[1]), kept.ravel()
