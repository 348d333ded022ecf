"""One launch of one run: claim its folder, check that it is the same run, train, evaluate."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from flows.backend import tf
from flows.data.store import ImageSet
from flows.distributed import Group, StopSignals
from flows.errors import FlowsError
from flows.evaluation.options import EvaluationOptions
from flows.evaluation.result import Evaluation
from flows.evaluation.run import Evaluator
from flows.models.model import Model
from flows.models.registry import find_preset, presets, resolve_spec
from flows.models.spec import ModelSpec
from flows.runs.checkpoints import read_checkpoint
from flows.runs.layout import Run
from flows.runs.load import load_shared
from flows.runs.lock import FolderLock
from flows.training.batches import Datasets, open_datasets
from flows.training.config import TrainConfig
from flows.training.console import Display, Transcript
from flows.training.folder import Record, RunFolder, differences
from flows.training.hooks import Hook
from flows.training.loop import SIGNAL, close_loop, run_loop
from flows.training.monitor import Monitor
from flows.training.result import TrainResult
from flows.training.settings import GROUP_OF, Settings, configure, flatten
from flows.training.start import start
from flows.training.trainer import Trainer

log = logging.getLogger("flows")

# Hosts may keep the same files in different places, and have different amounts of memory.
_PER_RANK = (
    "logdir",
    "data",
    "valid_data",
    "test_data",
    "restore_checkpoint",
    "init_from",
    "mirror",
    "micro_batch",
)


@dataclass(frozen=True)
class Launch:
    """What the runs of one call to `train` share."""

    group: Group
    signals: StopSignals
    transcript: Transcript
    hooks: Sequence[Hook]
    flow_constructor: Callable | None

    def run(self, settings: Settings, started: float) -> TrainResult:
        """Start or continue the run of these checked settings. `started` is a `time.monotonic()`."""
        folder = RunFolder(settings["logdir"], settings.get("mirror"))
        self.transcript.attach(None)
        with self.locked(folder.path), contextlib.closing(folder):
            stored = self.group.on_chief(folder.stored_record)
            trainer = self._assemble(settings, folder, stored, started)
            with contextlib.closing(trainer.batches):
                with trainer.gradients.compiling(0 if stored else len(trainer.batches.positions)):
                    start(trainer)
                status = self.group.on_chief(folder.status) if stored else {}
                if stored and _is_finished(status, stored, trainer):
                    log.info("%s is finished already: raise a limit to extend it", folder.path)
                    return TrainResult.from_json(status, folder.path)
                spent = self.group.on_chief(folder.seconds_spent) if stored else 0.0
                trainer.clock_zero -= max(trainer.state.seconds, spent)
                self.group.on_chief(lambda: folder.begin(trainer.description, self.group.size))
                return self.tracked(folder, lambda: self._train(trainer))

    @contextlib.contextmanager
    def locked(self, logdir: Path) -> Iterator[None]:
        def remove_if_empty() -> None:
            with contextlib.suppress(OSError):
                logdir.rmdir()

        def lock() -> None:
            if not logdir.exists():  # a command that is refused leaves nothing behind
                stack.callback(remove_if_empty)
            stack.enter_context(FolderLock(logdir))

        with contextlib.ExitStack() as stack:
            self.group.on_chief(lock)
            yield

    def tracked(self, folder: RunFolder, work: Callable[[], TrainResult]) -> TrainResult:
        """Do `work`, keeping the folder's status.json and console.log up to date."""
        earlier = {"seconds": folder.status().get("seconds", 0.0)} if self.group.is_chief else {}
        self.group.on_chief(lambda: folder.set_status({"state": "running", "reason": None} | earlier))
        self.transcript.attach(folder.path / "console.log" if self.group.is_chief else None)
        try:
            result = work()
        except BaseException as error:
            reason = str(error) if isinstance(error, FlowsError) else repr(error)
            self.transcript.note(reason, logging.ERROR)
            if self.group.is_chief:
                with contextlib.suppress(FlowsError):  # the disk may be full
                    folder.set_status({"state": "failed", "reason": reason} | earlier)
            raise
        self.group.on_chief(lambda: folder.set_status(result.to_json(folder.path)))
        return result

    def _assemble(
        self, settings: Settings, folder: RunFolder, stored: Record | None, started: float
    ) -> Trainer:
        inherited = self.group.on_chief(lambda: _inherited_spec(settings, stored))
        if inherited and "model" not in settings:
            if inherited.name not in presets():  # a name from a file is never imported
                raise FlowsError(
                    f"the checkpoint holds the model {inherited.name!r}, which is not a preset: "
                    "name its constructor with --model module:function"
                )
            settings = settings | {"model": inherited.name}
        config = configure(settings)
        datasets = open_datasets(config, inherited.shape if inherited else None)
        spec = _spec(config, datasets, inherited)
        description = _describe(config, spec, datasets, stored)
        shared = {name: value for name, value in description.items() if name not in (*_PER_RANK, "images")}
        self.group.require_same("their config", shared)
        sets = {name: images.identity()["fingerprint"] for name, images in vars(datasets).items() if images}
        self.group.require_same("their data", sets)
        if stored:
            folder.require_same_run(stored, description)

        if config.execution.deterministic:
            tf.config.experimental.enable_op_determinism()
        model = Model(spec, self._constructor(spec), config.precision)
        return Trainer(config, description, model, datasets, folder, self.group, self.signals, started)

    def _constructor(self, spec: ModelSpec) -> Callable | None:
        return self.flow_constructor or (None if spec.name in presets() else find_preset(spec.name))

    def _train(self, trainer: Trainer) -> TrainResult:
        config, logdir = trainer.config, trainer.folder.path
        _announce(trainer)
        with Monitor(trainer) as monitor:
            limits = trainer.last_step, trainer.deadline
            with Display(self.transcript, config.total_bs, *limits, self.group.is_chief) as display:
                reason = run_loop(trainer, monitor, display, self.hooks)
            reason = close_loop(trainer, monitor, reason)

        state, bpd, summary = trainer.state, None, ""
        last = Run(logdir).checkpoint(state.step)
        best = last if state.best_step is None else Run(logdir).checkpoint(state.best_step)
        if reason != SIGNAL and config.monitoring.iw_samples and trainer.datasets.test is not None:
            limit = config.monitoring.eval_limit or (None if config.inputs.test_data else monitor.image_limit)
            if evaluation := self._evaluate(trainer, best, trainer.datasets.test, limit):
                bpd, summary = evaluation.bpd if math.isfinite(evaluation.bpd) else None, evaluation.summary()
                self.transcript.note(summary)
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
        outcome = (reason, state.step, state.seconds, last, best, state.best_bpd, bpd, summary)
        return TrainResult("stopped" if reason == SIGNAL else "finished", *outcome)

    def _evaluate(
        self, trainer: Trainer, path: Path, images: ImageSet, limit: int | None
    ) -> Evaluation | None:
        """As `flows evaluate` would, so in float32. None if a signal came first."""
        model, iw_samples = trainer.model, trainer.config.monitoring.iw_samples
        compiled = model if model.precision == "float32" else None
        model, stored = load_shared(self.group, path, "ema", self._constructor(model.spec), into=compiled)
        options = EvaluationOptions(iw_samples, limit, json=trainer.folder.path / "evaluation.json").checked()
        return Evaluator(
            self.group, model, stored, "ema", images, "valid", trainer.config.arrays, options
        ).run(self.signals)


