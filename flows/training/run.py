"""`train`: settings in, one run or a sequence of stages out. TensorFlow loads once they are found sound."""

import contextlib
import dataclasses
import functools
import logging
import time
import tomllib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flows.distributed import StopSignals, job
from flows.errors import FlowsError, unknown
from flows.files import PathLike
from flows.models.code import Code
from flows.models.registry import DEFAULT_PRESET
from flows.runs.layout import Run
from flows.runs.transcript import transcript
from flows.settings import convert, find_function
from flows.training.config import Policy
from flows.training.settings import (
    GROUP_OF,
    Settings,
    checked,
    configure,
    grouped,
    marked,
    override,
    read_toml,
)
from flows.training.state import TrainResult

if TYPE_CHECKING:
    from flows.training.launch import Launch

log = logging.getLogger("flows")

MAX_STAGES = 1000
_SOURCES = {"restore_checkpoint", "init_from"}


def train(
    *,
    config: PathLike | None = None,
    flow_constructor: Callable | str | None = None,
    hooks: Any = None,
    stages: Sequence[Mapping[str, Any] | str] | None = None,
    started: float | None = None,
    **settings: Any,
) -> TrainResult:
    """Train a model in `logdir`, or continue the run that is there. Under MPI, call it on every rank.

    `settings` are the flags of `flows train` with underscores, such as `data`, `logdir`, `model`, `steps`
    and `total_bs`; they override those in the TOML file `config`. `lr_schedule` may also be any function
    from the step (counted from 1) to the rate, and `coupling` and `conditioner` the objects themselves.
    `data`, `valid_data` and `test_data` may be arrays, with `labels`, `valid_labels` and `test_labels`.

    `flow_constructor` builds a model of your own. `hooks` lists `(every, function)`: each function gets
    the `Trainer` after every so many steps. `stages` lists overrides of `settings`, to be run in turn.
    `minutes` counts from this call, or from the `time.monotonic()` in `started`.
    """
    started = time.monotonic() if started is None else started
    return Plan(config, settings | {"hooks": hooks, "stages": stages}, flow_constructor).run(started)


class Plan:
    """The settings of the TOML `file` with `given` on top, checked and laid out run by run."""

    def __init__(
        self, file: PathLike | None, given: Settings, flow_constructor: Callable | str | None = None
    ) -> None:
        extra = ("hooks", "stages", "dry_run")
        settings = checked(read_toml(file), str(file), extra) if file is not None else {}
        settings = override(settings, checked(given, extra=extra))
        self.hooks, stages = settings.pop("hooks", []), settings.pop("stages", [])
        self.dry_run = convert("--dry-run", settings.pop("dry_run", False), bool)
        if flow_constructor is not None:
            if Code(settings.get("model", flow_constructor)).names() != Code(flow_constructor).names():
                raise FlowsError("model and flow_constructor both name the model: drop one")
            settings["model"] = flow_constructor
        if not _SOURCES & settings.keys():  # otherwise that checkpoint names it
            settings.setdefault("model", DEFAULT_PRESET)
        if "logdir" not in settings:
            raise FlowsError("give --logdir: the folder for this run's checkpoints and logs")
        if not isinstance(stages, list | tuple) or len(stages) > MAX_STAGES:
            raise FlowsError(f"stages must be a list of at most {MAX_STAGES} tables: write [[stages]]")

        self.logdir, self.stages = settings["logdir"], len(stages)
        self.runs = [_stage(settings, stages, n) for n in range(1, len(stages) + 1)] or [(settings, False)]
        """The settings of each run, and whether it starts from the best of the one before."""
        for run, _ in self.runs:
            if "data" not in run:
                raise FlowsError("give --data: a folder with train_HxW.npy and valid_HxW.npy")
            self.cluster = grouped(run).cluster

    def run(self, started: float) -> TrainResult:
        """Each stage is an ordinary run in a folder of its own, so a restart passes over finished ones."""
        with contextlib.ExitStack() as stack:
            signals, recorder = stack.enter_context(StopSignals()), stack.enter_context(transcript())
            hooks = _as_hooks(self.hooks)
            group = stack.enter_context(job(self.cluster))

            from flows.runs.folder import RunFolder
            from flows.training.launch import Launch

            for settings, _ in self.runs:  # a mistake in the last stage must not wait for its turn
                if "model" in settings:
                    configure(settings)
            whole = RunFolder(self.logdir, stages=self.stages)

            @functools.cache
            def before_writing() -> None:
                if self.stages:
                    stack.enter_context(whole.running(recorder))

            launch = Launch(group, signals, recorder, hooks, before_writing)
            if self.dry_run:
                return self._dry_run(launch, started)
            if self.stages:
                group.on_chief(lambda: stack.enter_context(whole.claimed()))
                for dropped in whole.stages()[self.stages :]:
                    log.warning("%s is left out of the run from now on; its files stay", dropped.path)

            results: list[TrainResult] = []
            for number, (settings, from_best) in enumerate(self.runs, 1):
                if self.stages:
                    log.info("stage %d of %d", number, self.stages)
                if results:
                    source = results[-1].best if from_best else results[-1].checkpoint
                    settings, started = settings | {"init_from": source}, time.monotonic()
                following = RunFolder(whole.stage(number + 1).path)
                built_on = number < self.stages and group.on_chief(following.stored_record)
                results.append(result := launch.run(settings, started, bool(built_on)))
                if result.state == "stopped":
                    break
            if self.stages:
                group.on_chief(lambda: whole.finish(result.to_json(whole.path)))
            return result if group.is_chief else dataclasses.replace(result, summary="")

    def _dry_run(self, launch: "Launch", started: float) -> TrainResult:
        """No stage leaves weights for the next, so each starts as the first does."""
        first, summaries = self.runs[0][0], []
        source = first.get("restore_checkpoint") or first.get("init_from")
        for settings, _ in self.runs:
            if settings is not first:
                settings, started = dict(settings), time.monotonic()
                del settings["init_from"]
                if "model" not in settings and not launch.group.on_chief(
                    Run(settings["logdir"]).config.exists
                ):
                    settings["init_from"] = source
            result = launch.dry_run(settings, started)
            summaries.append(result.summary)
        return dataclasses.replace(result, summary="\n".join(summaries) * launch.group.is_chief)


