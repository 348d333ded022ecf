"""`flows prepare`: walk the sources, decode onto a stage, then write the rows in order, with their record."""

import contextlib
import dataclasses
import itertools
import logging
import os
import re
import sqlite3
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flows.data import versions
from flows.data.options import PrepareOptions, Shape, parse_size, show_shape
from flows.data.provenance import parse_version
from flows.errors import FlowsError, file_errors
from flows.files import PathLike
from flows.ingest import names
from flows.ingest.convert import RESIZING, Batch, Converter
from flows.ingest.entry import Request
from flows.ingest.names import Part
from flows.ingest.selection import Selection
from flows.ingest.walk import Walk
from flows.ingest.writer import Output, Record, Stage, write_outputs
from flows.meter import Meter
from flows.version import __version__

log = logging.getLogger("flows")

_MAX_NAMED = 20  # sources in a record, and skipped images in the log


class Expected(NamedTuple):
    """What a published set must turn out to be, without any resizing."""

    images: int
    shape: Shape


@dataclass
class _Tally:
    """What was read of one part of the source. Tallies add up field by field."""

    count: int = 0
    colour_batches: int = 0
    resized: int = 0
    enlarged: int = 0
    broken: int = 0
    formats: set[str] = field(default_factory=set)
    versions: set[str] = field(default_factory=set)
    files: set[Path] = field(default_factory=set)  # enough to tell whether there is just one

    @classmethod
    def of(cls, batch: Batch) -> "_Tally":
        return cls(
            sum(count for _, count in batch.runs),
            batch.images is not None and batch.images.shape[3] == 3,
            batch.resized,
            batch.enlarged,
            len(batch.broken),
            {place.format for place, _ in batch.found},
            {piece.version for _, piece in batch.found},
            {batch.found[0][0].on_disk, batch.found[-1][0].on_disk},
        )

    def __add__(self, other: "_Tally") -> "_Tally":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        sums: list[Any] = [a | b if isinstance(a, set) else a + b for a, b in pairs]
        total = _Tally(*sums)
        total.files = set(itertools.islice(total.files, 2))
        return total


def prepare(
    sources: PathLike | Sequence[PathLike], out: PathLike, *, expect: Expected | None = None, **flags: Any
) -> dict[Path, Record]:
    """Write the images of `sources` to `out` as uint8 [N, H, W, C]; return the record of each file written.

    `flags` are the fields of `PrepareOptions`. With `expect`, nothing is written unless the images match it.
    """
    options = PrepareOptions(**flags)
    if expect:
        options = dataclasses.replace(options, size=show_shape(expect.shape[:2]))
    paths = _in_order([sources] if isinstance(sources, str | os.PathLike) else sources)
    targets = _targets(Path(out), options, paths)
    try:
        with file_errors("write", out), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # of odd metadata, and sizes that we limit
            targets[0].parent.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(Stage(targets[0].parent)) as stage:
                return _prepare(paths, targets, options, expect, stage)
    except sqlite3.Error as error:
        raise FlowsError(f"cannot sort the names ({error}): set TMPDIR to a folder with room") from error


def _prepare(
    sources: list[Path], targets: list[Path], options: PrepareOptions, expect: Expected | None, stage: Stage
) -> dict[Path, Record]:
    size = None if options.size is None else parse_size(options.size)
    selection = Selection(options.split, size, may_resize=expect is None)
    converter = Converter(size, expect is None, options.skip_broken)
    request = Request(options, None if options.split == "all" else options.split, targets[0].parent)
    walk = Walk(sources, request, selection.wants, set(targets))
    with contextlib.closing(converter.batches(walk)) as batches:
        tallies = _fill(stage, batches, expect.images if expect else None)

    parts = selection.chosen(tallies)
    tally = sum((tallies[part] for part in parts), _Tally())
    strays = f"{walk.passed_over:,} other file(s), such as {', '.join(walk.first_passed_over)}"
    if not tally.count or converter.size is None:
        raise FlowsError(
            f"found no readable images in {', '.join(map(str, sources[:3]))}"
            + (f", only {strays}" if walk.passed_over and not sources[0].is_file() else "")
            + ": `flows prepare --help` lists the formats"
        )
    if walk.passed_over:
        log.info("passed over %s", strays)
    shape = (*converter.size, options.channels or (3 if tally.colour_batches else 1))
    if expect and (tally.count, shape) != expect:
        raise FlowsError(
            f"found {tally.count:,} images of {show_shape(shape)} for {targets[0].name}, but the published "
            f"set has {expect.images:,} of {show_shape(expect.shape)}: is a file missing?"
        )
    _point_out(tally, options, sources)

    record = _record(sources, options, tally, walk.passed_over)
    outputs = _outputs(targets, tally.count, record, options)
    blocks = stage.blocks({number for number, part in enumerate(tallies) if part in parts}, shape)
    with Meter(0, tally.count, "images written") as meter:
        return write_outputs(_counted(blocks, meter), shape, outputs, options.seed)


