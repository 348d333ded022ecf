"""`flows export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flows.cli.model_flags import ModelFlags
from flows.cli.parse import parse


@dataclass(frozen=True, kw_only=True)
class Flags(ModelFlags):
    """Write a TensorFlow SavedModel that scores and samples without this package."""

    out: Path
    """A new folder."""


def main(argv: Sequence[str]) -> int:
    flags = parse(Flags, "export", argv)
    from flows.checkpoints.load import load
    from flows.evaluation.export import export

    functions = export(load(flags.checkpoint, flags.weights, flags.model), flags.out)
    print(f"wrote {flags.out}, with the functions {', '.join(functions)}")
    return 0
