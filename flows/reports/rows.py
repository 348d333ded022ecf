"""The statistics of each group of runs: one row of a paper's table."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from flows.data.provenance import UNKNOWN, version_of
from flows.evaluation.compare import own_warnings, shared_figures
from flows.evaluation.figures import standard_error
from flows.evaluation.units import NamedByUnit
from flows.evaluation.wording import qualifiers, show_setting
from flows.reports.groups import ScoredRun

_SHOWN_APART = ("images", "conditions", "likelihood", "K")  # in a column or a footnote, and not in the name
_INCOMPARABLE = {
    "images": "the data differ: these rows are not of the same images",
    "bits": "the bits differ, so these rows do not measure the same thing",
    "likelihood": "p(x) and a conditional likelihood are not the same quantity",
    "conditions": "the models were given different conditions",
}


@dataclass(frozen=True)
class TableRow(NamedByUnit):
    """What cannot be known is None. Read `score` as `bpd`, or as `nats_per_dim` for continuous data."""

    name: str
    settings: dict[str, Any]
    """Those in which any two rows differ."""
    runs: list[str]
    seeds: list[int | None]
    score: float
    """The mean over the runs."""
    score_seed_sd: float | None
    """The sample deviation over the runs."""
    score_stderr: float | None
    """Over images."""
    score_tolerance: float | None
    """If any run's figure is an estimate, the mean half-width."""
    difference: float | None
    """From the first row, if the two measure the same thing."""
    difference_seed_stderr: float | None
    difference_stderr: float | None
    """Over images."""
    parameters: int | None
    training_seconds: float | None
    iw_samples: int | None
    """None for an exact model."""
    likelihood: str
    num_images: int
    unit: str
    notes: list[str]
    """What qualifies the figure."""


def table_rows(groups: list[list[ScoredRun]]) -> list[TableRow]:
    rows, settings = list[TableRow](), [members[0].settings for members in groups]
    for members, own in zip(groups, settings, strict=True):
        scores, base, first = _scores(members), _scores(groups[0]), members[0].saved
        obstacles = _why_incomparable(own, settings[0])
        difference = by_seed = by_image = None
        if rows and not obstacles:
            difference = float(scores.mean() - base.mean())
            by_seed = _in_quadrature(standard_error(scores), standard_error(base))
            by_image = _error_over_images(members, groups[0])
        widths = [run.saved.fields.get("score_tolerance") or 0.0 for run in members]
        seconds = [run.seconds for run in members if run.seconds is not None]
        rows.append(
            TableRow(
                name=own.get("name") or _name(own, settings) or first.name,
                settings={key: own.get(key) for key in _differing(settings)},
                runs=[run.saved.name for run in members],
                seeds=[run.seed for run in members],
                score=float(scores.mean()),
                score_seed_sd=float(scores.std(ddof=1)) if len(members) > 1 else None,
                score_stderr=_error_over_images(members, []),
                score_tolerance=float(np.mean(widths)) or None,
                difference=difference,
                difference_seed_stderr=by_seed,
                difference_stderr=by_image,
                parameters=first.fields.get("parameters"),
                training_seconds=float(np.mean(seconds)) if len(seconds) == len(members) else None,
                iw_samples=own["K"],
                likelihood=own["likelihood"],
                num_images=len(first.scores),
                unit=first.unit,
                notes=_notes(members) + [f"does not compare with the first row: {why}" for why in obstacles],
            )
        )
    return rows


def table_warnings(groups: list[list[ScoredRun]]) -> list[str]:
    """Where rows do not compare, and what the evaluations themselves warned of."""
    found = []
    for number, members in enumerate(groups[1:], 2):
        for problem in _why_incomparable(members[0].settings, groups[0][0].settings):
            found.append(f"rows 1 and {number}: {problem}, and no difference is given")
    return found + table_notes(groups) + own_warnings([run.saved for members in groups for run in members])


def table_notes(groups: list[list[ScoredRun]]) -> list[str]:
    """What qualifies the table as a whole."""
    found = []
    if len(draws := {members[0].settings["K"] for members in groups} - {None}) > 1:
        found.append(f"K differs ({', '.join(map(str, sorted(draws)))}), which favours the larger")
    versions = {version_of(run.saved.fields.get("data")) for members in groups for run in members} - {UNKNOWN}
    if len(versions) > 1:
        found.append(
            f"the rows are of two versions of ImageNet ({', '.join(sorted(versions))}), which do not compare"
        )
    return found


def _why_incomparable(one: dict[str, Any], other: dict[str, Any]) -> list[str]:
    names = [name for name in _INCOMPARABLE if one[name] != other[name]]
    if names[1:] and names[-1] == "conditions":  # they follow from the others
        names.pop()
    return [_INCOMPARABLE[name] for name in names]


def _notes(members: list[ScoredRun]) -> list[str]:
    """The qualifiers and warnings of the runs. One that only some of them have says whose it is."""
    owners: dict[str, list[ScoredRun]] = {}
    held_out = [(run.saved.fields.get("held_out") or {}).get("score") for run in members]
    for run in members:
        texts = run.saved.qualifiers
        if None not in held_out:  # like the row's own figure, the one without trained-on images is a mean
            texts = qualifiers(run.saved.fields | {"held_out": {"score": np.array(held_out).mean()}})
        for text in texts + run.saved.data_warnings:
            owners.setdefault(text, []).append(run)
    notes = [
        text if runs == members else f"seed {', '.join(str(run.seed) for run in runs)}: {text}"
        for text, runs in owners.items()
    ]
    if members[0].saved.fields["conditional"]:
        notes.insert(0, f"conditional: {members[0].settings['likelihood']}")
    return notes


def _name(own: dict[str, Any], settings: list[dict[str, Any]]) -> str | None:
    """Between models nearly every setting differs, so a name has only those that its own model varies."""
    akin = [other for other in settings if other.get("model") == own.get("model")]
    akin = [other for other in akin if ("result" in other) == ("result" in own)]  # settings known, or not
    varied = [
        show_setting(key, own[key]) for key in _differing(akin) if key in own and key not in _SHOWN_APART
    ]
    return " ".join([own["model"], *varied]) if "model" in own else None


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for each in settings for name in each if name != "name")
    return [name for name in names if any(each.get(name) != settings[0].get(name) for each in settings)]


def _scores(members: list[ScoredRun]) -> np.ndarray:
    return np.array([run.saved.score for run in members])


def _error_over_images(members: list[ScoredRun], less: list[ScoredRun]) -> float | None:
    """Of the mean over `members`, less that over `less`, paired by image where they have a K in common."""
    results = [run.saved for run in (*members, *less)]
    if (figures := shared_figures(results)) is None:
        if not less:
            return standard_error(results[0].scores, results[0].sizes)
        return _in_quadrature(_error_over_images(members, []), _error_over_images(less, []))
    orders = [np.argsort(np.array(saved.checksums, np.uint64), kind="stable") for saved in results]
    aligned = np.array([values[order] for values, order in zip(figures, orders, strict=True)])
    values = aligned[: len(members)].mean(0) - (aligned[len(members) :].mean(0) if less else 0)
    return standard_error(values, results[0].sizes[orders[0]])


def _in_quadrature(one: float | None, two: float | None) -> float | None:
    return None if one is None or two is None else float(np.hypot(one, two))
