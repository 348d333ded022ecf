"""Starting ranks: the launcher that did so, or one of our own, and an MPI library that matches it."""

import ctypes
import faulthandler
import os
import shutil
import signal
import subprocess
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flows.distributed.group import ClusterOptions
from flows.distributed.signals import StopSignals
from flows.errors import FlowsError

_GET_MPI = "load your cluster's MPI module, or run `pip install mpich`"
_OPEN_MPI = "Open MPI's mpirun"
# The variable in which each launcher states the number of ranks. Slurm is last: mpiexec may run inside it.
_SIZE_VARIABLES = {
    "OMPI_COMM_WORLD_SIZE": _OPEN_MPI,
    "MV2_COMM_WORLD_SIZE": "MVAPICH's mpirun",
    "PMI_SIZE": "a PMI launcher (MPICH's or Intel's mpiexec, or srun)",
    "SLURM_STEP_NUM_TASKS": "srun",
}
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PMI_ID")  # launchers that do not state it
_SHORTEST_WAIT, _LONGEST_WAIT = 25.0, 1e6  # seconds to wait for the other ranks to start
_PR_SET_PDEATHSIG = 1
# Open MPI 4 and 5 otherwise refuse more ranks than physical cores. Other launchers ignore these.
_OVERSUBSCRIBE = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


@dataclass(frozen=True)
class Launch:
    launcher: str
    size: int | None


def find_launch() -> Launch | None:
    """What started this process, or None if it was started by hand."""
    for variable, launcher in _SIZE_VARIABLES.items():
        if os.environ.get(variable, "").isdecimal():
            return Launch(launcher, int(os.environ[variable]))
    if any(variable in os.environ for variable in _RANK_VARIABLES):
        return Launch("an MPI launcher", None)
    return None


def load_mpi() -> Any:
    """The module `mpi4py.MPI`. Loading it does not start MPI."""
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc(initialize=False, finalize=True)
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        raise FlowsError(f"several ranks need an MPI library ({cause}): {_GET_MPI}") from error
    return MPI


def library_name() -> str:
    name, version = load_mpi().get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def wait_for_all_ranks_to_start(launch: Launch, timeout: float) -> Any:
    """Start MPI unless the caller has, and return its world communicator."""
    mpi = load_mpi()
    if not mpi.Is_initialized():
        foreign = launch.launcher == _OPEN_MPI and mpi.get_vendor()[0] != "Open MPI"
        if foreign and "pmix" not in mpi.Get_library_version().lower():
            raise _mismatch(launch)  # recent MPICH would abort in MPI_Init
        if "SLURM_STEP_ID" in os.environ and "ch4:ucx ofi" in mpi.Get_library_version():
            # As in the `mpich` wheel. On UCX, it now and then announces itself in a line too long for srun.
            os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")
        # MPI_Init holds the interpreter lock; only faulthandler's timer can end a wait for a missing rank.
        faulthandler.dump_traceback_later(min(max(timeout, _SHORTEST_WAIT), _LONGEST_WAIT), exit=True, file=2)
        try:
            with warnings.catch_warnings(action="ignore"):  # mpi4py's own note of a mismatch
                mpi.Init_thread(mpi.THREAD_MULTIPLE)
        finally:
            faulthandler.cancel_dump_traceback_later()
    if launch.size not in (None, mpi.COMM_WORLD.size):
        raise _mismatch(launch)
    return mpi.COMM_WORLD


def _mismatch(launch: Launch) -> FlowsError:
    return FlowsError(
        f"the launcher does not match the MPI library: {launch.launcher} started {launch.size} ranks, but "
        f"with {library_name()} loaded each would be rank 0 of 1. Use that library's own mpiexec (with srun, "
        "the right --mpi=), or load the launcher's library: `pip uninstall mpich`, or set MPI4PY_LIBMPI to "
        "its libmpi.so"
    )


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
        raise FlowsError(f"--ranks needs the mpiexec of {library_name()} on PATH: {_GET_MPI}")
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
