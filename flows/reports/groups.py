"""Many results as the rows of a paper's table: one for each set of runs that differ only in their seed."""

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flows.data.provenance import UNKNOWN, version_of
from flows.errors import FlowsError
from flows.evaluation.compare import own_warnings, shared_figures
from flows.evaluation.result import standard_error
from flows.evaluation.saved import SavedEvaluation
from flows.files import read_json
from flows.runs.checkpoints import read_checkpoint
from flows.runs.layout import Run
from flows.training.config import Policy, TrainConfig
from flows.training.settings import GROUP_OF, flatten, marked

# Training settings that leave the weights as they are, or that the model's description holds.
_IDLE_GROUPS = ("architecture", "saving", "monitoring", "execution", "arrays", "cluster")
_IDLE = {"seed", "model", "model_args", *marked(Policy.PER_RANK)}
_INCOMPARABLE = {
    "images": "the data differ: these rows are not of the same images",
    "bits": "the bits differ, so these rows do not measure the same thing",
    "likelihood": "p(x | y) and p(x) are not the same quantity",
}


@dataclass(frozen=True, eq=False)
class Entry:
    """One result, and what is known of the training behind it."""

    saved: SavedEvaluation
    settings: dict[str, Any]
    """All that may move its figure, apart from the seed."""
    seed: int | None
    parameters: int | None
    seconds: float | None
    stages: list[Run]
    """The folders of its run up to the one that was scored, if they are at hand."""


@dataclass(frozen=True)
class Group:
    """In bits/dim. What cannot be known is None."""

    name: str
    settings: dict[str, Any]
    """Those in which any two groups differ."""
    runs: list[str]
    seeds: list[int | None]
    bpd: float
    bpd_seed_sd: float | None
    """The sample deviation over the runs."""
    bpd_stderr: float | None
    """Over images."""
    bpd_tolerance: float | None
    """If any run's figure is an estimate, the mean half-width."""
    difference: float | None
    """From the first group, if the two measure the same thing."""
    difference_seed_stderr: float | None
    difference_stderr: float | None
    """Over images."""
    parameters: int | None
    training_seconds: float | None
    iw_samples: int | None
    """None for an exact model."""
    likelihood: str


def group_entries(results: Sequence[SavedEvaluation]) -> tuple[list[list[Entry]], list[str]]:
    """The results by group, in the order of first appearance; and warnings about how they were grouped."""
    entries, warnings = [_entry(saved) for saved in results], []
    for name in ("step", "weights_hash"):  # one run's checkpoints must not pass for several seeds
        for members in _by_settings(entries):
            seeds = {(entry.seed, entry.saved.fields.get(name)) for entry in members}
            if len(seeds) > len({entry.seed for entry in members}):
                for entry in members:
                    entry.settings[name] = str(entry.saved.fields.get(name))[:8]
    groups = []
    for members in _by_settings(entries):
        first = {entry.seed: entry for entry in reversed(members)}
        groups.append([entry for entry in members if first[entry.seed] is entry])
        warnings += [
            f"{entry.saved.name} is left out: it is of the same weights as {first[entry.seed].saved.name}"
            for entry in members
            if entry not in groups[-1]
        ]
    return groups, warnings


def summarise(groups: list[list[Entry]]) -> list[Group]:
    rows, settings = list[Group](), [members[0].settings for members in groups]
    for members, own in zip(groups, settings, strict=True):
        figures, base = _figures(members), _figures(groups[0])
        difference = by_seed = by_image = None
        if rows and all(own[name] == settings[0][name] for name in _INCOMPARABLE):
            difference = float(figures.mean() - base.mean())
            by_seed = _in_quadrature(standard_error(figures), standard_error(base))
            by_image = _error_over_images(members, groups[0])
        # Between models nearly every setting differs, so a name has only those that its model varies.
        akin = [other for other in settings if other.get("model") == own.get("model")]
        shown = [f"{key}={own[key]}" for key in _differing(akin) if key in own and key != "result"]
        widths = [entry.saved.fields.get("bpd_tolerance") or 0.0 for entry in members]
        seconds = [entry.seconds for entry in members if entry.seconds is not None]
        rows.append(
            Group(
                name=" ".join([own.get("model") or members[0].saved.name, *shown * ("model" in own)]),
                settings={key: own.get(key) for key in _differing(settings)},
                runs=[entry.saved.name for entry in members],
                seeds=[entry.seed for entry in members],
                bpd=float(figures.mean()),
                bpd_seed_sd=float(figures.std(ddof=1)) if len(members) > 1 else None,
                bpd_stderr=_error_over_images(members, []),
                bpd_tolerance=float(np.mean(widths)) or None,
                difference=difference,
                difference_seed_stderr=by_seed,
                difference_stderr=by_image,
                parameters=members[0].parameters,
                training_seconds=float(np.mean(seconds)) if len(seconds) == len(members) else None,
                iw_samples=own["K"],
                likelihood=own["likelihood"],
            )
        )
    return rows


