"""An image's running sums, with what an estimate needs besides: the gains of its draws two by two."""

import math
from typing import TYPE_CHECKING

import numpy as np

from flows.models import sums

if TYPE_CHECKING:
    from flows.models.bound import Terms

RECORD = np.dtype([*sums.SUMS.descr, ("pair_gains", "<f8"), ("last", "<f8")])
"""`pair_gains` is Σ log((w + w') / 2) - (log w + log w') / 2 over the pairs; `last` is the newest log w."""


def widen(plain: np.ndarray, rest: float = 0.0) -> np.ndarray:
    """Running sums as records, whose other fields are `rest`."""
    records = np.empty(plain.shape, RECORD)
    for name in RECORD.names or ():
        records[name] = plain[name] if name in (plain.dtype.names or ()) else rest
    return records


def no_draws(count: int) -> np.ndarray:
    return widen(sums.no_draws(count))


def add_draws(records: np.ndarray, terms: "Terms") -> np.ndarray:
    """Continue `records` [N] with `terms` [N, D]: the records [N, D] after each further draw."""
    running = widen(sums.add_draws(records, terms))
    running["last"] = terms.log_weight
    with np.errstate(invalid="ignore"):
        half = np.diff(np.column_stack([records["last"], running["last"]])) / 2
        gains = np.where(running["draws"] % 2, 0, np.logaddexp(half, -half) - math.log(2))
    running["pair_gains"] = np.column_stack([records["pair_gains"], gains]).cumsum(axis=1)[:, 1:]
    return running


def repeated(records: np.ndarray, draws: int) -> np.ndarray:
    """What the `records` of one draw would become, if all further draws were the same."""
    more = records.copy()
    for name in ("draws", "non_finite", *sums.TERMS):
        more[name] *= draws
    for name in ("log_sum", "log_sum_squares"):
        more[name] += math.log(draws)
    return more


def elbo(records: np.ndarray, dims: int) -> np.ndarray:
    """In bits/dim."""
    with np.errstate(invalid="ignore"):
        return np.sum([sums.elbo_term(records, term, dims) for term in sums.TERMS], axis=0)


def pair_gain(records: np.ndarray, dims: int) -> np.ndarray:
    """How far the bound of two draws lies below the ELBO, on average, in bits/dim."""
    return sums.in_bits(records["pair_gains"] / (records["draws"] // 2), dims)
