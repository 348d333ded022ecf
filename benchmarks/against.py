"""This tree's speed beside that of a git revision, run in turn, since a shared machine's speed drifts.

    python -m benchmarks.against REVISION --data DIR

Each tree has a process that trains, scores and samples through the public interface alone. They take
turns of a few seconds, one step or one call at a time, while the other waits.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tyro

ROOT = Path(__file__).resolve().parents[1]
MODELS: dict[str, dict[str, Any]] = {
    "benchmark model": dict(model="flowpp-cifar10", filters=32, blocks=2, components=8, dropout_p=0),
    "flowpp-cifar10": dict(model="flowpp-cifar10", total_bs=8, init_bs=8),
}


@dataclass(frozen=True)
class Flags:
    revision: tyro.conf.Positional[str]
    data: Path
    """A folder with train_32x32.npy and valid_32x32.npy."""
    pairs: int = 7
    """Turns of each tree, for each rate."""
    starts: int = 3
    """Processes of each tree, for the time to the first step."""
    models: tuple[str, ...] = tuple(MODELS)


def measure(name: str, data: str, pairs: int, started: float) -> None:
    """Print the seconds to the end of step 1, and then the images a second of each turn."""
    import flows

    settings: dict[str, Any] = dict(total_bs=32, steps=1 + pairs, valid_limit=0, sample_count=0, iw_samples=0)
    settings |= MODELS[name]
    count = settings["total_bs"]

    def end_turn(is_rate: bool = True) -> None:
        nonlocal started
        seconds = time.time() - started
        input(f"{count / seconds if is_rate else seconds}\n")
        started = time.time()

    flows.train(data=data, logdir="run", hooks=lambda trainer: end_turn(trainer.step > 1), **settings)
    model, images = flows.load("run"), np.load(Path(data, "valid_32x32.npy"))[:count]
    for work in lambda: model.log_weight(images), lambda: model.sample(count):
        work()  # compiles
        started = time.time()
        for _ in range(pairs):
            work()
            end_turn()


def turns(tree: Path, name: str, flags: Flags) -> Generator[float, None, None]:
    """The figures of a new process, which works only while the next one is awaited."""
    arguments = name, str(flags.data.resolve()), flags.pairs, time.time()
    command = [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r})['measure']{arguments}"]
    pipes: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    environment = os.environ | {"PYTHONPATH": str(tree), "FLOWS_CACHE": "off"}  # every start is a first one
    with tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(command, cwd=folder, env=environment, **pipes)
        assert process.stdout
        try:
            for line in process.stdout:
                yield float(line)
                print(file=process.stdin, flush=True)
            sys.exit(f"{name} failed in {tree}")
        finally:
            process.kill()
            process.wait()


def show(label: str, pairs: list[tuple[float, float]]) -> None:
    before, now = np.transpose(pairs)
    ratios = now / before
    cells = " | ".join(f"{np.median(values):.3g}" for values in (before, now, ratios))
    print(f"| {label} | {cells} | {ratios.min():.2f} to {ratios.max():.2f} |", flush=True)


def main(flags: Flags) -> None:
    print(f"| | {flags.revision} | this tree | median ratio | range |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.run(
            ["git", "archive", flags.revision], cwd=ROOT, stdout=subprocess.PIPE, check=True
        )
        subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)
        for name in flags.models:
            firsts = []
            for _ in range(flags.starts):  # a pair's processes end when it is dropped
                pairs = zip(turns(Path(old), name, flags), turns(ROOT, name, flags), strict=True)
                firsts.append(next(pairs))
            show(f"{name}: first step, s", firsts)
            for figure in "training", "log w", "sampling":
                show(f"{name}: {figure}", list(itertools.islice(pairs, flags.pairs)))
            del pairs


if __name__ == "__main__":
    main(tyro.cli(Flags))
