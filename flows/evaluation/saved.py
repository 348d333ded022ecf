"""The files of an evaluation: reading them back, and knowing one before it is replaced."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flows.errors import FlowsError, file_errors
from flows.evaluation.options import ScoringOptions
from flows.files import PathLike
from flows.gate import Output
from flows.runs.layout import Run

MAX_FILE_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class SavedEvaluation:
    """An evaluation as its JSON or CSV file has it."""

    path: Path | None
    fields: dict[str, Any]
    """All of the JSON file; from a CSV file, only `iw_samples`, `bits` and `conditional`."""
    per_image: dict[int, np.ndarray]
    """Each image's bound, by the K that it is of."""
    checksums: list[int]

    @classmethod
    def of(cls, fields: dict[str, Any], path: Path | None = None) -> "SavedEvaluation":
        columns = fields["per_image"]
        checksums = [int(checksum, 16) for checksum in columns["checksum"]]
        fields = {"conditional": False, **fields} | {
            name: int(fields[name]) for name in ("iw_samples", "bits")
        }
        figures = {1: columns["first_bpd"]} if "first_bpd" in columns else {}
        figures[int(fields.get("per_image_iw_samples", fields["iw_samples"]))] = columns["bpd"]
        # null becomes NaN
        per_image = {k: np.array(values, np.float64).reshape(len(checksums)) for k, values in figures.items()}
        return cls(path, fields, per_image, checksums)

    @property
    def name(self) -> str:
        return str(self.path or self.fields["checkpoint"] or f"weights {self.fields['weights_hash'][:8]}")

    @property
    def bpd(self) -> np.ndarray:
        """Each image's bound, at the largest K that all have."""
        return self.per_image[max(self.per_image)]

    @property
    def figure(self) -> float:
        """The bound over all images, or its estimate; NaN if it is not finite."""
        return float(np.float64(self.fields["bpd"]) if self.is_estimate else self.bpd.mean())

    @property
    def is_estimate(self) -> bool:
        return bool(self.fields.get("estimate"))


def result_file(path: PathLike) -> Path:
    """`path` itself, or the evaluation that training left in the run folder `path` or its last stage."""
    if not Path(path).is_dir():
        return Path(path)
    return [Run(path), *Run(path).stages()][-1].evaluation


def read_evaluation(path: PathLike) -> SavedEvaluation:
    path = result_file(path)
    try:
        with file_errors("read", path, "`flows evaluate --json` writes it"):
            text = path.read_text(encoding="utf-8-sig") if path.stat().st_size <= MAX_FILE_BYTES else ""
        if text.lstrip().startswith("{"):
            return SavedEvaluation.of(json.loads(text), path)
        rows = list(csv.DictReader(text.splitlines()))
        fields: dict[str, Any] = {name: rows[0][name] for name in ("iw_samples", "bits")}
        fields["conditional"] = rows[0].get("conditional") == "1"
        fields["per_image"] = {name: [row[name] for row in rows] for name in ("bpd", "checksum")}
        return SavedEvaluation.of(fields, path)
    except (ValueError, LookupError, TypeError, RecursionError, csv.Error) as error:
        raise FlowsError(
            f"{path} is not a whole result of `flows evaluate`: give its --json or --per-image file"
        ) from error


def result_outputs(options: ScoringOptions) -> list[Output]:
    """The files of `flows evaluate`, for the gate."""
    return [
        Output("--json", options.json, _is_users_result),
        Output("--per-image", options.per_image, lambda path: "bpd" not in read_evaluation(path).fields),
    ]


def _is_users_result(path: Path) -> bool:
    """A JSON result, but not the one with which training closed a run."""
    bpd, run = read_evaluation(path).fields["bpd"], Run(path.resolve().parent)
    return path.resolve() != run.evaluation or bpd is None or run.read_status().get("bpd") != bpd
