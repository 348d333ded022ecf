"""From flat, named settings (keywords, flags, a TOML file) to a `TrainConfig`, and back."""

import dataclasses
import os
import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from flows.errors import FlowsError, file_errors, unknown
from flows.files import PathLike
from flows.models.code import Code
from flows.models.registry import find_preset, presets
from flows.models.spec import ModelSpec
from flows.settings import convert, declared, flag, function_name
from flows.training.config import Policy, TrainConfig
from flows.training.schedules import check_schedule

Settings = dict[str, Any]

MAX_CONFIG_BYTES = 1 << 20
DEFAULT_STEPS = 10_000


class Setting(NamedTuple):
    kind: Any
    group: str | None
    """The field of `TrainConfig` that holds it, unless it is one itself."""
    marks: tuple[Any, ...]


def _table(fields: Any, group: str | None = None, inherited: tuple[Any, ...] = ()) -> dict[str, Setting]:
    table: dict[str, Setting] = {}
    for name, kind in declared(fields).items():
        bare, *marks = typing.get_args(kind) if typing.get_origin(kind) is Annotated else [kind]
        if dataclasses.is_dataclass(bare):
            table |= _table(bare, name, tuple(marks))
        else:
            table[name] = Setting(kind, group, (*inherited, *marks))
    return table


SETTINGS, _DEFAULTS = _table(TrainConfig), TrainConfig()
GROUP_OF = {name: setting.group for name, setting in SETTINGS.items() if setting.group}
ALIASES = {"batch_size": "total_bs", "partition": "split"}
# In Python these may be the thing itself, in place of its name or path.
_CODE = ("model", "coupling", "conditioner")
_ARRAYS = ("data", "valid_data", "test_data", "labels", "valid_labels", "test_labels")


def marked(*policies: Policy) -> set[str]:
    """The names of the settings that have any of these policies."""
    return {name for name, setting in SETTINGS.items() if any(p in setting.marks for p in policies)}


def canonical(name: str) -> str:
    """The field that a flag, key or keyword means."""
    name = name.replace("-", "_")
    return ALIASES.get(name, name)


def arrays_in(settings: Mapping[str, Any]) -> Settings:
    """The images and labels that were given in memory."""
    return {
        k: v
        for k, v in settings.items()
        if k in _ARRAYS and (hasattr(v, "__array__") or isinstance(v, list | tuple))
    }


def code_in(settings: Mapping[str, Any], **options: bool) -> Code:
    """The code that the settings name, and so none that a checkpoint does."""
    return Code(settings.get("model"), settings.get("coupling"), settings.get("conditioner"), **options)


def checked(settings: Mapping[str, Any], source: str = "", extra: tuple[str, ...] = ()) -> Settings:
    """`settings` under their own names and types. None means not given; keys in `extra` pass as they are."""
    result: Settings = {}
    extra = (*extra, *arrays_in(settings), *(name for name in _CODE if callable(settings.get(name))))
    try:
        for key, value in settings.items():
            name = canonical(key)
            if isinstance(value, Mapping) and name not in (*extra, "model_args"):
                raise FlowsError(f"settings are not grouped: remove the heading [{key}]")
            if name not in (*SETTINGS, *extra) and not (name in _ARRAYS and value is None):
                raise unknown("setting", key, [*SETTINGS, *ALIASES, *extra])
            if name in result:
                raise FlowsError(f"{name} is given twice, once as {key}: drop one")
            if value is not None:
                result[name] = value if name in extra else convert(flag(name), value, SETTINGS[name].kind)
        if "steps" in result and "n_epochs" in result:
            raise FlowsError("--steps and --n-epochs both set the run's length: drop one")
    except FlowsError as error:
        raise FlowsError(f"{source}: {error}" if source else str(error)) from None
    return result


