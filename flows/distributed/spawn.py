"""Starting ranks on this host, and standing between them and the user's signals."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence

from flows.distributed.launcher import find_launch, library_name
from flows.distributed.options import ClusterOptions
from flows.distributed.signals import StopSignals
from flows.errors import FlowsError

_PR_SET_PDEATHSIG = 1
# Open MPI 4 and 5 otherwise refuse more ranks than physical cores. Other launchers ignore these.
_OVERSUBSCRIBE = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def find_mpiexec() -> str | None:
    """The first launcher, in this environment and then on PATH, of the same family as the MPI library."""
    for folder in (os.path.dirname(sys.executable), *os.get_exec_path()):
        if mpiexec := shutil.which("mpiexec", path=folder):
            version = subprocess.run([mpiexec, "--version"], capture_output=True).stdout.lower()
            if any(name in version for name in (b"open mpi", b"open-mpi")) == _is_open_mpi():
                return mpiexec
    return None


def _is_open_mpi() -> bool:
    return library_name().startswith("Open MPI")


def relaunch(options: ClusterOptions, argv: Sequence[str]) -> int | None:
    """Run `flows ARGV` on `options.ranks` local ranks and return its exit code.

    Returns None if this process is to do the work: it is the only rank, or is one of those started here.
    """
    launch = find_launch()
    if options.ranks is None or options.ranks == 1 or (launch is not None and launch.size != 1):
        return None
    return run_ranks(options.ranks, ["-m", "flows", *argv])


def run_ranks(count: int, arguments: Sequence[str]) -> int:
    """Run `python ARGUMENTS` on `count` ranks, passing stop signals on to them, and return the exit code."""
    mpiexec = find_mpiexec()
    if mpiexec is None:
        raise FlowsError(
            f"--ranks needs the mpiexec of {library_name()} on PATH: "
            "load your cluster's MPI module, or run `pip install mpich`"
        )
    open_mpi = _is_open_mpi()
    prctl = getattr(ctypes.CDLL(None), "prctl", None)  # on Linux: the ranks die if this process is killed
    launcher = subprocess.Popen(
        [mpiexec, "-n", str(count), "--bind-to", "none", sys.executable, *arguments],
        env=_OVERSUBSCRIBE | dict(os.environ),
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C reaches the launcher only through us
        preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)) if prctl else None,
    )
    # Open MPI's launcher kills its ranks a second after SIGTERM or SIGINT, but passes SIGUSR1 on.
    with StopSignals(lambda number: launcher.send_signal(signal.SIGUSR1 if open_mpi else number)):
        try:
            code = launcher.wait()
        finally:
            launcher.kill()  # after a second Ctrl-C; the ranks do not outlive their launcher
    return code if code >= 0 else 128 - code
