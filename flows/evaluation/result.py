"""The result of an evaluation: its statistics, and its text, JSON and CSV."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from flows.data.options import show_shape
from flows.data.provenance import alteration
from flows.errors import FlowsError
from flows.evaluation.estimate import CONFIDENCE, Estimate
from flows.evaluation.options import ScoringOptions
from flows.evaluation.records import elbo
from flows.files import PathLike, write_json
from flows.models.sums import TERMS, bound, effective_sample_size, elbo_term
from flows.using.outputs import write_columns

STILL_FALLING = 1e-4  # bits/dim: the last digit that is printed
ROUNDING = 1e-5  # bits/dim by which float32 results may differ


@dataclass(frozen=True, eq=False)
class Evaluation:
    """All figures are in bits/dim and are means over the images, unless they say otherwise."""

    iw_samples: int
    per_image: dict[str, np.ndarray]
    """The columns of the CSV file, all from `per_image_iw_samples` draws."""
    curve: list[dict[str, Any]]
    """`iw_samples`, `bpd` and `bpd_stderr` for the first 1, 2, 4, … draws."""
    audit: dict[str, Any]
    """Which weights, data and settings gave this result."""
    cautions: list[str]
    """What a reader has to know about the data, such as that the model was trained on it."""
    ess: float
    """The effective sample size, in draws."""
    non_finite: list[int]
    """The rows of the images that had a NaN or an infinite log-weight."""
    first_bpd: np.ndarray
    """Each image's bound from its first draw, which any two evaluations have in common."""
    estimate: Estimate | None
    """None if every image was taken to K."""

    @classmethod
    def from_sums(
        cls,
        sums: Mapping[int, np.ndarray],
        checksums: np.ndarray,
        dims: int,
        audit: dict[str, Any],
        cautions: list[str],
        estimate: Estimate | None = None,
    ) -> "Evaluation":
        """`sums` maps each milestone to the images' records at it."""
        iw_samples = max(sums)
        shared = estimate.draws if estimate else iw_samples
        final, deepest = sums[shared], sums[iw_samples][estimate.subset if estimate else slice(None)]
        per_image = {
            "index": np.arange(len(final)),
            "bpd": bound(final, dims),
            "elbo_bpd": elbo(final, dims),
            **{f"{term}_bpd": elbo_term(final, term, dims) for term in TERMS},
            "ess": effective_sample_size(final),
            "non_finite_draws": final["non_finite"].copy(),
            "checksum": checksums,
        }
        curve = []
        for draws in sorted(sums):
            values = bound(sums[min(draws, shared)], dims)
            point = {"iw_samples": draws, "bpd": mean(values), "bpd_stderr": standard_error(values)}
            if estimate and draws > shared:
                with np.errstate(invalid="ignore"):
                    point["bpd"] = estimate.bound(final, sums[draws][estimate.subset], dims)
            curve.append(point)
        ess = (estimate.mean if estimate else mean)(effective_sample_size(deepest))
        spoilt = np.flatnonzero(final["non_finite"] + sums[iw_samples]["non_finite"]).tolist()
        return cls(iw_samples, per_image, curve, audit, cautions, ess, spoilt, bound(sums[1], dims), estimate)

    @property
    def bpd(self) -> float:
        """The K-sample bound, or its estimate."""
        return self.curve[-1]["bpd"]

    @property
    def bpd_stderr(self) -> float | None:
        """How much the figure owes to the choice of test images."""
        return self.curve[-1]["bpd_stderr"]

    @property
    def bpd_tolerance(self) -> float:
        """The 95% half-width of `bpd` against the full evaluation of these images; 0 if this is that."""
        return self.estimate.half_width if self.estimate else 0.0

    @property
    def draws(self) -> int:
        """The passes through the model that the result rests on, reused or not."""
        return self.audit["draws"]

    @property
    def per_image_iw_samples(self) -> int:
        return self.estimate.draws if self.estimate else self.iw_samples

    @property
    def elbo_bpd(self) -> float:
        """The one-sample bound, averaged over the draws."""
        return mean(self.per_image["elbo_bpd"])

    @property
    def elbo_terms(self) -> dict[str, float]:
        return {term: mean(self.per_image[f"{term}_bpd"]) for term in TERMS}

    @property
    def num_images(self) -> int:
        return len(self.per_image["bpd"])

    @property
    def warnings(self) -> list[str]:
        rows = self.non_finite
        if not rows:
            return self.cautions
        named = ", ".join(map(str, rows[:10])) + (f" and {len(rows) - 10} more" if rows[10:] else "")
        advice = ". An estimate needs every draw to be finite, and the full bound does not" * bool(
            self.estimate
        )
        cause = self.audit["non_finite_cause"]
        return [
            *self.cautions,
            f"non-finite weights for image {named}, and none was left out: {cause}{advice}",
        ]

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
        if self.iw_samples > 2 and self.ess > 0.999 * self.iw_samples and not self.audit["exact"]:
            notes.append("each image's weights are all but equal, so --iw-samples 1 gives the same bound")
        if self.audit["chosen_on_these_images"]:
            notes.append(
                "these very images chose this checkpoint as its run's best, so the score is slightly "
                "optimistic: report one on separate test images"
            )
        if self.audit["checked"] is False:
            notes.append("the model's own code was not checked (--no-check), so this may not be a bound")
        if reason := self.audit["images_trained_on_unknown"]:
            notes.append(f"cannot tell how many of these images were trained on: {reason}")
        return notes

    def require_finite(self) -> Self:
        if not math.isfinite(self.bpd):
            cause = self.audit.get("non_finite_cause", "try --precision float64")
            raise FlowsError(f"the bound of step {self.audit['step']} is not finite: {cause}")
        return self

    def summary(self) -> str:
        fields = self._figures() | self.audit
        if not math.isfinite(self.bpd):
            return f"no finite result ({circumstances(fields)})"
        error = "" if self.bpd_stderr is None else f" ± {self.bpd_stderr:.4f}"
        terms = ", ".join(f"{term} {value:.4f}" for term, value in self.elbo_terms.items())
        lines = [
            f"{self.bpd:.4f}{error} bits/dim ({circumstances(fields)})",
            *remarks(fields),
            f"ELBO {self.elbo_bpd:.4f} ({terms})",
        ]
        if not self.audit["exact"]:
            lines += [
                "by K: " + ", ".join(f"{point['iw_samples']}: {point['bpd']:.4f}" for point in self.curve),
                f"effective sample size {self.ess:.1f} of {self.iw_samples}",
            ]
        return "\n  ".join(lines)

    def to_json(self) -> dict[str, Any]:
        """Strict JSON: a figure that is not finite is null, and `non_finite` says why."""
        per_image = {
            "bpd": self.per_image["bpd"].tolist(),
            "first_bpd": self.first_bpd.tolist(),
            "checksum": self._hex_checksums(),
        }
        words = {"warnings": self.warnings, "notes": self.notes}
        details = {"curve": self.curve, "non_finite": self.non_finite, "per_image": per_image}
        return finite_or_null(self._figures() | words | self.audit | details)

    def _figures(self) -> dict[str, Any]:
        estimate = self.estimate and {"confidence": CONFIDENCE, "images_at_k": len(self.estimate.subset)}
        return {
            "bpd": self.bpd,
            "bpd_stderr": self.bpd_stderr,
            **({"bpd_tolerance": self.bpd_tolerance} if self.audit["tolerance"] else {}),
            "estimate": estimate,
            "elbo_bpd": self.elbo_bpd,
            "elbo_bpd_stderr": standard_error(self.per_image["elbo_bpd"]),
            "elbo_terms": self.elbo_terms,
            "iw_samples": self.iw_samples,
            "per_image_iw_samples": self.per_image_iw_samples,
            "num_images": self.num_images,
            "ess": self.ess,
        }

    def write(self, options: ScoringOptions) -> None:
        if options.per_image:
            self.write_csv(options.per_image)
        if options.json:
            self.write_json(options.json)

    def write_json(self, path: PathLike) -> None:
        write_json(path, self.to_json())

    def write_csv(self, path: PathLike) -> None:
        columns: dict[str, Any] = {
            **self.per_image,
            "checksum": self._hex_checksums(),
            "iw_samples": [self.per_image_iw_samples] * self.num_images,
            "bits": [self.audit["bits"]] * self.num_images,
            "conditional": [int(self.audit["conditional"])] * self.num_images,
        }
        write_columns(path, columns)

    def _hex_checksums(self) -> list[str]:
        return [f"{checksum:#018x}" for checksum in self.per_image["checksum"].tolist()]


