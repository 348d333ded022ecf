"""Running a graph of fixed batch size over any number of rows, micro-batches side by side."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flows.backend import on_gpu, parallel_map, tf


class Graph:
    """`function` traced once for each set of input shapes. Safe to call from several threads."""

    def __init__(self, function: Callable[..., Any], jit_compile: bool = False) -> None:
        self._function = tf.function(function, autograph=False, jit_compile=jit_compile)
        self._traced: dict[Any, Any] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        tensors = [tf.convert_to_tensor(arg) for arg in args]
        key = tuple((tuple(tensor.shape), tensor.dtype) for tensor in tensors)
        with _in_fixed_order():
            with self._lock:
                if key not in self._traced:
                    self._traced[key] = self._function.get_concrete_function(*tensors)
            return self._traced[key](*tensors)


def _in_fixed_order() -> contextlib.AbstractContextManager[None]:
    """On a CPU, run a graph's operations one by one on the calling thread.

    A sum starts from whichever input's buffer is free, so with the default executor its rounding would
    depend on timing, and a resumed run would not repeat bit for bit.
    """
    if on_gpu():
        return contextlib.nullcontext()
    return tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR")


def micro_batches(count: int, size: int) -> list[np.ndarray]:
    """Row numbers, `size` at a time. The last batch is filled up with its last row: one shape, one trace."""
    return [np.minimum(np.arange(start, start + size), count - 1) for start in range(0, count, size)]


def map_rows(run: Callable[[np.ndarray], Sequence[tf.Tensor]], count: int, size: int) -> list[np.ndarray]:
    """The outputs of `run(rows)` for rows 0 to count - 1, where count > 0."""
    results = parallel_map(lambda rows: [t.numpy() for t in run(rows)], micro_batches(count, size))
    return [np.concatenate(pieces)[:count] for pieces in zip(*results, strict=True)]
