"""`flows doctor`."""

from dataclasses import dataclass, field

from flows.distributed import ClusterOptions, job
from flows.errors import FlowsError

MAX_MEGABYTES = 8000


@dataclass(frozen=True)
class Doctor:
    """Test devices, MPI and the engine. Start it as you would start training: same launcher, same ranks."""

    megabytes: float = 32.0
    """Size of the buffer to sum over ranks. A training step sums 4 bytes per parameter."""
    cluster: ClusterOptions = field(default_factory=ClusterOptions)

    def execute(self) -> int:
        if not 0 < self.megabytes <= MAX_MEGABYTES:
            raise FlowsError(
                f"--megabytes must be above 0 and at most {MAX_MEGABYTES}, not {self.megabytes:g}"
            )
        with job(self.cluster) as group:
            from flows.distributed.selftest import self_test

            for topic, finding in self_test(group, self.megabytes):
                if group.is_chief:
                    print(f"{topic:<18} {finding}", flush=True)
        return 0
