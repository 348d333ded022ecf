"""The K-sample bound of a data set, estimated from a few draws for every image and K for a few.

An image's bound is its ELBO less a *gain*. A *pair gain* is the gain of just two draws. Both grow with
the spread of log w, nearly in proportion. So, with means over all images and sums over a random subset,

    bound ≈ mean ELBO - ratio × mean pair gain        ratio = Σ gain / Σ pair gain

Any pair of draws gives an unbiased ELBO and pair gain, so the means need two draws of each image, and a
rare image of wide spread counts in them even if the subset misses it. Such images are also likelier to be
in the subset, by priority sampling (Duffield, Lund and Thorup 2007), and weigh that much less there.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy.special import stdtrit

from flows import seeds
from flows.density.sums import bound
from flows.evaluation.figures import elbo, pair_gain

CONFIDENCE = 0.95
FIRST_SUBSET = 32
GROWTH = 1.2
CAUTION = 1.15
"""Widens the interval. A subset that stops growing when its variance looks small tends to understate it."""
WIDE = 9
"""An image is wide if its pair gain is over this many times the mean, which chance alone seldom gives."""
WIDE_DOUBT = 6
"""How many times its predicted gain a wide image may be off by. A long upper tail shows little in a pair."""

Request = tuple[np.ndarray, int]
"""Positions of images, and the number of draws that they are to reach."""


@dataclass(frozen=True, eq=False)
class Estimate:
    """Which draws an estimate rests on, and how close it is."""

    draws: int
    """How many every image had."""
    subset: np.ndarray
    """The positions of the images that had all K."""
    chances: np.ndarray
    """The chance that each of those had of being chosen."""
    half_width: float = math.nan
    """Of the interval around `bound`, for the figure of the full evaluation."""

    def mean(self, values: np.ndarray) -> float:
        """The mean over all images of what is known only for the subset."""
        return float(np.average(values, weights=1 / self.chances))

    def ratio(self, deep: np.ndarray, scale: float) -> float:
        """Gain over pair gain, from the subset's records `deep`."""
        pairs = self.mean(pair_gain(deep, scale))
        return 1.0 if pairs <= 0 else self.mean(elbo(deep, scale) - bound(deep, scale)) / pairs

    def bound(self, shallow: np.ndarray, deep: np.ndarray, scale: float) -> float:
        """The mean bound at the K of `deep`, from every image's records `shallow`."""
        return float(np.mean(elbo(shallow, scale) - self.ratio(deep, scale) * pair_gain(shallow, scale)))


@dataclass
class DrawPlan:
    """What to draw, request by request. The sequence depends on the seed, never on what was saved before."""

    at: Callable[[int], np.ndarray]
    """Every image's record at a number of draws. It must hold the answer to each request before the next."""
    count: int
    scale: float
    """Nats in an image for each unit of its score."""
    iw_samples: int
    tolerance: float | None
    seed: int
    estimate: Estimate | None = None
    """The latest; None once the plan is to take every image to K."""
    _taken: set[int] = field(default_factory=set)

    @property
    def draws(self) -> int:
        """How many it has asked for."""
        if found := self.estimate:
            return self.count * found.draws + len(self._taken) * (self.iw_samples - found.draws)
        return self.count * self.iw_samples

    def __iter__(self) -> Iterator[Request]:
        everyone, draws, size = np.arange(self.count), 2, FIRST_SUBSET
        while self.tolerance and size < self.count and 2 * draws <= self.iw_samples:
            yield everyone, draws
            with np.errstate(invalid="ignore", over="ignore"):  # a NaN ends the plan, and is reported
                subset, chances = self._choose(size, draws)
            self._taken.update(subset.tolist())
            yield subset, self.iw_samples
            with np.errstate(invalid="ignore", over="ignore"):
                sampling, noise = self._variances(Estimate(draws, subset, chances))
            reach = CAUTION * stdtrit(size - 1, (1 + CONFIDENCE) / 2) * math.sqrt(sampling + noise)
            self.estimate = Estimate(draws, subset, chances, float(reach))
            if not self.tolerance < reach < math.inf:
                return
            # Each variance falls as its cost rises. Spend where a pass buys more.
            if noise / (2 * self.count * draws) > sampling / (size * self.iw_samples):
                draws *= 2
            else:
                size = math.ceil(GROWTH * size)
        self.estimate = None
        yield everyone, self.iw_samples

    def _choose(self, size: int, draws: int) -> tuple[np.ndarray, np.ndarray]:
        """A subset and the chances of its images. It holds every smaller one that these `draws` chose."""
        spread = np.nan_to_num(pair_gain(self.at(draws), self.scale), nan=0, posinf=0)
        favour = np.maximum(spread, max(spread.mean(), 1e-12))
        turns = seeds.generator(self.seed, "subset").random(self.count) / favour
        order = np.argsort(turns)
        return order[:size], np.minimum(1, favour[order[:size]] * turns[order[size]])

    def _variances(self, estimate: Estimate) -> tuple[float, float]:
        """What the choice of the subset and the fewness of the others' draws each add to the error."""
        scale, draws, chances = self.scale, estimate.draws, estimate.chances
        shallow, deep = self.at(draws), self.at(self.iw_samples)[estimate.subset]
        ratio, pairs = estimate.ratio(deep, scale), pair_gain(shallow, scale)
        gains = elbo(deep, scale) - bound(deep, scale)
        residuals = gains - ratio * pair_gain(deep, scale)
        sampling = np.sum((1 - chances) * (residuals / chances) ** 2) / np.sum(1 / chances) ** 2
        # A subset whose pair gains are small beside the whole set's has its ratio carried further.
        if pairs.mean() > (seen := estimate.mean(pair_gain(deep, scale))) > 0:
            sampling *= (pairs.mean() / seen) ** 2
        # The next image might have had no gain, or twice as much, however alike these ones are.
        sampling += (1 - len(deep) / self.count) * (ratio * pairs.mean() / len(deep)) ** 2
        # Wide images may have a ratio of their own, so the subset must hold several if they matter.
        wide = pairs > WIDE * pairs.mean()
        unseen = np.delete(pairs * wide, estimate.subset).sum() / self.count
        sampling += (WIDE_DOUBT * ratio * unseen / (1 + wide[estimate.subset].sum())) ** 2

        # Half of an image's draws differ from all of them by as much as those differ from infinitely many.
        half = self.at(draws // 2)
        change = elbo(half, scale) - elbo(shallow, scale)
        if draws > 2:
            noise = np.mean((change - ratio * (pair_gain(half, scale) - pairs)) ** 2)
        else:  # one draw has no pair gain: take all the variation between images for noise
            noise = (np.sqrt(np.mean(change**2)) + ratio * pairs.std()) ** 2
        return float(sampling), float(noise) * (1 - draws / self.iw_samples) / self.count
