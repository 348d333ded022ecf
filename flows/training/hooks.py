"""Functions that the loop calls every so many steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

from flows.errors import FlowsError
from flows.training.settings import find_function


class Hook(NamedTuple):
    """Every rank calls `function(trainer)` after each step whose number divides by `every`."""

    every: int
    function: Callable[[Any], object]


def as_hooks(given: object) -> list[Hook]:
    """From one hook or a list: each a function, (every, function), or "[EVERY:]module:function"."""
    is_pair = isinstance(given, tuple) and len(given) == 2 and isinstance(given[0], int)
    return [
        _as_hook(hook) for hook in (given if isinstance(given, list | tuple) and not is_pair else [given])
    ]


def _as_hook(given: object) -> Hook:
    hook = given
    if isinstance(given, str):
        every, _, name = given.partition(":")
        hook = (
            (int(every), find_function(name, "hooks")) if every.isdecimal() else find_function(given, "hooks")
        )
    match hook:
        case (int(steps), function) if steps >= 1 and callable(function):
            return Hook(steps, function)
        case function if callable(function):
            return Hook(1, function)
    raise FlowsError(f"hooks: {given!r} must be a function, (every, function) or 'EVERY:module:function'")
