"""The paired difference between two evaluations.

Images differ from each other far more than models do, so the difference image by image is known much
better than the two standard errors suggest.
"""

from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np
from scipy import stats

from flows.errors import FlowsError
from flows.evaluation.result import ROUNDING, SavedEvaluation, mean, read_evaluation, standard_error
from flows.files import PathLike


@dataclass(frozen=True)
class Comparison:
    """In bits/dim, over the images that both evaluations hold."""

    first_bpd: float
    second_bpd: float
    difference: float
    """Second minus first: negative when the second is better."""
    difference_stderr: float | None
    interval: tuple[float, float] | None
    """Student's t interval for the mean difference; None for a single image."""
    confidence: float
    num_images: int
    second_better_on: int
    """The number of images on which the second has the lower bound."""
    warnings: list[str]

    def summary(self) -> str:
        lines = [
            f"first   {self.first_bpd:.4f} bits/dim",
            f"second  {self.second_bpd:.4f} bits/dim",
            f"second - first = {self.difference:+.5f} bits/dim, paired over {self.num_images} images; "
            f"the second is lower on {self.second_better_on}",
        ]
        if self.interval:
            low, high = self.interval
            verdict = "includes 0" if low <= 0 <= high else "excludes 0"
            if max(-low, high) < ROUNDING:
                verdict = "is within rounding of 0"
            percent = f"{100 * self.confidence:g}%"
            lines.append(f"{percent} confidence interval [{low:+.5f}, {high:+.5f}], which {verdict}")
        return "\n".join(lines)


def compare(first: PathLike, second: PathLike, confidence: float = 0.95) -> Comparison:
    """Compare two JSON or CSV files of `evaluate`. Images are paired by their pixels, not their rows."""
    if not 0 < confidence < 1:
        raise FlowsError(f"--confidence must lie between 0 and 1, such as 0.95, not {confidence}")
    one, two = read_evaluation(first), read_evaluation(second)
    rows_one, rows_two = _pair(one.checksums, two.checksums)
    warnings = _differences(one, two, len(rows_one))
    if not rows_one:
        raise FlowsError("; ".join(warnings) + ": evaluate both models on the same images")
    for saved, rows in (one, rows_one), (two, rows_two):
        if bad := [row for row in rows if not np.isfinite(saved.bpd[row])]:
            raise FlowsError(
                f"{saved.path} is non-finite for image {bad[0]}: evaluate with --precision float64"
            )
    differences = two.bpd[rows_two] - one.bpd[rows_one]
    centre, error, interval = mean(differences), standard_error(differences), None
    if error is not None:
        reach = error * float(stats.t.ppf((1 + confidence) / 2, len(differences) - 1))
        interval = (centre - reach, centre + reach)
    return Comparison(
        first_bpd=mean(one.bpd[rows_one]),
        second_bpd=mean(two.bpd[rows_two]),
        difference=centre,
        difference_stderr=error,
        interval=interval,
        confidence=confidence,
        num_images=len(differences),
        second_better_on=int((differences < 0).sum()),
        warnings=warnings,
    )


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
            f"the data differ: {one.path} has {len(one.bpd)} images, {two.path} has {len(two.bpd)}, "
            f"and {shared or 'none'} are in both"
        )
    consequences = {
        "iw_samples": "K differs (iw_samples {} and {}), which favours the larger",
        "bits": "the bits differ ({} and {}), so the two figures do not measure the same thing",
    }
    for name, text in consequences.items():
        if one.fields[name] != two.fields[name]:
            found.append(text.format(one.fields[name], two.fields[name]))
    return found + [
        f"{saved.path}: {text}" for saved in (one, two) for text in saved.fields.get("warnings", [])
    ]
