"""`flows train`. Its flags are made from the settings, whose types, defaults and docstrings they show."""

import ast
import dataclasses
import functools
import inspect
import itertools
import sys
import time
import typing
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from flows.distributed import EXIT_STOPPED, ClusterOptions
from flows.errors import FlowsError
from flows.settings import declared, flag
from flows.training.config import BY_PRESET, TrainConfig
from flows.training.run import Plan
from flows.training.settings import ALIASES, GROUP_OF, SETTINGS, canonical, value_of

_DEFAULTS = TrainConfig()
_MOST_NEEDED = ["data", "logdir", "model", "steps", "minutes", "total_bs", "lr", "ranks", "config", "dry_run"]
_ABOUT = """Train a model, or continue the run in --logdir.

`flows info` lists the presets, and `flows info PRESET` the defaults that one of them brings.
"""


@dataclass(frozen=True)
class _Extra:
    """The flags that are no setting of a run."""

    config: Path | None = None
    """A TOML file of these settings, named with underscores. Flags override it."""
    dry_run: bool = False
    """Write nothing: time a few steps, and print what the run would take."""
    model_arg: Annotated[list[list[str]], tyro.conf.UseAppendAction] = dataclasses.field(default_factory=list)
    """Set a keyword argument of your constructor, coupling or conditioner."""
    stages: tuple[str, ...] = ()
    """Overrides to run in turn, each in TOML's inline form, such as 'steps=500, lr=1e-4'."""
    hooks: tuple[str, ...] = ()
    """EVERY:module:function calls that function with the trainer every so many steps."""


@dataclass(frozen=True)
class Typed:
    plan: Plan
    cluster: ClusterOptions
    started: float

    def execute(self) -> int:
        result = self.plan.run(self.started)
        if result.summary:
            print(result.summary, flush=True)
        return EXIT_STOPPED if result.state == "stopped" else 0


def _as_typed(parsed: Any, argv: Sequence[str]) -> Typed:
    """Only the flags that were typed may override the file and the preset's recipe."""
    # If this process was started for this command, the time that it has spent on imports counts too.
    started = time.monotonic() - (time.process_time() if sys.argv[-len(argv) :] == list(argv) else 0.0)
    typed = {canonical(w[2:].partition("=")[0]).removeprefix("no_") for w in argv if w.startswith("--")}
    values = [vars(v) if dataclasses.is_dataclass(v) else {k: v} for k, v in vars(parsed).items()]
    given = {name: value for group in values for name, value in group.items() if name in typed}
    for pair in itertools.chain(*given.pop("model_arg", [])):
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise FlowsError(f"--model-arg {pair}: give NAME=VALUE")
        given.setdefault("model_args", {})[name.replace("-", "_")] = value
    plan = Plan(given.pop("config", None), given)
    return Typed(plan, plan.cluster, started)


def _field(name: str) -> tuple[str, Any, Any]:
    defaults: Any = _DEFAULTS if name in SETTINGS else _Extra()
    owner: Any = type(getattr(defaults, GROUP_OF[name]) if name in GROUP_OF else defaults)
    kind, default = str if name == "lr_schedule" else declared(owner)[name], value_of(defaults, name)
    hint = "" if default is None or default in ((), []) else f"(default: {default})"
    shown = tyro.conf.arg(
        help=_docstrings(owner)[name],
        help_behavior_hint="(default: the preset's)"
        if BY_PRESET in typing.get_args(declared(owner)[name])
        else hint,
        metavar="NAME=VALUE" if name == "model_arg" else _metavar(kind),
        aliases=[flag(alias) for alias, meant in ALIASES.items() if meant == name] or None,
    )
    return name, Annotated[kind, shown], dataclasses.field(default_factory=lambda: default)


def _metavar(kind: Any) -> str | None:
    """What a flag takes, without the None that only stands for leaving it out."""
    if typing.get_origin(kind) is Annotated:
        return _metavar(typing.get_args(kind)[0])
    if type(None) not in typing.get_args(kind):
        return None
    inner = typing.get_args(kind)[0]
    inner = typing.get_args(inner)[0] if typing.get_origin(inner) is Annotated else inner
    choices = (True, False) if inner is bool else typing.get_args(inner)
    return "{" + ",".join(map(str, choices)) + "}" if choices else inner.__name__.upper()


@functools.cache
def _docstrings(owner: type) -> dict[str, str]:
    """The text under each field of a dataclass."""
    bases = [base for base in reversed(owner.__mro__) if dataclasses.is_dataclass(base)]
    trees: list[Any] = [ast.parse(inspect.getsource(base)).body[0] for base in bases]
    pairs: list[Any] = [pair for tree in trees for pair in itertools.pairwise(tree.body)]
    return {
        pair[0].target.id: " ".join(pair[1].value.value.split())
        for pair in pairs
        if tuple(map(type, pair)) == (ast.AnnAssign, ast.Expr)
    }


def _group(title: str, about: str | None, names: Iterable[str]) -> tuple[str, Any, Any]:
    kind = dataclasses.make_dataclass(title, [_field(name) for name in names if name not in _MOST_NEEDED])
    return title, Annotated[kind, tyro.conf.arg(help=about)], dataclasses.field(default_factory=kind)


def _command() -> type:
    general = [name for name in [*SETTINGS, *declared(_Extra)] if name not in (*GROUP_OF, "model_args")]
    groups = [_group("general", "The run as a whole.", general)]
    for title in dict.fromkeys(GROUP_OF.values()):
        group = getattr(_DEFAULTS, title)
        groups.append(_group(title, inspect.getdoc(group), vars(group)))
    namespace = {"__doc__": _ABOUT, "as_typed": _as_typed}
    return dataclasses.make_dataclass("Train", [*map(_field, _MOST_NEEDED), *groups], namespace=namespace)


Train = _command()
