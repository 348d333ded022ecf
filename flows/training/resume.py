"""Continuing a run: which settings it keeps, which it may change, and loading its newest checkpoint.

A run's *record* is the content of its config.json: every setting, the names of those that the user gave, the
model's spec and the identities of the images.
"""

import logging
from collections.abc import Iterable
from pathlib import Path

from flows.data.arrays import DataChanged
from flows.density.spec import FITTED_TO_DATA
from flows.errors import FlowsError
from flows.models.load import pack_group, require_unedited
from flows.models.model import Model
from flows.models.probe import disagreement
from flows.run_layout import Record
from flows.runs.checkpoints import read_checkpoint
from flows.runs.folder import RunFolder
from flows.runs.hashes import changed_rows
from flows.settings import flag
from flows.training.config import Policy
from flows.training.datasets import SPLIT_NAMES, Datasets
from flows.training.optimizer_step import Updater
from flows.training.settings import SETTINGS, Settings, checked, in_groups, marked, with_defaults
from flows.training.state import State
from flows.upgrade.run import upgrade_images

log = logging.getLogger("flows")


def given_names(settings: Settings) -> list[str]:
    """What a record lists as given by the user."""
    return sorted([*settings, *(f"model_args.{name}" for name in settings.get("model_args", {}))])


def kept_defaults(stored: Record, names: Iterable[str] = SETTINGS) -> Settings:
    """The settings that a run took from defaults. It keeps them, whatever the defaults have become since."""
    values, given = with_defaults(stored), set(stored["given"])
    kept = {name: values[name] for name in set(names) - given - {"model", "model_args"}}
    # A "module:name" that a file holds is never imported.
    kept = {name: value for name, value in kept.items() if not (isinstance(value, str) and ":" in value)}
    arguments = stored["spec"].get("model_args", {})
    arguments = {name: value for name, value in arguments.items() if f"model_args.{name}" not in given}
    return checked(kept) | {"model_args": arguments}


def require_same_run(stored: Record, now: Record, datasets: Datasets, folder: Path) -> None:
    """Refuse, by name, any change that a resume may not make."""
    fixed = SETTINGS.keys() - marked(Policy.FREE, Policy.REOPENS, Policy.PER_RANK) - in_groups("architecture")
    changes = _changes(stored, now, fixed) + model_changes(stored["spec"], now["spec"], now["given"])
    if stored["model"] != now["model"]:  # every default differs as well, and says nothing more
        changes = _changes(stored, now, ["model"])
    identities = upgrade_images(stored, datasets.sets)
    for split in ("train", "valid"):
        before, after, what = identities[split], now["images"][split], SPLIT_NAMES[split]
        if not (before and after):
            continue
        if before["digest"] != after["digest"]:
            rows = changed_rows(folder, datasets.train) if split == "train" else None
            where = f" ({len(rows):,} differ, first row {rows[0]})" if rows is not None and len(rows) else ""
            changes.append(f"{datasets.sets[split].name} holds other {what} images{where}")
        elif before.get("condition_digest") != after.get("condition_digest"):
            changes.append(f"the {what} images have other {'labels' if now['labels'] else 'conditions'}")
    if changes:
        raise FlowsError(
            f"{folder} belongs to a run with another config: {'; '.join(changes)}. "
            "Give that run's settings to continue it, or choose another --logdir"
        )


def reopens(stored: Record, now: Record, datasets: Datasets) -> bool:
    """Whether a finished run has something left to do with these settings."""
    tests = upgrade_images(stored, datasets.sets)["test"] or {}, now["images"]["test"] or {}
    other_test = any(tests[0].get(key) != tests[1].get(key) for key in ("digest", "condition_digest"))
    return bool(other_test or now["edited"] or _changes(stored, now, marked(Policy.REOPENS)))


def require_same_length(stored: Record, now: Record) -> None:
    """For a stage that the next has started from, and that must therefore stay as it ended."""
    if changes := _changes(stored, now, in_groups("limits")):
        raise FlowsError(
            f"the next stage has started from {now['logdir']}, which therefore cannot change: "
            f"{'; '.join(changes)}. Move the later stages' folders away to train them anew, or add a stage"
        )


def model_changes(before: Record, now: Record, given: list[str]) -> list[str]:
    """Between two specs. A keyword argument that is newer than the first may keep its default."""
    names = (before.keys() | now.keys()) - {"name", "model_args", *FITTED_TO_DATA}
    changes = [_change(n, before.get(n), now.get(n)) for n in sorted(names) if before.get(n) != now.get(n)]
    old, new = before.get("model_args", {}), now.get("model_args", {})
    return changes + [
        f"--model-arg {name} was {old.get(name, 'not given')} and is now {new.get(name)}"
        for name in old | new
        if old.get(name) != new.get(name) and (name in old or f"model_args.{name}" in given)
    ]


def _changes(stored: Record, now: Record, names: Iterable[str]) -> list[str]:
    before = with_defaults(stored)
    return [_change(name, before[name], now[name]) for name in sorted(names) if before[name] != now[name]]


def _change(name: str, before: object, now: object) -> str:
    setting = {"classes": "labels", "condition_shape": "condition", "shape": "data"}.get(name, name)
    return f"{name} ({flag(setting)}) was {before} and is now {now}"


def load_newest(
    folder: RunFolder, checkpoints: list[Path], model: Model, optimizer: Updater, identity: Record
) -> State:
    """Fill the optimiser from the newest sound checkpoint. `identity` is that of the training images."""

    def load(path: Path) -> State:
        stored = read_checkpoint(path, groups=())
        for key, what in [("digest", "images"), ("condition_digest", "labels or conditions")]:
            if (stored.data or {}).get(key) not in (None, identity.get(key)):
                raise DataChanged(f"the training {what} have changed since {path} was saved: restore them")
        load_vectors(optimizer, path, optimizer.vectors)
        state, weights = State.of(stored, model.space.score_name), optimizer.tensor("raw")
        require_unedited(model, stored, "raw", weights)
        probe = stored.state.get("probe", {}).get("raw")
        if model.code.edited and probe and disagreement(model, weights, probe):
            state.forget_best()  # the scores so far are another model's
            if state.validated_step == state.step:
                state.validated_step -= 1
        return state

    state = folder.load_newest(checkpoints, load)
    if state.best_step is not None and not folder.checkpoint(state.best_step).exists():
        log.warning("the best checkpoint so far, of step %d, is gone: choosing anew", state.best_step)
        state.forget_best()
    return state


def load_vectors(optimizer: Updater, path: Path, groups: Iterable[str]) -> None:
    for group in groups:  # one at a time, so that a large model is never in memory twice
        layout = optimizer.layouts[group]
        optimizer.vectors[group].assign(pack_group(layout, read_checkpoint(path, [group]), group))