def _inherited_spec(settings: Settings, stored: Record | None) -> ModelSpec | None:
    """The model of the checkpoint that the run starts from, if that settles what the flags leave open."""
    origin = stored or settings
    if not (origin.get("restore_checkpoint") or (origin.get("init_from") and "model" not in settings)):
        return None
    if stored:  # that checkpoint may be gone by now
        return ModelSpec.from_json(stored["spec"])
    return read_checkpoint(origin.get("restore_checkpoint") or origin["init_from"], groups=()).spec


def _spec(config: TrainConfig, datasets: Datasets, inherited: ModelSpec | None) -> ModelSpec:
    given, implied = config.architecture, config.arrays.implied_bits
    if implied and given.bits not in (None, implied):
        raise FlowsError(
            f"--bits {given.bits} does not fit {implied}-bit data (--dataset, --pixel-range): drop it"
        )
    given = dataclasses.replace(given, bits=implied or given.bits)
    assert config.model is not None
    # A constructor of the user's own may have moved to another module since the checkpoint was made.
    same_model = inherited and (
        inherited.name == config.model or not {inherited.name, config.model} & set(presets())
    )
    if inherited and same_model:
        given = dataclasses.replace(given, **inherited.given() | given.given())
    spec = resolve_spec(config.model, datasets.train.shape, given)
    if inherited and config.origin.restore_checkpoint:
        before, now = (s.to_json() | {"model": s.name} for s in (inherited, spec))
        names = now.keys() - {"dropout_p", "name"} if same_model else ["model"]
        if changes := differences(before, now, names):
            raise FlowsError(
                f"--restore-checkpoint keeps the checkpoint's model, but {'; '.join(changes)}: "
                "drop that, or use --init-from"
            )
    return spec


def _describe(config: TrainConfig, spec: ModelSpec, datasets: Datasets, stored: Record | None) -> Record:
    """The content of config.json, which is also in every checkpoint."""
    valid = datasets.valid.identity() if datasets.valid is not None else None
    images = {"train": datasets.train.identity(), "valid": valid}
    description = flatten(config) | {"spec": spec.to_json(), "images": images}
    description |= {
        name: value for name, value in spec.to_json().items() if GROUP_OF.get(name) == "architecture"
    }
    if stored and not (config.origin.restore_checkpoint or config.origin.init_from):
        description |= {name: value for name, value in stored.items() if GROUP_OF.get(name) == "origin"}
    return description


def _is_finished(status: Record, stored: Record, trainer: Trainer) -> bool:
    """Whether this very command has been run to its end before."""
    names = [name for name in stored if GROUP_OF.get(name) in ("limits", "monitoring", "inputs", "saving")]
    same = not differences(stored, trainer.description, names)
    return same and status.get("state") == "finished" and status.get("step") == trainer.step


def _announce(trainer: Trainer) -> None:
    config, model, images = trainer.config, trainer.model, len(trainer.datasets.train)
    size = "x".join(map(str, model.shape))
    log.info(
        "%s: %s parameters; %s training images of %s, %d levels; batch %d",
        *(config.model, f"{model.layout.size:,}", f"{images:,}", size, model.levels, config.total_bs),
    )
    limits = [f"{config.limits.minutes:g} minutes"] if config.limits.minutes else []
    if trainer.last_step is not None:
        limits.insert(
            0, f"{trainer.last_step:,} steps ({trainer.last_step * config.total_bs / images:.3g} epochs)"
        )
    log.info("length: %s", " or ".join(limits))
