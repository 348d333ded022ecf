"""The gradient of a batch, summed over micro-batches that run side by side."""

import contextlib
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from flows import backend, seeds
from flows.backend import tf
from flows.models.batching import Graph, micro_batches
from flows.models.bound import Terms, training_noise
from flows.models.graphs import ModelGraphs
from flows.nn import scope
from flows.nn.dropout import Dropout


class Gradients:
    """Computes Σ ∂(-log w)/∂weights over a rank's images.

    The micro-batch size and recomputation change time and memory, and the result only by rounding. By
    default a CPU takes micro-batches that stay in cache, and a GPU the whole batch.
    """

    def __init__(self, model: ModelGraphs, micro_batch: int | None = None, recompute: bool = True) -> None:
        self.model, self.micro_batch, self.recompute = model, micro_batch, recompute
        self._has_dropout = any(isinstance(m, Dropout) and m.rate for _, m in model.parts.walk())
        self._graph = Graph(self._gradient_graph, model.one_program)

    def __call__(
        self,
        weights: tf.Tensor,
        levels: np.ndarray,
        seed: seeds.Seed,
        step: int,
        positions: Any,
        loss_scale: float = 1.0,
    ) -> tuple[tf.Tensor, Terms]:
        """The summed gradient times `loss_scale`, and the terms of log w for each image."""
        count, weights = len(levels), tf.convert_to_tensor(weights)
        if not count:
            return tf.zeros_like(weights), Terms(*np.empty((3, 0)))
        size, positions = self._size(count), np.asarray(positions)
        batches = micro_batches(count, size)
        shares = np.where(np.arange(len(batches) * size) < count, loss_scale, 0).reshape(-1, size)
        shares = shares.astype(weights.dtype.as_numpy_dtype)
        terms = np.empty((3, len(batches), size))

        def accumulate(numbers: range) -> tf.Tensor:
            summed = None
            for number in numbers:
                rows = batches[number]
                keys, noise = training_noise(self.model.noise_shapes, seed, step, positions[rows])
                gradient, values = self._graph(weights, levels[rows], shares[number], keys, *noise)
                summed = gradient if summed is None else summed + gradient
                terms[:, number] = values.numpy()
            return summed

        # A fixed assignment of micro-batches to threads fixes the order of the sum, and so its rounding.
        threads = min(backend.workers(), len(batches))
        sums = backend.parallel_map(accumulate, [range(i, len(batches), threads) for i in range(threads)])
        return tf.add_n(sums), Terms(*terms.reshape(3, -1)[:, :count])

    @contextlib.contextmanager
    def compiling(self, count: int) -> Iterator[None]:
        """Trace and compile for batches of `count` images in the background, while the block runs."""

        def rehearse() -> None:
            size, model = self._size(count), self.model
            keys, noise = training_noise(model.noise_shapes, 0, 0, range(size))
            levels, shares = np.zeros((size, *model.shape), np.uint8), tf.zeros([size], model.dtype)
            with contextlib.suppress(Exception):  # a real fault will show again in the first step
                self._graph(tf.zeros([model.layout.size], model.dtype), levels, shares, keys, *noise)

        with ThreadPoolExecutor(1) as background:
            if count and not backend.on_gpu():  # a GPU may not have the memory for both
                background.submit(rehearse)
            yield

    def _size(self, count: int) -> int:
        if self.micro_batch or backend.on_gpu():
            return min(self.micro_batch or count, count)
        per_thread = math.ceil(count / backend.workers())
        return math.ceil(per_thread / math.ceil(per_thread / self.model.micro_batch))

    def _gradient_graph(
        self, weights: tf.Tensor, levels: tf.Tensor, shares: tf.Tensor, keys: tf.Tensor, *noise: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        dropout_keys = keys if self._has_dropout else None
        with scope.using(dropout_keys=dropout_keys, recompute=self.recompute):
            forward = self.model.forward(weights, levels, noise)
        loss = -tf.reduce_sum(shares * forward.log_weight)
        (gradient,) = tf.gradients(loss, weights, unconnected_gradients="zero")
        return gradient, tf.stack(list(forward.terms))
