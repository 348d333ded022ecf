"""A short test of a cluster: what each rank has, and whether the engine's results are right."""

import socket
import statistics
import time
from collections.abc import Iterator

import numpy as np

from flows.backend import tf
from flows.distributed import launcher
from flows.distributed.group import Group
from flows.errors import FlowsError
from flows.version import __version__

_REPEATS = 5


def self_test(group: Group, megabytes: float) -> Iterator[tuple[str, str]]:
    """Yield (topic, finding) on every rank, as each is known. A wrong result is a FlowsError."""
    yield "software", f"flowbits {__version__}, TensorFlow {tf.__version__}, numpy {np.__version__}"
    try:
        yield "MPI library", launcher.library_name()
        launch = launcher.find_launch()
        mpiexec = None if launch else launcher.find_mpiexec()
        yield "launcher", launch.launcher if launch else f"none; for --ranks: {mpiexec or 'not found'}"
    except FlowsError as error:
        yield "MPI library", f"none; one process works without, but {error}"

    ones = tf.ones((64, 64))
    _check(f"a matrix product on {group.device}", tf.matmul(ones, ones), np.full((64, 64), 64))
    for rank, place in enumerate(group.allgather(f"{socket.gethostname()}: {group.device}")):
        yield f"rank {rank}", place
    if group.size == 1:
        yield "engine", "none, as there is one rank; add --ranks 2 to test one"
        return
    yield "engine", group.engine

    # Small whole numbers, so that the float32 sum is exact in any order.
    pattern = np.resize(np.arange(251, dtype=np.float32), max(1, round(megabytes * 1e6 / 4)))
    _check("the broadcast", group.broadcast_array(pattern if group.is_chief else None), pattern)
    gathered = group.gather_arrays(np.full(group.rank + 1, group.rank))
    if gathered is not None:
        _check("the gather", gathered, np.repeat(np.arange(group.size), np.arange(group.size) + 1))
    yield "broadcast, gather", "correct"

    mine = tf.constant(pattern + group.rank)
    _check("the all-reduce", group.sum(mine), pattern * group.size + sum(range(group.size)))
    seconds = statistics.median(_time_sum(group, mine) for _ in range(_REPEATS))
    size = pattern.nbytes / 1e6
    yield "all-reduce", f"correct; {size:g} MB in {seconds * 1e3:.1f} ms ({size / seconds:.0f} MB/s)"


def _time_sum(group: Group, tensor: tf.Tensor) -> float:
    group.allgather(None)
    start = time.perf_counter()
    group.sum(tensor)[0].numpy()  # reading a value waits for a GPU
    return time.perf_counter() - start


def _check(what: str, result: tf.Tensor | np.ndarray, expected: np.ndarray) -> None:
    if not np.array_equal(result, expected):
        raise FlowsError(f"{what} gave a wrong result: do not train with this device, MPI library and engine")
