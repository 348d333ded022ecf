"""How often the interval of `flows evaluate --tolerance` holds the full figure, and what it costs.

    python -m benchmarks.tolerance --runs RUN [RUN ...] --data DIR

Each run's log-weights are drawn once and stored. Every seed then makes a test set from them, by taking
images with replacement and shuffling each one's draws, and gives it to the estimator. Synthetic cases follow.
"""

import math
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import tyro
from scipy.special import logsumexp

import flows
from flows.data.store import open_images
from flows.density.sums import add_draws, milestones, no_draws
from flows.evaluation.estimate import DrawPlan

DIMS = 3072
SYNTHETIC = (
    "alike",
    "lognormal",
    "student",
    "rare wide",
    "rare skewed",
    "rare long tail",
    "rare bad draws",
    "rare spikes",
)


class Coverage(NamedTuple):
    covered: float
    """The share of the seeds whose interval held the full figure."""
    bias: float
    bias_stderr: float
    saving: float
    """The full evaluation's passes over the mean of the estimates'."""


def synthetic(case: str, count: int, iw_samples: int) -> np.ndarray:
    """Log-weights [count, K] in nats. An ordinary image has the spread of a small Flow++."""
    rng, shape = np.random.default_rng(0), (count, iw_samples)
    usual = rng.normal(size=shape) * rng.lognormal(math.log(10), 0.2, (count, 1))
    rare = (np.arange(count) < count // 100)[:, None]
    cases = {
        "alike": lambda: usual,
        "lognormal": lambda: usual * rng.lognormal(-0.5, 1, (count, 1)),
        "student": lambda: 10 * rng.standard_t(5, shape),
        "rare wide": lambda: np.where(rare, 50 * usual, usual),
        "rare skewed": lambda: np.where(rare, -rng.exponential(500, shape), usual),
        "rare long tail": lambda: np.where(rare, rng.exponential(100, shape), usual),
        "rare bad draws": lambda: usual - 1000 * (rng.random(shape) < 0.001),
        "rare spikes": lambda: usual + 1000 * (rare & (np.arange(iw_samples) == 0)),
    }
    return cases[case]() + rng.normal(-8000, 1000, (count, 1))


def coverage(stored: np.ndarray, count: int, tolerance: float, seeds: int, dims: int = DIMS) -> Coverage:
    """Estimate the bound of `count` images drawn from the `stored` log-weights [N, K], once for each seed."""
    iw_samples = stored.shape[1]
    scale = dims * math.log(2)
    bounds = (math.log(iw_samples) - logsumexp(stored, axis=1)) / scale
    trials = []
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        images = rng.integers(len(stored), size=count)
        orders = rng.permuted(np.tile(np.arange(iw_samples), (256, 1)), axis=1)
        order_of, shifts = rng.integers(len(orders), size=count), rng.integers(iw_samples, size=(count, 1))
        tables, newest = {draws: no_draws(count) for draws in milestones(iw_samples)}, no_draws(count)
        plan = DrawPlan(tables.__getitem__, count, scale, iw_samples, tolerance, seed)
        for wanted, goal in plan:
            for start in np.unique(newest["draws"][wanted]):
                if start < goal:
                    rows = wanted[newest["draws"][wanted] == start]
                    columns = (orders[order_of[rows], start:goal] + shifts[rows]) % iw_samples
                    values = stored[images[rows, None], columns]
                    none = np.zeros_like(values)
                    terms: Any = SimpleNamespace(
                        log_weight=values, flow=values, dequantization=none, augmentation=none
                    )
                    running = add_draws(newest[rows], terms)
                    newest[rows] = running[:, -1]
                    for draws in (draws for draws in tables if start < draws <= goal):
                        tables[draws][rows] = running[:, draws - start - 1]
        error = reach = 0.0
        if found := plan.estimate:
            figure = found.bound(tables[found.draws], tables[iw_samples][found.subset], scale)
            error, reach = figure - bounds[images].mean(), found.half_width
        trials.append((abs(error) <= reach <= tolerance, error, newest["draws"].sum()))
    held, errors, passes = np.array(trials).T
    return Coverage(
        held.mean(), errors.mean(), errors.std() / math.sqrt(seeds), count * iw_samples / passes.mean()
    )


def log_weights(run: Path, data: Path, images: int, iw_samples: int) -> tuple[np.ndarray, int]:
    """Of a sample of the test images, kept in the run folder; and the values in one image."""
    pixels = open_images(data, "valid").sample(images).read(range(images))
    if not (file := run / f"log-weights-{images}x{iw_samples}.npy").exists():
        model = flows.load(run)
        np.save(
            file,
            model.draw_terms(
                model.space.to_model(pixels), np.arange(images), range(iw_samples), 0
            ).log_weight,
        )
    return np.load(file), pixels[0].size


def main(
    runs: tuple[Path, ...] = (),
    data: Path = Path("data/cifar10"),
    images: int = 400,
    iw_samples: int = 64,
    count: int = 10_000,
    tolerances: tuple[float, ...] = (0.001,),
    seeds: int = 400,
    cases: tuple[str, ...] = SYNTHETIC,
) -> None:
    """Print a row for each run, synthetic case and tolerance.

    Args:
        runs: Trained models.
        data: A folder with their test images.
        images: How many images' log-weights to store.
        iw_samples: How many draws of each. The synthetic cases have 1,024.
        count: Images in each simulated test set.
        tolerances: The values of --tolerance.
        seeds: Simulated evaluations for each row.
        cases: The synthetic cases.
    """
    sets = {run.name: log_weights(run, data, images, iw_samples) for run in runs}
    sets |= {case: (synthetic(case, 4000, 1024), DIMS) for case in cases}
    print("| log-weights | K | T | covered | bias | fewer passes |\n|---|---|---|---|---|---|")
    for name, (stored, dims) in sets.items():
        for tolerance in tolerances:
            found = coverage(stored, count, tolerance, seeds, dims)
            print(
                f"| {name} | {stored.shape[1]} | {tolerance} | {found.covered:.1%} | "
                f"{found.bias:+.5f} ± {found.bias_stderr:.5f} | {found.saving:.0f}× |",
                flush=True,
            )


if __name__ == "__main__":
    tyro.cli(main)
