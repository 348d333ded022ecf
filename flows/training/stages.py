"""A run in stages. Each is an ordinary run in a folder of its own, so a restart passes over finished ones."""

import contextlib
import dataclasses
import functools
import logging
import time
import tomllib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from flows.errors import FlowsError, unknown
from flows.models.code import Code
from flows.runs.layout import Run
from flows.training.config import Policy
from flows.training.settings import GROUP_OF, Settings, checked, marked, override
from flows.training.state import TrainResult

if TYPE_CHECKING:
    from flows.training.launch import Launch

log = logging.getLogger("flows")

MAX_STAGES = 1000
SOURCES = {"restore_checkpoint", "init_from"}


class Stage(NamedTuple):
    settings: Settings
    from_best: bool
    """Whether it starts from the best checkpoint of the stage before, or from the last."""


def plan_stages(base: Settings, stages: object) -> list[Stage]:
    if not isinstance(stages, list | tuple) or len(stages) > MAX_STAGES:
        raise FlowsError(f"stages must be a list of at most {MAX_STAGES} tables: write [[stages]]")
    return [_stage(base, stages, number) for number in range(1, len(stages) + 1)]


def _stage(base: Settings, stages: Sequence[Any], number: int) -> Stage:
    stage, where = stages[number - 1], f"stage {number}"
    if isinstance(stage, str):
        with contextlib.suppress(tomllib.TOMLDecodeError):
            stage = tomllib.loads(f"stage = {{{stage}}}")["stage"]
    if not isinstance(stage, Mapping):
        raise FlowsError(f"""{where}: give a table of settings, such as 'steps=100, optimizer="adamw"'""")
    changes = checked(stage, where, extra=("start_from",))
    for name in changes:
        if name == "logdir" or GROUP_OF.get(name) == "cluster" or (number > 1 and name in SOURCES):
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
    return Stage(override(settings, changes), start_from == "best")


def run_stages(launch: "Launch", stages: list[Stage], started: float) -> TrainResult:
    from flows.runs.folder import RunFolder

    group, whole = launch.group, RunFolder(stages[0].settings["logdir"].parent, stages=len(stages))
    with contextlib.ExitStack() as stack:
        group.on_chief(lambda: stack.enter_context(whole.claimed()))
        for dropped in whole.stages()[len(stages) :]:
            log.warning("%s is no longer a stage of this run; its files stay", dropped.path)
        # A command that is refused leaves the status as it was.
        mark_running = functools.cache(lambda: stack.enter_context(whole.running(launch.transcript)))
        launch = dataclasses.replace(launch, before_writing=mark_running)

        results: list[TrainResult] = []
        for number, (settings, from_best) in enumerate(stages, 1):
            log.info("stage %d of %d", number, len(stages))
            if results:
                source = results[-1].best if from_best else results[-1].checkpoint
                settings, started = settings | {"init_from": source}, time.monotonic()
            following = RunFolder(whole.stage(number + 1).path)
            built_on = number < len(stages) and group.on_chief(following.stored_record) is not None
            results.append(launch.run(settings, started, built_on))
            if results[-1].state == "stopped":
                break
        group.on_chief(lambda: whole.finish(results[-1].to_json(whole.path)))
        return results[-1]


def dry_run_stages(launch: "Launch", stages: list[Stage], started: float) -> TrainResult:
    """No stage leaves weights for the next, so one that needs a checkpoint's model takes the first's."""
    first = stages[0].settings
    results = [launch.dry_run(first, started)]
    for stage in stages[1:]:
        settings = {name: value for name, value in stage.settings.items() if name != "init_from"}
        has_begun = launch.group.on_chief(Run(settings["logdir"]).config.exists)
        if "model" not in settings and not has_begun:
            settings["init_from"] = first.get("restore_checkpoint") or first["init_from"]
        results.append(launch.dry_run(settings, time.monotonic()))
    return dataclasses.replace(results[-1], summary="\n".join(result.summary for result in results))
