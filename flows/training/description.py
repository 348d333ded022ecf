"""A run's model and settings as config.json and its checkpoints hold them, and what a resume may change."""

import dataclasses
import os
from collections.abc import Iterable

from flows.data.store import same_data
from flows.errors import FlowsError
from flows.models.code import Code
from flows.models.registry import presets
from flows.models.spec import ModelSpec
from flows.runs.checkpoints import read_checkpoint
from flows.runs.layout import Record
from flows.settings import flag
from flows.training.config import Policy, TrainConfig
from flows.training.datasets import Datasets
from flows.training.settings import GROUP_OF, SETTINGS, Settings, flatten, marked


def earlier_spec(settings: Settings, stored: Record | None) -> ModelSpec | None:
    """The model of the run so far, or else of the checkpoint that it starts from."""
    if stored:  # that checkpoint may be gone by now
        return ModelSpec.from_json(stored["spec"])
    source = settings.get("restore_checkpoint") or settings.get("init_from")
    return read_checkpoint(source, groups=()).spec if source else None


def inherit(
    settings: Settings, stored: Record | None, earlier: ModelSpec | None
) -> tuple[Settings, ModelSpec | None]:
    """The settings in the edition of the `earlier` model; and that model, if it settles the rest."""
    preset = earlier and presets().get(earlier.name)
    if earlier and preset and preset.earlier and settings.get("model", earlier.name) == earlier.name:
        settings = {"edition": earlier.edition or 1} | settings
    settles = "model" not in settings or (stored or settings).get("restore_checkpoint")
    return settings, earlier if settles else None


def find_spec(config: TrainConfig, code: Code, datasets: Datasets, inherited: ModelSpec | None) -> ModelSpec:
    """The model that the settings ask for, on these images."""
    name, given, args, implied = (
        str(config.model),
        config.architecture,
        config.model_args,
        config.arrays.implied_bits,
    )
    if implied and given.bits not in (None, implied):
        raise FlowsError(
            f"--bits {given.bits} does not fit {implied}-bit data (--dataset, --pixel-range): drop it"
        )
    given = dataclasses.replace(given, bits=implied or given.bits)
    classes = datasets.train.classes if datasets.labelled else None
    # A constructor of the user's own may have moved to another module since the checkpoint was made.
    same_model = inherited and (inherited.name == name or not {inherited.name, name} & presets().keys())
    if inherited and same_model:
        given = dataclasses.replace(given, **inherited.given() | given.given())
        args, classes = inherited.model_args | args, classes and (inherited.classes or classes)
    if classes:
        datasets.require_classes(classes)
    spec = code.describe(name, datasets.train.shape, given, args, classes)
    if spec.noise_std and config.limits.target_bpd is not None:
        raise FlowsError("a model with --noise-std has no bound for --target-bpd to reach: use --patience")

    if inherited and config.origin.restore_checkpoint:
        before, now = (s.to_json() | {"dropout_p": None} for s in (inherited, spec))
        changes = (
            _model_changes(before, now, config) if same_model else [_change("model", inherited.name, name)]
        )
        if changes:
            raise FlowsError(
                f"--restore-checkpoint keeps the checkpoint's model, but {'; '.join(changes)}: "
                "drop that, or use --init-from"
            )
    return spec


def describe(
    config: TrainConfig, spec: ModelSpec, datasets: Datasets, stored: Record | None, run_id: str
) -> Record:
    """The content of config.json."""
    images = {
        "train": datasets.train.identity(),
        "valid": datasets.valid and datasets.valid.identity(),
        "test": None if datasets.test is datasets.valid else datasets.contents()["test"],
    }
    description = flatten(config) | spec.given() | {"model_args": spec.model_args}
    if stored and not (config.origin.restore_checkpoint or config.origin.init_from):
        description |= {k: v for k, v in stored.items() if k in marked(Policy.ORIGIN)}
    return description | {"run_id": run_id, "spec": spec.to_json(), "images": images}


def require_same_run(stored: Record, now: Record, config: TrainConfig) -> None:
    """Refuse, by name, any change that a resume may not make."""
    fixed = SETTINGS.keys() - marked(Policy.FREE, Policy.REOPENS)
    moved = _as_if_in(stored, now)
    changes = _changes(stored, now, [name for name in fixed if moved.get(name) != now[name]])
    changes += _model_changes(stored["spec"], now["spec"], config)
    if stored["model"] != now["model"]:  # every default differs as well, and says nothing more
        changes = _changes(stored, now, ["model"])
    for split, what in [("train", "--data holds other training"), ("valid", "there are other validation")]:
        before, after = stored["images"][split], now["images"][split]
        if before and after and not same_data(before, after):
            changes.append(f"{what} images")
    if changes:
        raise FlowsError(
            f"{config.logdir} belongs to a run with another config: {'; '.join(changes)}. "
            "Give that run's settings to continue it, or choose another --logdir"
        )


def reopens(stored: Record, now: Record) -> bool:
    """Whether a finished run has something left to do with these settings."""
    other_test = stored["images"].get("test") != now["images"]["test"]
    return bool(other_test or now["edited"] or _changes(stored, now, marked(Policy.REOPENS)))


def require_same_length(stored: Record, now: Record) -> None:
    """For a stage that the next has started from, and that must therefore stay as it ended."""
    if changes := _changes(stored, now, [name for name in SETTINGS if GROUP_OF.get(name) == "limits"]):
        raise FlowsError(
            f"the next stage has started from {now['logdir']}, which therefore cannot change: "
            f"{'; '.join(changes)}. Move the later stages' folders away to train them anew, or add a stage"
        )


def _as_if_in(stored: Record, now: Record) -> Record:
    """`stored`, with the checkpoint that it began from moved along with the run folder, as a stage's is."""
    source, parent = stored.get("init_from"), os.path.dirname(stored["logdir"])
    if not source or parent == os.path.dirname(now["logdir"]):
        return stored
    moved = os.path.join(os.path.dirname(now["logdir"]), os.path.relpath(source, parent))
    return stored | {"init_from": os.path.normpath(moved)}


def _model_changes(before: Record, now: Record, config: TrainConfig) -> list[str]:
    """Between two specs. A keyword argument that is newer than the first may keep its default."""
    names = (before.keys() | now.keys()) - {"name", "shape", "model_args"}
    changes = [_change(n, before.get(n), now.get(n)) for n in sorted(names) if before.get(n) != now.get(n)]
    old, new = before.get("model_args", {}), now.get("model_args", {})
    return changes + [
        f"--model-arg {name} was {old.get(name, 'not given')} and is now {new.get(name)}"
        for name in old | config.model_args
        if old.get(name) != new.get(name)
    ]


def _changes(before: Record, now: Record, names: Iterable[str]) -> list[str]:
    """A setting that is newer than `before` has not changed."""
    return [_change(n, before[n], now[n]) for n in sorted(names) if before.get(n, now[n]) != now[n]]


def _change(name: str, before: object, now: object) -> str:
    return f"{name} ({flag('labels' if name == 'classes' else name)}) was {before} and is now {now}"
