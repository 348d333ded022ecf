"""CIFAR-10: python data_prep/cifar10.py cifar-10-python.tar.gz --out data/cifar10"""

from pathlib import Path

import tyro

from flows.ingest.published import make_splits


def main(sources: list[Path], /, out: Path, labels: bool = False, overwrite: bool = False) -> None:
    """Write CIFAR-10's training images, and its test images as `valid`.

    Args:
        sources: The Python or binary version, packed or not; or its TFRecord or parquet files.
        out: The folder to write to.
        labels: Keep the class labels too.
        overwrite: Replace files that were made from other sources.
    """
    make_splits(
        sources, out, {"train": 50_000, "valid": 10_000}, (32, 32, 3), labels=labels, overwrite=overwrite
    )


if __name__ == "__main__":
    tyro.cli(main)