def circumstances(fields: Mapping[str, Any]) -> str:
    """What a figure is of, in words, from the `fields` of its JSON file."""
    weights = f"{fields['weights']} weights of step {fields['step']}"
    parts = [
        "estimate for " * bool(fields.get("estimate")) + f"K = {fields['iw_samples']}",
        f"{fields['num_images']} images",
        f"{fields['bits']}-bit",
        "a model in memory" if fields["weights"] == "given" else weights,
        *([fields["likelihood"]] if fields["model"].get("classes") else []),
    ]
    return ", ".join(parts)


def remarks(fields: Mapping[str, Any]) -> list[str]:
    """What else belongs beside the figure wherever it is shown."""
    lines = []
    if fields.get("estimate") and fields["bpd_tolerance"] is not None:
        saving = fields["num_images"] * fields["iw_samples"] / fields["draws"]
        lines += [
            f"an estimate, within {fields['bpd_tolerance']:.2g} of the full evaluation with "
            f"{fields['estimate']['confidence']:.0%} confidence; the ± is the standard error over images",
            f"{fields['draws']:,} draws, {saving:.3g} times fewer: {fields['estimate']['images_at_k']} "
            f"images had K, and the others {fields['per_image_iw_samples']}",
        ]
    if fields.get("exact"):
        lines.append("exact: one draw of each image gives the figure for every K")
    if fields.get("trained_shape") != fields.get("image_shape"):
        trained, scored = (show_shape(fields[name][:2]) for name in ("trained_shape", "image_shape"))
        lines.append(f"these images are {scored}, and the model was trained on {trained}")
    if altered := alteration(fields["data"]):
        lines.append(f"{altered}, so it compares only with figures on data prepared alike")
    if arguments := fields["model"].get("model_args"):
        lines.append(
            "model arguments: " + ", ".join(f"{name}={value!r}" for name, value in arguments.items())
        )
    return lines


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
