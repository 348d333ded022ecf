"""From a run's settings to all that its trainer needs: the config, the images and the model."""

import uuid
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flows import backend
from flows.backend import tf
from flows.data.options import show_shape
from flows.density.spec import ModelSpec, fit_spec
from flows.distributed import Group
from flows.errors import FlowsError
from flows.families.registry import find_preset, presets
from flows.models.code import Code
from flows.models.model import Model
from flows.run_layout import Record
from flows.runs.checkpoints import Checkpoint
from flows.runs.folder import RunFolder
from flows.runs.hashes import trained_on
from flows.training import resume
from flows.training.batches import TrainingExamples
from flows.training.config import Policy, TrainConfig
from flows.training.datasets import SPLIT_NAMES, Datasets, as_image_set, open_datasets
from flows.training.origin import read_source, require_same_source, source_id
from flows.training.settings import Settings, checked, configure, flatten, grouped, in_groups, marked, plain

_TRANSFORMED_VALUES = 1 << 22  # of the sample that shows what a transform returns


@dataclass(frozen=True)
class Setup:
    """The same on every rank."""

    config: TrainConfig
    record: Record
    """The content of config.json."""
    model: Model
    datasets: Datasets
    examples: TrainingExamples
    source: Checkpoint | None
    """The checkpoint that a new run starts from."""
    seen_before: np.ndarray | None
    """The hashes of the images that were trained on before this launch, by this run or its source."""
    reopens: bool
    """Whether the run has something left to do, even if it had finished."""


def set_up(settings: Settings, folder: RunFolder, stored: Record | None, group: Group) -> Setup:
    """`stored` is the record of the run that is in `folder` already. Nothing is written."""
    given = grouped(settings)
    if stored:
        group.on_chief(lambda: require_same_source(stored, given.origin))
    source = None if stored else group.on_chief(lambda: read_source(given.origin))
    earlier = ModelSpec.from_json(stored["spec"]) if stored else source.spec if source else None
    is_inherited = "model" not in settings or bool((stored or settings).get("restore_checkpoint"))
    inherited = earlier if is_inherited else None

    config = group.on_all(lambda: _configure(settings, stored, source, inherited))
    config = replace(config, precision=group.broadcast(config.precision))
    datasets = group.on_all(lambda: _open(config, settings, stored, inherited))
    datasets.hash_once(group, folder.path)
    examples = TrainingExamples(datasets.train, config.inputs, config.seed)
    named = settings.get("model"), settings.get("coupling"), settings.get("conditioner")
    code = Code(*named, check=config.execution.check, edited=config.execution.edited)
    spec = _describe_model(config, given, code, datasets, examples, earlier, is_inherited)
    if source and config.origin.restore_checkpoint:
        _require_same_model(source.spec, spec, resume.given_names(settings))

    seen_before = group.on_chief(lambda: _seen_before(folder, source))
    identities = {name: images.identity() for name, images in datasets.sets.items()}
    record: Record = flatten(config) | spec.given() | {"model_args": spec.model_args, "spec": spec.to_json()}
    record |= {"given": resume.given_names(settings), "images": {"valid": None, "test": None} | identities}
    record |= group.on_chief(lambda: _beginnings(stored, source))
    local = {*marked(Policy.PER_RANK), "images", "given"}
    group.require_same("their config", {k: v for k, v in record.items() if k not in local})
    group.on_chief(lambda: folder.require_own(record["run_id"]))

    all_rows, datasets = datasets, datasets.without_leaks(config, seen_before)
    if stored:
        group.on_chief(lambda: resume.require_same_run(stored, record, all_rows, folder.path))
    reopens = not stored or group.on_chief(lambda: resume.reopens(stored, record, all_rows))

    if config.execution.deterministic:
        tf.config.experimental.enable_op_determinism()
    model = Model(spec, code, str(config.precision), config.execution.plain)
    model.check()
    return Setup(config, record, model, datasets, examples, source, seen_before, reopens)


