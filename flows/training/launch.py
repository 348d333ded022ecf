"""One launch of one run: claim its folder, check that it is the same run, train, evaluate."""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path

from flows.backend import tf
from flows.data.store import same_data
from flows.distributed import Group, StopSignals
from flows.errors import FlowsError
from flows.evaluation.options import EvaluationOptions
from flows.evaluation.result import Evaluation
from flows.evaluation.run import evaluate_run
from flows.models.model import Model
from flows.models.registry import find_preset, presets, resolve_spec
from flows.models.spec import ModelSpec
from flows.runs.checkpoints import read_checkpoint
from flows.runs.folder import RunFolder
from flows.runs.layout import Record
from flows.runs.load import load_shared
from flows.runs.transcript import Transcript
from flows.training.batches import Datasets, open_datasets
from flows.training.config import Policy, TrainConfig
from flows.training.monitor import Monitor
from flows.training.settings import GROUP_OF, SETTINGS, Settings, configure, differences, flatten, marked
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
    flow_constructor: Callable | None

    def run(self, settings: Settings, started: float) -> TrainResult:
        """Start or continue the run of these checked settings. `started` is a `time.monotonic()`."""
        group, folder = self.group, RunFolder(settings["logdir"], settings.get("mirror"))
        with contextlib.ExitStack() as stack:
            group.on_chief(lambda: stack.enter_context(folder.claimed()))
            stored = group.on_chief(folder.stored_record)
            trainer = stack.enter_context(self._assemble(settings, folder, stored, started))
            trainer.start()
            status = group.on_chief(folder.read_status)
            if stored and _is_finished(status, stored, trainer):
                log.info("%s is finished already: raise a limit to extend it", folder.path)
                return TrainResult.from_json(status, folder.path)

            group.on_chief(lambda: folder.begin(trainer.description, group.size))
            group.on_chief(lambda: stack.enter_context(folder.running(self.transcript)))
            result = self._conclude(trainer, trainer.run(self.hooks))
            group.on_chief(lambda: folder.finish(result.to_json(folder.path)))
            return result

    def _assemble(
        self, settings: Settings, folder: RunFolder, stored: Record | None, started: float
    ) -> Trainer:
        inherited = self.group.on_chief(lambda: _inherited_spec(settings, stored))
        config = configure({"model": inherited.name} | settings if inherited else settings)
        datasets = open_datasets(config, inherited.shape if inherited else None)
        spec = _spec(config, datasets, inherited)
        description = _describe(config, spec, datasets, stored)
        local = {*marked(Policy.PER_RANK), "images"}
        self.group.require_same("their config", {k: v for k, v in description.items() if k not in local})
        sets = {name: images.identity()["fingerprint"] for name, images in vars(datasets).items() if images}
        self.group.require_same("their data", sets)
        if stored and (changes := _forbidden_changes(stored, description)):
            raise FlowsError(
                f"{folder.path} belongs to a run with another config: {'; '.join(changes)}. "
                "Give that run's settings to continue it, or choose another --logdir"
            )

        if config.execution.deterministic:
            tf.config.experimental.enable_op_determinism()
        model = Model(spec, self._constructor(spec), config.precision)
        monitor = Monitor(config, description, model, folder, self.group, self.transcript)
        return Trainer(
            config, description, model, datasets, folder, monitor, self.group, self.signals, started
        )

    def _constructor(self, spec: ModelSpec) -> Callable | None:
        return self.flow_constructor or (None if spec.name in presets() else find_preset(spec.name))

    def _conclude(self, trainer: Trainer, reason: str) -> TrainResult:
        state, bpd, summary = trainer.state, None, ""
        last = trainer.folder.checkpoint(state.step)
        best = last if state.best_step is None else trainer.folder.checkpoint(state.best_step)
        if reason != SIGNAL and trainer.config.monitoring.iw_samples and trainer.datasets.test is not None:
            if evaluation := self._evaluate(trainer, best):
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

    def _evaluate(self, trainer: Trainer, path: Path) -> Evaluation | None:
        """As `flows evaluate` would, so in float32. None if a signal came first."""
        config, model, images = trainer.config, trainer.model, trainer.datasets.test
        assert images is not None
        limit = config.monitoring.eval_limit or (None if config.inputs.test_data else trainer.valid_limit)
        compiled = model if model.precision in ("float32", "tf32") else None
        model, stored = load_shared(self.group, path, "ema", self._constructor(model.spec), into=compiled)
        options = EvaluationOptions(
            config.monitoring.iw_samples, limit, json=trainer.folder.evaluation, arrays=config.arrays
        )
        return evaluate_run(self.group, self.signals, model, stored, images, options)


def _inherited_spec(settings: Settings, stored: Record | None) -> ModelSpec | None:
    """The model of the checkpoint that the run starts from, if that settles what the flags leave open."""
    origin = stored or settings
    if "model" in settings and not origin.get("restore_checkpoint"):
        return None
    source = origin.get("restore_checkpoint") or origin["init_from"]  # it may be gone by the time of a resume
    spec = ModelSpec.from_json(stored["spec"]) if stored else read_checkpoint(source, groups=()).spec
    if "model" not in settings and spec.name not in presets():  # a name from a file is never imported
        raise FlowsError(
            f"the checkpoint holds the model {spec.name!r}, which is not a preset: "
            "name its constructor with --model module:function"
        )
    return spec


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
    description |= {k: v for k, v in spec.to_json().items() if GROUP_OF.get(k) == "architecture"}
    if stored and not (config.origin.restore_checkpoint or config.origin.init_from):
        description |= {k: v for k, v in stored.items() if k in marked(Policy.ORIGIN)}
    return description


def _forbidden_changes(stored: Record, now: Record) -> list[str]:
    """In words, what makes `now` another run than the stored one."""
    if stored["model"] != now["model"]:  # every default differs as well, and says nothing more
        return differences(stored, now, ["model"])
    changes = differences(
        stored, now, (stored.keys() & SETTINGS.keys()) - marked(Policy.FREE, Policy.REOPENS)
    )
    architecture = (stored["spec"].keys() | now["spec"].keys()) - {"name", "shape"}
    changes += differences(stored["spec"], now["spec"], architecture)
    for split, what in [("train", "--data holds other training"), ("valid", "there are other validation")]:
        before, after = stored["images"][split], now["images"][split]
        if before and after and not same_data(before, after):
            changes.append(f"{what} images")
    return changes


def _is_finished(status: Record, stored: Record, trainer: Trainer) -> bool:
    """Whether this very command has been run to its end before."""
    same = not differences(stored, trainer.description, stored.keys() & marked(Policy.REOPENS))
    return same and status.get("state") == "finished" and status.get("step") == trainer.step
