"""`train`: settings in, one run or a sequence of stages out."""

import contextlib
import dataclasses
import logging
import time
import tomllib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from flows.distributed import ClusterOptions, StopSignals, job
from flows.errors import FlowsError, unknown
from flows.files import PathLike
from flows.models.registry import DEFAULT_PRESET, presets
from flows.settings import function_name
from flows.training.console import transcript
from flows.training.hooks import as_hooks
from flows.training.result import TrainResult
from flows.training.settings import GROUP_OF, Settings, check_early, checked, override, read_toml

if TYPE_CHECKING:
    from flows.training.launch import Launch

log = logging.getLogger("flows")

MAX_STAGES = 1000
_SOURCES = ("restore_checkpoint", "init_from")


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
    from the step (counted from 1) to the rate.

    `flow_constructor` builds a model of your own. `hooks` lists `(every, function)`: each function gets
    the `Trainer` after every so many steps. `stages` lists overrides of `settings`, to be run in turn.
    `minutes` counts from this call, or from the `time.monotonic()` in `started`.
    """
    started = time.monotonic() if started is None else started
    settings = gather_settings(config, settings | {"hooks": hooks, "stages": stages})
    user_hooks, stage_list = as_hooks(settings.pop("hooks", [])), settings.pop("stages", [])
    if flow_constructor is not None:
        name = flow_constructor if isinstance(flow_constructor, str) else function_name(flow_constructor)
        if settings.setdefault("model", name) != name:
            raise FlowsError("model and flow_constructor both name the model: drop one")
    if not any(name in settings for name in _SOURCES):
        settings.setdefault("model", DEFAULT_PRESET)
    plan = _plan_stages(settings, stage_list)
    for planned in plan or [settings]:
        check_early(planned)

    with StopSignals() as signals, transcript() as recorder, job(cluster_options(settings)) as group:
        from flows.training.launch import Launch

        constructor = flow_constructor if callable(flow_constructor) else None
        launch = Launch(group, signals, recorder, user_hooks, constructor)
        result = _run_stages(launch, settings, plan, started) if plan else launch.run(settings, started)
        return result if group.is_chief else dataclasses.replace(result, summary="")


def gather_settings(config: PathLike | None, given: Mapping[str, Any]) -> Settings:
    """The settings of the TOML file `config`, if any, with `given` on top."""
    extra = ("hooks", "stages")
    from_file = checked(read_toml(config), str(config), extra) if config is not None else {}
    return override(from_file, checked(given, extra=extra))


def cluster_options(settings: Settings) -> ClusterOptions:
    return ClusterOptions(
        **{name: value for name, value in settings.items() if GROUP_OF.get(name) == "cluster"}
    )


def _plan_stages(base: Settings, stages: object) -> list[Settings]:
    """Each stage's settings. Those after the first also have `start_from`: "best" or "last"."""
    if not isinstance(stages, list | tuple) or len(stages) > MAX_STAGES:
        raise FlowsError(
            f"stages must be a list of at most {MAX_STAGES} tables of settings: write [[stages]]"
        )
    plan = []
    for number, stage in enumerate(stages, 1):
        where = f"stage {number}"
        if isinstance(stage, str):
            with contextlib.suppress(tomllib.TOMLDecodeError):
                stage = tomllib.loads(f"stage = {{{stage}}}")["stage"]
        if not isinstance(stage, Mapping):
            raise FlowsError(f"""{where}: give a table of settings, such as 'steps=100, optimizer="adamw"'""")
        changes = checked(stage, where, extra=("start_from",))
        for name in changes:
            if name == "logdir" or GROUP_OF.get(name) == "cluster" or (number > 1 and name in _SOURCES):
                raise FlowsError(f"{where} cannot set {name}: set it outside the stages")
        if changes.setdefault("start_from", "best") not in ("best", "last"):
            raise unknown(f"start_from in {where}", str(changes["start_from"]), ["best", "last"])

        settings = {k: v for k, v in base.items() if number == 1 or GROUP_OF.get(k) != "origin"}
        if "logdir" in base:
            settings["logdir"] = base["logdir"] / f"stage-{number}"
        if "mirror" in base:
            settings["mirror"] = f"{base['mirror'].rstrip('/')}/stage-{number}"
        if number < len(stages):
            settings["iw_samples"] = 0  # the test images are for the final result
        if number > 1:
            settings["init_from"] = base.get("logdir")  # narrowed to one checkpoint when its turn comes
            if "restore_checkpoint" in base and base.get("model") in presets():
                del settings["model"]  # so that the sizes of that checkpoint carry on
        plan.append(override(settings, changes))
    return plan


def _run_stages(launch: "Launch", base: Settings, plan: list[Settings], started: float) -> TrainResult:
    """Each stage is an ordinary run in a folder of its own, so finished ones are passed over on a restart."""
    from flows.training.folder import RunFolder

    folder = RunFolder(base["logdir"])

    def work() -> TrainResult:
        result = None
        for number, settings in enumerate(plan, 1):
            launch.transcript.attach(None)
            log.info("stage %d of %d", number, len(plan))
            from_best = settings.pop("start_from") == "best"
            if result:
                settings["init_from"] = result.best if from_best else result.checkpoint
            result = launch.run(settings, time.monotonic() if result else started)
            if result.state == "stopped":
                break
        assert result is not None
        return result

    with launch.locked(folder.path):
        if launch.group.on_chief(
            lambda: any((folder.path / x).exists() for x in ("config.json", "checkpoints"))
        ):
            raise FlowsError(f"{folder.path} holds a run without stages: choose another --logdir")
        return launch.tracked(folder, work)
