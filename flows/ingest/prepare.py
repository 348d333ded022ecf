"""`flows prepare`: walk the sources, decode onto a stage, then write the rows in order, with their record."""

import contextlib
import dataclasses
import itertools
import logging
import os
import sqlite3
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flows.data import versions
from flows.data.arrays import open_array
from flows.data.audit import content_warnings
from flows.data.options import PrepareOptions, Shape, parse_size, show_shape
from flows.data.pixels import require_full_use
from flows.data.provenance import Record, parse_version
from flows.data.store import ImageSet
from flows.errors import FlowsError, file_errors
from flows.files import PathLike
from flows.ingest import names
from flows.ingest.classes import Classes
from flows.ingest.convert import RESIZING, Batch, Converter
from flows.ingest.entry import About, Request
from flows.ingest.names import Part
from flows.ingest.picture import Ranges
from flows.ingest.selection import Selection
from flows.ingest.targets import Target, claim_targets, source_names
from flows.ingest.walk import Walk
from flows.ingest.writer import Output, Stage, draw_aside, write_outputs
from flows.meter import Meter
from flows.version import __version__

log = logging.getLogger("flows")

_MAX_NAMED = 20  # skipped images in the log


class Expected(NamedTuple):
    """What a published set must turn out to be, without any resizing."""

    images: int
    shape: Shape


