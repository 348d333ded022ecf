"""Reading results back: the JSON and CSV files of `flows evaluate`, and those that a run folder holds."""

import contextlib
import hashlib
import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flows.data.tables import Row, read_table
from flows.errors import FlowsError, file_errors
from flows.evaluation.figures import mean
from flows.evaluation.sharing import short_path
from flows.evaluation.units import BITS, NATS, SCORE_NAMES, without_unit_names
from flows.evaluation.wording import qualifiers
from flows.files import PathLike
from flows.gate import has_kind
from flows.run_layout import Run
from flows.upgrade.result import upgrade_result

log = logging.getLogger("flows")

MAX_FILE_BYTES = 2**30
SETTINGS = ("weights", "images_hash", "labels_hash", "seed", "precision")
"""The fields that say what a result was asked, besides K and the tolerance."""


@dataclass(frozen=True, eq=False)
class SavedEvaluation:
    """An evaluation as its JSON or CSV file has it."""

    path: Path | None
    fields: dict[str, Any]
    """All of a JSON file, with `score` in its keys. A CSV file gives only the unit, K, bits and condition."""
    per_image: dict[int, np.ndarray]
    """Each image's bound, by the K that it is of."""
    checksums: list[int]
    sizes: np.ndarray
    """What each image weighs in a mean."""
    qualifiers: list[str]

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], path: Path | None = None) -> "SavedEvaluation":
        stored = upgrade_result(stored)
        unit = stored["unit"]
        fields, columns = without_unit_names(stored, unit), without_unit_names(stored["per_image"], unit)
        fields["curve"] = [without_unit_names(point, unit) for point in fields["curve"]]
        fields["held_out"] = fields["held_out"] and without_unit_names(fields["held_out"], unit)
        checksums = [int(checksum, 16) for checksum in columns["checksum"]]
        figures = {1: columns["first_score"]} if "first_score" in columns else {}
        figures[int(fields["per_image_iw_samples"])] = columns["score"]
        # null becomes NaN
        per_image = {k: np.array(values, np.float64).reshape(len(checksums)) for k, values in figures.items()}
        sizes = np.array(columns.get("pixels", [1] * len(checksums)), np.float64).reshape(len(checksums))
        return cls(path, fields, per_image, checksums, sizes, qualifiers(fields))

    @classmethod
    def from_csv(cls, path: Path) -> "SavedEvaluation":
        rows = read_table(path, ["checksum", "iw_samples", "bits"])
        unit = NATS if SCORE_NAMES[NATS] in rows[0] else BITS
        if SCORE_NAMES[unit] not in rows[0]:
            raise FlowsError(f"{path}: the header has no column {' or '.join(SCORE_NAMES.values())}")
        _require_distinct_images(rows)
        fields: dict[str, Any] = {
            "unit": unit,
            "iw_samples": _same_in_all(rows, "iw_samples"),
            "bits": _same_in_all(rows, "bits") if unit == BITS else None,
            **{name: name in rows[0] and bool(_same_in_all(rows, name)) for name in ("conditional", "exact")},
        }
        fields["likelihood"] = "conditional" if fields["conditional"] else "p(x)"
        scores = np.array([row.real(SCORE_NAMES[unit]) for row in rows])
        sizes = np.array([row.integer("pixels") if "pixels" in row else 1 for row in rows], np.float64)
        notes = ["from a CSV file, which does not say how its images were chosen and prepared"]
        if leaked := sum(row.integer("trained_on") for row in rows if "trained_on" in row):
            notes.append(f"{leaked:,} of the {len(rows):,} images were trained on")
        return cls(path, fields, {fields["iw_samples"]: scores}, list(map(_checksum, rows)), sizes, notes)

    @property
    def name(self) -> str:
        """For tables, which are passed on."""
        if self.path:
            return short_path(self.path, 2)
        return self.fields["checkpoint"] or f"weights {self.fields['weights_hash'][:8]}"

    @property
    def data_warnings(self) -> list[str]:
        """Its warnings without their advice, less the one on trained-on images, which `qualifiers` has."""
        warnings = [re.sub(r": [^:()]*$", "", warning) for warning in self.fields.get("warnings", [])]
        return warnings[1:] if self.fields.get("images_trained_on") else warnings

    @property
    def unit(self) -> str:
        return self.fields["unit"]

    @property
    def scores(self) -> np.ndarray:
        """Each image's bound, at the largest K that all have."""
        return self.per_image[max(self.per_image)]

    @property
    def score(self) -> float:
        """The bound over all images, or its estimate; NaN if it is not finite."""
        return float(np.float64(self.fields["score"])) if self.is_estimate else mean(self.scores, self.sizes)

    @property
    def is_estimate(self) -> bool:
        return bool(self.fields.get("estimate"))


