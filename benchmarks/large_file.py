"""What a file of ImageNet's size adds to the start of training: python -m benchmarks.large_file"""

import tempfile
from pathlib import Path

import numpy as np
import skimage.data
import tyro
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.footprint import Footprint, run_flows

BLOCK = 4096


def write_patches(path: Path, count: int, side: int) -> None:
    """Random patches of a photograph, with a little noise so that no two are equal."""
    shape, rng = (side, side, 3), np.random.default_rng(count)
    patches = sliding_window_view(skimage.data.astronaut(), shape)[:, :, 0]
    header = {"descr": "|u1", "fortran_order": False, "shape": (count, *shape)}
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for start in range(0, count, BLOCK):
            tops, lefts = rng.integers(len(patches), size=(2, min(BLOCK, count - start)))
            noise = np.frombuffer(rng.bytes(len(tops) * side * side * 3), np.uint8).reshape(-1, *shape) & 1
            file.write(patches[tops, lefts] ^ noise)


def main(small: int = 2048, large: int = 1_281_149, side: int = 32, scratch: Path | None = None) -> None:
    """Train for 3 steps on a small and on a large file, and then continue each run for 3 more.

    Args:
        small: Rows of the small file.
        large: Rows of the large one.
        side: Height and width of the images.
        scratch: Where to put the temporary files.
    """
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        folder = Path(name)

        def train(count: int, run: str, steps: int) -> Footprint:
            data = "--data", folder / f"{count}.npy", "--holdout", 64
            return run_flows("train", *data, "--logdir", folder / run, "--steps", steps, "--sample-count", 0)

        for count in small, large:
            write_patches(folder / f"{count}.npy", count, side)
        train(small, "warm-up", 3)  # fills the cache of compiled programs
        print("| images | file, GB | start | seconds | peak memory, MB |\n|---|---|---|---|---|")
        for start, steps in ("first", 3), ("resumed", 6):
            for count in small, large:
                used, gigabytes = train(count, f"run-{count}", steps), count * side * side * 3 / 1e9
                print(
                    f"| {count:,} | {gigabytes:.2f} | {start} | {used.seconds:.1f} | {used.resident_mb:.0f} |"
                )


if __name__ == "__main__":
    tyro.cli(main)
