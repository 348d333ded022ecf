"""MNIST: python data_prep/mnist.py train-images-idx3-ubyte.gz t10k-images-idx3-ubyte.gz --out data/mnist"""

from pathlib import Path

import tyro

from flows.ingest.published import make_splits


def main(sources: list[Path], /, out: Path, labels: bool = False, overwrite: bool = False) -> None:
    """Write MNIST's training images, and its test images as `valid`.

    Args:
        sources: The two idx files of images, a folder that holds them, or Keras's mnist.npz.
        out: The folder to write to.
        labels: Keep the class labels too.
        overwrite: Replace files that were made from other sources.
    """
    make_splits(
        sources, out, {"train": 60_000, "valid": 10_000}, (28, 28, 1), labels=labels, overwrite=overwrite
    )


if __name__ == "__main__":
    tyro.cli(main)
