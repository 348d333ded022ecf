"""Watching a run: its logs, validation and sample grids. All ranks take part; rank 0 writes."""

import contextlib
import logging
import math
import resource
import sys

import numpy as np

from flows.backend import on_gpu, tf
from flows.errors import FlowsError
from flows.runs.events import EventWriter
from flows.training.trainer import Trainer
from flows.using.grids import encode_png, make_grid, write_grid
from flows.using.sampling import draw_samples

log = logging.getLogger("flows")

DEFAULT_VALID_LIMIT = 256
_VALID_CHUNK = 32  # images per rank between looks at the stop signals


class Monitor(contextlib.ExitStack):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.trainer, self.options = trainer, trainer.config.monitoring
        self._tensorboard = trainer.folder.path / "tensorboard"
        self._events = self.enter_context(EventWriter(self._tensorboard)) if trainer.group.is_chief else None
        self._profile = self.enter_context(contextlib.ExitStack())
        self._steps_taken = 0

        self.image_limit = self.options.valid_limit or DEFAULT_VALID_LIMIT
        if not self.options.valid_limit and trainer.last_step is not None:
            trained_on = (trainer.last_step - trainer.state.first_step) * trainer.config.total_bs
            self.image_limit = min(self.image_limit, max(trained_on, _VALID_CHUNK))
        valid = trainer.datasets.valid
        self.valid_count = (
            0 if valid is None or self.options.valid_limit == 0 else min(len(valid), self.image_limit)
        )

        if self._events:
            settings = trainer.description | trainer.description["spec"]
            self._events.hparams(
                {k: v for k, v in settings.items() if v is not None and not isinstance(v, dict)}
            )
        self.rewind()

    def rewind(self) -> None:
        """Make the logs end where the trainer now stands."""
        trainer = self.trainer
        trainer.group.on_chief(lambda: trainer.folder.rewind(trainer.state))
        if self._events:
            self._events.purge(trainer.step + 1)
        trainer.agree()
        self.logged_step, self._logged_seconds = trainer.step, trainer.state.seconds

    def log(self) -> None:
        """One line for the steps since the last: means over those that were not skipped."""
        trainer, state = self.trainer, self.trainer.state
        images = (state.step - self.logged_step) * trainer.config.total_bs
        count = state.sums.pop("count", 0)
        values = {name: total / count for name, total in state.sums.items()} | {
            "lr": trainer.lr,
            "images_per_second": images / (state.seconds - self._logged_seconds),
            "epoch": state.step * trainer.config.total_bs / len(trainer.datasets.train),
            "skipped": state.skipped,
            "rollbacks": state.rollbacks,
            **_peak_memory(),
        }
        if trainer.config.precision == "float16":
            values["loss_scale"] = state.loss_scale
        self._write(trainer.recorded | values)
        state.sums, trainer.recorded = {}, {}
        self.logged_step, self._logged_seconds = state.step, state.seconds

    def validate(self, counts_for_patience: bool = True) -> None:
        """The ELBO of the EMA weights on the first validation images, always with the same noise.

        A stop signal abandons it, and it is then made up for when the run continues.
        """
        trainer, state, images = self.trainer, self.trainer.state, self.trainer.datasets.valid
        if images is None or not self.valid_count or state.validated_step == state.step:
            return
        model, chunk, nats = trainer.ema_model(), _VALID_CHUNK * trainer.group.size, 0.0
        for first in range(0, self.valid_count, chunk):
            if trainer.signalled:
                return
            rows = first + np.array(trainer.group.share(min(chunk, self.valid_count - first)), np.int64)
            mine = 0.0
            if len(rows):
                mine = model.draw_terms(
                    model.to_levels(images.read(rows)), rows, range(1), 0
                ).log_weight.sum()
            nats += sum(trainer.agree(float(mine)))
        bpd = -nats / (self.valid_count * model.dims * math.log(2))

        if state.valid_count != self.valid_count:  # scores on different images cannot be compared
            state.forget_best()
        state.validated_step, state.valid_count = state.step, self.valid_count
        state.valid_bpd = bpd if math.isfinite(bpd) else None
        if state.valid_bpd is None:
            log.warning("step %d: validation bits/dim is not finite", state.step)
        else:
            self._write({"valid_bpd": bpd, "valid_images": self.valid_count})
            log.info("step %d: validation %.4f bits/dim on %d images", state.step, bpd, self.valid_count)
        if state.valid_bpd is not None and (state.best_bpd is None or bpd < state.best_bpd):
            state.best_step, state.best_bpd, state.validations_since_best = state.step, bpd, 0
        elif counts_for_patience:
            state.validations_since_best += 1

    def sample(self) -> None:
        """A grid from the EMA weights, always from the same latents."""
        trainer, path = self.trainer, self.trainer.folder.grid_path(self.trainer.step)
        if not self.options.sample_count or trainer.signalled or trainer.group.on_chief(path.exists):
            return
        images = draw_samples(trainer.ema_model(), trainer.group, self.options.sample_count)
        if images is not None and self._events:
            grid = make_grid(images)
            self._events.image(trainer.step, "samples", encode_png(grid), grid.shape)
            try:
                write_grid(path, images)
            except FlowsError as error:
                log.warning("%s; training goes on", error)
        trainer.agree()

    def profile(self) -> None:
        """Called after every step: traces `profile_steps` of them, leaving out the first, which compiles."""
        self._steps_taken += 1
        if self._steps_taken == 1 and self.trainer.group.is_chief:
            self._profile.enter_context(tf.profiler.experimental.Profile(str(self._tensorboard)))
        elif self._steps_taken == 1 + self.options.profile_steps:
            self._profile.close()

    def _write(self, values: dict[str, float]) -> None:
        if self._events:
            state = self.trainer.state
            values = {name: value for name, value in values.items() if math.isfinite(value)}
            self.trainer.folder.log_metrics(
                {"step": state.step, "seconds": round(state.seconds, 3), **values}
            )
            self._events.scalars(state.step, values)
            self._events.flush()


def _peak_memory() -> dict[str, float]:
    """This process's peaks so far, in megabytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    if on_gpu():
        peaks["gpu_memory_mb"] = tf.config.experimental.get_memory_info("GPU:0")["peak"]
    return {name: round(size / 1e6) for name, size in peaks.items()}
