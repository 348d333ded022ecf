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
from flows.models.sums import add_draws, bound, milestones, no_draws

ROUND_SECONDS = 8.0


def score(
    model: Model,
    group: Group,
    images: ImageSet,
    starts: np.ndarray,
    iw_samples: int,
    seed: int,
    should_stop: Callable[[], bool],
    round_seconds: float = ROUND_SECONDS,
    quiet: bool = False,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Bring the first images from their records `starts` to `iw_samples` draws.

    About every `round_seconds`, every rank gets everyone's news: rows of the data, and a record that each
    has reached. The clock decides only when the ranks meet, never what is computed. All end together: when
    done, or once `should_stop` is true on any rank.
    """
    records, wanted = starts.copy(), milestones(iw_samples)
    mine = np.flatnonzero(starts["draws"] < iw_samples)[group.rank :: group.size]
    calls = _calls(mine, starts["draws"][mine], iw_samples, batch_size(model))
    done, total, quota = int(starts["draws"].sum(dtype=np.int64)), len(starts) * iw_samples, 1
    with Meter(done, total, "draws", shown=group.is_chief and not quiet) as meter:
        while done < total:
            began, news = time.monotonic(), []
            for rows, draws in itertools.islice(calls, quota):
                if should_stop():
                    break
                terms = model.draw_terms(model.to_levels(images.read(rows)), rows, draws, seed)
                running = add_draws(records[rows], terms)
                records[rows] = running[:, -1]
                kept = running[:, np.isin(running["draws"][0], [*wanted, draws.stop])]
                news.append((running.size, np.repeat(rows, kept.shape[1]), kept.ravel()))
            reports = group.allgather((news, time.monotonic() - began, should_stop()))
            everyones, seconds, stops = zip(*reports, strict=True)
            if news := list(itertools.chain(*everyones)):
                counts, owners, reached = zip(*news, strict=True)
                done += sum(counts)
                meter.advance(sum(counts))
                yield np.concatenate(owners), np.concatenate(reached)
            if any(stops):
                return
            quota = max(1, min(8 * quota, int(quota * round_seconds / max(1e-6, *seconds))))


def bits_per_dim(
    model: Model,
    group: Group,
    images: ImageSet,
    iw_samples: int = 1,
    seed: int = 0,
    *,
    should_stop: Callable[[], bool] = lambda: False,
    labels: np.ndarray | None = None,
    quiet: bool = True,
) -> np.ndarray | None:
    """Each image's bound [N], on every rank; None if `should_stop` cut it short. Nothing is saved."""
    final = no_draws(len(images))
    for rows, records in score(
        model, group, images, final.copy(), iw_samples, seed, should_stop, quiet=quiet
    ):
        complete = records["draws"] == iw_samples
        final[rows[complete]] = records[complete]
    return bound(final, model.dims) if final["draws"].all() else None


def batch_size(model: Model) -> int:
    """How many passes through the model one call makes: enough to be fast, few enough to stop soon."""
    if on_gpu():
        return 1024
    affordable = 2**38 * workers() // max(1, model.layout.size * model.dims)
    return 2 ** (min(max(affordable, max(8, model.micro_batch) * workers()), 1024).bit_length() - 1)


def _calls(rows: np.ndarray, done: np.ndarray, goal: int, size: int) -> Iterator[tuple[np.ndarray, range]]:
    """The images and draws of each call of the model, `size` passes at most. Begun images come first."""
    for start in map(int, np.unique(done)[::-1]):
        alike, draws = rows[done == start], min(size, goal - start)
        for first in range(0, len(alike), size // draws):
            for draw in range(start, goal, draws):
                yield alike[first : first + size // draws], range(draw, min(draw + draws, goal))
