"""`--ranks N`: the same command again, under mpiexec."""

from collections.abc import Sequence

from flows.distributed import ClusterOptions
from flows.distributed.launcher import find_launch
from flows.distributed.spawn import run_ranks


def relaunch(options: ClusterOptions, command: str, argv: Sequence[str]) -> int | None:
    """Run `flows COMMAND ARGV` on `options.ranks` local ranks and return its exit code.

    Returns None if this process is to do the work: it is the only rank, or is one of those started here.
    """
    if options.ranks is None or options.ranks == 1:
        return None
    launch = find_launch()
    if launch is not None and launch.size != 1:
        return None
    return run_ranks(options.ranks, ["-m", "flows", command, *argv])
