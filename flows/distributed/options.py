"""The flags that train, evaluate and sample share. None of them changes a result beyond rounding."""

from dataclasses import dataclass
from typing import Literal, get_args

from flows.errors import FlowsError, unknown

EngineName = Literal["auto", "mpi", "tensorflow", "horovod"]
MAX_LOCAL_RANKS = 1024


@dataclass(frozen=True)
class ClusterOptions:
    """How the ranks are started and how they talk."""

    engine: EngineName = "auto"
    """What sums gradients over ranks. auto: NCCL (horovod, else tensorflow) on GPUs, mpi on CPUs."""
    stall_timeout: float = 300.0
    """End the job when a rank has shown no sign of life for this many seconds."""
    ranks: int | None = None
    """Start this many ranks on this host, such as one per GPU. Not needed under mpiexec or srun."""

    def __post_init__(self) -> None:
        if self.engine not in get_args(EngineName):
            raise unknown("--engine", self.engine, get_args(EngineName))
        if not self.stall_timeout >= 1:
            raise FlowsError(f"--stall-timeout must be at least 1 second, not {self.stall_timeout}")
        if self.ranks is not None and not 1 <= self.ranks <= MAX_LOCAL_RANKS:
            raise FlowsError(f"--ranks must be from 1 to {MAX_LOCAL_RANKS}, not {self.ranks}")
