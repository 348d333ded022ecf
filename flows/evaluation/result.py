"""The result of an evaluation: its statistics, and its text, JSON and CSV."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from tabulate import tabulate

from flows.density.sums import TERMS, bound, effective_sample_size, elbo_terms
from flows.errors import FlowsError
from flows.evaluation.estimate import CONFIDENCE, Estimate
from flows.evaluation.figures import elbo, mean, standard_error
from flows.evaluation.leaks import Leaks
from flows.evaluation.options import ScoringOptions
from flows.evaluation.sharing import csv_text, one_line
from flows.evaluation.units import NamedByUnit, with_unit_names, without_unit_names
from flows.evaluation.wording import describe, remarks
from flows.files import PathLike, write_json, write_text
from flows.using.file_set import FileSet
from flows.using.inputs import Scored

STILL_FALLING = 1e-4  # the last digit that is printed
MAX_FILES_PRINTED = 100


@dataclass(frozen=True, eq=False)
class Evaluation(NamedByUnit):
    """What `flows.evaluate` returns. For N images of d values, each with K importance weights,

        score = -(1 / N) Σ log((w_1 + … + w_K) / K) / d

    in `unit`. Images of several sizes are weighted by d. Read `score`, in any name, as `bpd` for pixels and
    as `nats_per_dim` for continuous data:

        result = flows.evaluate("runs/cifar", "data/cifar10", iw_samples=64)
        result.bpd, result.bpd_stderr, result.per_image["bpd"]
    """

    unit: str
    """bits/dim or nats/dim."""
    iw_samples: int
    per_image: dict[str, np.ndarray]
    """The columns of the CSV file, all from `per_image_iw_samples` draws."""
    curve: list[dict[str, Any]]
    """`iw_samples`, the score and its standard error for the first 1, 2, 4, … draws."""
    audit: dict[str, Any]
    """Which weights, data and settings gave this result."""
    cautions: list[str]
    """What a reader has to know about the data, such as that the model was trained on it."""
    ess: float
    """The effective sample size, in draws."""
    non_finite: list[int]
    """The rows of the images that had a NaN or an infinite log-weight."""
    first_score: np.ndarray
    """Each image's bound from its first draw, which any two evaluations have in common."""
    estimate: Estimate | None
    """None if every image was taken to K."""
    held_out: dict[str, Any] | None
    """If only some images were trained on: the score, standard error and number of the others."""

    @classmethod
    def from_sums(
        cls,
        sums: Mapping[int, np.ndarray],
        images: Scored,
        scales: np.ndarray,
        audit: dict[str, Any],
        leaks: Leaks,
        estimate: Estimate | None,
    ) -> "Evaluation":
        """`sums` maps each milestone to the images' running sums at it."""
        unit, iw_samples = audit["unit"], max(sums)
        shared = estimate.draws if estimate else iw_samples
        final, deepest = sums[shared], sums[iw_samples][estimate.subset if estimate else slice(None)]

        def average(draws: int, chosen: Any = slice(None)) -> dict[str, Any]:
            values, sizes = bound(sums[min(draws, shared)], scales)[chosen], scales[chosen]
            score = mean(values, sizes)
            if estimate and draws > shared:
                with np.errstate(invalid="ignore"):
                    score = estimate.bound(final[chosen], sums[draws][estimate.subset], scales[0])
            return with_unit_names({"score": score, "score_stderr": standard_error(values, sizes)}, unit)

        per_image = {
            "index": images.rows,
            "score": bound(final, scales),
            "elbo_score": elbo(final, scales),
            **{f"{term}_score": values for term, values in elbo_terms(final, scales).items()},
            "ess": effective_sample_size(final),
            "non_finite_draws": final["non_finite"].copy(),
            "checksum": images.hashes(),
        }
        if isinstance(images, FileSet):
            per_image |= {"file": np.array(images.names), "pixels": images.shapes[:, :2].prod(axis=1)}
        trained, held_out = leaks.trained_on, None
        if trained is not None and trained.any():
            per_image["trained_on"] = trained.astype(np.int8)
            if not trained.all():
                held_out = average(iw_samples, ~trained) | {"num_images": int((~trained).sum())}
        return cls(
            unit=unit,
            iw_samples=iw_samples,
            per_image=with_unit_names(per_image, unit),
            curve=[{"iw_samples": draws} | average(draws) for draws in sorted(sums)],
            audit=audit | leaks.to_json(),
            cautions=leaks.warnings,
            ess=(estimate.mean if estimate else mean)(effective_sample_size(deepest)),
            non_finite=images.rows[final["non_finite"] + sums[iw_samples]["non_finite"] > 0].tolist(),
            first_score=bound(sums[1], scales),
            estimate=estimate,
            held_out=held_out,
        )

    @property
    def score(self) -> float:
        """The K-sample bound, or its estimate."""
        return self.curve[-1][self.score_name]

    @property
    def score_stderr(self) -> float | None:
        """How much the figure owes to the choice of test images. None for one image."""
        return self.curve[-1][f"{self.score_name}_stderr"]

    @property
    def score_tolerance(self) -> float:
        """The 95% half-width of an estimate against the full evaluation; 0 for the full evaluation."""
        return self.estimate.half_width if self.estimate else 0.0

    @property
    def draws(self) -> int:
        """The passes through the model that the result rests on, reused or not."""
        return self.audit["draws"]

    @property
    def per_image_iw_samples(self) -> int:
        return self.estimate.draws if self.estimate else self.iw_samples

    @property
    def elbo_score(self) -> float:
        """The one-sample bound, averaged over the draws."""
        return mean(*self._column("elbo"))

    @property
    def elbo_terms(self) -> dict[str, float]:
        return {term: mean(*self._column(term)) for term in TERMS}

    def _column(self, term: str) -> tuple[np.ndarray, np.ndarray | None]:
        """Each image's value, and its size if sizes may differ."""
        return self.per_image[f"{term}_{self.score_name}"], self.per_image.get("pixels")

    @property
    def num_images(self) -> int:
        return len(self.first_score)

    @property
    def warnings(self) -> list[str]:
        rows = self.non_finite
        if not rows:
            return self.cautions
        named = ", ".join(map(str, rows[:10])) + (f" and {len(rows) - 10} more" if rows[10:] else "")
        warning = f"non-finite weights for image {named}, and none was left out: {self._cause}"
        if self.estimate:
            warning += ". An estimate needs every draw to be finite, and the full bound does not"
        return [*self.cautions, warning]

    @property
    def notes(self) -> list[str]:
        earlier = [point for point in self.curve if 2 * point["iw_samples"] <= self.iw_samples]
        fall = earlier[-1][self.score_name] - self.score if earlier else 0.0
        notes = []
        if STILL_FALLING < fall < math.inf:
            notes.append(
                f"the bound is still falling, by {fall:.4f} {self.unit} from K = {earlier[-1]['iw_samples']} "
                f"to K = {self.iw_samples}: a larger --iw-samples would lower it"
            )
        if self.iw_samples > 2 and self.ess > 0.999 * self.iw_samples and not self.audit["exact"]:
            notes.append("each image's weights are all but equal, so --iw-samples 1 gives the same bound")
        if reason := self.audit["images_trained_on_unknown"]:
            notes.append(f"cannot tell how many of these images were trained on: {reason}")
        return notes

    @property
    def _cause(self) -> str:
        return self.audit.get("non_finite_cause", "try --precision float64")

    def require_finite(self) -> Self:
        if not math.isfinite(self.score):
            raise FlowsError(f"the bound of step {self.audit['step']} is not finite: {self._cause}")
        return self

    def summary(self) -> str:
        fields = self._figures() | self.audit
        fields["held_out"] = self.held_out and without_unit_names(self.held_out, self.unit)
        if not math.isfinite(self.score):
            return f"no finite result ({describe(fields)})"
        error = "" if self.score_stderr is None else f" ± {self.score_stderr:.4f}"
        lines = [f"{self.score:.4f}{error} {self.unit} ({describe(fields)})", *remarks(fields)]
        if not self.audit["exact"]:
            terms = ", ".join(f"{term} {value:.4f}" for term, value in self.elbo_terms.items())
            points = (f"{point['iw_samples']}: {point[self.score_name]:.4f}" for point in self.curve)
            lines += [
                f"ELBO {self.elbo_score:.4f} ({terms})",
                "by K: " + ", ".join(points),
                f"effective sample size {self.ess:.1f} of {self.iw_samples}",
            ]
        if "file" in self.per_image:
            files = zip(self.per_image["file"], self.per_image[self.score_name], strict=True)
            rows = [(one_line(name), f"{score:.4f}") for name, score in files]
            lines += tabulate(rows[:MAX_FILES_PRINTED], tablefmt="plain", disable_numparse=True).splitlines()
            if rows[MAX_FILES_PRINTED:]:
                lines.append(f"and {len(rows) - MAX_FILES_PRINTED:,} more files, which --per-image lists")
        return "\n  ".join(lines)

    def to_json(self) -> dict[str, Any]:
        """Strict JSON: a figure that is not finite is null, and `non_finite` says why."""
        columns = self._columns() | {f"first_{self.score_name}": self.first_score.tolist()}
        kept = (
            "index",
            "file",
            "pixels",
            self.score_name,
            f"first_{self.score_name}",
            "checksum",
            "trained_on",
        )
        fields = with_unit_names(self._figures(), self.unit) | {
            "warnings": self.warnings,
            "notes": self.notes,
        }
        fields |= self.audit | {"curve": self.curve, "non_finite": self.non_finite}
        return finite_or_null(
            fields | {"per_image": {name: columns[name] for name in kept if name in columns}}
        )

    def _figures(self) -> dict[str, Any]:
        estimate = self.estimate and {"confidence": CONFIDENCE, "images_at_k": len(self.estimate.subset)}
        return {
            "score": self.score,
            "score_stderr": self.score_stderr,
            **({"score_tolerance": self.score_tolerance} if self.audit["tolerance"] else {}),
            "estimate": estimate,
            "held_out": self.held_out,
            "elbo_score": self.elbo_score,
            "elbo_score_stderr": standard_error(*self._column("elbo")),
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
        same_for_all = {
            "iw_samples": self.per_image_iw_samples,
            "bits": self.audit["bits"],
            "conditional": int(self.audit["conditional"]),
            "exact": int(self.audit["exact"]),
        }
        columns = self._columns() | {name: [value] * self.num_images for name, value in same_for_all.items()}
        write_text(path, csv_text([columns, *zip(*columns.values(), strict=True)]))

    def _columns(self) -> dict[str, list]:
        columns = {name: values.tolist() for name, values in self.per_image.items()}
        return columns | {"checksum": [f"{checksum:#018x}" for checksum in columns["checksum"]]}


def finite_or_null(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: finite_or_null(item) for name, item in value.items()}
    if isinstance(value, list):
        return [finite_or_null(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
