"""`flows demo`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flows.cli.parse import parse


@dataclass(frozen=True)
class Flags:
    """Train a small flow on patches of bundled photographs, evaluate it, and draw samples."""

    out: Path = Path("runs/demo")
    """The folder for the data, the run and the sample grid. Running again continues what is there."""
    steps: int = 1500
    """Length of the training."""


def main(argv: Sequence[str]) -> int:
    flags = parse(Flags, "demo", argv)
    import flows
    from flows.data.photos import write_demo_data
    from flows.distributed import EXIT_STOPPED
    from flows.evaluation.grids import write_grid

    data, run, grid = flags.out / "data", flags.out / "run", flags.out / "samples.png"
    write_demo_data(data)
    if flows.train(data=data, logdir=run, steps=flags.steps, sample_count=0, iw_samples=0).state == "stopped":
        return EXIT_STOPPED
    print(flows.evaluate(run, data, iw_samples=16, json=flags.out / "evaluation.json").summary())
    write_grid(grid, flows.load(run).sample(64))
    print(f"samples: {grid}")
    return 0
