"""`flows train`."""

import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from flows.distributed import EXIT_STOPPED, ClusterOptions
from flows.training.config import TrainConfig
from flows.training.run import Plan
from flows.training.settings import SETTINGS, canonical, value_of


@dataclass(frozen=True)
class Train(TrainConfig):
    """Train a model, or continue the run in --logdir.

    A preset replaces some of the defaults shown here with its own: `flows info PRESET` lists them.
    """

    config: Path | None = None
    """A TOML file of these settings, named with underscores. Flags override it."""
    stages: tuple[str, ...] = ()
    """Overrides to run in turn, each in TOML's inline form, such as 'steps=500, lr=1e-4'."""
    hooks: tuple[str, ...] = ()
    """EVERY:module:function calls that function with the trainer every so many steps."""

    def as_typed(self, argv: Sequence[str]) -> "Typed":
        """Only the flags that were typed may override the file and the preset's recipe."""
        # If this process was started for this command, the time that it has spent on imports counts too.
        started = time.monotonic() - (time.process_time() if sys.argv[-len(argv) :] == list(argv) else 0.0)
        words = [word.partition("=")[0] for word in argv if word.startswith("--")]
        typed = {canonical(word[2:]).removeprefix("no_") for word in words} - {"config"}
        given = {name: value_of(self, name) for name in typed if name in SETTINGS or name in vars(self)}
        plan = Plan(self.config, given)
        return Typed(plan, plan.cluster, started)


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
