"""Speed and memory of the plain commands, as a share of this machine's matrix-product rate.

Every figure comes from running `flows` in a new process. Training rates are read from the run's log, after
its first step. Other rates are the extra work of a long command over a short one, by the extra time.
"""

import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro

from benchmarks.footprint import Footprint, run_flows
from flows.data.photos import write_demo_data

BENCHMARK_MODEL = "--model flowpp-cifar10 --filters 32 --blocks 2 --components 8 --dropout-p 0"
FULL_MODEL = "--model flowpp-cifar10 --init-bs 8 --valid-limit 0 --sample-count 0 --iw-samples 0"
GFLOP = {"training": 3 * 1.63, "log w": 1.63, "sampling": 0.854}  # per image, of the plain formulas


@dataclass(frozen=True)
class Flags:
    data: Path | None = None
    """A folder of 32×32 colour images; by default the demo's photographs."""
    full_size: bool = True
    """Whether to measure flowpp-cifar10 at its published size too."""


def matrix_product_rate() -> float:
    """GFLOP/s of NumPy on 2048² float32 matrices: the median of 9 products."""
    matrix, seconds = np.random.default_rng(0).random((2048, 2048), np.float32), []
    for _ in range(9):
        start = time.perf_counter()
        _ = matrix @ matrix
        seconds.append(time.perf_counter() - start)
    return 2 * 2048**3 / float(np.median(seconds)) / 1e9


def measured(*arguments: object) -> tuple[Footprint, float]:
    """The command's time and memory, and the mean of the matrix-product rates before and after it."""
    before, used = matrix_product_rate(), run_flows(*arguments)
    return used, (before + matrix_product_rate()) / 2


class Table:
    """Prints a row per measurement. A shared machine's speed drifts, so each row has its own limit."""

    def __init__(self, data: Path) -> None:
        self.data = data
        print(
            "| | per second | limit, GFLOP/s | share | peak memory | first step |\n|---|---|---|---|---|---|"
        )

    def row(
        self, name: str, rate: float, gflop: float | None, limit: float, used: Footprint, first: str = ""
    ) -> None:
        share = f"{rate * gflop / limit:.0%}" if gflop else ""
        print(
            f"| {name} | {rate:.3g} | {limit:.0f} | {share} | {used.resident_mb / 1000:.2f} GB | {first} |",
            flush=True,
        )

    def train(self, name: str, run: Path, flags: str, batch: int, steps: int, gflop: float | None) -> None:
        options = f"{flags} --total-bs {batch} --steps {steps} --steps-per-log 1".split()
        used, limit = measured("train", "--data", self.data, "--logdir", run, *options)
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        seconds = [line["seconds"] for line in lines if "bpd" in line]
        rate = batch * (steps - 1) / (seconds[-1] - seconds[0])
        self.row(name, rate, gflop, limit, used, f"{seconds[0]:.1f} s")

    def marginal(
        self, command: list[object], runs: dict[str, tuple[list[object], int]], gflop: float | None
    ) -> None:
        """`runs` maps a row's name to its flags and its amount of work; the first is the short one."""
        (_, (flags, least)), *others = runs.items()
        short = run_flows(*command, *flags)
        for name, (flags, work) in others:
            used, limit = measured(*command, *flags)
            if used.seconds > short.seconds:
                self.row(name, (work - least) / (used.seconds - short.seconds), gflop, limit, used)
            else:
                print(f"| {name} | lost in the noise of start-up | | | | |", flush=True)

    def evaluate(
        self, name: str, run: Path, ranks: int, sizes: list[tuple[int, int]], gflop: float | None
    ) -> None:
        runs: dict[str, tuple[list[object], int]] = {}
        for n, k in sizes:
            # An evaluation reuses the draws that it finds beside its result, so each gets an empty folder.
            result = Path(tempfile.mkdtemp(dir=run), "result.json")
            runs[f"{name}, {n} images, K = {k}"] = ["--limit", n, "--iw-samples", k, "--json", result], n * k
        self.marginal(["evaluate", run, "--data", self.data, "--ranks", ranks], runs, gflop)

    def sample(self, name: str, run: Path, counts: list[int], gflop: float | None) -> None:
        self.marginal(
            ["sample", run, "--out", run / "samples.npy"],
            {f"{name}, {count} images": (["--count", count], count) for count in counts},
            gflop,
        )


def main(flags: Flags) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data = flags.data or Path(scratch, "data")
        if flags.data is None:
            write_demo_data(data)
        table = Table(data)
        one, two = Path(scratch, "one"), Path(scratch, "two")
        table.train("training", one, BENCHMARK_MODEL, 32, 8, GFLOP["training"])
        table.train("training, 2 ranks", two, f"{BENCHMARK_MODEL} --ranks 2", 32, 8, GFLOP["training"])
        table.evaluate("log w", one, 1, [(16, 1), (16, 12), (16, 120), (160, 12)], GFLOP["log w"])
        table.evaluate("log w, 2 ranks", one, 2, [(16, 1), (16, 64)], GFLOP["log w"])
        table.sample("sampling", one, [16, 1024], GFLOP["sampling"])
        if flags.full_size:
            run = Path(scratch, "full")
            table.train("full size: training, batch 8", run, FULL_MODEL, 8, 3, None)
            table.evaluate("full size: log w", run, 1, [(4, 1), (4, 16)], None)
            table.sample("full size: sampling", run, [4, 32], None)


if __name__ == "__main__":
    main(tyro.cli(Flags))
