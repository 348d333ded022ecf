"""Where images came from, and whether two sets are the same.

A *record* is the small JSON file that `flows prepare` writes beside an array. An *identity* is what
checkpoints and results keep of a set: count, shape, a fingerprint of a sample of its rows, and the record.
A *full* identity adds where the file was, and a digest of the checksums of its images.
"""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from flows.errors import unknown

Identity = dict[str, Any]
Record = dict[str, Any]

SAMPLE_ROWS, SAMPLE_VALUES = 1024, 1 << 24
VAN_DEN_OORD, CHRABASZCZ, UNKNOWN = "van-den-oord", "chrabaszcz", "unknown"
VERSIONS = (VAN_DEN_OORD, CHRABASZCZ, UNKNOWN)
MAX_RECORD_BYTES = 1 << 23


def parse_version(text: str) -> str:
    """One of VERSIONS, from any usual spelling: "van den Oord", "oord", "Chrabaszcz"."""
    letters = re.sub("[^a-z]", "", text.lower())
    for version in VERSIONS:
        if letters in (version.replace("-", ""), version.split("-")[-1]):
            return version
    raise unknown("data version", text, VERSIONS)


def sample_rows(count: int, shape: tuple[int, ...]) -> np.ndarray:
    """The evenly spaced rows, first and last among them, that start-up reads: fewer if images are large."""
    rows = min(count, SAMPLE_ROWS, max(2, SAMPLE_VALUES // math.prod(shape)))
    return np.linspace(0, count - 1, rows).astype(np.int64)


def fingerprint(count: int, sample: np.ndarray) -> str:
    """A hash of the count, the shape and the sampled pixels; so of no path, date or storage detail."""
    mark = hashlib.sha256(json.dumps([count, *sample.shape[1:]]).encode())
    mark.update(np.ascontiguousarray(sample).data)
    return mark.hexdigest()[:32]


def image_hash(image: np.ndarray) -> int:
    """64 bits that stand for the values of one image. Real values give the same in float32 and float64."""
    values = image.astype("<f8") if image.dtype.kind == "f" else image
    return int.from_bytes(hashlib.blake2b(values.tobytes(), digest_size=8).digest())


checksum = image_hash  # TEMPORARY


def digest(numbers: np.ndarray) -> str:
    """A hash of checksums or labels, whatever their dtype."""
    return hashlib.sha256(numbers.astype("<u8").data).hexdigest()[:32]


def sketch(sample: np.ndarray) -> str:
    """Hashes of the first image and of the seven with the least hashes, which reordering does not change.

    Two sets with a hash in common have an image in common. Blank images prove nothing, and are left out.
    """
    hashes = [hashlib.sha256(row.tobytes()).hexdigest()[:12] for row in sample if (row != row[0, 0]).any()]
    return " ".join(hashes[:1] + sorted(set(hashes))[:7])


def record_path(path: Path) -> Path:
    return path.with_name(path.name + ".json")


def read_record(path: Path) -> Record | None:
    """The record beside the array at `path`, whatever it describes. A damaged one is empty."""
    place = beside(path, record_path)
    if place is None:
        return None
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        with open(place, "rb") as file:
            record = json.loads(file.read(MAX_RECORD_BYTES))
        json.dumps(record, allow_nan=False)  # results will carry it
        if record["fingerprint"] and record["version"] in VERSIONS:
            return record
    return {}


def beside(path: Path, name: Callable[[Path], Path]) -> Path | None:
    """The file that `name` puts beside an array, or beside its target if it is a link."""
    return next((place for place in (name(path), name(path.resolve())) if place.exists()), None)


def alteration(identity: Identity | None) -> str | None:
    """How `prepare` changed the images, as words for a printed result; None if it kept their pixels."""
    resizing = ((identity or {}).get("record") or {}).get("resizing")
    if not resizing:
        return None
    crop = f"cropped to {resizing['crop']}" if resizing.get("crop") else None
    resized = "resized" + " (some enlarged)" * bool(resizing.get("enlarged"))
    return "images " + " and ".join(filter(None, [crop, resizing.get("images") and resized]))


def declared_identity(version: str) -> Identity:
    """The identity of data that is known only by the user's word for its version."""
    record = {"version": parse_version(version), "version_from": "declared"}
    return {"count": None, "shape": None, "fingerprint": None, "record": record}


def version_of(identity: Identity | None) -> str:
    return ((identity or {}).get("record") or {}).get("version", UNKNOWN)


def same_data(a: Identity | None, b: Identity | None) -> bool:
    """Whether both are the same images in the same order, as far as the identities show."""
    if a and b and a.get("digest") and b.get("digest"):
        return (a["shape"], a["digest"]) == (b["shape"], b["digest"])
    if not a or not b or not a.get("fingerprint"):  # TEMPORARY, from here on
        return False
    hashes = {(identity.get("record") or {}).get("sha256") for identity in (a, b)} - {None}
    one, other = (identity.get("content") or {} for identity in (a, b))
    if one.get("rows") == other.get("rows") and one.get("digest") != other.get("digest"):
        return False
    return a["fingerprint"] == b.get("fingerprint") and len(hashes) <= 1


def overlap(a: Identity, b: Identity) -> bool:
    """Whether the sets are seen to share images. A few in common, in different files, may go unseen."""
    (file_a, rows_a), (file_b, rows_b) = (
        (side.get("part_of") or side.get("fingerprint"), side.get("rows") or [0, side.get("count")])
        for side in (a, b)
    )
    if file_a and file_a == file_b:
        return max(rows_a[0], rows_b[0]) < min(rows_a[1], rows_b[1])
    return bool(set(a.get("sketch", "").split()) & set(b.get("sketch", "").split()))


def version_warnings(trained_on: Identity | None, evaluated_on: Identity | None) -> list[str]:
    """A warning if the two are different versions of downsampled ImageNet."""
    trained, evaluated = version_of(trained_on), version_of(evaluated_on)
    if trained == evaluated or UNKNOWN in (trained, evaluated):
        return []
    return [
        f"the model was trained on the {trained} version of ImageNet, but these images are the "
        f"{evaluated} version; scores on the two are not comparable"
    ]


def provenance_warnings(  # TEMPORARY
    trained_on: Identity | None, evaluated_on: Identity, counted: bool = False
) -> list[str]:
    """The reasons why a score on `evaluated_on` is not the held-out score that a reader would expect.

    `counted` says that the shared images have been counted, so that what samples show of them adds nothing.
    """
    if not trained_on:
        return []
    warnings = []
    if not counted and (same_data(trained_on, evaluated_on) or overlap(trained_on, evaluated_on)):
        verb = "are" if same_data(trained_on, evaluated_on) else "overlap"
        warnings.append(f"these images {verb} the model's training data, so the score is not a held-out one")
    trained, evaluated = version_of(trained_on), version_of(evaluated_on)
    if trained != evaluated and UNKNOWN not in (trained, evaluated):
        warnings.append(
            f"the model was trained on the {trained} version of ImageNet, but these images are the "
            f"{evaluated} version; scores on the two are not comparable"
        )
    return warnings
