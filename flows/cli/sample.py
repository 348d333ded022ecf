"""`flows sample`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from flows.cli.model_flags import ModelFlags
from flows.cli.parse import parse
from flows.cli.ranks import relaunch
from flows.distributed import ClusterOptions, job
from flows.evaluation.options import MAX_SEED, require_not_negative, whole_number

MAX_COUNT = 10**8


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Draw images from a checkpoint."""

    out: Path
    """A .png grid, a .npy array of uint8 [N, H, W, C], or a new folder for one PNG per image."""
    count: int = 64
    """How many images."""
    temperature: float = 1.0
    """Multiplies the latents; below 1 gives smoother images."""
    seed: int = 0
    """Keys the noise, together with each sample's number."""
    columns: int | None = None
    """Images per row of a grid; by default it is square."""
    cluster: ClusterOptions = field(default_factory=ClusterOptions)


def main(argv: Sequence[str]) -> int:
    flags = parse(Flags, "sample", argv)
    whole_number("--count", flags.count, 1, MAX_COUNT)
    whole_number("--seed", flags.seed, 0, MAX_SEED)
    require_not_negative("--temperature", flags.temperature)
    if flags.columns is not None:
        whole_number("--columns", flags.columns, 1)
    if (code := relaunch(flags.cluster, "sample", argv)) is not None:
        return code
    with job(flags.cluster) as group:
        from flows.checkpoints.load import load_shared
        from flows.evaluation.sampling import write_samples

        model, _ = load_shared(group, flags.checkpoint, flags.weights, flags.model)
        write_samples(model, group, flags.out, flags.count, flags.temperature, flags.seed, flags.columns)
        if group.is_chief:
            print(f"wrote {flags.count} samples to {flags.out}")
    return 0
