"""Finding out whether a launcher started this process, and loading an MPI library that matches it."""

import faulthandler
import os
import sys
import warnings
from dataclasses import dataclass
from typing import Any

from flows.errors import FlowsError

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
        raise FlowsError(
            f"several ranks need an MPI library ({str(error).splitlines()[0]}): "
            "load your cluster's MPI module, or run `pip install mpich`"
        ) from error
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
