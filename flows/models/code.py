"""The code that a user names for a model, and the settings that it declares.

A spec holds only names, and a name found in a file is never imported. So whoever loads a model with parts of
their own names those parts again, in a `Code`.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any

from flows.density.spec import ModelSettings, ModelSpec
from flows.errors import FlowsError, unknown
from flows.families.registry import Preset, find_preset, presets, resolve_spec
from flows.settings import convert, find_function, flag, function_name

Named = str | Callable[..., Any] | None

# What can be swapped in a built-in model, and how many arguments the model itself gives it.
_SWAPS = {"coupling": 0, "conditioner": 3}


@dataclasses.dataclass(frozen=True)
class Code:
    model: Named = None
    coupling: Named = None
    conditioner: Named = None
    check: bool = True
    """Whether this code is checked before it is trained or evaluated."""
    edited: bool = False
    """Whether to go on although it no longer computes what a checkpoint remembers."""

    @staticmethod
    def of(given: "Code | Named") -> "Code":
        return given if isinstance(given, Code) else Code(given)

    def names(self) -> dict[str, str]:
        """What was named, as text."""
        given = {role: getattr(self, role) for role in ("model", *_SWAPS)}
        given = {
            role: value.construct if isinstance(value, Preset) else value for role, value in given.items()
        }
        return {role: v if isinstance(v, str) else function_name(v) for role, v in given.items() if v}

    def describe(
        self,
        name: str,
        shape: tuple[int, ...],
        settings: ModelSettings | None = None,
        model_args: Mapping[str, Any] | None = None,
        classes: int | None = None,
    ) -> ModelSpec:
        """The spec of a new model. Values of `model_args` may be text; those left out get their defaults."""
        swaps: dict[str, Any] = {role: text for role, text in self.names().items() if role in _SWAPS}
        settings = dataclasses.replace(settings or ModelSettings(), **swaps)
        spec = resolve_spec(name, shape, settings, self._preset(name))
        declared = {
            key: parameter
            for role, function in self._functions(spec).items()
            for key, parameter in _own_settings(function, role, spec).items()
        }
        args = {key: _plain(p.default) for key, p in declared.items() if p.default is not p.empty}
        for key, value in (model_args or {}).items():
            if not declared:
                raise FlowsError(f"--model-arg {key}: {name} has no keyword arguments to set")
            if key not in declared:
                raise unknown("--model-arg", key, declared)
            args[key] = _plain(_typed(declared[key], value))
        for key in declared.keys() - args.keys():
            raise FlowsError(f"{key} has no default: give --model-arg {key}=VALUE")
        return dataclasses.replace(spec, model_args=args, classes=classes)

    def construct(self, spec: ModelSpec) -> tuple[Any, set[str]]:
        """What the constructor returns for `spec`, and a set of the swapped parts that are not yet in use."""
        ready, taken = {}, set[str]()
        for role, function in self._functions(spec).items():
            own = _own_settings(function, role, spec)
            taken |= own.keys()
            args = {
                key: _typed(own[key], value)
                for key, value in spec.model_args.items()
                if key in own and (own[key].default is own[key].empty or value != _plain(own[key].default))
            }
            ready[role] = functools.partial(function, **_flags_for(function, role, spec), **args)
        for key in spec.model_args.keys() - taken:
            raise FlowsError(f"{spec.name} was made with --model-arg {key}, which its code no longer takes")
        unused = ready.keys() - {"model"}

        def use(role: str, *arguments: Any) -> Any:
            unused.discard(role)
            return ready[role](*arguments)

        swapped = {role: functools.partial(use, role) for role in unused}
        return ready["model"](dataclasses.replace(spec, swapped=swapped)), unused

    def is_own(self, spec: ModelSpec) -> bool:
        """Whether the model of `spec` runs any code of the user's."""
        return callable(self.model) or ":" in (self.model or "") or not is_builtin(spec)

    def _preset(self, name: str) -> Preset:
        if self.model is None and name not in presets():
            raise FlowsError(
                f"the model {name!r} is not a preset, and a checkpoint never imports code: "
                "name its constructor with --model module:function (flow_constructor= in Python)"
            )
        if isinstance(self.model, str) and self.model in presets() and self.model != name:
            raise FlowsError(f"the model is {name!r}, not {self.model!r}: drop --model")
        return find_preset(self.model or name)

    def _functions(self, spec: ModelSpec) -> dict[str, Callable[..., Any]]:
        functions = {"model": self._preset(spec.name).construct}
        for role in _SWAPS:
            stored, given = getattr(spec, role) or "", getattr(self, role)
            if ":" in stored and not given:
                raise FlowsError(
                    f"the model has the {role} {stored!r}, and a checkpoint never imports code: "
                    f"name it again with {flag(role)} ({role}= in Python)"
                )
            if ":" in stored:
                functions[role] = find_function(given, role) if isinstance(given, str) else given
            elif given and given != stored:
                raise FlowsError(f"the model has no {role} of your own: drop {flag(role)}")
        return functions


def is_builtin(spec: ModelSpec) -> bool:
    """Whether the model can be made without naming any code."""
    return spec.name in presets() and not any(":" in (getattr(spec, role) or "") for role in _SWAPS)


def _keywords(function: Callable[..., Any], role: str) -> dict[str, inspect.Parameter]:
    """The parameters that are left once the model has given its own arguments."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # in an annotation
        signature = inspect.signature(function)
    rest = list(signature.parameters.values())[_SWAPS.get(role, 1) :]
    return {p.name: p for p in rest if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _flags_for(function: Callable[..., Any], role: str, spec: ModelSpec) -> dict[str, Any]:
    """A swapped part sees no spec, so it asks for a model flag, such as `components`, by its name."""
    wanted = _keywords(function, role) if role in _SWAPS else {}
    return {key: value for key, value in spec.given().items() if key in wanted}


def _own_settings(function: Callable[..., Any], role: str, spec: ModelSpec) -> dict[str, inspect.Parameter]:
    """The keyword arguments that --model-arg sets: all whose defaults can be stored."""
    own, flags = {}, _flags_for(function, role, spec)
    for key, parameter in _keywords(function, role).items():
        with contextlib.suppress(FlowsError):
            _plain(None if parameter.default is parameter.empty else parameter.default)
            if key not in flags:
                own[key] = parameter
    return own


def _typed(parameter: inspect.Parameter, value: Any) -> Any:
    """`value` as the type of the parameter's annotation, or else of its default."""
    kind, what = parameter.annotation, f"--model-arg {parameter.name}"
    if kind is parameter.empty or isinstance(kind, str):
        kind = Any if parameter.default in (None, parameter.empty) else type(parameter.default)
    if isinstance(value, str) and kind is not str:
        with contextlib.suppress(ValueError, SyntaxError, FlowsError):
            return convert(what, ast.literal_eval(value), kind)
    return convert(what, value, kind, parse=isinstance(value, str))


def _plain(value: Any) -> Any:
    """`value` as a checkpoint gives it back."""
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise FlowsError(f"--model-arg takes numbers, text and lists of them, not {value!r:.60}") from error