def table_warnings(groups: list[list[Entry]]) -> list[str]:
    """Where rows do not compare, and what the evaluations themselves warned of."""
    found = []
    for number, members in enumerate(groups[1:], 2):
        for name, problem in _INCOMPARABLE.items():
            if members[0].settings[name] != groups[0][0].settings[name]:
                found.append(f"rows 1 and {number}: {problem}, and no difference is given")
    if len(draws := {members[0].settings["K"] for members in groups} - {None}) > 1:
        found.append(f"K differs ({', '.join(map(str, sorted(draws)))}), which favours the larger")
    results = [entry.saved for members in groups for entry in members]
    if len(versions := {version_of(saved.fields.get("data")) for saved in results} - {UNKNOWN}) > 1:
        found.append(
            f"the rows are of two versions of ImageNet ({', '.join(sorted(versions))}), which do not compare"
        )
    return found + own_warnings(results)


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flat


def _entry(saved: SavedEvaluation) -> Entry:
    fields = saved.fields
    if not np.isfinite(saved.figure):
        raise FlowsError(f"{saved.name} has no finite figure: leave it out")
    training, parameters = fields.get("training") or {}, fields.get("parameters")
    if "training" not in fields and fields.get("checkpoint"):  # a result of release 0.1.0
        with contextlib.suppress(FlowsError):
            if (stored := read_checkpoint(fields["checkpoint"], groups=())).step == fields["step"]:
                training = {"seconds": stored.state.get("seconds"), "config": stored.config}
                parameters = stored.parameters
    config, seconds = training.get("config") or {}, training.get("seconds")
    model = {key.removeprefix("model_args."): v for key, v in flattened(fields.get("model", {})).items()}
    settings = {"model": model.pop("name")} | model if model else {}
    settings |= _training_settings(config) if config else {"result": saved.name}
    stages = _stages(saved, config)
    for stage in stages[:-1]:
        earlier = _training_settings(read_json(stage.config) or {})
        settings |= {f"{stage.path.name}.{name}": value for name, value in earlier.items()}
        seconds = seconds and seconds + stage.read_status().get("seconds", 0)
    if (origin := config.get("init_from") or config.get("restore_checkpoint")) and not stages[1:]:
        settings["from"] = origin
    settings |= {
        "trained_on": ((fields.get("trained_on") or {}).get("fingerprint") or "")[:8],
        "code": None if fields.get("checked") is None else fields["code_digest"][:8],
        "weights": fields.get("weights"),
        "images": hashlib.sha256(repr(sorted(saved.checksums)).encode()).hexdigest()[:8],
        "bits": fields["bits"],
        "likelihood": "p(x | y)" if fields["conditional"] else "p(x)",
        "K": None if fields.get("exact") else fields["iw_samples"],
    }
    return Entry(saved, settings, config.get("seed"), parameters, seconds, stages)


def _training_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Those that shape the weights. One that a run's version lacked has its default."""
    defaults = flatten(TrainConfig())
    names = [name for name in defaults if name not in _IDLE and GROUP_OF.get(name) not in _IDLE_GROUPS]
    return {name: config.get(name, defaults[name]) for name in names}


def _stages(saved: SavedEvaluation, config: dict[str, Any]) -> list[Run]:
    """The run is sought around the result, which may have moved with it, and then around the checkpoint."""
    files = [Path(file).absolute() for file in (saved.path, saved.fields.get("checkpoint")) if file]
    for folder in (folder for file in files for folder in file.parents[:2]):
        for run in Run(folder), *Run(folder).stages()[::-1]:
            there = read_json(run.config) or {}
            if config and all(there.get(key) == config.get(key) for key in ("logdir", "seed", "spec")):
                paths = [stage.path for stage in Run(run.path.parent).stages()]
                return (
                    [Run(path) for path in paths[: paths.index(run.path) + 1]] if run.path in paths else [run]
                )
    return []


def _by_settings(entries: list[Entry]) -> list[list[Entry]]:
    groups: dict[str, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(json.dumps(entry.settings, sort_keys=True), []).append(entry)
    return list(groups.values())


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for each in settings for name in each)
    return [name for name in names if any(each.get(name) != settings[0].get(name) for each in settings)]


def _figures(members: list[Entry]) -> np.ndarray:
    return np.array([entry.saved.figure for entry in members])


def _error_over_images(members: list[Entry], less: list[Entry]) -> float | None:
    """Of the mean over `members`, less that over `less`, paired by image where they have a K in common."""
    results = [entry.saved for entry in (*members, *less)]
    if (figures := shared_figures(results)) is None:
        errors = [standard_error(saved.bpd) for saved in results]
        if None in errors or not less:
            return errors[0]
        return _in_quadrature(_error_over_images(members, []), _error_over_images(less, []))
    aligned = np.array(
        [
            values[np.argsort(np.array(s.checksums, np.uint64), kind="stable")]
            for values, s in zip(figures, results, strict=True)
        ]
    )
    return standard_error(aligned[: len(members)].mean(0) - (aligned[len(members) :].mean(0) if less else 0))


def _in_quadrature(one: float | None, two: float | None) -> float | None:
    return None if one is None or two is None else float(np.hypot(one, two))
