"""`flows compare`."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from flows.cli.parse import parse
from flows.files import write_json


@dataclass(frozen=True)
class Flags:
    """The paired difference between two evaluations of the same images, second minus first."""

    first: tyro.conf.Positional[Path]
    """The --json or --per-image file of an evaluation, or a run folder with an evaluation.json."""
    second: tyro.conf.Positional[Path]
    """Another such file or folder."""
    confidence: float = 0.95
    """Of the interval."""
    json: Path | None = None
    """Write the comparison to this file."""


def main(argv: Sequence[str]) -> int:
    flags = parse(Flags, "compare", argv)
    from flows.evaluation.compare import compare
    from flows.evaluation.outputs import check_files
    from flows.evaluation.result import result_file

    check_files({"--json": flags.json}, [result_file(flags.first), result_file(flags.second)])
    comparison = compare(flags.first, flags.second, flags.confidence)
    for warning in comparison.warnings:
        logging.getLogger("flows").warning("%s", warning)
    print(comparison.summary())
    if flags.json:
        write_json(flags.json, dataclasses.asdict(comparison))
    return 0
