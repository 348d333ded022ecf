"""The paired difference between two evaluations.

Images differ from each other far more than models do, so the difference image by image is known much
better than the two standard errors suggest.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from flows.errors import FlowsError
from flows.evaluation.estimate import CONFIDENCE
from flows.evaluation.result import ROUNDING, mean, standard_error
from flows.evaluation.saved import SavedEvaluation


@dataclass(frozen=True)
class Comparison:
    """In bits/dim, over the images that both evaluations hold."""

    first_bpd: float
    second_bpd: float
    difference: float
    """Second minus first: negative when the second is better."""
    difference_stderr: float | None
    interval: tuple[float, float] | None
    """Student's t interval for the mean difference, widened by `tolerance`; None for a single image."""
    confidence: float
    num_images: int
    second_better_on: int | None
    """The number of images on which the second has the lower bound; None if either is an estimate."""
    warnings: list[str]
    tolerance: float = 0.0
    """The sum of the half-widths of those figures that are estimates."""

    def summary(self) -> str:
        pairing = f"paired over {self.num_images} images; the second is lower on {self.second_better_on}"
        if self.second_better_on is None:
            pairing = (
                f"over {self.num_images} images: an estimate, within {self.tolerance:.2g} of the full one"
            )
        lines = [
            f"first   {self.first_bpd:.4f} bits/dim",
            f"second  {self.second_bpd:.4f} bits/dim",
            f"second - first = {self.difference:+.5f} bits/dim, {pairing}",
        ]
        if self.interval:
            low, high = self.interval
            verdict = "includes 0" if low <= 0 <= high else "excludes 0"
            if max(-low, high) < ROUNDING:
                verdict = "is within rounding of 0"
            percent = f"{100 * self.confidence:g}%"
            lines.append(f"{percent} confidence interval [{low:+.5f}, {high:+.5f}], which {verdict}")
        return "\n".join(lines)


def paired(one: SavedEvaluation, two: SavedEvaluation, confidence: float = 0.95) -> Comparison:
    """Images are paired by their pixels, not their rows."""
    if one.fields["conditional"] != two.fields["conditional"]:
        given, plain = (one, two) if one.fields["conditional"] else (two, one)
        raise FlowsError(
            f"{given.name} is p(x | y) and {plain.name} is p(x), which do not compare: "
            "evaluate the conditional model with --no-labels"
        )
    rows_one, rows_two = _pair(one.checksums, two.checksums)
    warnings = _differences(one, two, len(rows_one))
    is_estimate = one.is_estimate or two.is_estimate
    if not rows_one or (is_estimate and len(rows_one) < max(len(one.bpd), len(two.bpd))):
        reason = ", since an estimate is of its whole set" * bool(rows_one)
        raise FlowsError("; ".join(warnings) + f": evaluate both models on the same images{reason}")
    for saved, rows in (one, rows_one), (two, rows_two):
        if bad := [row for row in rows if not np.isfinite(saved.bpd[row])]:
            raise FlowsError(
                f"{saved.name} is non-finite for image {bad[0]}: evaluate with --precision float64"
            )
        if saved.is_estimate and not np.isfinite(saved.figure):
            raise FlowsError(f"{saved.name} has no finite figure: evaluate with --precision float64")
    if not is_estimate:
        differences = two.bpd[rows_two] - one.bpd[rows_one]
        first, second, error = mean(one.bpd[rows_one]), mean(two.bpd[rows_two]), standard_error(differences)
    elif figures := shared_figures([one, two]):
        first, second, error = (
            one.figure,
            two.figure,
            standard_error(figures[1][rows_two] - figures[0][rows_one]),
        )
    else:
        first, second, error = (
            one.figure,
            two.figure,
            float(np.hypot(*(s.fields["bpd_stderr"] for s in (one, two)))),
        )
        warnings.append(
            "the two have no per-image figures of the same K, so the interval is not a paired one"
        )
    tolerance, interval = sum(saved.fields.get("bpd_tolerance", 0.0) for saved in (one, two)), None
    if error is not None:
        reach = error * float(stats.t.ppf((1 + confidence) / 2, len(rows_one) - 1))
        reach += tolerance * float(
            stats.norm.ppf((1 + confidence) / 2) / stats.norm.ppf((1 + CONFIDENCE) / 2)
        )
        interval = (second - first - reach, second - first + reach)
    return Comparison(
        first_bpd=first,
        second_bpd=second,
        difference=second - first,
        difference_stderr=error,
        interval=interval,
        confidence=confidence,
        num_images=len(rows_one),
        second_better_on=None if is_estimate else int((differences < 0).sum()),
        warnings=warnings,
        tolerance=tolerance,
    )


def shared_figures(results: Sequence[SavedEvaluation]) -> list[np.ndarray] | None:
    """Each result's per-image bounds at the largest K that all have, if any. An exact one has every K."""
    inexact = [set(saved.per_image) for saved in results if not saved.fields.get("exact")]
    if not (common := set.intersection(*inexact) if inexact else {1}):
        return None
    return [saved.per_image.get(max(common), saved.bpd) for saved in results]


def own_warnings(results: Sequence[SavedEvaluation]) -> list[str]:
    found = [f"{saved.name}: {text}" for saved in results for text in saved.fields.get("warnings", [])]
    unchecked = [saved.name for saved in results if saved.fields.get("checked") is False]
    return found + [f"{name}: the model's own code was not checked (--no-check)" for name in unchecked]


def _pair(one: list[int], two: list[int]) -> tuple[list[int], list[int]]:
    """The rows of each list that hold the same checksums. Copies of an image are paired in order."""
    waiting: dict[int, deque[int]] = defaultdict(deque)
    for row, checksum in enumerate(two):
        waiting[checksum].append(row)
    pairs = [(row, waiting[checksum].popleft()) for row, checksum in enumerate(one) if waiting[checksum]]
    return [row for row, _ in pairs], [row for _, row in pairs]


def _differences(one: SavedEvaluation, two: SavedEvaluation, shared: int) -> list[str]:
    found = []
    if shared < max(len(one.bpd), len(two.bpd)):
        found.append(
            f"the data differ: {one.name} has {len(one.bpd)} images, {two.name} has {len(two.bpd)}, "
            f"and {shared or 'none'} are in both"
        )
    consequences = {
        "iw_samples": "K differs (iw_samples {} and {}), which favours the larger",
        "bits": "the bits differ ({} and {}), so the two figures do not measure the same thing",
    }
    if one.fields.get("exact") or two.fields.get("exact"):
        del consequences["iw_samples"]
    for name, text in consequences.items():
        if one.fields[name] != two.fields[name]:
            found.append(text.format(one.fields[name], two.fields[name]))
    return found + own_warnings([one, two])
