"""All that has to be remembered of an image's importance weights: one record, whatever their number.

With weights w_1 … w_K and d = H W C,

    bound = -(log Σ w - log K) / (d ln 2)      ELBO = -Σ log w / (K d ln 2)      ESS = (Σ w)² / Σ w²

Draws are added one by one in float64, so a record does not depend on how they were cut into batches.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from flows.models.bound import Terms

TERMS = ("dequantization", "augmentation", "flow")

SUMS = np.dtype(
    [
        ("draws", "<i4"),
        ("non_finite", "<i4"),  # how many of the draws gave a NaN or an infinite log w
        ("log_sum", "<f8"),  # log Σ w
        ("log_sum_squares", "<f8"),  # log Σ w²
        *[(term, "<f8") for term in TERMS],  # Σ of that term of log w, in nats
    ]
)


def no_draws(count: int) -> np.ndarray:
    """The records of `count` images before their first draw."""
    sums = np.zeros(count, SUMS)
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
    running = np.empty(log_weight.shape, SUMS)
    with np.errstate(invalid="ignore"):  # a NaN is counted, and spoils its image's result
        for name, (add, values) in increments.items():
            running[name] = add.accumulate(np.column_stack([sums[name], values]), axis=1)[:, 1:]
    return running


def milestones(iw_samples: int) -> list[int]:
    """The numbers of draws at which the bound is reported: 1, 2, 4, … and `iw_samples` itself."""
    return sorted({2**power for power in range(iw_samples.bit_length())} | {iw_samples})


def in_bits(nats: Any, dims: int) -> Any:
    """Nats for a whole image of `dims` values, as bits for each."""
    return nats / (dims * math.log(2))


def bound(sums: np.ndarray, dims: int) -> np.ndarray:
    """The importance-weighted bound, in bits/dim."""
    return in_bits(np.log(sums["draws"]) - sums["log_sum"], dims)


def elbo_term(sums: np.ndarray, term: str, dims: int) -> np.ndarray:
    """One of the `TERMS` of the ELBO, averaged over the draws, in bits/dim."""
    return 0.0 - in_bits(sums[term] / sums["draws"], dims)  # never -0.0


def effective_sample_size(sums: np.ndarray) -> np.ndarray:
    """From 1, when one weight outweighs the rest, to K, when all are equal."""
    with np.errstate(invalid="ignore"):
        return np.exp(2 * sums["log_sum"] - sums["log_sum_squares"])
