"""`flows decode`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flows.cli.model_flags import ModelFlags
from flows.cli.parse import parse
from flows.evaluation.options import whole_number


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Turn latents into images."""

    latents: Path
    """A .npy file with one row of latents per image, as `flows encode` writes it."""
    out: Path
    """A .png grid, a .npy array of uint8 [N, H, W, C], or a new folder for one PNG per image."""
    columns: int | None = None
    """Images per row of a grid; by default it is square."""


def main(argv: Sequence[str]) -> int:
    flags = parse(Flags, "decode", argv)
    if flags.columns is not None:
        whole_number("--columns", flags.columns, 1)
    from flows.checkpoints.load import load
    from flows.evaluation.latents import decode_file, open_latents

    latents = open_latents(flags.latents)
    model = load(flags.checkpoint, flags.weights, flags.model)
    decode_file(model, latents, flags.latents, flags.out, flags.columns)
    print(f"wrote {len(latents)} images to {flags.out}")
    return 0
