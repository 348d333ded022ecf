"""From flat, named settings (keywords, flags, a TOML file) to a checked `TrainConfig`, and back."""

import dataclasses
import numbers
import os
import pkgutil
import sys
import tomllib
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from flows.errors import FlowsError, unknown
from flows.evaluation.options import MAX_IW_SAMPLES
from flows.files import PathLike
from flows.models.registry import presets
from flows.settings import flag, function_name
from flows.training.config import TrainConfig
from flows.training.schedules import check_schedule

Settings = dict[str, Any]

MAX_CONFIG_BYTES = 1 << 20
DEFAULT_STEPS = 10_000
MAX_BATCH = 1 << 20

_TOP = typing.get_type_hints(TrainConfig)
_GROUPS: dict[str, Any] = {name: kind for name, kind in _TOP.items() if dataclasses.is_dataclass(kind)}
GROUP_OF = {field.name: name for name, kind in _GROUPS.items() for field in dataclasses.fields(kind)}
_TYPES = {name: kind for name, kind in _TOP.items() if name not in _GROUPS} | {
    name: kind for group in _GROUPS.values() for name, kind in typing.get_type_hints(group).items()
}
_ALIASES = {"batch_size": "total_bs"}
_LENGTHS = ("steps", "n_epochs", "minutes")

# Numbers are never negative; these have narrower ranges.
_RANGES: list[tuple[str, Callable[[float], bool], str]] = [
    ("total_bs init_bs micro_batch", lambda v: 1 <= v <= MAX_BATCH, f"from 1 to {MAX_BATCH}"),
    ("n_epochs minutes patience max_skipped eval_limit epsilon", lambda v: v > 0, "above 0"),
    ("beta1 beta2 ema_decay", lambda v: v < 1, "below 1"),
    ("decay_rate decay_fraction", lambda v: 0 < v <= 1, "above 0 and at most 1"),
    ("iw_samples", lambda v: v <= MAX_IW_SAMPLES, f"at most {MAX_IW_SAMPLES}"),
    ("sample_count", lambda v: v <= 4096, "at most 4096"),
    ("seed", lambda v: v < 2**63, "below 2**63"),
]


def canonical(name: str) -> str:
    """The field that a flag, key or keyword means."""
    name = name.replace("-", "_")
    return _ALIASES.get(name, name)


def checked(settings: Mapping[str, Any], source: str = "", extra: tuple[str, ...] = ()) -> Settings:
    """`settings` under their own names and types. None means not given; keys in `extra` pass as they are."""
    result: Settings = {}
    try:
        for key, value in settings.items():
            name = canonical(key)
            if isinstance(value, Mapping) and name not in extra:
                raise FlowsError(f"settings are not grouped: remove the heading [{key}]")
            if name not in _TYPES and name not in extra:
                raise unknown("setting", key, [*_TYPES, *_ALIASES, *extra])
            if name in result:
                raise FlowsError(f"{name} is given twice, once as {key}: drop one")
            if value is not None:
                result[name] = (
                    value if name in extra else _in_range(name, _convert(name, value, _TYPES[name]))
                )
        if "steps" in result and "n_epochs" in result:
            raise FlowsError("--steps and --n-epochs both set the run's length: drop one")
    except FlowsError as error:
        raise FlowsError(f"{source}: {error}" if source else str(error)) from None
    return result


def read_toml(path: PathLike) -> Settings:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
        if len(content) > MAX_CONFIG_BYTES:
            raise FlowsError(f"{path} is over 1 MB, too large for --config: give a TOML file of settings")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise FlowsError(f"cannot read --config {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FlowsError(f"{path} is not UTF-8 text, which TOML requires: save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FlowsError(f"{path} is not valid TOML: {error}") from error


def override(base: Settings, changes: Settings) -> Settings:
    """`base` with `changes` on top. Steps and epochs are one setting in two units, so each replaces both."""
    replaced = ("steps", "n_epochs") if "steps" in changes or "n_epochs" in changes else ()
    return {name: value for name, value in base.items() if name not in replaced} | changes


def recipe(model: str) -> Settings:
    return {"steps": DEFAULT_STEPS} | dict(presets()[model].recipe if model in presets() else {})


def configure(settings: Settings) -> TrainConfig:
    """The config for checked `settings`, with the model's recipe for what they leave open."""
    model = settings["model"]
    defaults = recipe(model)
    if any(name in settings for name in _LENGTHS):
        del defaults["steps"]
    if "lr_schedule" in settings:  # the recipe's late changes of rate belong to its own schedule
        defaults.pop("lr_pieces", None)
    values = defaults | settings | {"model": model}
    groups = {
        group: kind(**{name: value for name, value in values.items() if GROUP_OF.get(name) == group})
        for group, kind in _GROUPS.items()
    }
    config = TrainConfig(**{name: value for name, value in values.items() if name not in GROUP_OF}, **groups)
    _check_combination(config)
    return config


def flatten(config: TrainConfig) -> Settings:
    """Every setting by name, as JSON values."""

    def plain(value: Any) -> Any:
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, Path):
            return os.path.abspath(value)
        return function_name(value) if callable(value) else value

    return {name: plain(value_of(config, name)) for name in _TYPES}


