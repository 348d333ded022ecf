"""The counters of a run. With the optimiser's vectors they are all that a checkpoint needs to resume it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from flows.runs.checkpoints import Checkpoint


@dataclass
class State:
    step: int = 0
    """Steps taken, skipped ones included. It is also the position in the data, in batches."""
    first_step: int = 0
    """Where this run began: above 0 if it was restored from another."""
    seconds: float = 0.0
    """Wall-clock time over all restarts, on rank 0's clock."""
    optimizer_steps: int = 0
    ema_steps: int = 0

    warmup_from: int = 0
    decay_from_seconds: float | None = None
    """When the rate began to decay, for schedules that run on time."""
    loss_scale: float = 1.0
    steps_at_scale: int = 0

    skipped: int = 0
    skipped_in_a_row: int = 0
    rollbacks: int = 0

    validated_step: int | None = None
    valid_count: int = 0
    valid_bpd: float | None = None
    best_step: int | None = None
    best_bpd: float | None = None
    validations_since_best: int = 0

    sums: dict[str, float] = field(default_factory=dict)
    """Totals over the steps since the last log."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "State":
        known = {field.name for field in dataclasses.fields(cls)}
        values: dict[str, Any] = {name: value for name, value in checkpoint.state.items() if name in known}
        return dataclasses.replace(cls(**values), step=checkpoint.step)

    def forget_best(self) -> None:
        self.best_step, self.best_bpd, self.validations_since_best = None, None, 0
