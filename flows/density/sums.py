"""All that has to be remembered of an image's importance weights: one record, whatever their number.

With weights w_1 … w_K and d = H W C,

    bound = -(log Σ w - log K) / (d ln 2)      ELBO = -Σ log w / (K d ln 2)      ESS = (Σ w)² / Σ w²

Draws are added one by one in float64, so a record does not depend on how they were cut into batches.
"""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from flows.density.bound import Terms

TERMS = ("dequantization", "augmentation", "flow")
BIT = math.log(2)  # in nats

RECORD = np.dtype(
    [
        ("draws", "<i4"),
        ("non_finite", "<i4"),  # how many of the draws gave a NaN or an infinite log w
        ("log_sum", "<f8"),  # log Σ w
        ("log_sum_squares", "<f8"),  # log Σ w²
        *[(term, "<f8") for term in TERMS],  # Σ of that term of log w, in nats
        ("pair_gains", "<f8"),  # Σ over pairs of draws of log((w + w') / 2) - (log w + log w') / 2
        ("last", "<f8"),  # the newest log w
    ]
)


def no_draws(count: int) -> np.ndarray:
    """The records of `count` images before their first draw."""
    sums = np.zeros(count, RECORD)
    sums["log_sum"] = sums["log_sum_squares"] = -np.inf
    return sums


def add_draws(sums: np.ndarray, terms: "Terms") -> np.ndarray:
    """Continue the records `sums` [N] with `terms` [N, D]: the records [N, D] after each further draw."""
    log_weight = terms.log_weight
    increments = {
        "draws": (np.add, np.ones(log_weight.shape)),
        "non_finite": (np.add, ~np.isfinite(log_weight)),
        "log_sum": (np.logaddexp, log_weight),
        "log_sum_squares": (np.logaddexp, 2 * log_weight),
        **{term: (np.add, getattr(terms, term)) for term in TERMS},
    }
    running = np.empty(log_weight.shape, RECORD)
    with np.errstate(invalid="ignore"):  # a NaN is counted, and spoils its image's result
        for name, (add, values) in increments.items():
            running[name] = add.accumulate(np.column_stack([sums[name], values]), axis=1)[:, 1:]
        running["last"] = log_weight
        half = np.diff(np.column_stack([sums["last"], log_weight])) / 2
        gains = np.where(running["draws"] % 2, 0, np.logaddexp(half, -half) - math.log(2))
        running["pair_gains"] = np.column_stack([sums["pair_gains"], gains]).cumsum(axis=1)[:, 1:]
    return running


def draw_until(
    goal: int, sums: np.ndarray, draw: Callable[[np.ndarray, range], "Terms"], size: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The loop over importance draws: bring the records `sums` [N] to `goal` draws each, in place.

    `draw(positions, numbers)` gives the terms of those draws of those images, `size` at most in one call.
    After each call this yields the positions, and their records [n, D] after each draw. Images that have been
    begun come first.
    """
    done = sums["draws"].copy()
    for start in map(int, np.unique(done[done < goal])[::-1]):
        alike, count = np.flatnonzero(done == start), min(size, goal - start)
        for first in range(0, len(alike), size // count):
            positions = alike[first : first + size // count]
            for number in range(start, goal, count):
                terms = draw(positions, range(number, min(number + count, goal)))
                running = add_draws(sums[positions], terms)
                sums[positions] = running[:, -1]
                yield positions, running


def milestones(iw_samples: int) -> list[int]:
    """The numbers of draws at which the bound is reported: 1, 2, 4, … and `iw_samples` itself."""
    return sorted({2**power for power in range(iw_samples.bit_length())} | {iw_samples})


def bound(sums: np.ndarray, scale: float | np.ndarray) -> np.ndarray:
    """The importance-weighted bound. `scale` is an image's nats for each unit: H W C ln 2 for bits/dim."""
    return (np.log(sums["draws"]) - sums["log_sum"]) / scale


def elbo_terms(sums: np.ndarray, scale: float | np.ndarray) -> dict[str, np.ndarray]:
    """The `TERMS` of the ELBO, averaged over the draws, in the unit of `bound`."""
    return {term: 0.0 - sums[term] / sums["draws"] / scale for term in TERMS}  # never -0.0


def effective_sample_size(sums: np.ndarray) -> np.ndarray:
    """From 1, when one weight outweighs the rest, to K, when all are equal."""
    with np.errstate(invalid="ignore"):
        return np.exp(2 * sums["log_sum"] - sums["log_sum_squares"])