def _configure(
    settings: Settings, stored: Record | None, source: Checkpoint | None, inherited: ModelSpec | None
) -> TrainConfig:
    if inherited and "model" not in settings:
        if inherited.name not in presets():  # a name from a file is never imported
            raise FlowsError(
                f"the checkpoint holds the model {inherited.name!r}, which is not a preset: "
                "name its constructor with --model module:function"
            )
        settings = settings | {"model": inherited.name}
    kept: Settings = {}
    if stored:
        began = checked({name: stored.get(name) for name in in_groups("origin")})
        kept = resume.kept_defaults(stored) | began
    elif inherited:
        kept = inherited.given() | {"model_args": inherited.model_args}
        kept |= {"labels": bool(inherited.classes), "continuous": inherited.continuous}
    elif source:
        kept = _kept_from_source(source, settings["model"])
    if inherited and not _is_same_model(inherited.name, plain(settings["model"])):
        raise FlowsError(f"the checkpoint holds the model {inherited.name}: drop --model, or use --init-from")
    if stored and stored["model"] != plain(settings["model"]):
        kept = {}  # they would not apply to it, and it is refused by name later

    recipe = find_preset(settings["model"]).recipe
    config = configure(settings, recipe, kept)
    has_own_maps = ":" in f"{config.model}{config.architecture.coupling}"
    precision = config.precision or backend.default_precision(recipe.get("precision"), has_own_maps)
    return replace(config, precision=precision)  # type: ignore[arg-type]


def _kept_from_source(source: Checkpoint, model: Any) -> Settings:
    """The defaults that keep `model` the one that the source's weights were trained in."""
    kept, spec = {}, source.spec
    if source.config and spec.name == plain(model):
        kept = resume.kept_defaults(source.config | {"spec": spec.to_json()}, in_groups("architecture"))
    if spec.name in presets() and presets()[spec.name].construct is find_preset(model).construct:
        kept["model_args"] = spec.model_args  # such as the channel orders of an imported Jet
    return kept


def _is_same_model(one: str, other: str) -> bool:
    """A constructor of the user's own may have moved to another module since a checkpoint was made."""
    return one == other or not {one, other} & presets().keys()


def _open(
    config: TrainConfig, settings: Settings, stored: Record | None, inherited: ModelSpec | None
) -> Datasets:
    if stored:
        shape = tuple(stored["images"]["train"]["shape"])
        return open_datasets(config, settings, shape, True, stored["in_file_order"])
    if inherited:
        return open_datasets(
            config, settings, inherited.shape, bool(config.origin.init_from or config.inputs.transform)
        )
    preset = find_preset(settings["model"])
    if preset.shape and config.data and not config.arrays.wanted_size:
        size = show_shape(preset.shape[:2])
        if any(config.data.glob(f"train_{size}.np[yz]")):  # this settles a folder of several sizes
            config = replace(config, arrays=replace(config.arrays, size=size))
    return open_datasets(config, settings)


def _describe_model(
    config: TrainConfig,
    given: TrainConfig,
    code: Code,
    datasets: Datasets,
    examples: TrainingExamples,
    earlier: ModelSpec | None,
    is_inherited: bool,
) -> ModelSpec:
    """The model that the settings ask for, fitted to the examples as training will deliver them."""
    images, architecture, implied = datasets.train, config.architecture, config.arrays.implied_bits
    if implied and given.architecture.bits not in (None, implied):
        raise FlowsError(
            f"--bits {architecture.bits} does not fit {implied}-bit data (--dataset, --pixel-range): drop it"
        )
    architecture = replace(architecture, bits=implied or architecture.bits)
    classes = None
    if config.inputs.labels:
        classes = (earlier.classes if earlier and is_inherited else None) or images.classes
        for split, each in datasets.sets.items():
            each.require_classes(classes, images.class_names, f"the {SPLIT_NAMES[split]}")
    if config.inputs.transform:
        count = max(16, _TRANSFORMED_VALUES // int(np.prod(images.shape)))
        images = as_image_set(examples.sample(min(count, 4096)), images.continuous)
    spec = code.describe(str(config.model), images.shape, architecture, config.model_args, classes)
    return fit_spec(spec, images, given.architecture, earlier)


def _require_same_model(source: ModelSpec, spec: ModelSpec, given: list[str]) -> None:
    before, now = (each.to_json() | {"dropout_p": None} for each in (source, spec))
    if changes := resume.model_changes(before, now, given):
        raise FlowsError(
            f"--restore-checkpoint keeps the checkpoint's model, but {'; '.join(changes)}: "
            "drop that, or use --init-from"
        )


def _seen_before(folder: RunFolder, source: Checkpoint | None) -> np.ndarray | None:
    if source:
        return trained_on(source.path or "", source.data)
    return trained_on([folder.path, *folder.checkpoints()][-1])


def _beginnings(stored: Record | None, source: Checkpoint | None) -> Record:
    """The part of a record that is settled when the run begins."""
    new = {"run_id": uuid.uuid4().hex, "started_from": source and source_id(source), "in_file_order": False}
    return {name: stored.get(name) for name in new} if stored else new
