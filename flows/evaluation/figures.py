"""From each image's running sums (`flows.density.sums`) to its scores, and from those to means.

`scale` is the number of nats in an image for each unit of its score: H W C ln 2 for bits/dim. It is one
number, or one for each image.
"""

import math
from typing import Any

import numpy as np

from flows.density import sums

ROUNDING = 1e-5  # of a score: float32 results may differ by this much


def elbo(records: np.ndarray, scale: Any) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return np.sum(list(sums.elbo_terms(records, scale).values()), axis=0)


def pair_gain(records: np.ndarray, scale: Any) -> np.ndarray:
    """How far the bound of two draws lies below the ELBO, on average."""
    return records["pair_gains"] / (records["draws"] // 2) / scale


def repeated(records: np.ndarray, draws: int) -> np.ndarray:
    """What the `records` of one draw would become if all further draws were the same, as an exact model's."""
    more = records.copy()
    for name in ("draws", "non_finite", *sums.TERMS):
        more[name] *= draws
    for name in ("log_sum", "log_sum_squares"):
        more[name] += math.log(draws)
    return more


def mean(values: np.ndarray, sizes: np.ndarray | None = None) -> float:
    """Over images, each weighted by its size."""
    with np.errstate(invalid="ignore"):
        return float(np.average(values, weights=sizes))


def standard_error(values: np.ndarray, sizes: np.ndarray | None = None) -> float | None:
    """Of `mean`, and None for a single value. For equal sizes it is the sample deviation over √N."""
    if len(values) < 2:
        return None
    weights = 1.0 if sizes is None else sizes / sizes.mean()
    with np.errstate(invalid="ignore"):
        squares = (weights * (values - mean(values, sizes))) ** 2
        return float(np.sqrt(squares.mean() / (len(values) - 1)))
