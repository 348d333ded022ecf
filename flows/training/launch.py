"""One launch of one run: claim its folder, check that it is the same run, train, evaluate."""

import contextlib
import dataclasses
import logging
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from flows.backend import tf
from flows.distributed import Group, StopSignals
from flows.errors import FlowsError
from flows.evaluation.options import EvaluationOptions
from flows.evaluation.result import Evaluation
from flows.evaluation.run import evaluate_run
from flows.models.model import Model
from flows.runs.checkpoints import run_id_of
from flows.runs.folder import RunFolder
from flows.runs.layout import Record
from flows.runs.load import load_shared
from flows.runs.transcript import Transcript
from flows.training import description
from flows.training.config import Policy
from flows.training.datasets import open_datasets
from flows.training.dry_run import forecast
from flows.training.monitor import Monitor
from flows.training.settings import Settings, code_in, configure, marked
from flows.training.state import TrainResult
from flows.training.trainer import SIGNAL, Hook, Trainer

log = logging.getLogger("flows")


@dataclasses.dataclass(frozen=True)
class Launch:
    """What the runs of one call to `train` share."""

    group: Group
    signals: StopSignals
    transcript: Transcript
    hooks: Sequence[Hook]
    before_writing: Callable[[], object] = lambda: None
    """Called on rank 0 once a run has been accepted."""

    def run(self, settings: Settings, started: float, built_on: bool = False) -> TrainResult:
        """Start or continue the run of these checked settings. `started` is a `time.monotonic()`.

        It is `built_on` if a later stage has started from it.
        """
        group, folder = self.group, RunFolder(settings["logdir"], settings.get("mirror"))
        with contextlib.ExitStack() as stack:
            group.on_chief(lambda: stack.enter_context(folder.claimed()))
            stored = group.on_chief(folder.stored_record)
            with _short_of_memory(folder if group.is_chief else None):
                trainer = stack.enter_context(self._assemble(settings, folder, stored, started))
                if stored and built_on:
                    description.require_same_length(stored, trainer.description)
                trainer.start(group.on_chief(folder.checkpoints))
            status = group.on_chief(folder.read_status)
            is_finished = (status.get("state"), status.get("step")) == ("finished", trainer.step)
            if stored and is_finished and (built_on or not description.reopens(stored, trainer.description)):
                log.info(
                    "%s is finished already%s", folder.path, ": raise a limit to extend it" * (not built_on)
                )
                return TrainResult.from_json(status, folder.path)

            group.on_chief(self.before_writing)
            group.on_chief(lambda: folder.begin(trainer.description, group.size))
            group.on_chief(lambda: stack.enter_context(folder.running(self.transcript)))
            with _short_of_memory():
                result = self._conclude(trainer, trainer.run(self.hooks))
            group.on_chief(lambda: folder.finish(result.to_json(folder.path)))
            return result

    def dry_run(self, settings: Settings, started: float) -> TrainResult:
        """What `run` would do, judged from a few steps that leave no trace."""
        folder = RunFolder(settings["logdir"], settings.get("mirror"))
        stored = self.group.on_chief(folder.stored_record)
        with _short_of_memory(), self._assemble(settings, folder, stored, started) as trainer:
            return forecast(trainer)

    def _assemble(
        self, settings: Settings, folder: RunFolder, stored: Record | None, started: float
    ) -> Trainer:
        group = self.group
        earlier = group.on_chief(lambda: description.earlier_spec(settings, stored))
        settings, inherited = description.inherit(settings, stored, earlier)
        config = configure(settings, inherited)
        code = code_in(settings, check=config.execution.check, edited=config.execution.edited)
        shape = inherited.shape if inherited else None
        validated_on = stored["images"]["valid"] if stored else None
        datasets = open_datasets(config, settings, shape, validated_on)
        spec = description.find_spec(config, code, datasets, inherited)
        run_id = group.broadcast(run_id_of(stored) or uuid.uuid4().hex)
        record = description.describe(config, spec, datasets, stored, run_id)

        local = {*marked(Policy.PER_RANK), "images"}
        group.require_same("their config", {k: v for k, v in record.items() if k not in local})
        group.require_same("their data", datasets.contents())
        if stored:
            description.require_same_run(stored, record, config)
        group.on_chief(lambda: folder.require_own(run_id))

        if config.execution.deterministic:
            tf.config.experimental.enable_op_determinism()
        model = Model(spec, code, config.precision, config.execution.plain)
        model.check()
        monitor = Monitor(config, record, model, folder, group, self.transcript)
        return Trainer(config, record, model, datasets, folder, monitor, group, self.signals, started)

    def _conclude(self, trainer: Trainer, reason: str) -> TrainResult:
        state, evaluation = trainer.state, None
        last = trainer.folder.checkpoint(state.step)
        best = last if state.best_step is None else trainer.folder.checkpoint(state.best_step)
        if reason != SIGNAL and trainer.config.monitoring.iw_samples and trainer.datasets.test is not None:
            if not trainer.model.has_bound:
                log.info("no closing evaluation: a model of noisy images has no bound")
            elif evaluation := self._evaluate(trainer, best):
                self.transcript.note(evaluation.summary())
            else:
                reason = SIGNAL
        trainer.agree()
        if reason == SIGNAL:
            log.info(
                "stopped by a signal and saved at step %d: the same command continues the run", state.step
            )
        else:
            log.info(
                "finished at step %d after %.0f s (reason: %s); best: %s",
                state.step,
                state.seconds,
                reason,
                best,
            )
        scores: Record = {"valid_bpd" if trainer.model.has_bound else "valid_loss": state.best_bpd}
        scores |= {"bpd": evaluation.bpd, "summary": evaluation.summary()} if evaluation else {}
        outcome = reason, state.step, state.seconds, last, best
        return TrainResult("stopped" if reason == SIGNAL else "finished", *outcome, **scores)

    def _evaluate(self, trainer: Trainer, path: Path) -> Evaluation | None:
        """As `flows evaluate` would, so in float32. None if a signal came first."""
        config, datasets, images = trainer.config, trainer.datasets, trainer.datasets.test
        assert images is not None
        compiled = trainer.model if config.precision in ("float32", "tf32") else None
        model, stored = load_shared(self.group, path, "ema", trainer.model.code, into=compiled)
        model.checked, stored = trainer.model.checked, dataclasses.replace(stored, data_sets=[datasets.train])
        limit = config.monitoring.eval_limit or (None if datasets.has_test_data else trainer.valid_limit)
        options = EvaluationOptions(
            config.monitoring.iw_samples, limit, json=trainer.folder.evaluation, arrays=config.arrays
        )
        return evaluate_run(self.group, self.signals, model, stored, images, options, datasets.labels(images))


@contextlib.contextmanager
def _short_of_memory(folder: RunFolder | None = None) -> Iterator[None]:
    """Turn running out of memory into advice. It is the one failure at start-up that `folder` records."""
    exhausted = MemoryError, tf.errors.ResourceExhaustedError
    try:
        try:
            yield
        except exhausted as error:
            raise FlowsError(
                "out of memory: lower --micro-batch or --init-bs, drop --no-recompute, or use a smaller "
                "model (--filters, --blocks)"
            ) from error
    except FlowsError as error:  # `fitting` gives its own advice
        if folder and isinstance(error.__context__, exhausted):
            folder.finish({"state": "failed", "reason": str(error)})
        raise
