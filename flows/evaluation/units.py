"""The names of a score: `bpd` (bits/dim) for pixels, and `nats_per_dim` for continuous data.

The code says `score`. Attributes, JSON keys and CSV columns carry the name of the unit in its place, so that
a figure in nats can never be read as one in bits.
"""

from collections.abc import Mapping
from typing import Any

BITS, NATS = "bits/dim", "nats/dim"
SCORE_NAMES = {BITS: "bpd", NATS: "nats_per_dim"}


class NamedByUnit:
    """Lets `x.score_stderr` be read as `x.bpd_stderr` if `x.unit` is bits/dim, and so on."""

    unit: str

    @property
    def score_name(self) -> str:
        return SCORE_NAMES[self.unit]

    def __getattr__(self, name: str) -> Any:
        for unit, score_name in SCORE_NAMES.items():
            if score_name not in name:
                continue
            if unit != self.unit:
                right = name.replace(score_name, self.score_name)
                raise AttributeError(f"this result is in {self.unit}: use {right}, not {name}")
            return getattr(self, name.replace(score_name, "score"))
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")


def with_unit_names(values: Mapping[str, Any], unit: str) -> dict[str, Any]:
    """The keys as files have them: `score_stderr` becomes `bpd_stderr`."""
    return {key.replace("score", SCORE_NAMES[unit]): value for key, value in values.items()}


def without_unit_names(values: Mapping[str, Any], unit: str) -> dict[str, Any]:
    """The opposite of `with_unit_names`."""
    return {key.replace(SCORE_NAMES[unit], "score"): value for key, value in values.items()}
