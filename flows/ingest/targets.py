"""The files that `prepare` will write, and whether it may.

Any prepared array is somebody's data set. So it counts as an earlier output, which repeating a command
replaces, only if it was made from the same split of the same sources.
"""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from flows import gate
from flows.data.arrays import open_array
from flows.data.labels import labels_path, load_labels
from flows.data.options import PrepareOptions
from flows.data.provenance import digest, record_path
from flows.data.store import ImageSet
from flows.errors import FlowsError
from flows.files import read_json
from flows.ingest.names import printable

_MAX_NAMED = 20


class Target(NamedTuple):
    path: Path
    recipe: str
    """A hash of what it is made from, for its record."""
    is_derived: bool
    """Whether the file that is there now was made from these sources, and so is not one of them."""


def source_names(sources: list[Path]) -> list[str]:
    named = [printable(Path(os.path.abspath(source)).name) for source in sources[:_MAX_NAMED]]
    return named + [f"and {len(sources) - _MAX_NAMED:,} more"] * (len(sources) > _MAX_NAMED)


def claim_targets(out: Path, options: PrepareOptions, sources: list[Path]) -> list[Target]:
    """The training or only file, and the validation file if images are set aside."""
    paths = {"--out": out}
    if options.set_aside:
        renamed = re.sub(r"(?<![a-z])train(?![a-z])", "valid", out.name, count=1)
        default = out.parent / (renamed if renamed != out.name else f"{out.stem}_valid.npy")
        paths["--valid-out"] = options.valid_out or default
    targets, outputs = [], []
    for flag, path in paths.items():
        if path.suffix != ".npy" or os.path.isdir(path):
            raise FlowsError(f"{flag} {path}: name a file that ends in .npy, such as data/train_32x32.npy")
        # Relative paths, so that a project can be moved as a whole.
        places = sorted(os.path.relpath(source.resolve(), path.parent.resolve()) for source in sources)
        recipe = hashlib.sha256(
            json.dumps([places, options.split, options.array_key, flag]).encode()
        ).hexdigest()[:16]
        array_is_ours, labels_are_ours = _are_earlier(path, recipe, flag, options, sources)
        made_from = (read_json(record_path(path)) or {}).get("source")
        targets.append(Target(path, recipe, made_from == source_names(sources)))
        outputs += [
            gate.Output(flag, path, _answer(array_is_ours)),
            gate.Output(
                f"the record of {flag}",
                record_path(path),
                lambda file: "fingerprint" in (read_json(file) or {}),
            ),
            gate.Output(f"the labels of {flag}", labels_path(path), _answer(labels_are_ours)),
        ]
    gate.guard(outputs, sources, options.overwrite)
    return targets


def _answer(value: bool) -> Callable[[Path], bool]:
    return lambda _: value


def _are_earlier(
    path: Path, recipe: str, flag: str, options: PrepareOptions, sources: list[Path]
) -> tuple[bool, bool]:
    """Whether the array at `path`, and the labels beside it, are as this command once wrote them."""
    record = read_json(record_path(path)) or {}
    if "recipe" in record:
        is_same = record["recipe"] == recipe
    else:  # of release 0.1.0, which kept the names only
        split = {"--out": "train", "--valid-out": "valid"}[flag] if options.set_aside else options.split
        made = record.get("source"), record.get("split"), bool(record.get("holdout"))
        is_same = made == (source_names(sources), split, bool(options.set_aside))
    array_is_ours = labels_are_ours = False
    with contextlib.suppress(FlowsError):
        if is_same and path.is_file():
            array_is_ours = ImageSet(open_array(path, "train", None)[0], path=path).record is not None
        if is_same and labels_path(path).is_file():
            labels_are_ours = digest(load_labels(labels_path(path), record.get("count", 0))) == record.get(
                "labels_digest"
            )
    return array_is_ours, labels_are_ours