def value_of(config: TrainConfig, name: str) -> Any:
    return getattr(getattr(config, GROUP_OF[name]) if name in GROUP_OF else config, name)


def find_function(name: str, setting: str) -> Callable:
    """Import the "module:function" that the user gave for `setting`, also from the current folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise FlowsError(f"{flag(setting)} {name}: {error}; give module:function") from error
    if not callable(function):
        raise FlowsError(f"{flag(setting)} {name} is not a function: give module:function")
    return function


def check_early(settings: Settings) -> None:
    """Find the mistakes that show without reading data or a checkpoint."""
    if "data" not in settings:
        raise FlowsError("give --data: a folder with train_HxW.npy and valid_HxW.npy")
    if "logdir" not in settings:
        raise FlowsError("give --logdir: the folder for this run's checkpoints and logs")
    if "model" in settings:  # otherwise a checkpoint names it, and with it the defaults
        if ":" not in settings["model"] and settings["model"] not in presets():
            raise unknown("--model", settings["model"], presets())
        configure({name: value for name, value in settings.items() if name in _TYPES})


def _check_combination(config: TrainConfig) -> None:
    inputs, limits, origin = config.inputs, config.limits, config.origin
    mistakes = {
        "--holdout and --valid-data both name the validation images: drop one (see also --test-data)": (
            inputs.holdout and inputs.valid_data
        ),
        "--restore-checkpoint and --init-from both name the starting weights: drop one": (
            origin.restore_checkpoint and origin.init_from
        ),
        "--init-only picks parts of a checkpoint: give --init-from too": origin.init_only
        and not origin.init_from,
        f"{config.update.optimizer} has no weight decay: use --optimizer adamw, or --weight-decay 0": (
            config.update.weight_decay and config.update.optimizer in ("adam", "adamax")
        ),
        "--patience and --target-bpd need validation: set --steps-per-val and --valid-limit above 0": (
            (limits.patience or limits.target_bpd is not None)
            and 0 in (config.monitoring.steps_per_val, config.monitoring.valid_limit)
        ),
    }
    for message, made in mistakes.items():
        if made:
            raise FlowsError(message)
    check_schedule(config.schedule, limits)


def _convert(name: str, value: Any, kind: Any) -> Any:
    """`value` as the type `kind`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        if callable(value) and any(typing.get_origin(option) is Callable for option in arguments):
            return value
        return _convert(name, value, arguments[0])
    if origin is Literal:
        if value not in arguments:
            raise unknown(flag(name), str(value), map(str, arguments))
        return value
    if origin is tuple:
        return tuple(
            _convert(name, v, arguments[0]) for v in (value if isinstance(value, list | tuple) else [value])
        )
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if kind in (int, float) and is_number and abs(value) < 1e300 and (kind is float or value % 1 == 0):
        return kind(value)
    if kind in (Path, str) and isinstance(value, str | os.PathLike) and os.fspath(value):
        return Path(os.path.expanduser(value)) if kind is Path else os.fspath(value)
    if kind is str and name == "size" and is_number:
        return str(value)
    if kind is bool and isinstance(value, bool):
        return value
    wanted = {int: "a whole number", float: "a finite number", bool: "true or false", Path: "a path"}
    raise FlowsError(f"{flag(name)} must be {wanted.get(kind, 'text')}, not {value!r:.60}")


def _in_range(name: str, value: Any) -> Any:
    if isinstance(value, int | float):
        if value < 0:
            raise FlowsError(f"{flag(name)} must not be negative, and is {value}")
        for names, holds, wanted in _RANGES:
            if name in names.split() and not holds(value):
                raise FlowsError(f"{flag(name)} must be {wanted}, not {value}")
    return value