def _stage(base: Settings, stages: Sequence[Any], number: int) -> tuple[Settings, bool]:
    stage, where = stages[number - 1], f"stage {number}"
    if isinstance(stage, str):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            stage = tomllib.loads(f"stage = {{{stage}}}")["stage"]
    if not isinstance(stage, Mapping):
        raise FlowsError(f"""{where}: give a table of settings, such as 'steps=100, optimizer="adamw"'""")
    changes = checked(stage, where, extra=("start_from",))
    for name in changes:
        if name == "logdir" or GROUP_OF.get(name) == "cluster" or (number > 1 and name in _SOURCES):
            raise FlowsError(f"{where} cannot set {name}: set it outside the stages")
    if (start_from := changes.pop("start_from", "best")) not in ("best", "last"):
        raise unknown(f"start_from in {where}", str(start_from), ["best", "last"])

    settings = base | {"logdir": Run(base["logdir"]).stage(number).path}
    if "mirror" in base:
        settings["mirror"] = f"{base['mirror'].rstrip('/')}/{settings['logdir'].name}"
    if number < len(stages):
        settings["iw_samples"] = 0  # the test images are for the final result
    if number > 1:
        settings = {name: value for name, value in settings.items() if name not in marked(Policy.ORIGIN)}
        settings["init_from"] = base["logdir"]  # narrowed to one checkpoint when its turn comes
        if "restore_checkpoint" in base and ":" not in Code(base.get("model", ":")).names()["model"]:
            del settings["model"]  # so that the sizes of that checkpoint carry on
    return override(settings, changes), start_from == "best"


def _as_hooks(given: object) -> list[tuple[int, Callable]]:
    """From one hook or a list of them: each a function, (every, function), or "[EVERY:]module:function"."""
    match given:
        case str():
            every, _, name = given.partition(":")
            every, name = (every, name) if every.isdecimal() else ("1", given)
            return _as_hooks((int(every), find_function(name, "hooks")))
        case (int(steps), function) if steps >= 1 and callable(function):
            return [(steps, function)]
        case [*hooks] if not any(isinstance(hook, int) for hook in hooks):
            return [pair for hook in hooks for pair in _as_hooks(hook)]
        case function if callable(function):
            return [(1, function)]
    raise FlowsError(f"hooks: {given!r} must be a function, (every, function) or 'EVERY:module:function'")
