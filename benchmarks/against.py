"""This tree's speed beside that of a git revision, run in turn, since a shared machine's speed drifts.

    python -m benchmarks.against REVISION --data DIR

Each run is one new process that trains, scores and samples through the public interface alone.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro

ROOT = Path(__file__).resolve().parents[1]
MODELS: dict[str, dict[str, Any]] = {
    "benchmark model": dict(model="flowpp-cifar10", filters=32, blocks=2, components=8, dropout_p=0, steps=5),
    "flowpp-cifar10": dict(model="flowpp-cifar10", total_bs=8, init_bs=8, steps=3),
}


@dataclass(frozen=True)
class Flags:
    revision: tyro.conf.Positional[str]
    data: Path
    """A folder with train_32x32.npy and valid_32x32.npy."""
    pairs: int = 3
    models: tuple[str, ...] = tuple(MODELS)


def measure(name: str, data: str, started: float) -> dict[str, float]:
    """Seconds to the end of step 1, and then images a second."""
    import flows

    def rate(work: Callable[[], object], count: int) -> float:
        work()  # compiles
        start = time.perf_counter()
        work()
        return count / (time.perf_counter() - start)

    settings, ends = dict(total_bs=32, valid_limit=0, sample_count=0, iw_samples=0) | MODELS[name], []
    flows.train(data=data, logdir="run", hooks=lambda _: ends.append(time.time()), **settings)
    count = 2 * settings["total_bs"]
    model, images = flows.load("run"), np.load(Path(data, "valid_32x32.npy"))[:count]
    return {
        "first step, s": ends[0] - started,
        "training": settings["total_bs"] / float(np.median(np.diff(ends))),
        "log w": rate(lambda: model.log_weight(images), count),
        "sampling": rate(lambda: model.sample(count), count),
    }


def run(tree: Path, name: str, data: Path) -> dict[str, float]:
    arguments = name, str(data.resolve()), time.time()
    program = f"import json, runpy; print(json.dumps(runpy.run_path({__file__!r})['measure']{arguments}))"
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PYTHONPATH": str(tree)}
        done = subprocess.run(
            [sys.executable, "-c", program], cwd=folder, env=environment, capture_output=True
        )
    if done.returncode:
        sys.exit(done.stderr.decode())
    return json.loads(done.stdout.splitlines()[-1])


def main(flags: Flags) -> None:
    print(f"| | {flags.revision} | this tree | ratio, median of {flags.pairs} pairs | range |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.run(
            ["git", "archive", flags.revision], cwd=ROOT, stdout=subprocess.PIPE, check=True
        )
        subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)
        for name in flags.models:
            pairs = [[run(tree, name, flags.data) for tree in (Path(old), ROOT)] for _ in range(flags.pairs)]
            for figure in pairs[0][0]:
                before, now = ([pair[side][figure] for pair in pairs] for side in (0, 1))
                ratios = np.divide(now, before)
                cells = [f"{statistics.median(values):.3g}" for values in (before, now, ratios)]
                spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
                print(f"| {name}: {figure} | {' | '.join(cells)} | {spread} |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Flags))
