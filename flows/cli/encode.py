"""`flows encode`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flows.cli.model_flags import DataFlags, ModelFlags
from flows.cli.parse import parse
from flows.evaluation.options import MAX_SEED, whole_number


@dataclass(frozen=True, kw_only=True)
class Flags(DataFlags, ModelFlags):
    """Turn images into latents, from which `flows decode` gives back the same pixels."""

    out: Path
    """The .npy file for the latents, one row per image."""
    limit: int | None = None
    """Encode only the first rows of the data."""
    seed: int = 0
    """Keys the augmented dimensions, which only VFlow models have."""


def main(argv: Sequence[str]) -> int:
    flags = parse(Flags, "encode", argv)
    whole_number("--seed", flags.seed, 0, MAX_SEED)
    from flows.checkpoints.load import load
    from flows.evaluation.inputs import first_rows, open_for
    from flows.evaluation.latents import encode_file

    model = load(flags.checkpoint, flags.weights, flags.model)
    images = first_rows(open_for(model.spec, flags.data, flags.split, flags.arrays), flags.limit)
    if inexact := encode_file(model, images, flags.out, flags.seed):
        message = "%d images, the first in row %d, will not decode to their exact pixels"
        logging.getLogger("flows").warning(message, len(inexact), inexact[0])
    print(f"wrote {len(images)} rows of {model.latent_size} latents to {flags.out}")
    return 0
