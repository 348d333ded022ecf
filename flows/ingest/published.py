"""What the recipes in data_prep/ share: both splits of a published set, checked."""

import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flows.data.options import Shape, show_shape
from flows.errors import FlowsError
from flows.ingest.prepare import Expected, describe, prepare


def make_splits(
    sources: Sequence[Path],
    folder: Path,
    counts: Mapping[str, int],
    shape: Shape,
    version: str | None = None,
    **flags: Any,
) -> None:
    """Write folder/SPLIT_HxW.npy for each split, or exit with a message if it is not as published.

    `flags` are more of `prepare`'s, such as `labels`.
    """
    logging.basicConfig(format="%(message)s", level=logging.INFO)
    try:
        for split in sorted(counts, key=counts.__getitem__):  # the small one first, to fail early
            out = folder / f"{split}_{show_shape(shape[:2])}.npy"
            expect = Expected(counts[split], shape)
            records = prepare(sources, out, split=split, data_version=version, expect=expect, **flags)
            print(describe(out, records[out]))
    except FlowsError as error:
        sys.exit(f"error: {error}")