def read_evaluation(path: PathLike) -> SavedEvaluation:
    path = Path(path)
    with file_errors("read", path, "`flows evaluate --json` writes it"):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise FlowsError(f"{path} is past the limit of {MAX_FILE_BYTES >> 30} GiB for a result")
        content = path.read_bytes()
    if path.suffix.lower() != ".json" and not content.lstrip().startswith(b"{"):
        return SavedEvaluation.from_csv(path)
    try:
        return SavedEvaluation.from_json(json.loads(content), path)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FlowsError(f"{path} is not the --json file of `flows evaluate`: {cause}") from error


def settings_tag(audit: Mapping[str, Any], iw_samples: int) -> str:
    """Part of a file's name, so that a result replaces only one that was asked the same."""
    settings = [audit[key] for key in SETTINGS] + ([] if audit["exact"] else [iw_samples, audit["tolerance"]])
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:6]


def file_in_run(run: Path, data: Path, audit: Mapping[str, Any], iw_samples: int) -> Path:
    """Where `flows evaluate RUN` puts its result."""
    name = Path(audit["data_path"] or data.resolve()).stem[:100]
    return run / f"evaluation-{name}-{settings_tag(audit, iw_samples)}.json"


def results_in(run: Run, *more_folders: Path) -> list[SavedEvaluation]:
    """The JSON results in a run folder, newest first. Of a run in stages, also those of its last stage."""
    folders = [run.path, *(stage.path for stage in run.stages()[-1:]), *more_folders]
    files = [file for folder in folders for file in folder.glob("*.json") if has_kind(file, "evaluation")]
    results = []
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns, reverse=True):
        with contextlib.suppress(FlowsError):  # one that was cut off
            results.append(read_evaluation(file))
    return results


def choose_results(folders: Sequence[Path]) -> list[SavedEvaluation]:
    """For each run, its newest result on images that all were evaluated on; or else its newest of all."""
    found = [results_in(Run(folder)) for folder in folders]
    for folder, results in zip(folders, found, strict=True):
        if not results:
            raise FlowsError(f"{folder} holds no result: run `flows evaluate {folder} --data PATH` first")
    chosen = [results[0] for results in found]
    for images in (saved.fields["images_hash"] for saved in (found[0] if found else ())):
        matches = [[saved for saved in results if saved.fields["images_hash"] == images] for results in found]
        if all(matches):
            chosen = [results[0] for results in matches]
            break
    for saved in chosen:
        log.info("using %s (step %d)", saved.path, saved.fields["step"])
    return chosen


def _checksum(row: Row) -> int:
    if not re.fullmatch(r"0x[0-9a-f]{16}", row["checksum"].lower()):
        raise row.error(f"checksum is {row['checksum'][:40]!r}, and should be 0x and 16 hexadecimal digits")
    return int(row["checksum"], 16)


def _same_in_all(rows: list[Row], column: str) -> int:
    first = rows[0].integer(column)
    for row in rows:
        if row.integer(column) != first:
            raise row.error(f"{column} is {row[column]}, but {first} in the first row: give one result")
    return first


def _require_distinct_images(rows: list[Row]) -> None:
    first_rows: dict[str, Row] = {}
    for row in (row for row in rows if row.get("index")):
        if (first := first_rows.setdefault(row["index"], row)) is not row:
            raise row.error(f"image {row['index']} is also in row {first.number}")
