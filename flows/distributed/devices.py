"""Sharing a host's GPUs and cores among its ranks."""

import contextlib
import logging
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

log = logging.getLogger("flows")


@dataclass(frozen=True)
class Claim:
    """What one rank can compute on."""

    cores: frozenset[int]
    gpu: str | None = None  # its name, for people
    gpu_key: str | None = None  # equal for two ranks of a host only if they have the same GPU

    def cores_among(self, neighbours: Sequence["Claim"]) -> int:
        """This rank's share of its cores, given the claims of its host's ranks, its own included."""
        return max(1, len(self.cores) // sum(bool(self.cores & other.cores) for other in neighbours))

    def has_own_gpu(self, neighbours: Sequence["Claim"]) -> bool:
        return self.gpu is not None and sum(other.gpu_key == self.gpu_key for other in neighbours) == 1


def claim_devices(local_rank: int) -> Claim:
    """Make one GPU visible to TensorFlow, with memory growth. A scheduler may have hidden the others."""
    from flows.backend import on_gpu, tf

    cores = frozenset(
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not on_gpu():
        if allowed not in ("", "-1") and not tf.config.list_physical_devices("GPU") and _installed_gpus():
            log.warning(
                "this host has an NVIDIA GPU that TensorFlow cannot use, so the CPU does the work: "
                "install the `cuda` extra (pip install '.[cuda]'); "
                "TF_CPP_MIN_LOG_LEVEL=0 shows what is missing"
            )
        return Claim(cores)
    gpus = tf.config.get_visible_devices("GPU")
    gpu = gpus[local_rank % len(gpus)]
    try:
        tf.config.set_visible_devices(gpu, "GPU")
        tf.config.experimental.set_memory_growth(gpu, True)
    except RuntimeError:  # the caller has used TensorFlow already, which fixes the devices
        gpu = gpus[0]
    model = tf.config.experimental.get_device_details(gpu).get("device_name", "unknown model")
    # Under a scheduler each rank's GPU may be number 0; then the driver's lists tell them apart.
    return Claim(
        cores, f"GPU {gpu.name.rsplit(':', 1)[1]} ({model})", f"{gpu.name} {allowed} {_installed_gpus()}"
    )


def _installed_gpus() -> list[str]:
    """The NVIDIA driver's line, with a UUID, for each GPU that this process may open."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=30).stdout
        return [line for line in listing.splitlines() if line.startswith("GPU ")]
    return []
