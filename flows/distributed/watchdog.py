"""Ending the job when a rank falls silent.

A thread on each rank sends a heartbeat to the next rank in a ring. It beats whatever the main thread is
doing, so slow work is never taken for a stall, and a silent rank is reported by one neighbour only.
"""

import contextlib
import faulthandler
import logging
import os
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from mpi4py import MPI

log = logging.getLogger("flows")

_LONG_TIMEOUT = 120.0  # the least timeout, in seconds, for starting up and for one transfer
_TICK = 0.2  # seconds between heartbeats


def abort(message: str) -> NoReturn:
    """Show `message` and have the launcher kill every rank."""
    log.error("%s", message)
    time.sleep(0.3)  # the launcher drops output that it has not yet forwarded
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MPI's own notice would add nothing
    faulthandler.dump_traceback_later(5, exit=True, file=2)  # in case MPI_Abort itself hangs
    MPI.COMM_WORLD.Abort(1)  # on any other communicator, MPICH would first wait for its ranks
    os._exit(1)


class Watchdog(threading.Thread):
    """Watches the previous rank of `comm`, which nothing else may use. `names` describes each rank."""

    def __init__(self, comm: Any, names: list[str], timeout: float) -> None:
        super().__init__(name="flows-watchdog", daemon=True)
        self._timeout = timeout
        self._comm, self._names = comm, names
        self._finished = threading.Event()
        self._transfer: object = None  # a token for the transfer under way

    def finish(self) -> None:
        self._finished.set()
        self.join()

    @contextlib.contextmanager
    def longer_timeout(self) -> Iterator[None]:
        """Allow a longer silence within the block."""
        usual, self._timeout = self._timeout, max(self._timeout, _LONG_TIMEOUT)
        try:
            yield
        finally:
            self._timeout = usual

    @contextlib.contextmanager
    def transfer(self) -> Iterator[None]:
        """Mark a transfer that every rank has reached, and which therefore has no reason to take long."""
        self._transfer = object()
        try:
            yield
        finally:
            self._transfer = None

    def run(self) -> None:
        comm = self._comm
        watched, watcher = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
        sending = comm.isend(True, watcher)
        said_goodbye = heard_goodbye = False
        # Time is counted in ticks, not read from a clock: a job suspended as a whole has not stalled.
        silence, transferring, transfer = 0.0, 0.0, None
        while not (said_goodbye and heard_goodbye):
            if self._finished.is_set():
                tick = 0.002
                time.sleep(tick)
            else:
                tick = _TICK
                self._finished.wait(tick)
            if not said_goodbye and sending.Test():
                said_goodbye = self._finished.is_set()
                sending = comm.isend(not said_goodbye, watcher)
            silence += tick
            while not heard_goodbye and comm.iprobe(watched):
                silence, heard_goodbye = 0.0, not comm.recv(source=watched)
            if silence > self._timeout and not heard_goodbye:
                abort(
                    f"{self._names[watched]} has been silent for {self._timeout:g} s (--stall-timeout): "
                    "it is stopped, or its host or network is down. Ending the job",
                )
            transferring = transferring + tick if transfer and transfer is self._transfer else 0.0
            transfer = self._transfer
            # Later than a silent rank, which is the better explanation, and on one rank before the next.
            if transferring > max(self._timeout, _LONG_TIMEOUT) + 5 + comm.rank:
                abort(
                    f"every rank is alive, but a transfer between them has hung for {transferring:.0f} s "
                    "(--stall-timeout): test the network with `flows doctor`, or try another --engine",
                )
        sending.Wait()
