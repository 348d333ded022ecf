"""`flows evaluate`."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from flows.cli.model_flags import DataFlags, ModelFlags
from flows.cli.parse import parse
from flows.cli.ranks import relaunch
from flows.distributed import EXIT_STOPPED, ClusterOptions, StopSignals, job
from flows.evaluation.options import EvaluationOptions


@dataclass(frozen=True, kw_only=True)
class Flags(DataFlags, ModelFlags):
    """Importance-weighted bits/dim of a checkpoint. After a stop or a kill, the same command continues."""

    watch: bool = False
    """Score each checkpoint of a run folder as it appears, until the run ends."""
    watch_timeout: float = 3600.0
    """With --watch, end after this many seconds without a new checkpoint."""
    watch_dir: Path | None = None
    """With --watch, write evaluations/ and tensorboard/ here instead of in the run folder."""
    evaluation: EvaluationOptions = field(default_factory=EvaluationOptions)
    cluster: ClusterOptions = field(default_factory=ClusterOptions)


def main(argv: Sequence[str]) -> int:
    flags = parse(Flags, "evaluate", argv)
    options = flags.evaluation.checked()
    if (code := relaunch(flags.cluster, "evaluate", argv)) is not None:
        return code
    with StopSignals() as early, job(flags.cluster) as group:
        from flows.evaluation.run import Stopped, evaluate
        from flows.evaluation.watch import watch

        if any(group.allgather(early.received)):
            return EXIT_STOPPED
        source: dict = {"weights": flags.weights, "flow_constructor": flags.model}
        source |= {"split": flags.split, "arrays": flags.arrays}
        try:
            if flags.watch:
                watch(
                    flags.checkpoint,
                    flags.data,
                    options,
                    timeout=flags.watch_timeout,
                    folder=flags.watch_dir,
                    on_result=lambda result: print(result.summary(), flush=True),
                    **source,
                )
                return 0
            result = evaluate(flags.checkpoint, flags.data, **dataclasses.asdict(options), **source)
        except Stopped:
            return EXIT_STOPPED
        if group.is_chief:
            print(result.summary(), flush=True)
        return 0 if math.isfinite(result.bpd) else 1
