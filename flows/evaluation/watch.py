"""Scoring each checkpoint of a run as it appears, from a process of its own."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from flows.distributed import Group, StopSignals
from flows.errors import FlowsError
from flows.evaluation.inputs import result_outputs
from flows.evaluation.options import EvaluationOptions, WatchOptions
from flows.evaluation.result import Evaluation
from flows.evaluation.run import EvaluationJob, Stopped
from flows.evaluation.saved import SETTINGS, read_evaluation, settings_tag
from flows.evaluation.units import with_unit_names
from flows.files import read_json, write_json
from flows.gate import guard
from flows.models.load import Constructor, load_shared
from flows.run_layout import Run
from flows.runs.checkpoints import Checkpoint, read_checkpoint
from flows.runs.events import EventWriter
from flows.runs.lock import is_locked
from flows.using.inputs import Scored

log = logging.getLogger("flows")

POLL_SECONDS = 1.0


class Arrivals:
    """The checkpoints of a run, each once, until the run ends or nothing has come for `timeout` seconds."""

    def __init__(self, run: Path, timeout: float) -> None:
        self._run, self._timeout = run, timeout
        self._seen: set[tuple[Path, int]] = set()
        self._idle_since: float | None = None

    def poll(self) -> Path | str | None:
        """The next checkpoint; or, in words, why there will be no other; or None, to ask again later."""
        state = self._state()  # read first: a run saves its last checkpoint before it says that it has ended
        for path in Run(self._run).checkpoints():
            with contextlib.suppress(FileNotFoundError):
                version = (path, path.stat().st_mtime_ns)  # a run that goes back writes a step again
                if version not in self._seen:
                    self._seen.add(version)
                    self._idle_since = None
                    return path
        if state in ("finished", "failed"):
            return f"the run has {state}"
        if self._idle_since is None:
            self._idle_since = time.monotonic()
            log.info("waiting up to %g s for a checkpoint in %s (run: %s)", self._timeout, self._run, state)
        if time.monotonic() - self._idle_since < self._timeout:
            return None
        if not self._seen:
            raise FlowsError(f"no checkpoint came to {self._run}: check the name, or raise --watch-timeout")
        return f"no new checkpoint for {self._timeout:g} s"

    def _state(self) -> str:
        state = Run(self._run).read_status().get("state", "no status yet")
        return "running" if is_locked(self._run) else state


def watch(
    group: Group,
    stop: StopSignals,
    run: Path,
    images_for: Callable[[Checkpoint], Scored],
    options: EvaluationOptions,
    watching: WatchOptions,
    on_result: Callable[[Evaluation], None],
    weights: str = "ema",
    flow_constructor: Constructor = None,
) -> None:
    """Score every checkpoint of `run` into evaluations/ and TensorBoard.

    Rank 0 calls `on_result` with each result. The files named in `options` hold the newest one. A checkpoint
    whose bound is not finite does not end the watch, since a run may recover, but it makes it fail at last.
    """
    arrivals, home = Arrivals(run, watching.watch_timeout), Run(watching.watch_dir or run)
    model, failure = None, None
    while not any(group.allgather(stop.received)):
        path = group.on_chief(arrivals.poll)
        if isinstance(path, str):
            log.info("%s", path)
            if failure:
                raise failure
            return
        if path is None:
            time.sleep(POLL_SECONDS)
            continue
        try:
            model, stored = load_shared(group, path, weights, flow_constructor, options.precision, into=model)
        except FlowsError:
            if not group.on_chief(functools.partial(_is_lost, path, weights)):
                raise
            continue
        name = "-".join([*path.relative_to(run).parts[:-2], path.stem])  # with its stage, if any
        work = EvaluationJob(group, model, stored, weights, images_for(stored), options)
        file, suffix, is_scored = group.on_chief(
            functools.partial(_choose_file, home, name, work, path in Run(run).checkpoints()[-1:])
        )
        if is_scored:
            continue
        work.options = dataclasses.replace(work.options, json=file)
        result = work.run(stop, keep_draws=False)
        if options.json:
            group.on_chief(functools.partial(result.write_json, options.json))
        try:
            result.require_finite()
        except FlowsError as error:
            failure = failure or error
            continue
        if group.is_chief:
            _log_scalars(home.tensorboard / f"evaluation{suffix}", result)
            on_result(result)
    raise Stopped


def _choose_file(home: Run, name: str, work: EvaluationJob, is_newest: bool) -> tuple[Path, str, bool]:
    """The file for a result, the suffix of its name, and whether the result is there already.

    It takes the place of an earlier result only if that was asked the same and is no better.
    """
    options, suffix = work.options, ""
    asked = work.audit | {"iw_samples": options.iw_samples}
    earlier = _fields(home.evaluation_folder / f"{name}.json")
    if earlier and not options.overwrite and not _supersedes(asked, earlier):
        suffix = f"-k{options.iw_samples}-{settings_tag(asked, options.iw_samples)}"
    file = home.evaluation_folder / f"{name}{suffix}.json"
    guard(result_outputs(dataclasses.replace(options, json=file, per_image=None)), (), options.overwrite)
    same = (*SETTINGS, "iw_samples", "tolerance", "weights_hash", "model", "checked", "edited")
    saved = _fields(file)
    is_scored = saved.get("score") is not None and all(saved.get(key) == asked[key] for key in same)
    if asked["edited"] or (options.per_image and is_newest):  # the JSON file lacks the CSV's columns
        is_scored = False
    if is_scored:
        log.info("step %d is already scored in %s", asked["step"], file)
        if options.json:
            write_json(options.json, read_json(file))
    return file, suffix, is_scored


def _fields(file: Path) -> dict[str, Any]:
    try:
        return read_evaluation(file).fields
    except FlowsError:
        return {}


def _supersedes(asked: dict[str, Any], earlier: dict[str, Any]) -> bool:
    return (
        all(earlier.get(key) == asked[key] for key in SETTINGS)
        and asked["iw_samples"] >= earlier["iw_samples"]
        and (asked["tolerance"] or 0) <= (earlier.get("tolerance") or 0)
    )


def _is_lost(path: Path, weights: str) -> bool:
    try:
        read_checkpoint(path, [weights])
    except FlowsError as error:
        log.warning("skipping a checkpoint: %s", error if path.exists() else f"{path} was deleted")
        return True
    return False


def _log_scalars(folder: Path, result: Evaluation) -> None:
    figures = {"score": result.score, "elbo_score": result.elbo_score, "ess": result.ess, **result.elbo_terms}
    scalars = {f"evaluation/{tag}": value for tag, value in with_unit_names(figures, result.unit).items()}
    with EventWriter(folder) as events:
        events.scalars(result.audit["step"], scalars)
