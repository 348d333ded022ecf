"""The rate and memory of `flows prepare` on a tar of 32x32 PNGs: python -m benchmarks.prepare"""

import random
import tarfile
import tempfile
from pathlib import Path

import cv2
import numpy as np
import tyro

from benchmarks.footprint import run_flows
from flows.data.photos import write_demo_data


def write_archive(path: Path, images: np.ndarray, count: int) -> None:
    """One flat folder in shuffled order; file number i holds image i modulo their number."""
    files = [cv2.imencode(".png", image[..., ::-1])[1].tobytes() for image in images]
    with open(path, "wb") as archive:  # not by tarfile.TarFile, which would remember every member
        for number in random.Random(0).sample(range(count), count):
            data, member = files[number % len(files)], tarfile.TarInfo(f"train_32x32/{number:07}.png")
            member.size = len(data)
            archive.write(member.tobuf(tarfile.GNU_FORMAT) + data + bytes(-len(data) % tarfile.BLOCKSIZE))
        archive.write(bytes(2 * tarfile.BLOCKSIZE))


def main(counts: tuple[int, ...] = (50_000, 200_000), scratch: Path | None = None) -> None:
    """Time the whole command, start-up included, on patches of photographs, and check every pixel.

    Args:
        counts: Images per archive. ImageNet has 1281149, which takes 12 GB of disk here.
        scratch: Where to put the temporary files.
    """
    print("| PNGs | seconds | images/s | peak memory, MB |\n|---|---|---|---|")
    for count in counts:
        with tempfile.TemporaryDirectory(dir=scratch) as name:
            folder = Path(name)
            images = np.load(write_demo_data(folder) / "train_32x32.npy")[:count]
            write_archive(folder / "images.tar", images, count)
            used = run_flows("prepare", folder / "images.tar", "--out", folder / "out.npy")
            written = np.load(folder / "out.npy", mmap_mode="r")
            assert len(written) == count
            for start in range(0, count, len(images)):
                assert np.array_equal(written[start : start + len(images)], images[: count - start])
        print(f"| {count:,} | {used.seconds:.1f} | {count / used.seconds:,.0f} | {used.resident_mb:.0f} |")


if __name__ == "__main__":
    tyro.cli(main)
