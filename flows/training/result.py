"""How a run ended."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns on every rank, and what status.json holds."""

    state: Literal["finished", "stopped"]
    """A stopped run was saved on a signal; the same call continues it."""
    reason: str
    """steps, minutes, patience, target_bpd, signal, or what a hook gave."""
    step: int
    seconds: float
    checkpoint: Path
    """The last checkpoint."""
    best: Path
    """The checkpoint with the best validation, or the last if there was none."""
    valid_bpd: float | None = None
    """The validation ELBO of `best`."""
    bpd: float | None = None
    """The closing evaluation of `best`; evaluation.json has the details."""
    summary: str = ""
    """That evaluation in words, on rank 0."""

    def to_json(self, logdir: Path) -> dict[str, Any]:
        paths = {name: str(getattr(self, name).relative_to(logdir)) for name in ("checkpoint", "best")}
        return dataclasses.asdict(self) | paths

    @classmethod
    def from_json(cls, status: dict[str, Any], logdir: Path) -> "TrainResult":
        return cls(**status | {name: logdir / status[name] for name in ("checkpoint", "best")})