def _fill(stage: Stage, batches: Iterable[Batch], total: int | None) -> dict[Part, _Tally]:
    """Put all images on the stage, where a part's number is its position in the result."""
    tallies: dict[Part, _Tally] = {}
    skipped = itertools.count()
    with Meter(0, total, "images read") as meter:
        for batch in batches:
            part = batch.found[0][0].part
            tallies[part] = tallies.get(part, _Tally()) + _Tally.of(batch)
            for problem in batch.broken:
                if next(skipped) < _MAX_NAMED:
                    log.warning("skipped: %s", problem)
            if batch.images is not None:
                stage.add(batch.images, batch.runs, list(tallies).index(part))
                meter.advance(len(batch.images))
    return tallies


def _counted(blocks: Iterable[np.ndarray], meter: Meter) -> Iterator[np.ndarray]:
    for block in blocks:
        yield block
        meter.advance(len(block))


def _in_order(sources: Sequence[PathLike]) -> list[Path]:
    """As given, but neighbours that differ only in numbers are sorted: a shell puts _10 before _2."""
    paths, seen = [Path(source) for source in sources], set()
    if not paths:
        raise FlowsError("give at least one source: a folder, an archive or a file of images")
    for path in paths:
        if not (os.path.isfile(path) or os.path.isdir(path)):
            raise FlowsError(
                f"{path} {'is not a file or folder' if os.path.exists(path) else 'does not exist'}"
            )
        if not os.access(path, os.R_OK):
            raise FlowsError(f"cannot read {path}: permission denied")
        if path.resolve() in seen:
            raise FlowsError(f"{path} is given twice: drop one")
        seen.add(path.resolve())
    runs = itertools.groupby(paths, lambda path: names.without_numbers(str(path)))
    return [path for _, run in runs for path in sorted(run, key=lambda path: names.natural_key(str(path)))]


def _targets(out: Path, options: PrepareOptions, sources: list[Path]) -> list[Path]:
    targets = {"--out": out}
    if options.holdout:
        renamed = re.sub(r"(?<![a-z])train(?![a-z])", "valid", out.name, count=1)
        default = out.parent / (renamed if renamed != out.name else f"{out.stem}_valid.npy")
        targets["--valid-out"] = Path(options.valid_out or default)
    taken = {source.resolve() for source in sources}
    for flag, path in targets.items():
        if path.suffix != ".npy" or os.path.isdir(path):
            raise FlowsError(f"{flag} {path}: name a file that ends in .npy, such as data/train_32x32.npy")
        if path.resolve() in taken:
            raise FlowsError(
                f"{flag} {path} would overwrite a source or the other output: choose another name"
            )
        taken.add(path.resolve())
    return list(targets.values())


def _point_out(tally: _Tally, options: PrepareOptions, sources: list[Path]) -> None:
    """Say what would change a score without the user having asked for it in so many words."""
    if tally.broken:
        log.warning("skipped %s broken image(s)", f"{tally.broken:,}")
    if tally.resized:
        log.info("cropped and resized %s of %s images", f"{tally.resized:,}", f"{tally.count:,}")
    if tally.enlarged:
        log.warning(
            "enlarged %s image(s) smaller than --size, which flatters bits/dim", f"{tally.enlarged:,}"
        )
    if not tally.colour_batches and options.channels is None:
        log.info("every image is grey, so one channel is kept (--channels 3 overrides)")
    if not tally.colour_batches and options.channels == 3:
        log.warning("every image is grey: three copies of one channel flatter bits/dim")
    if options.pixel_range == "5bit":
        log.warning("the 5-bit levels are stored times 8: train on them with --bits 5")
    named = names.split_of_file(sources[0].name.lower())
    if len(sources) == 1 and named and options.split == ("valid" if named == "train" else "train"):
        log.warning("--split is %s, but the source is called %s", options.split, sources[0].name)


def _record(sources: list[Path], options: PrepareOptions, tally: _Tally, passed_over: int) -> Record:
    declared = None if options.data_version is None else parse_version(options.data_version)
    detected = versions.detect(tally.versions, tally.files, tally.count)
    version, evidence = versions.settle(declared, detected, tally.resized > 0)
    named = [names.printable(Path(os.path.abspath(source)).name) for source in sources[:_MAX_NAMED]]
    resizing = {"method": RESIZING, "images": tally.resized, "enlarged": tally.enlarged}
    return {
        "source": named + [f"and {len(sources) - _MAX_NAMED:,} more"] * (len(sources) > _MAX_NAMED),
        "format": ", ".join(sorted(tally.formats)),
        "split": options.split,
        "version": version,
        "version_from": evidence,
        "resizing": resizing if tally.resized else None,
        "pixel_range": options.pixel_range or "8bit",
        "passed_over": passed_over,
        "skipped_broken": tally.broken,
        "holdout": None,
        "flowbits": __version__,
    }


def _outputs(targets: list[Path], count: int, record: Record, options: PrepareOptions) -> list[Output]:
    if options.holdout is None:
        return [Output(targets[0], count, record)]
    held = max(1, round(options.holdout * count)) if options.holdout < 1 else int(options.holdout)
    if held >= count:
        raise FlowsError(
            f"--holdout {options.holdout:g} leaves none of the {count:,} images to train on: lower it"
        )
    record = record | {"holdout": {"images": held, "of": count, "seed": options.seed}}
    return [
        Output(targets[0], count - held, record | {"split": "train"}),
        Output(targets[1], held, record | {"split": "valid"}),
    ]


def describe(path: Path, record: Record) -> str:
    return f"{path}: {record['count']:,} images of {show_shape(record['shape'])}, version {record['version']}"
