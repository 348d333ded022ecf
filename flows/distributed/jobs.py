"""Setting up a job: ranks, then devices, then the engine."""

import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from flows.distributed import engines
from flows.distributed.devices import claim_devices
from flows.distributed.group import Group
from flows.distributed.launcher import find_launch, wait_for_all_ranks_to_start
from flows.distributed.options import ClusterOptions, EngineName
from flows.errors import FlowsError
from flows.version import __version__

if TYPE_CHECKING:
    from flows.distributed.mpi import MpiGroup

log = logging.getLogger("flows")

_world: "MpiGroup | None" = None  # MPI starts once per process
_engines: dict[str, engines.Engine] = {}  # and so does each engine
_current: Group | None = None


@contextlib.contextmanager
def job(options: ClusterOptions | None = None) -> Iterator[Group]:
    """The group of all ranks, with this rank's device and the engine ready.

    Enter it before creating any tensor. If a rank raises or stalls inside the block, all ranks end.
    A job inside a job is the same job.
    """
    global _current
    if _current is not None:
        yield _current
        return
    options = options or ClusterOptions()
    with connect(options.stall_timeout) as group:
        # Loading TensorFlow holds the interpreter lock, and with it the heartbeat, for seconds at a time.
        with _world.watchdog.patient() if _world else contextlib.nullcontext():
            _set_up(group, options)
        _current = group
        try:
            yield group
        finally:
            _current = None


@contextlib.contextmanager
def connect(stall_timeout: float) -> Iterator[Group]:
    """The part of `job` that needs no TensorFlow. MPI is loaded only under a launcher."""
    global _world
    launch = find_launch()
    if _world is None and launch is not None and launch.size != 1:
        comm = wait_for_all_ranks_to_start(launch, stall_timeout)
        if comm.size > 1:
            from flows.distributed.mpi import MpiGroup

            _world = MpiGroup(comm)
    if _world is None:
        yield Group()
        return
    level = log.level
    if not _world.is_chief:
        log.setLevel(logging.ERROR)
    try:
        with _world.guarded(stall_timeout):
            yield _world
    finally:
        log.setLevel(level)


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Around a whole command: pass an error raised before its `job` on to the ranks that wait there."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if _world is not None or (isinstance(error, SystemExit) and not error.code):
            raise
        with connect(ClusterOptions.stall_timeout):
            raise


def _set_up(group: Group, options: ClusterOptions) -> None:
    if options.ranks not in (None, group.size):
        raise FlowsError(
            f"--ranks is {options.ranks}, but this job has {group.size}: leave it out under a launcher, "
            f"and start a Python program with `mpiexec -n {options.ranks}`"
        )
    group.require_same("--engine", options.engine)
    if options.engine == "horovod":
        engines.import_horovod()

    from flows import backend

    mine = claim_devices(group.local_rank)
    claims = group.allgather(mine)
    neighbours = [claims[rank] for rank in _world.neighbours] if _world else claims
    backend.configure(mine.cores_among(neighbours))
    group.device = mine.gpu or f"CPU, {backend.workers()} core{'s' * (backend.workers() > 1)}"
    if _world is None:
        log.info("device: %s", group.device)
        return

    group.require_same("their software", {"TensorFlow": backend.tf.__version__, "flowbits": __version__})
    group.require_same("their devices", "GPU" if mine.gpu else "CPU")
    nccl = all(group.allgather(mine.has_own_gpu(neighbours)))  # NCCL refuses two ranks on one GPU
    if mine.gpu and not nccl:
        log.warning("some ranks share a GPU, which is slow and rules out NCCL: start one rank per GPU")
    name, reason = options.engine, ""
    if name == "auto":
        horovod = nccl and all(group.allgather(engines.horovod_has_nccl()))
        name, reason = choose_engine(nccl, horovod, _tensorflow_started())
    if name == "tensorflow" and _tensorflow_started():
        raise FlowsError(
            "--engine tensorflow must be set up before TensorFlow makes its first tensor: "
            "call flows.train or flows.evaluate with this engine first, or use --engine mpi"
        )
    group.allgather(None)  # a rank that has failed by now must not leave the others in an engine's start-up
    with _world.watchdog.transfer():
        _world.use(_start_engine(_world, name, nccl))
    log.info("%d ranks, engine %s%s; device of rank 0: %s", group.size, name, reason, group.device)


def choose_engine(nccl: bool, horovod: bool, too_late: bool) -> tuple[EngineName, str]:
    """The engine for `--engine auto`, and the reason, to be logged."""
    if not nccl:
        return "mpi", " (chosen as the ranks have no GPUs of their own)"
    if horovod:
        return "horovod", " (chosen for its NCCL)"
    if too_late:
        return "mpi", " (chosen as TensorFlow was in use before the job began)"
    return "tensorflow", " (chosen for its NCCL)"


def _tensorflow_started() -> bool:
    """Whether it is too late to configure TensorFlow's collectives."""
    from flows.backend import tf

    if "tensorflow" in _engines:
        return False
    threads = tf.config.threading.get_inter_op_parallelism_threads()
    try:  # TensorFlow has no public way to ask, but it refuses new settings once it has started
        tf.config.threading.set_inter_op_parallelism_threads(threads + 1)
    except RuntimeError:
        return True
    tf.config.threading.set_inter_op_parallelism_threads(threads)
    return False


def _start_engine(world: "MpiGroup", name: str, nccl: bool) -> engines.Engine:
    if name not in _engines:
        if name == "tensorflow":
            _engines[name] = engines.TensorFlowEngine(world.comm, world.local_size == world.size, nccl)
        else:
            _engines[name] = (engines.HorovodEngine if name == "horovod" else engines.Engine)(world.comm)
    return _engines[name]
