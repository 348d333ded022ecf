"""Starting ranks on this host, and standing between them and the user's signals."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from flows.distributed.signals import STOP_SIGNALS
from flows.errors import FlowsError

_PR_SET_PDEATHSIG = 1
# Open MPI 4 and 5 otherwise refuse more ranks than physical cores. Other launchers ignore these.
_OVERSUBSCRIBE = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def find_mpiexec() -> str | None:
    """The environment's own launcher comes first, as mpi4py prefers the environment's own library."""
    return shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")


def run_ranks(count: int, arguments: Sequence[str]) -> int:
    """Run `python ARGUMENTS` on `count` ranks, passing stop signals on to them, and return the exit code."""
    mpiexec = find_mpiexec()
    if mpiexec is None:
        raise FlowsError("--ranks needs mpiexec: load your cluster's MPI module, or run `pip install mpich`")
    prctl = getattr(ctypes.CDLL(None), "prctl", None)  # on Linux: the ranks die if this process is killed
    launcher = subprocess.Popen(
        [mpiexec, "-n", str(count), "--bind-to", "none", sys.executable, *arguments],
        env=_OVERSUBSCRIBE | dict(os.environ),
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C reaches the launcher only through us
        preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)) if prctl else None,
    )

    def forward(number: int, frame: object) -> None:
        launcher.send_signal(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, forward) for number in STOP_SIGNALS if in_main_thread}
    try:
        code = launcher.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return code if code >= 0 else 128 - code
