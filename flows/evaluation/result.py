"""The result of an evaluation: its statistics, and its text, JSON and CSV."""

import csv
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flows.errors import FlowsError, file_errors
from flows.files import PathLike, write_json
from flows.models.sums import TERMS, bound, effective_sample_size, elbo_term
from flows.runs.layout import Run
from flows.using.outputs import write_columns

STILL_FALLING = 1e-4  # bits/dim: the last digit that is printed
ROUNDING = 1e-5  # bits/dim by which float32 results may differ
MAX_FILE_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class Evaluation:
    """All figures are in bits/dim and are means over the images, unless they say otherwise."""

    iw_samples: int
    per_image: dict[str, np.ndarray]
    """The columns of the CSV file."""
    curve: list[dict[str, Any]]
    """`iw_samples`, `bpd` and `bpd_stderr` for the first 1, 2, 4, … draws."""
    audit: dict[str, Any]
    """Which weights, data and settings gave this result."""
    cautions: list[str]
    """What a reader has to know about the data, such as that the model was trained on it."""

    @classmethod
    def from_sums(
        cls,
        sums: Mapping[int, np.ndarray],
        checksums: np.ndarray,
        dims: int,
        audit: dict[str, Any],
        cautions: list[str],
    ) -> "Evaluation":
        """`sums` maps each milestone to the images' records at it."""
        final = sums[max(sums)]
        terms = {f"{term}_bpd": elbo_term(final, term, dims) for term in TERMS}
        with np.errstate(invalid="ignore"):
            elbo = np.sum(list(terms.values()), axis=0)
        per_image = {
            "index": np.arange(len(final)),
            "bpd": bound(final, dims),
            "elbo_bpd": elbo,
            **terms,
            "ess": effective_sample_size(final),
            "non_finite_draws": final["non_finite"].copy(),
            "checksum": checksums,
        }
        curve = []
        for draws in sorted(sums):
            values = bound(sums[draws], dims)
            curve.append({"iw_samples": draws, "bpd": mean(values), "bpd_stderr": standard_error(values)})
        return cls(max(sums), per_image, curve, audit, cautions)

    @property
    def bpd(self) -> float:
        """The K-sample bound."""
        return mean(self.per_image["bpd"])

    @property
    def bpd_stderr(self) -> float | None:
        return standard_error(self.per_image["bpd"])

    @property
    def elbo_bpd(self) -> float:
        """The one-sample bound, averaged over all K draws."""
        return mean(self.per_image["elbo_bpd"])

    @property
    def elbo_terms(self) -> dict[str, float]:
        return {term: mean(self.per_image[f"{term}_bpd"]) for term in TERMS}

    @property
    def ess(self) -> float:
        """The effective sample size, in draws."""
        return mean(self.per_image["ess"])

    @property
    def num_images(self) -> int:
        return len(self.per_image["bpd"])

    @property
    def non_finite(self) -> list[int]:
        """The rows of the images that had a NaN or an infinite log-weight."""
        return np.flatnonzero(self.per_image["non_finite_draws"]).tolist()

    @property
    def warnings(self) -> list[str]:
        rows = self.non_finite
        if not rows:
            return self.cautions
        named = ", ".join(map(str, rows[:10])) + (f" and {len(rows) - 10} more" if rows[10:] else "")
        advice = "; try --precision float64" if self.audit["precision"] == "float32" else ""
        return [*self.cautions, f"non-finite weights for image {named}; none was left out{advice}"]

    @property
    def notes(self) -> list[str]:
        earlier = [point for point in self.curve if 2 * point["iw_samples"] <= self.iw_samples]
        fall = earlier[-1]["bpd"] - self.bpd if earlier else 0.0
        notes = []
        if STILL_FALLING < fall < math.inf:
            notes.append(
                f"the bound is still falling, by {fall:.4f} bits/dim from K = {earlier[-1]['iw_samples']} "
                f"to K = {self.iw_samples}: a larger --iw-samples would lower it"
            )
        if self.iw_samples > 2 and self.ess > 0.999 * self.iw_samples:
            notes.append("each image's weights are all but equal, so --iw-samples 1 gives the same bound")
        if self.audit["chosen_on_these_images"]:
            notes.append(
                "these very images chose this checkpoint as its run's best, so the score is slightly "
                "optimistic: report one on separate test images"
            )
        return notes

    def summary(self) -> str:
        error = "" if self.bpd_stderr is None else f" ± {self.bpd_stderr:.4f}"
        terms = ", ".join(f"{term} {value:.4f}" for term, value in self.elbo_terms.items())
        audit = self.audit
        return "\n".join(
            [
                f"{self.bpd:.4f}{error} bits/dim (K = {self.iw_samples}, {self.num_images} images, "
                f"{audit['bits']}-bit, {audit['weights']} weights of step {audit['step']})",
                f"  ELBO {self.elbo_bpd:.4f} ({terms})",
                "  by K: " + ", ".join(f"{point['iw_samples']}: {point['bpd']:.4f}" for point in self.curve),
                f"  effective sample size {self.ess:.1f} of {self.iw_samples}",
            ]
        )

    def to_json(self) -> dict[str, Any]:
        """Strict JSON: a figure that is not finite is null, and `non_finite` says why."""
        return finite_or_null(
            {
                "bpd": self.bpd,
                "bpd_stderr": self.bpd_stderr,
                "elbo_bpd": self.elbo_bpd,
                "elbo_bpd_stderr": standard_error(self.per_image["elbo_bpd"]),
                "elbo_terms": self.elbo_terms,
                "iw_samples": self.iw_samples,
                "num_images": self.num_images,
                "ess": self.ess,
                "warnings": self.warnings,
                "notes": self.notes,
                **self.audit,
                "curve": self.curve,
                "non_finite": self.non_finite,
                "per_image": {"bpd": self.per_image["bpd"].tolist(), "checksum": self._hex_checksums()},
            }
        )

    def write_json(self, path: PathLike) -> None:
        write_json(path, self.to_json())

    def write_csv(self, path: PathLike) -> None:
        columns: dict[str, Any] = {
            **self.per_image,
            "checksum": self._hex_checksums(),
            "iw_samples": [self.iw_samples] * self.num_images,
            "bits": [self.audit["bits"]] * self.num_images,
        }
        write_columns(path, columns)

    def _hex_checksums(self) -> list[str]:
        return [f"{checksum:#018x}" for checksum in self.per_image["checksum"].tolist()]


