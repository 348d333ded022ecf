"""Seconds from launch to the end of the next step: in a first run, a resumed one, and one with another seed.

    python -m benchmarks.startup [--against CHECKOUT] [--data DIR]

Each round begins with an empty cache of compiled programs. With --against, that checkout takes turns with
this one, since a shared machine's speed drifts.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tyro

from flows.data.photos import write_demo_data

ROOT = Path(__file__).resolve().parents[1]
MODEL = dict(model="flowpp-cifar10", filters=32, blocks=2, components=8, dropout_p=0, total_bs=32)
ONLY_TRAIN = dict(valid_limit=0, sample_count=0, iw_samples=0)
LAUNCHES = {
    "first run": dict(logdir="a", steps=1),
    "resumed": dict(logdir="a", steps=2),
    "second seed": dict(logdir="b", steps=1, seed=1),
}
PROGRAM = """
import json, sys, time
import flows
flows.train(hooks=lambda trainer: print(time.time(), flush=True), **json.loads(sys.argv[1]))
"""


@dataclass(frozen=True)
class Flags:
    against: Path | None = None
    """A checkout of another version."""
    data: Path | None = None
    """A folder of 32×32 colour images; by default the demo's photographs."""
    rounds: int = 3


def seconds_to_step(tree: Path, folder: Path, settings: dict[str, object]) -> float:
    folder.mkdir(exist_ok=True)
    environment = os.environ | {"PYTHONPATH": str(tree.resolve()), "FLOWS_CACHE": str(folder / "cache")}
    command, started = [sys.executable, "-c", PROGRAM, json.dumps(settings)], time.time()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout.split()[0]) - started


def main(flags: Flags) -> None:
    trees = [ROOT, flags.against] if flags.against else [ROOT]
    seconds = np.zeros((len(LAUNCHES), len(trees), flags.rounds))
    with tempfile.TemporaryDirectory() as scratch:
        data = (flags.data or Path(scratch, "data")).resolve()
        if flags.data is None:
            write_demo_data(data)
        for round_number in range(flags.rounds):
            for row, launch in enumerate(LAUNCHES.values()):
                for column, tree in enumerate(trees):
                    settings = MODEL | ONLY_TRAIN | launch | {"data": str(data)}
                    folder = Path(scratch, f"{round_number}-{column}")
                    seconds[row, column, round_number] = seconds_to_step(tree, folder, settings)
    columns = ["this tree, s", "the other, s", "median ratio"] if flags.against else ["seconds"]
    print(f"| | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
    for name, times in zip(LAUNCHES, seconds, strict=True):
        cells = [*times, times[0] / times[1]] if flags.against else times
        print(f"| {name} | {' | '.join(f'{np.median(cell):.3g}' for cell in cells)} |")


if __name__ == "__main__":
    main(tyro.cli(Flags))
