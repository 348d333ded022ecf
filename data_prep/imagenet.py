"""Downsampled ImageNet, in either version:

python data_prep/imagenet.py train_32x32.tar valid_32x32.tar --size 32 --data-version van-den-oord --out DIR
python data_prep/imagenet.py Imagenet64_*.zip --size 64 --data-version chrabaszcz --out DIR
"""

from pathlib import Path
from typing import Literal

import tyro

from flows.ingest.published import make_splits
from flows.ingest.versions import COUNTS


def main(
    sources: list[Path],
    /,
    out: Path,
    size: Literal[32, 64],
    data_version: Literal["van-den-oord", "chrabaszcz"],
    labels: bool = False,
    overwrite: bool = False,
) -> None:
    """Write both splits of ImageNet 32x32 or 64x64, with their version on record.

    Args:
        sources: The archives, folders or TFRecords of both splits.
        out: The folder to write to.
        size: The side of the images. Nothing is resized.
        data_version: Flow++, VFlow, Glow and RealNVP report on van den Oord's.
        labels: Keep the class labels too.
        overwrite: Replace files that were made from other sources.
    """
    make_splits(
        sources, out, COUNTS[data_version], (size, size, 3), data_version, labels=labels, overwrite=overwrite
    )


if __name__ == "__main__":
    tyro.cli(main)