@dataclass(frozen=True, eq=False)
class SavedEvaluation:
    """An evaluation read back from its JSON or CSV file."""

    path: Path
    fields: dict[str, Any]
    """All of the JSON file; from a CSV file, only `iw_samples` and `bits`."""
    bpd: np.ndarray
    checksums: list[int]


def result_file(path: PathLike) -> Path:
    """`path` itself, or the evaluation that training left in the run folder `path`."""
    return Run(path).evaluation if Path(path).is_dir() else Path(path)


def read_evaluation(path: PathLike) -> SavedEvaluation:
    path = result_file(path)
    try:
        with file_errors("read", path, "`flows evaluate --json` writes it"):
            text = path.read_text(encoding="utf-8") if path.stat().st_size <= MAX_FILE_BYTES else ""
        if text.lstrip().startswith("{"):
            fields = json.loads(text)
            columns = fields["per_image"]
        else:
            rows = list(csv.DictReader(text.splitlines()))
            fields, columns = rows[0], {name: [row[name] for row in rows] for name in ("bpd", "checksum")}
        fields = {**fields, "iw_samples": int(fields["iw_samples"]), "bits": int(fields["bits"])}
        checksums = [int(checksum, 16) for checksum in columns["checksum"]]
        bpd = np.array(columns["bpd"], np.float64).reshape(len(checksums))  # null becomes NaN
        return SavedEvaluation(path, fields, bpd, checksums)
    except (ValueError, LookupError, TypeError, RecursionError, csv.Error) as error:
        raise FlowsError(
            f"{path} is not a whole result of `flows evaluate`: give its --json or --per-image file"
        ) from error


def mean(values: np.ndarray) -> float:
    with np.errstate(invalid="ignore"):
        return float(np.mean(values))


def standard_error(values: np.ndarray) -> float | None:
    """The sample deviation (with N - 1) over √N; None for a single value."""
    with np.errstate(invalid="ignore"):
        return float(np.std(values, ddof=1) / math.sqrt(len(values))) if len(values) > 1 else None


def finite_or_null(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: finite_or_null(item) for name, item in value.items()}
    if isinstance(value, list):
        return [finite_or_null(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
