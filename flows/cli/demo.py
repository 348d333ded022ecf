"""`flows demo`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Demo:
    """Train a small flow on patches of bundled photographs, evaluate it, and draw samples."""

    out: Path = Path("runs/demo")
    """The folder for the data, the run and the sample grid. Running again continues what is there."""
    steps: int = 500
    """Length of the training."""

    def execute(self) -> int:
        import flows
        from flows.data.photos import write_demo_data
        from flows.distributed import EXIT_STOPPED
        from flows.using.grids import write_grid
        from flows.using.outputs import check_images

        data, run, grid = self.out / "data", self.out / "run", self.out / "samples.png"
        write_demo_data(data)
        check_images(grid, (64, 32, 32, 3))
        if (
            flows.train(data=data, logdir=run, steps=self.steps, sample_count=0, iw_samples=0).state
            == "stopped"
        ):
            return EXIT_STOPPED
        print(flows.evaluate(run, data, iw_samples=16, json=self.out / "evaluation.json").summary())
        write_grid(grid, flows.load(run).sample(64))
        print(f"samples: {grid}")
        return 0