@dataclass
class _Tally:
    """What was read of one part of the source. Tallies add up field by field."""

    count: int = 0
    resized: int = 0
    enlarged: int = 0
    broken: int = 0
    rounded: int = 0
    channels: set[int] = field(default_factory=set)
    formats: set[str] = field(default_factory=set)
    about: set[About] = field(default_factory=set)
    files: set[Path] = field(default_factory=set)  # enough to tell whether there is just one
    ranges: Ranges = field(default_factory=Ranges)

    @classmethod
    def of(cls, batch: Batch) -> "_Tally":
        return cls(
            0 if batch.images is None else len(batch.images),
            batch.resized,
            batch.enlarged,
            len(batch.broken),
            batch.ranges.rounded,
            set() if batch.images is None else {batch.images.shape[3]},
            {place.format for place, _ in batch.found},
            {piece.about for _, piece in batch.found},
            {batch.found[0][0].on_disk, batch.found[-1][0].on_disk},
            batch.ranges,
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

    `flags` are the fields of `PrepareOptions`; `holdout` is another name of `set_aside`.
    With `expect`, nothing is written unless the images match it.
    """
    options = PrepareOptions(**{"set_aside" if name == "holdout" else name: flags[name] for name in flags})
    if expect:
        options = dataclasses.replace(options, size=show_shape(expect.shape[:2]))
    paths = _in_order([sources] if isinstance(sources, str | os.PathLike) else sources)
    targets = claim_targets(Path(out), options, paths)
    try:
        with file_errors("write", out), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")  # of odd metadata, and sizes that we limit
            targets[0].path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(Stage(targets[0].path.parent)) as stage:
                records = _prepare(paths, targets, options, expect, stage)
    except sqlite3.Error as error:
        raise FlowsError(f"cannot sort the names ({error}): set TMPDIR to a folder with room") from error
    for path in records:
        bits = 5 if options.pixel_range == "5bit" else 8
        for warning in content_warnings(ImageSet(open_array(path, "train", None)[0], path=path), bits):
            log.warning("%s: %s", path.name, warning)
    return records


def _prepare(
    sources: list[Path], targets: list[Target], options: PrepareOptions, expect: Expected | None, stage: Stage
) -> dict[Path, Record]:
    request = Request(options, targets[0].path.parent, has_several=len(sources) > 1)
    size = None if options.size is None else parse_size(options.size)
    selection = Selection(sources, options.split, size, is_published=expect is not None)
    converter = Converter(request, may_resize=expect is None)
    classes = Classes(request.scratch, sources) if options.labels else None
    walk = Walk(sources, request, selection, classes, {t.path for t in targets if t.is_derived})
    with contextlib.closing(converter.batches(walk)) as batches:
        tallies = _fill(stage, batches, classes, expect.images if expect else None)

    chosen = selection.chosen(tallies)
    tally = sum((tallies[part] for part in chosen), _Tally())
    strays = f"{walk.passed_over:,} other file(s), such as {', '.join(walk.first_passed_over)}"
    if walk.raw_files:
        log.warning(
            "passed over %s camera RAW file(s): develop them to TIFF to use them", f"{walk.raw_files:,}"
        )
    if not tally.count or converter.size is None:
        raise FlowsError(
            f"found no readable images in {', '.join(map(str, sources[:3]))}"
            + (f", only {strays}" if walk.passed_over and not sources[0].is_file() else "")
            + ": `flows prepare --help` lists the formats"
        )
    if walk.passed_over:
        log.info("passed over %s", strays)
    shape = (*converter.size, options.channels or max(tally.channels))
    if expect and (tally.count, shape) != expect:
        raise FlowsError(
            f"found {tally.count:,} images of {show_shape(shape)} for {targets[0].path.name}, but the "
            f"published set has {expect.images:,} of {show_shape(expect.shape)}: is a file missing?"
        )
    for depth, (peak, label) in tally.ranges.items():
        require_full_use(
            peak, depth, f"the {depth}-bit images have values up to {peak:g} only ({names.printable(label)})"
        )
    _point_out(tally, options, walk.thumbnails)

    parts = {number for number, part in enumerate(tallies) if part in chosen}
    record, labels = _record(sources, options, tally, walk.passed_over), None
    if classes:
        labels, record["class_names"] = classes.resolve(stage.codes(parts), selection.reference)
    outputs = _outputs(targets, stage.blocks(parts, shape), tally.count, record, options)
    with Meter(0, tally.count, "images written") as meter:
        return write_outputs(_counted(stage.blocks(parts, shape), meter), shape, outputs, labels)


def _fill(
    stage: Stage, batches: Iterable[Batch], classes: Classes | None, total: int | None
) -> dict[Part, _Tally]:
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
                runs = [
                    (place.key, count, classes.codes(place, piece, count).tobytes() if classes else b"")
                    for place, piece, count in batch.runs
                ]
                stage.add(batch.images, runs, list(tallies).index(part))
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


def _point_out(tally: _Tally, options: PrepareOptions, thumbnails: int) -> None:
    """Say what would change a score without the user having asked for it in so many words."""
    if tally.broken:
        log.warning("skipped %s broken image(s)", f"{tally.broken:,}")
    if tally.resized:
        log.info("cropped and resized %s of %s images", f"{tally.resized:,}", f"{tally.count:,}")
    if tally.enlarged:
        log.warning(
            "enlarged %s image(s) smaller than --size, which flatters bits/dim", f"{tally.enlarged:,}"
        )
    if tally.channels == {1} and options.channels is None:
        log.info("every image is grey, so one channel is kept (--channels 3 overrides)")
    if tally.rounded:
        log.warning("some values lie between the 256 levels; they are rounded to the nearest")
    if 0 < thumbnails < tally.count:
        log.warning(
            "%s image(s) are named as thumbnails: remove those whose originals are there too",
            f"{thumbnails:,}",
        )
    if options.pixel_range == "5bit":
        log.warning("the 5-bit levels are stored times 8: train on them with --bits 5")


def _record(sources: list[Path], options: PrepareOptions, tally: _Tally, passed_over: int) -> Record:
    declared = None if options.data_version is None else parse_version(options.data_version)
    detected = versions.detect({about.version for about in tally.about}, tally.files, tally.count)
    resizing = _resizing(tally, options)
    version, evidence = versions.settle(declared, detected, tally.resized > 0 or options.crop is not None)
    return {
        "source": source_names(sources),
        "format": ", ".join(sorted(tally.formats)),
        "split": options.split,
        "version": version,
        "version_from": evidence,
        "resizing": resizing,
        "pixel_range": options.pixel_range or f"{max(tally.ranges, default=8)}bit",
        "passed_over": passed_over,
        "skipped_broken": tally.broken,
        "holdout": None,
        "flowbits": __version__,
    }


def _resizing(tally: _Tally, options: PrepareOptions) -> Record | None:
    """What was done to the images now, or else when they were first prepared."""
    if not (tally.resized or options.crop):
        return next((dict(about.resizing) for about in tally.about if about.resizing), None)
    crop = {"crop": show_shape(parse_size(options.crop))} if options.crop else {}
    method = RESIZING if tally.resized else "centre crop"
    return {"method": method, "images": tally.resized, "enlarged": tally.enlarged, **crop}


def _outputs(
    targets: list[Target], blocks: Iterable[np.ndarray], count: int, record: Record, options: PrepareOptions
) -> list[Output]:
    records = [record | {"recipe": target.recipe} for target in targets]
    if (share := options.set_aside) is None:
        return [Output(targets[0].path, np.ones(count, bool), records[0])]
    wanted = max(1, round(share * count)) if share < 1 else int(share)
    aside = draw_aside(blocks, wanted, options.seed) if wanted < count else np.ones(count, bool)
    if aside.all():
        raise FlowsError(
            f"setting aside {wanted:,} images with their duplicates leaves none of the {count:,} to "
            "train on: lower --set-aside (--holdout)"
        )
    if aside.sum() != wanted:
        log.warning(
            "%s images are set aside, not %s, to keep duplicates on one side",
            f"{aside.sum():,}",
            f"{wanted:,}",
        )
    holdout = {"holdout": {"images": int(aside.sum()), "of": count, "seed": options.seed}}
    return [
        Output(targets[0].path, ~aside, records[0] | holdout | {"split": "train"}),
        Output(targets[1].path, aside, records[1] | holdout | {"split": "valid"}),
    ]


def describe(path: Path, record: Record) -> str:
    text = f"{path}: {record['count']:,} images of {show_shape(record['shape'])}, version {record['version']}"
    if record.get("labels_digest"):
        classes = record["class_names"] or []
        listed = f" of {len(classes):,} classes ({', '.join(classes[:3])}{', …' * (len(classes) > 3)})"
        text += f", with labels{listed * bool(classes)}"
    return text
