"""Whether a file of ImageNet64's size slows the start of training: python -m benchmarks.large_file"""

import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import skimage.data
import tyro

from benchmarks.footprint import Footprint, run_flows
from flows.data.provenance import sample_rows
from flows.data.store import ImageSet
from flows.training.batches import Batches, init_batch

STEPS, BATCH, SEED = 3, 8, 0


class _RowsRead(ImageSet):
    """A blank set that notes which rows are asked of it."""

    def __init__(self, count: int, shape: tuple[int, int, int]):
        super().__init__(np.broadcast_to(np.uint8(0), (count, *shape)))
        self.rows = set(sample_rows(count, shape).tolist())

    def read(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        self.rows.update(map(int, indices))
        return super().read(indices)


def write_sparse(path: Path, count: int, side: int) -> None:
    """Patches of a photograph in the rows that start-up, init and the steps read; holes elsewhere."""
    shape = (side, side, 3)
    blank = _RowsRead(count, shape)
    init_batch(blank, BATCH, SEED)
    batches = Batches(blank, BATCH, range(BATCH), SEED, flip=False)
    for step in range(STEPS):
        batches[step]
    batches.close()
    photo, rng = skimage.data.astronaut(), np.random.default_rng(count)
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": (count, *shape)}
        )
        start, row_bytes = file.tell(), side * side * 3
        file.truncate(start + count * row_bytes)
        for row in sorted(blank.rows):
            top, left = rng.integers(len(photo) - side, size=2)
            file.seek(start + row * row_bytes)
            file.write(photo[top : top + side, left : left + side].tobytes())


def main(
    small: int = 2048, large: int = 1_281_149, side: int = 64, repeats: int = 3, scratch: Path | None = None
) -> None:
    """Train flowpp-tiny for 3 steps on a small and a large file in turn, and report the medians.

    Args:
        small: Rows of the small file.
        large: Rows of the large one, which is sparse.
        side: Height and width of the images.
        repeats: Runs on each file.
        scratch: Where to put the temporary files.
    """
    runs: dict[int, list[Footprint]] = {small: [], large: []}
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)
        for count in {*runs, BATCH}:
            write_sparse(folder / f"{count}.npy", count, side)
        for repeat in range(repeats):
            for count in runs:
                data = ("--data", folder / f"{count}.npy", "--valid-data", folder / f"{BATCH}.npy")
                run = ("--logdir", folder / f"run-{count}-{repeat}", "--steps", STEPS, "--seed", SEED)
                sizes = ("--total-bs", BATCH, "--init-bs", BATCH, "--sample-count", 1)
                runs[count].append(run_flows("train", "--model", "flowpp-tiny", *data, *run, *sizes))
    print("| images | file, GB | seconds | peak private memory, MB |\n|---|---|---|---|")
    for count, footprints in runs.items():
        seconds = statistics.median(used.seconds for used in footprints)
        private = statistics.median(used.private_mb for used in footprints)
        print(f"| {count:,} | {count * side * side * 3 / 1e9:.2f} | {seconds:.1f} | {private:.0f} |")


if __name__ == "__main__":
    tyro.cli(main)
