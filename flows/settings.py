"""Settings are declared once, as the fields of a frozen dataclass.

    @dataclass(frozen=True)
    class Grid(Checked):
        columns: Annotated[int, Interval(ge=1, le=64)] = 8
        '''Images per row.'''

The name is the flag, the TOML key and the keyword; the type holds the range; the docstring is the help.
"""

import dataclasses
import functools
import os
import pkgutil
import sys
import types
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from annotated_types import Interval

from flows.errors import FlowsError, unknown

Count = Annotated[int, Interval(ge=0)]
Positive = Annotated[int, Interval(ge=1)]
Amount = Annotated[float, Interval(ge=0)]
Seed = Annotated[int, Interval(ge=0, lt=2**63)]

_RULES = pydantic.ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, arbitrary_types_allowed=True)
_NOUNS = {int: "a whole number", float: "a finite number", bool: "true or false", Path: "a path", str: "text"}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


class Checked:
    """The base of a dataclass of settings: each field is converted to its type, or refused by its flag."""

    def __post_init__(self) -> None:
        for name, kind in declared(typing.cast(Any, type(self))).items():
            object.__setattr__(self, name, convert(flag(name), getattr(self, name), kind))


@functools.cache
def declared(settings: Any) -> dict[str, Any]:
    """The type of each field of a dataclass, with its annotations."""
    hints = typing.get_type_hints(settings, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(settings)}


def convert(what: str, value: Any, kind: Any, parse: bool = False) -> Any:
    """`value` as the type `kind`, or an error that names `what`. Text is a number only with `parse`."""
    if dataclasses.is_dataclass(value) and type(value) is kind:
        return value
    if typing.get_origin(kind) is tuple and not isinstance(value, list | tuple):
        value = (value,)
    try:
        result = _adapter(kind).validate_python(os.fspath(value) if isinstance(value, os.PathLike) else value)
        if parse or not _is_stretch(value, result):
            return result.expanduser() if isinstance(result, Path) else result
    except (pydantic.ValidationError, OverflowError, RuntimeError):
        pass
    parts = list(_parts(kind))
    if choices := [str(c) for p in parts if typing.get_origin(p) is Literal for c in typing.get_args(p)]:
        raise unknown(what, str(value), choices)
    noun = next((noun for part in parts for known, noun in _NOUNS.items() if part is known), str(kind))
    ranges = [bound for part in parts if isinstance(part, Interval) for bound in _bounds(part)]
    listed = "a list, each " if any(typing.get_origin(part) in (tuple, list) for part in parts) else ""
    raise FlowsError(f"{what} must be {listed}{', '.join([noun, *ranges])}, not {value!r:.60}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def find_function(name: str, setting: str) -> Callable:
    """Import the "module:function" that the user gave for `setting`, also from the current folder.

    This runs code, so `name` must never come from a file of data or a checkpoint.
    """
    if os.getcwd() not in sys.path:  # as `python -m flows` would have it
        sys.path.append(os.getcwd())
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise FlowsError(
            f"{flag(setting)} {name}: {error}; give module:function, in this folder or on PYTHONPATH"
        ) from error
    if not callable(function):
        raise FlowsError(f"{flag(setting)} {name} is not a function: give module:function")
    return function


def function_name(function: Callable) -> str:
    """The opposite of `find_function`."""
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{named.__qualname__}"


def _is_stretch(value: Any, result: Any) -> bool:
    """Whether pydantic went too far: it reads True and "1" as numbers, and "" as the current folder."""
    if isinstance(value, str):
        return not value or isinstance(result, int | float)
    return isinstance(value, bool) != isinstance(result, bool)


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(kind, config=_RULES)


def _parts(kind: Any) -> typing.Iterator[Any]:
    """A type, and all the types and annotations inside it."""
    yield kind
    if typing.get_origin(kind) in (Annotated, typing.Union, types.UnionType, tuple, list):
        for inner in typing.get_args(kind):
            yield from _parts(inner)


def _bounds(interval: Interval) -> list[str]:
    values = {words: getattr(interval, name) for name, words in _BOUNDS.items()}
    return [f"{words} {value:,}" for words, value in values.items() if value is not None]
