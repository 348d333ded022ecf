"""What carries the large buffers: MPI itself, TensorFlow's collectives or Horovod.

Every method is collective. Shapes and other small things travel by mpi4py in all three engines.
"""

import contextlib
import importlib.util
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from flows.errors import FlowsError

if TYPE_CHECKING:
    from flows.backend import tf

PIECE_BYTES = 2**28  # MPI, gRPC and Horovod all count in 32 bits somewhere, so buffers travel in pieces


def _pieces(count: int, item_bytes: int = 1) -> list[slice]:
    step = max(1, PIECE_BYTES // item_bytes)
    return [slice(start, start + step) for start in range(0, count, step)]


def _piecewise(function: Callable[["tf.Tensor"], "tf.Tensor"], tensor: "tf.Tensor") -> "tf.Tensor":
    from flows.backend import tf

    pieces = _pieces(tensor.shape[0], tensor.dtype.size)
    if len(pieces) <= 1:
        return function(tensor) if pieces else tensor
    return tf.concat([function(tensor[piece]) for piece in pieces], axis=0)


def _bytes(array: np.ndarray) -> np.ndarray:
    """A flat view, if `array` is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Engine:
    """MPI, through host memory. `comm` is a `mpi4py.util.pkl5` communicator."""

    name = "mpi"

    def __init__(self, comm: Any) -> None:
        self.comm = comm

    def sum(self, tensor: "tf.Tensor") -> "tf.Tensor":
        from flows.backend import tf

        mine = np.asarray(tensor)
        total = np.empty_like(mine)
        for piece in _pieces(mine.size, mine.itemsize):
            self.comm.Allreduce(mine[piece], total[piece])
        return tf.convert_to_tensor(total)

    def broadcast(self, array: np.ndarray | None) -> np.ndarray:
        """Rank 0 passes the array, and the others None."""
        shape, dtype = self.comm.bcast(None if array is None else (array.shape, array.dtype))
        array = np.empty(shape, dtype) if array is None else array
        data = _bytes(array)
        for piece in _pieces(data.size):
            self._broadcast_bytes(data[piece])
        return array

    def _broadcast_bytes(self, data: np.ndarray) -> None:
        self.comm.Bcast(data)

    def gather(self, array: np.ndarray) -> list[np.ndarray] | None:
        return self.comm.gather(array)


class TensorFlowEngine(Engine):
    """Sums by `tf.distribute`: NCCL between GPUs, a ring over gRPC between CPUs.

    TensorFlow's server listens on every interface, whatever address it is given.
    """

    name = "tensorflow"

    def __init__(self, comm: Any, one_host: bool, nccl: bool) -> None:
        from flows.backend import tf

        super().__init__(comm)
        with socket.socket() as reserved:  # held until every rank of this host has a port of its own
            reserved.bind(("127.0.0.1" if one_host else "", 0))
            host = "127.0.0.1" if one_host else socket.gethostname()
            workers = comm.allgather(f"{host}:{reserved.getsockname()[1]}")
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec({"worker": workers}),
            task_type="worker",
            task_id=comm.rank,
            num_accelerators={"GPU": len(tf.config.get_visible_devices("GPU"))},
            rpc_layer="grpc",
        )
        kinds = tf.distribute.experimental.CommunicationImplementation
        options = tf.distribute.experimental.CommunicationOptions(
            implementation=kinds.NCCL if nccl else kinds.RING
        )
        strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver, options)

        def all_reduce(tensor: tf.Tensor) -> tf.Tensor:
            placed = tf.identity(tensor)  # on this replica's device
            return tf.distribute.get_replica_context().all_reduce("SUM", placed)

        # In a graph, because tf.distribute uses NCCL only there.
        self._sum = tf.function(lambda tensor: strategy.run(all_reduce, (tensor,)), autograph=False)

    def sum(self, tensor: "tf.Tensor") -> "tf.Tensor":
        return _piecewise(self._sum, tensor)


class HorovodEngine(Engine):
    """Horovod's all-reduce, broadcast and all-gather, on the MPI that mpi4py has started."""

    name = "horovod"

    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        super().__init__(comm)
        self._hvd = hvd = import_horovod()
        hvd.init()  # finds MPI started, so neither starts nor finalises it
        theirs = (hvd.rank(), hvd.size(), bool(hvd.mpi_threads_supported()))
        ours = (comm.rank, comm.size, MPI.Query_thread() == MPI.THREAD_MULTIPLE)
        if theirs != ours or not ours[2]:
            raise FlowsError(
                f"Horovod sees (rank, size, MPI_THREAD_MULTIPLE) = {theirs} and mpi4py {ours}: "
                "build both against one MPI library with thread support, or use --engine tensorflow"
            )

    def sum(self, tensor: "tf.Tensor") -> "tf.Tensor":
        return _piecewise(lambda piece: self._hvd.allreduce(piece, op=self._hvd.Sum), tensor)

    def _broadcast_bytes(self, data: np.ndarray) -> None:
        received = self._hvd.broadcast(data, root_rank=0)
        if self.comm.rank != 0:
            data[:] = received

    def gather(self, array: np.ndarray) -> list[np.ndarray] | None:
        layouts = self.comm.allgather((array.shape, array.dtype, array.nbytes))
        chief = self.comm.rank == 0
        parts = [np.empty(shape, dtype) for shape, dtype, _ in layouts if chief]
        mine = _bytes(array)
        for piece in _pieces(max(size for *_, size in layouts), self.comm.size):
            joined = np.asarray(self._hvd.allgather(mine[piece]))
            for part in parts:
                target = _bytes(part)[piece]
                target[:], joined = joined[: target.size], joined[target.size :]
        return parts if chief else None


def import_horovod() -> Any:
    """The module `horovod.tensorflow`, or a FlowsError that says how to get it."""
    reason = "it is not installed"
    if importlib.util.find_spec("horovod"):
        from flows.backend import tf

        try:
            import horovod.tensorflow as hvd

            if hvd.mpi_built():
                return hvd
            reason = "it was built without MPI"
        except (ImportError, tf.errors.OpError) as error:
            reason = f"it does not load with TensorFlow {tf.__version__} ({str(error).splitlines()[0]})"
    raise FlowsError(
        f"--engine horovod needs Horovod, but {reason}. Horovod builds only against TensorFlow 2.15 or "
        "older: scripts/horovod-env.sh in the source tree makes such an environment (see docs/clusters.md). "
        "--engine tensorflow needs nothing more, and also uses NCCL"
    )


def horovod_has_nccl() -> bool:
    with contextlib.suppress(FlowsError):
        return bool(import_horovod().nccl_built())
    return False
