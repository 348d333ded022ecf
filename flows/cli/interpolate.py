"""`flows interpolate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flows.cli.model_flags import DataFlags, ModelFlags
from flows.cli.parse import parse
from flows.errors import FlowsError
from flows.evaluation.options import MAX_SEED, whole_number

MAX_STEPS = 10_000


@dataclass(frozen=True, kw_only=True)
class Flags(DataFlags, ModelFlags):
    """Walk from one image to another through the model's latents."""

    out: Path
    """A .png grid with one walk per row, a .npy array, or a new folder for one PNG per image."""
    pairs: tuple[int, ...] = (0, 1)
    """Rows of the data, two for each walk: FROM TO [FROM TO ...]."""
    steps: int = 8
    """Images per walk, both ends included."""
    seed: int = 0
    """Keys the augmented dimensions, which only VFlow models have."""


def main(argv: Sequence[str]) -> int:
    flags = parse(Flags, "interpolate", argv)
    whole_number("--steps", flags.steps, 2, MAX_STEPS)
    whole_number("--seed", flags.seed, 0, MAX_SEED)
    if not flags.pairs or len(flags.pairs) % 2:
        raise FlowsError("--pairs takes two rows for each walk, such as --pairs 0 1 7 12")
    from flows.checkpoints.load import load
    from flows.evaluation.inputs import open_for
    from flows.evaluation.latents import write_walks

    model = load(flags.checkpoint, flags.weights, flags.model)
    images = open_for(model.spec, flags.data, flags.split, flags.arrays)
    pairs = list(zip(flags.pairs[::2], flags.pairs[1::2], strict=True))
    write_walks(model, images, pairs, flags.out, flags.steps, flags.seed)
    print(f"wrote {len(pairs)} x {flags.steps} images to {flags.out}")
    return 0
