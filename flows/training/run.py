"""`train`: settings in, one run or a sequence of stages out. TensorFlow loads once they are found sound."""

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from flows.distributed import StopSignals, job
from flows.errors import FlowsError
from flows.files import PathLike
from flows.models.code import Code
from flows.models.registry import DEFAULT_PRESET
from flows.runs.transcript import transcript
from flows.settings import convert, find_function
from flows.training.settings import Settings, checked, configure, grouped, override, read_toml
from flows.training.stages import SOURCES, dry_run_stages, plan_stages, run_stages
from flows.training.state import TrainResult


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
        if not SOURCES & settings.keys():  # otherwise that checkpoint names it
            settings.setdefault("model", DEFAULT_PRESET)
        if "logdir" not in settings:
            raise FlowsError("give --logdir: the folder for this run's checkpoints and logs")

        self.stages = plan_stages(settings, stages)
        self.runs = [stage.settings for stage in self.stages] or [settings]
        for run in self.runs:
            if "data" not in run:
                raise FlowsError("give --data: a folder with train_HxW.npy and valid_HxW.npy")
            self.cluster = grouped(run).cluster

    def run(self, started: float) -> TrainResult:
        with StopSignals() as signals, transcript() as recorder, job(self.cluster) as group:
            from flows.training.launch import Launch

            launch = Launch(group, signals, recorder, _as_hooks(self.hooks))
            for settings in self.runs:  # a mistake in the last stage must not wait for its turn
                if "model" in settings:
                    configure(settings)
            if self.stages:
                result = (dry_run_stages if self.dry_run else run_stages)(launch, self.stages, started)
            else:
                result = (launch.dry_run if self.dry_run else launch.run)(self.runs[0], started)
            return result if group.is_chief else dataclasses.replace(result, summary="")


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
