"""Scoring each checkpoint of a run as it appears, from a process of its own."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from pathlib import Path

from flows.data.store import open_images
from flows.distributed import Group, StopSignals
from flows.errors import FlowsError
from flows.evaluation.options import EvaluationOptions, WatchOptions
from flows.evaluation.result import Evaluation, read_evaluation
from flows.evaluation.run import EvaluationJob, Stopped
from flows.runs.checkpoints import read_checkpoint
from flows.runs.events import EventWriter
from flows.runs.layout import Run
from flows.runs.load import Constructor, load_shared
from flows.runs.lock import is_locked
from flows.using.outputs import check_files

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
    data: Path,
    options: EvaluationOptions,
    watching: WatchOptions,
    on_result: Callable[[Evaluation], None],
    weights: str = "ema",
    flow_constructor: Constructor = None,
) -> None:
    """Score every checkpoint of `run` into evaluations/ and TensorBoard.

    Rank 0 calls `on_result` with each result. The files named in `options` hold the newest one.
    """
    if run.is_file():
        raise FlowsError(f"--watch needs a run folder, and {run} is a file")
    if not data.exists():
        open_images(data, options.split)  # says so now, not when the first checkpoint comes
    arrivals, model, events = Arrivals(run, watching.watch_timeout), None, None
    home = Run(watching.watch_dir or run)
    with contextlib.ExitStack() as cleanup:
        group.on_chief(
            lambda: check_files({"--json": options.json, "--per-image": options.per_image}, [data])
        )
        while not (stopped := any(group.allgather(stop.received))):
            path = group.on_chief(arrivals.poll)
            if isinstance(path, str):
                log.info("%s", path)
                break
            if path is None:
                time.sleep(POLL_SECONDS)
                continue
            try:
                spec = group.on_chief(functools.partial(read_checkpoint, path, ())).spec
                traced = model if model and model.spec == spec else None
                model, stored = load_shared(group, path, weights, flow_constructor, options.precision, traced)
            except FlowsError:
                if not group.on_chief(functools.partial(_is_lost, path, weights)):
                    raise
                continue
            name = "-".join([*path.relative_to(run).parts[:-2], path.stem])  # with its stage, if any
            file = home.evaluation_folder / f"{name}.json"
            own = dataclasses.replace(options, json=file)
            evaluator = EvaluationJob(group, model, stored, weights, data, own)
            if group.broadcast(group.is_chief and _is_scored(file, evaluator.audit, options.iw_samples)):
                log.info("step %d is already scored in %s", stored.step, file)
            elif (result := evaluator.run(stop)) and group.is_chief:
                evaluator.progress.path.unlink(missing_ok=True)
                events = events or cleanup.enter_context(EventWriter(home.tensorboard / "evaluation"))
                _log_scalars(events, result)
                if options.json:
                    result.write_json(options.json)
                on_result(result)
    if stopped:
        raise Stopped


def _is_lost(path: Path, weights: str) -> bool:
    try:
        read_checkpoint(path, [weights])
    except FlowsError as error:
        log.warning("skipping a checkpoint: %s", error if path.exists() else f"{path} was deleted")
        return True
    return False


def _is_scored(file: Path, audit: dict, iw_samples: int) -> bool:
    try:
        saved = read_evaluation(file).fields
    except FlowsError:
        return False
    same = ("weights_hash", "images_hash", "seed", "precision")
    return saved["iw_samples"] == iw_samples and all(saved.get(name) == audit[name] for name in same)


def _log_scalars(events: EventWriter, result: Evaluation) -> None:
    scalars = {"bpd": result.bpd, "elbo_bpd": result.elbo_bpd, "ess": result.ess, **result.elbo_terms}
    events.scalars(result.audit["step"], {f"evaluation/{tag}": value for tag, value in scalars.items()})
    events.flush()
