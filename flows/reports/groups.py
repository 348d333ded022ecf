"""Sorting results into groups, each of runs that differ only in their seed."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flows.density.spec import FITTED_TO_DATA
from flows.errors import FlowsError
from flows.evaluation.saved import SavedEvaluation
from flows.evaluation.sharing import with_short_paths
from flows.files import read_json
from flows.run_layout import Run
from flows.training.settings import weight_settings
from flows.upgrade.run import upgrade_config

_PROBE_ROUNDING = 2e-5  # relative: what other hardware may change
_ORIGINS = ("init_from", "restore_checkpoint", "started_from")


@dataclass(frozen=True, eq=False)
class ScoredRun:
    """One result, and what is known of the training behind it."""

    saved: SavedEvaluation
    settings: dict[str, Any]
    """All that may move its figure, apart from the seed."""
    seed: int | None
    seconds: float | None
    stages: list[Run]
    """The folders of its run up to the one that was scored, if they are at hand."""


def group_by_settings(
    results: Sequence[SavedEvaluation], names: Sequence[str] = ()
) -> tuple[list[list[ScoredRun]], list[str]]:
    """The groups, in the order of first appearance; and warnings about how they were formed.

    If each result has one of the `names`, those with different names stay apart.
    """
    runs, warnings = [_scored_run(saved) for saved in results], []
    for run, name in zip(runs, names, strict=False):
        run.settings["name"] = name
    for members in _by_settings(runs):
        _number_code_versions(members)
    for field in ("step", "weights_hash"):  # one run's checkpoints must not pass for several seeds
        for members in _by_settings(runs):
            versions = {(run.seed, run.saved.fields.get(field)) for run in members}
            if len(versions) > len({run.seed for run in members}):
                for run in members:
                    run.settings[field] = str(run.saved.fields.get(field))[:8]
    groups = []
    for members in _by_settings(runs):
        first = {run.seed: run for run in reversed(members)}
        groups.append([run for run in members if first[run.seed] is run])
        warnings += [
            f"{run.saved.name} is left out: it is of the same weights as {first[run.seed].saved.name}"
            for run in members
            if run not in groups[-1]
        ]
    return groups, warnings


def _number_code_versions(runs: list[ScoredRun]) -> None:
    """Runs whose own code was edited in between are not seeds of one model. Their probes tell."""
    versions: list[np.ndarray] = []
    numbers = []
    for run in runs:
        found = np.array(run.saved.fields.get("code_probe") or [], float)
        is_same = [
            known.shape == found.shape and np.allclose(known, found, _PROBE_ROUNDING, equal_nan=True)
            for known in versions
        ]
        numbers.append(is_same.index(True) if any(is_same) else len(versions))
        if not any(is_same):
            versions.append(found)
    if len(versions) > 1:
        for run, number in zip(runs, numbers, strict=True):
            run.settings["code"] = number + 1


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def _scored_run(saved: SavedEvaluation) -> ScoredRun:
    fields = saved.fields
    if not np.isfinite(saved.score):
        raise FlowsError(f"{saved.name} has no finite figure: leave it out")
    training, trained_on = fields.get("training") or {}, fields.get("trained_on") or {}
    config, seconds = training.get("config") or {}, training.get("seconds")
    spec = {key: value for key, value in fields.get("model", {}).items() if key not in FITTED_TO_DATA}
    model = {key.removeprefix("model_args."): value for key, value in flattened(spec).items()}
    settings = {"model": model.pop("name")} | model if model else {}
    settings |= weight_settings(config) if config else {"result": saved.name}
    stages = _stages(saved, config)
    for stage in stages[:-1]:
        earlier = weight_settings(_config_of(stage))
        settings |= {f"{stage.path.name}.{name}": value for name, value in earlier.items()}
        seconds = seconds and seconds + stage.read_status().get("seconds", 0)
    if stages[1:]:  # each later stage starts from the run's own earlier one
        origins = [name for name in settings if name.endswith(_ORIGINS) and not name.startswith("stage-1.")]
        settings = {name: value for name, value in settings.items() if name not in origins}
    settings |= {
        "trained_on": (trained_on.get("digest") or "")[:8],
        "weights": fields.get("weights"),
        "images": hashlib.sha256(repr(sorted(saved.checksums)).encode()).hexdigest()[:8],
        "bits": fields["bits"],
        "likelihood": fields["likelihood"],
        "conditions": (fields.get("labels_hash") or "")[:8],
        "K": None if fields.get("exact") else fields["iw_samples"],
    }
    return ScoredRun(saved, with_short_paths(settings), config.get("seed"), seconds, stages)


def _config_of(run: Run) -> dict[str, Any]:
    return upgrade_config(read_json(run.config) or {})


def _stages(saved: SavedEvaluation, config: dict[str, Any]) -> list[Run]:
    """The run is sought around the result, which may have moved with it, and then around the checkpoint."""
    files = [Path(file).absolute() for file in (saved.path, saved.fields.get("checkpoint")) if file]
    for folder in (folder for file in files for folder in file.parents[:2]):
        for run in Run(folder), *Run(folder).stages()[::-1]:
            if config and run.config.is_file() and _config_of(run)["run_id"] == config.get("run_id"):
                paths = [stage.path for stage in Run(run.path.parent).stages()]
                return (
                    [Run(path) for path in paths[: paths.index(run.path) + 1]] if run.path in paths else [run]
                )
    return []


def _by_settings(runs: list[ScoredRun]) -> list[list[ScoredRun]]:
    groups: dict[str, list[ScoredRun]] = {}
    for run in runs:
        groups.setdefault(json.dumps(run.settings, sort_keys=True), []).append(run)
    return list(groups.values())
