"""Drawing importance weights on all ranks. Each image belongs to one rank; they meet only now and then."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flows.backend import on_gpu, workers
from flows.data.store import ImageSet
from flows.distributed import Group
from flows.evaluation.records import add_draws, no_draws
from flows.meter import Meter
from flows.models.model import Model
from flows.models.sums import bound, milestones

ROUND_SECONDS = 8.0


class News(NamedTuple):
    """What the ranks have done since they last met."""

    draws: int
    rows: np.ndarray
    """Of the data. A row may come several times."""
    records: np.ndarray
    """One that each of them has reached."""


@dataclass(frozen=True, eq=False)
class Scorer:
    """All that log w depends on, apart from the row and the number of the draw."""

    model: Model
    images: ImageSet
    labels: np.ndarray | None
    seed: int

    def inputs(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Their levels and labels."""
        levels = self.model.to_levels(self.images.read(rows))
        return levels, None if self.labels is None else self.labels[rows]

    def score(
        self,
        group: Group,
        rows: np.ndarray,
        starts: np.ndarray,
        goal: int,
        should_stop: Callable[[], bool],
        round_seconds: float = ROUND_SECONDS,
        quiet: bool = False,
    ) -> Iterator[News]:
        """Bring `rows` from their records `starts` to `goal` draws, with news about every `round_seconds`.

        The clock decides only when the ranks meet, never what is computed. All end together: when done, or
        once `should_stop` is true on any rank.
        """
        records, wanted = starts.copy(), milestones(goal)
        mine = np.flatnonzero(starts["draws"] < goal)[group.rank :: group.size]
        calls = _calls(mine, starts["draws"][mine], goal, batch_size(self.model))
        done, total, quota = int(starts["draws"].sum(dtype=np.int64)), len(rows) * goal, 1
        with Meter(done, total, "draws", shown=group.is_chief and not quiet) as meter:
            while done < total:
                began, news = time.monotonic(), []
                for places, draws in itertools.islice(calls, quota):
                    if should_stop():
                        break
                    levels, labels = self.inputs(rows[places])
                    terms = self.model.draw_terms(levels, rows[places], draws, self.seed, labels)
                    running = add_draws(records[places], terms)
                    records[places] = running[:, -1]
                    kept = running[:, np.isin(running["draws"][0], [*wanted, draws.stop])]
                    news.append(News(running.size, np.repeat(rows[places], kept.shape[1]), kept.ravel()))
                reports = group.allgather((news, time.monotonic() - began, should_stop()))
                everyones, seconds, stops = zip(*reports, strict=True)
                if news := list(itertools.chain(*everyones)):
                    counts, owners, reached = zip(*news, strict=True)
                    done += sum(counts)
                    meter.advance(sum(counts))
                    yield News(sum(counts), np.concatenate(owners), np.concatenate(reached))
                if any(stops):
                    return
                quota = max(1, min(8 * quota, int(quota * round_seconds / max(1e-6, *seconds))))

    def why_not_finite(self, row: int) -> str:
        """The likely cause of a non-finite weight for this image."""
        model, (levels, labels) = self.model, self.inputs(np.array([row]))
        if not np.isfinite(model.weights).all():
            return model.why_not_finite()
        layer = model.first_non_finite(levels, self.seed, 0, [0], labels)
        cause = f"the model fails at {layer}" if layer else "the model overflows on some draws"
        return (
            f"{cause}; try {'--precision float64, or ' * (model.precision != 'float64')}an earlier checkpoint"
        )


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
    scorer, goal = Scorer(model, images, labels, seed), 1 if model.parts.exact else iw_samples
    final = no_draws(len(images))
    for _, rows, records in scorer.score(
        group, np.arange(len(final)), final.copy(), goal, should_stop, quiet=quiet
    ):
        complete = records["draws"] == goal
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
