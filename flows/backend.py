"""TensorFlow, imported quietly and with oneDNN on, and the threads that drive it.

Every module takes `tf` from here, because these settings count only before the first import.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hide what TensorFlow's C++ writes before it has read its log level."""
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "3":
        yield
        return
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
with _silenced():
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")

__all__ = ["configure", "on_gpu", "parallel_map", "tf", "workers"]

_workers: int | None = None


def configure(cores: int | None = None) -> None:
    """Give this process `cores` CPU cores (default: all it may use). Only the first call counts."""
    global _workers
    if _workers is not None:
        return
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    _workers = 1 if on_gpu() else cores or available or 1
    tf.config.experimental.enable_tensor_float_32_execution(False)  # float32 means float32 on GPUs too
    if not on_gpu():
        with contextlib.suppress(RuntimeError):  # the caller has used TensorFlow already
            tf.config.threading.set_intra_op_parallelism_threads(1)
            tf.config.threading.set_inter_op_parallelism_threads(_workers)


def on_gpu() -> bool:
    with _silenced():
        return bool(tf.config.get_visible_devices("GPU"))


def workers() -> int:
    """How many micro-batches run side by side."""
    configure()
    assert _workers is not None
    return _workers


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers(), thread_name_prefix="flows")


def parallel_map(function: Callable[[A], B], items: Iterable[A]) -> list[B]:
    """`function` of each item, in order, computed on the worker threads."""
    return list(map(function, items) if workers() == 1 else _pool().map(function, items))
