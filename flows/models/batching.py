"""Running a graph of fixed batch size over any number of rows, micro-batches side by side."""

import gc
import logging
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from flows import backend
from flows.backend import as_traced, parallel_map, tf
from flows.cache import CachedFunction
from flows.errors import FlowsError
from flows.nn.memory import peak_bytes

log = logging.getLogger("flows")
T = TypeVar("T")


class Graph:
    """`function` traced once for each set of input shapes. Safe to call from several threads."""

    def __init__(self, function: Callable[..., Any], jit_compile: bool = False, tf32: bool = False) -> None:
        self._tf32, self._is_one_program = tf32, jit_compile
        self._function = tf.function(function, autograph=False, jit_compile=jit_compile)
        self._traced: dict[Any, Any] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: Any) -> Any:
        tensors = [tf.convert_to_tensor(arg) for arg in args]
        with as_traced(), backend.tf32(self._tf32):
            return self._for(tensors)(*tensors)

    def peak_bytes(self, *specs: tf.TensorSpec) -> int:
        """The memory that a call with such arguments needs at least."""
        with as_traced(), backend.tf32(self._tf32):
            return peak_bytes(self._for(specs).traced.graph)

    def traced_for(self, *tensors: Any) -> CachedFunction:
        with as_traced(), backend.tf32(self._tf32):
            return self._for(tensors)

    def _for(self, tensors: Sequence[Any]) -> Any:
        key = tuple((tuple(tensor.shape), tensor.dtype) for tensor in tensors)
        with self._lock:
            if key not in self._traced:
                self._traced[key] = self._trace(tensors)
        return self._traced[key]

    def _trace(self, tensors: Sequence[Any]) -> Any:
        """What cannot fit is not tried: an XLA program that runs out of memory does not free all of it."""
        traced = self._function.get_concrete_function(*tensors)
        if backend.on_gpu() and not self._is_one_program and peak_bytes(traced.graph) > backend.free_bytes():
            raise tf.errors.ResourceExhaustedError(None, None, "its results alone exceed the free memory")
        return CachedFunction(traced)


def fitting(run: Callable[[int], T], size: int) -> tuple[T, int]:
    """`run(size)` and `size`, halved for as long as the device runs out of memory."""
    while True:
        try:
            return run(size), size
        except tf.errors.ResourceExhaustedError:
            if size == 1:
                raise FlowsError(
                    "the device's memory is too small for this model even with one image at a time: "
                    "free it, use a larger device, or lower --filters or --blocks"
                ) from None
        size = math.ceil(size / 2)  # out here, where the exception no longer holds the failed call's tensors
        gc.collect()
        log.info("out of memory: trying %d images at a time", size)


def micro_batches(count: int, size: int) -> list[np.ndarray]:
    """Row numbers, `size` at a time. The last batch is filled up with its last row: one shape, one trace."""
    return [np.minimum(np.arange(start, start + size), count - 1) for start in range(0, count, size)]


def map_rows(run: Callable[[np.ndarray], Sequence[tf.Tensor]], count: int, size: int) -> list[np.ndarray]:
    """The outputs of `run(rows)` for rows 0 to count - 1, where count > 0."""
    results = parallel_map(lambda rows: [t.numpy() for t in run(rows)], micro_batches(count, size))
    return [np.concatenate(pieces)[:count] for pieces in zip(*results, strict=True)]
