"""What this process may compute on, found without TensorFlow."""

import os


def cores() -> frozenset[int]:
    """The CPU cores that this process may use."""
    pinned = hasattr(os, "sched_getaffinity")
    return frozenset(os.sched_getaffinity(0) if pinned else range(os.cpu_count() or 1))


def has_gpu_driver() -> bool:
    """Whether the host has a driver for a GPU, which TensorFlow may or may not be able to use."""
    return any(map(os.path.exists, ["/dev/nvidiactl", "/dev/dxg", "/dev/kfd"]))
