"""A run in progress, and its one operation: taking a step."""

import dataclasses
import logging
import math
import time
import zlib
from typing import Any

import numpy as np

from flows.distributed import Group, StopSignals
from flows.errors import FlowsError
from flows.models.model import Model
from flows.runs.checkpoints import Checkpoint
from flows.training.batches import Batches, Datasets
from flows.training.config import TrainConfig
from flows.training.folder import Record, RunFolder
from flows.training.gradients import Gradients
from flows.training.optimizer import GROUPS, Optimizer
from flows.training.schedules import Schedule
from flows.training.settings import find_function
from flows.training.state import State

log = logging.getLogger("flows")

TERMS = ("dequantization", "augmentation", "flow")

# Dynamic loss scaling for float16 (Micikevicius et al. 2018).
FIRST_LOSS_SCALE = 2.0**7
_LOSS_SCALES = (2.0**-10, 2.0**15)
_STEPS_BEFORE_DOUBLING = 1000


class Trainer:
    """What the loop and its hooks work on. Every rank has one, and all hold the same `state`.

    Hooks may read `step`, `state`, `config` and `group`, and call `ema_model`, `record` and `stop`.
    """

    def __init__(
        self,
        config: TrainConfig,
        description: Record,
        model: Model,
        datasets: Datasets,
        folder: RunFolder,
        group: Group,
        signals: StopSignals,
        started: float,
    ) -> None:
        self.config, self.description, self.model, self.datasets = config, description, model, datasets
        self.folder, self.group, self._signals = folder, group, signals
        self.clock_zero = started
        """The `time.monotonic()` at which the run would have begun, had it never stopped."""
        self.state = State()
        self.signalled = False
        """Whether any rank has been told to stop, as of the last `agree`."""
        self.stop_request: str | None = None
        self.recorded: dict[str, float] = {}
        self.lr = 0.0
        self.saved = State()
        """The state in the newest checkpoint."""

        limits = config.limits
        self.last_step = limits.steps
        if limits.n_epochs is not None:
            self.last_step = math.ceil(round(limits.n_epochs * len(datasets.train) / config.total_bs, 9))
        self.deadline = limits.minutes and 60 * limits.minutes - min(
            limits.closing_seconds, 6 * limits.minutes
        )

        rule = config.schedule.lr_schedule
        if isinstance(rule, str) and ":" in rule:
            rule = find_function(rule, "lr_schedule")
        self.schedule = Schedule(config.schedule, self.last_step, rule if callable(rule) else None)
        self.optimizer = Optimizer(config.update, model.layout.shapes)
        self.gradients = Gradients(model, config.execution.micro_batch, config.execution.recompute)
        self.batches = Batches(
            datasets.train, config.total_bs, group.share(config.total_bs), config.seed, config.inputs.flip
        )

    @property
    def step(self) -> int:
        return self.state.step

    def ema_model(self) -> Model:
        """The model, holding the current average of the weights."""
        self.model.set_weights(self.optimizer.tensor("ema"))
        return self.model

    def record(self, **values: float) -> None:
        """Add rank 0's `values` to the next line of metrics.jsonl and to TensorBoard."""
        self.recorded |= {name: float(value) for name, value in values.items()}

    def stop(self, reason: str = "hook") -> None:
        """Finish the run after this step. It is enough that one rank asks."""
        self.stop_request = reason

    def agree(self, value: Any = None) -> list[Any]:
        """Every rank's `value`. The same message settles the time, and whether to stop."""
        mine = (value, time.monotonic() - self.clock_zero, self._signals.received, self.stop_request)
        values, clocks, signals, requests = zip(*self.group.allgather(mine), strict=True)
        self.state.seconds, self.signalled = clocks[0], any(signals)
        self.stop_request = next(filter(None, requests), None)
        return list(values)

    def take_step(self) -> float | None:
        """Train on the next batch. Returns its ELBO in bits/dim, or None if the update was skipped."""
        state = self.state
        levels = self.model.to_levels(self.batches[state.step])
        self.lr = self.schedule(state.step + 1, self._time_used(), state.warmup_from)
        scale = state.loss_scale
        terms, norms = self._attempt(levels, scale)
        if self.config.precision == "float16":
            # An overflow of the gradient alone is the scale's fault, so the batch is tried again.
            while np.isfinite(terms).all() and not np.isfinite(norms[0]) and scale > _LOSS_SCALES[0]:
                scale /= 2
                terms, norms = self._attempt(levels, scale)
        if not np.isfinite(norms[0]):
            self._skip(levels)
            return None

        state.step += 1
        state.optimizer_steps += 1
        state.ema_steps += 1
        state.skipped_in_a_row = 0
        if self.config.precision == "float16":
            self._adapt_loss_scale(scale)
        bpd = sum(terms)
        values = {"count": 1, "bpd": bpd, "grad_norm": norms[0]}
        values |= {f"bpd_{name}": value for name, value in zip(TERMS, terms, strict=True)}
        values |= {
            f"grad_norm_{flow}": value for flow, value in zip(self.optimizer.flows, norms[1:], strict=True)
        }
        for name, value in values.items():
            state.sums[name] = state.sums.get(name, 0.0) + value
        return bpd

    def save(self) -> None:
        """Write a checkpoint, having checked that all ranks still hold the same weights."""
        if self.group.size > 1:
            hashes = self.group.allgather([zlib.crc32(self.optimizer.array(g).data) for g in ("raw", "ema")])
            if drifted := [rank for rank, value in enumerate(hashes) if value != hashes[0]]:
                raise FlowsError(
                    f"at step {self.step} the weights of rank {drifted[0]} have drifted from rank 0's, so "
                    "nothing was saved: check that all ranks have the same, healthy hardware, and run again"
                )
        self.agree()
        self.group.on_chief(lambda: self.folder.save(self._checkpoint()))
        self.saved = dataclasses.replace(self.state)

    def _checkpoint(self) -> Checkpoint:
        images = self.description["images"]
        selected_on = None if self.state.best_step is None else images["valid"]
        return Checkpoint(
            spec=self.model.spec,
            step=self.step,
            tensors={group: self.model.layout.unpack(self.optimizer.array(group)) for group in GROUPS},
            data=images["train"],
            config=self.description,
            state=dataclasses.asdict(self.state) | {"selected_on": selected_on},
        )

    @property
    def _seed(self) -> tuple[int, int]:
        """Keys noise and dropout, which a rollback renews."""
        return self.config.seed, self.state.rollbacks

    def _attempt(self, levels: np.ndarray, loss_scale: float) -> tuple[list[float], list[float]]:
        """Update the weights if loss and gradient are finite.

        Returns the `TERMS` of the whole batch in bits/dim, and the gradient's norms: NaN if the loss is.
        """
        state, total_bs = self.state, self.config.total_bs
        gradient, mine = self.gradients(
            self.optimizer.tensor("raw"), levels, self._seed, state.step, self.batches.positions, loss_scale
        )
        gradient = self.group.sum(gradient)
        nats = self.agree([float(getattr(mine, term).sum()) for term in TERMS])
        terms = [
            -sum(column) / (total_bs * self.model.dims * math.log(2)) for column in zip(*nats, strict=True)
        ]
        if not math.isfinite(sum(terms)):
            return terms, [math.nan]
        scale = 1 / (total_bs * loss_scale)
        norms = self.optimizer.apply(gradient, scale, self.lr, state.optimizer_steps + 1, state.ema_steps + 1)
        return terms, norms.tolist()

    def _skip(self, levels: np.ndarray) -> None:
        state = self.state
        if self.config.monitoring.debug:
            self.model.set_weights(self.optimizer.tensor("raw"))
            mine = self.model.first_non_finite(levels, self._seed, self.step, self.batches.positions)
            cause = next(filter(None, self.group.allgather(mine)), "the sum over the batch")
            raise FlowsError(f"step {state.step + 1} is not finite, beginning at {cause}")
        state.step += 1
        state.skipped += 1
        state.skipped_in_a_row += 1
        if state.skipped_in_a_row == 1:
            log.warning("step %d is skipped: its loss or gradient is not finite", state.step)

    def _adapt_loss_scale(self, worked: float) -> None:
        state = self.state
        state.steps_at_scale = state.steps_at_scale + 1 if worked == state.loss_scale else 1
        state.loss_scale = worked
        if state.steps_at_scale >= _STEPS_BEFORE_DOUBLING:
            state.loss_scale, state.steps_at_scale = min(2 * worked, _LOSS_SCALES[1]), 0

    def _time_used(self) -> float:
        """The used fraction of the time between the start of the decay and the deadline."""
        state = self.state
        if state.step < self.schedule.decay_start:
            return 0.0
        if state.decay_from_seconds is None:
            state.decay_from_seconds = state.seconds
        if not self.deadline:
            return 0.0
        return (state.seconds - state.decay_from_seconds) / (self.deadline - state.decay_from_seconds)