def read_toml(path: PathLike) -> Settings:
    with file_errors("read", f"--config {path}"), open(path, "rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise FlowsError(f"{path} is over 1 MB, too large for --config: give a TOML file of settings")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise FlowsError(f"{path} is not UTF-8 text, which TOML requires: save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FlowsError(f"{path} is not valid TOML: {error}") from error


def override(base: Settings, changes: Settings) -> Settings:
    """`base` with `changes` on top. Steps and epochs are one setting in two units, so each replaces both."""
    replaced = ("steps", "n_epochs") if "steps" in changes or "n_epochs" in changes else ()
    merged = {name: value for name, value in base.items() if name not in replaced} | changes
    if "model_args" in base.keys() & changes.keys():
        merged["model_args"] = base["model_args"] | changes["model_args"]
    return merged


def grouped(settings: Settings) -> TrainConfig:
    """The config of just these settings. It finds the mistakes that no recipe mends, without TensorFlow."""
    if settings.get("holdout") and "valid_data" in settings:
        raise FlowsError(
            "--holdout and --valid-data both name the validation images: drop one (see also --test-data)"
        )
    arrays = arrays_in(settings)
    settings = {name: value for name, value in settings.items() if name not in arrays}
    settings |= code_in(settings).names() | ({"labels": True} if "labels" in arrays else {})

    def within(group: str | None) -> Settings:
        return {name: value for name, value in settings.items() if SETTINGS[name].group == group}

    groups = {name: type(getattr(_DEFAULTS, name))(**within(name)) for name in {*GROUP_OF.values()}}
    config = TrainConfig(**within(None), **groups)
    check_schedule(config.schedule)
    return config


def recipe(model: Any, edition: int | None = None) -> Settings:
    """The defaults that a preset brings, or the `Preset` that a user's model is."""
    preset = find_preset(model).edition(edition)
    return override({"steps": DEFAULT_STEPS}, checked(preset.recipe, "the model's recipe"))


def configure(settings: Settings, inherited: ModelSpec | None = None) -> TrainConfig:
    """The config for checked `settings`. An `inherited` model, then the recipe, fill what they leave open."""
    if inherited:
        if (
            "model" not in settings and inherited.name not in presets()
        ):  # a name from a file is never imported
            raise FlowsError(
                f"the checkpoint holds the model {inherited.name!r}, which is not a preset: "
                "name its constructor with --model module:function"
            )
        settings = {"model": inherited.name, "labels": bool(inherited.classes)} | settings
    defaults = recipe(settings["model"], settings.get("edition"))
    if "minutes" in settings:
        defaults = override(defaults, {"steps": None})
    if "lr_schedule" in settings:  # the recipe's late changes of rate belong to its own schedule
        defaults.pop("lr_pieces", None)
    config = grouped(override(defaults, settings))

    limits, update, monitoring, schedule = config.limits, config.update, config.monitoring, config.schedule
    if update.weight_decay and update.optimizer in ("adam", "adamax"):
        raise FlowsError(
            f"{update.optimizer} has no weight decay: use --optimizer adamw, or --weight-decay 0"
        )
    validates = 0 not in (monitoring.steps_per_val, monitoring.valid_limit)
    if (limits.patience or limits.target_bpd is not None) and not validates:
        raise FlowsError(
            "--patience and --target-bpd need validation: set --steps-per-val and --valid-limit above 0"
        )
    budgets = {"steps": config.last_step(1), "minutes": limits.minutes, "auto": True}
    if schedule.lr_schedule in ("linear", "cosine") and budgets[schedule.decay_over] is None:
        raise FlowsError(f"--decay-over {schedule.decay_over} needs --{schedule.decay_over}")
    return config


def value_of(config: TrainConfig, name: str) -> Any:
    return getattr(getattr(config, GROUP_OF[name]) if name in GROUP_OF else config, name)


def flatten(config: TrainConfig) -> Settings:
    """Every setting by name, as JSON values."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, Path):
            return os.path.abspath(value)
        return function_name(value) if callable(value) else value

    return {name: plain(value_of(config, name)) for name in SETTINGS}


def training_facts(source: str | Settings) -> Settings:
    """What is worth showing of a preset's recipe, given its name, or of a stored config."""
    if isinstance(source, str):
        shown = {*recipe(source), "total_bs", "init_bs"}
        settings = flatten(configure({"model": source}))
        return {k: v for k, v in settings.items() if k in shown or GROUP_OF.get(k) in ("schedule", "update")}
    return {k: v for k, v in source.items() if k in SETTINGS and GROUP_OF.get(k) != "architecture"}
