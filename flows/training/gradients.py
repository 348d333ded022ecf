"""The gradient of a batch, summed over micro-batches that run side by side."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from flows import backend, seeds
from flows.backend import tf
from flows.errors import FlowsError
from flows.models.batching import Graph, fitting, micro_batches
from flows.models.bound import Forward, Terms, training_noise
from flows.models.graphs import NO_LABEL, ModelGraphs
from flows.nn import scope
from flows.nn.dropout import Dropout

log = logging.getLogger("flows")

Loss = Callable[[Forward], tf.Tensor]
"""From what `build_forward` returns to a loss for each image, [N], in nats."""


def negative_log_weight(forward: Forward) -> tf.Tensor:
    return -forward.log_weight


class Plan(NamedTuple):
    """How a CPU spends its memory on a step."""

    cores: int
    threads: int
    """Micro-batches at a time. Each thread holds its activations and a sum of gradients."""
    keep_products: bool


class Gradients:
    """Computes Σ ∂loss/∂weights over a rank's images, without waiting for the device.

    The default loss is -log w. Another changes only the gradient: the terms returned are those of log w.

    The micro-batch size and the plan change time and memory, and the result only by rounding. By default a
    CPU takes micro-batches that stay in cache, and a GPU the largest that fit. `memory` is the bytes that
    are free on the host.
    """

    def __init__(
        self,
        model: ModelGraphs,
        micro_batch: int | None = None,
        recompute: bool = True,
        memory: float = math.inf,
        loss: Loss | None = None,
    ) -> None:
        self.loss = loss or negative_log_weight
        self.model, self.micro_batch, self.recompute, self.memory = model, micro_batch, recompute, memory
        self.fitted: int | None = None
        """The micro-batch that was found to fit, once a larger one has not."""
        self.plan: Plan | None = None
        """Chosen at the first step. An earlier one stands, if it is for these cores and still fits."""
        self._is_planned = False
        self._has_dropout = any(isinstance(m, Dropout) and m.rate for _, m in model.parts.walk())
        self._graphs = {
            keep: Graph(
                functools.partial(self._gradient_graph, keep), model.one_program, model.precision == "tf32"
            )
            for keep in (False, True)
        }
        self._drawer = ThreadPoolExecutor(1, thread_name_prefix="flows-noise")
        self._ahead: dict[object, Future] = {}

    def __call__(
        self,
        weights: tf.Tensor,
        x: np.ndarray,
        seed: seeds.Seed,
        step: int,
        positions: Any,
        loss_scale: float = 1.0,
        condition: np.ndarray | None = None,
    ) -> tuple[tf.Tensor, Terms]:
        """The summed gradient times `loss_scale`, and the terms of log w for each image."""
        count, weights = len(x), tf.convert_to_tensor(weights)
        if not count:
            return tf.zeros_like(weights), Terms(*tf.zeros([3, 0], weights.dtype))
        condition = np.full(count, NO_LABEL, np.int32) if condition is None else condition
        inputs = [x, condition, *self._noise(seed, step, tuple(positions))]
        plan = self._plan(x, condition)
        graph = self._graphs[plan.keep_products]

        def accumulate(batches: list[np.ndarray], numbers: range) -> tuple[tf.Tensor, dict[int, tf.Tensor]]:
            summed, terms = None, {}
            for number in numbers:
                rows = batches[number]
                is_real = number * len(rows) + np.arange(len(rows)) < count  # the last one is filled up
                shares = (loss_scale * is_real).astype(weights.dtype.as_numpy_dtype)
                gradient, terms[number] = graph(weights, shares, *(array[rows] for array in inputs))
                summed = gradient if summed is None else summed + gradient
                del gradient  # as large as the weights, and the next pass needs the room
            return summed, terms

        def at(size: int) -> list[tuple[tf.Tensor, dict[int, tf.Tensor]]]:
            # A fixed assignment of micro-batches to threads fixes the order of the sum, and so its rounding.
            batches = micro_batches(count, size)
            threads = min(plan.threads, len(batches))
            return backend.parallel_map(
                lambda i: accumulate(batches, range(i, len(batches), threads)), range(threads)
            )

        results, size = fitting(at, self.size(count))
        if size < self.size(count):
            self.fitted = size
            log.info("micro-batch: %d of this rank's %d images fit at a time", size, count)
        terms = {number: values for _, of_thread in results for number, values in of_thread.items()}
        joined = tf.slice(tf.concat([terms[number] for number in sorted(terms)], 1), [0, 0], [3, count])
        return tf.add_n([summed for summed, _ in results]), Terms(*tf.unstack(joined))

    def _gradient_graph(
        self,
        keep_products: bool,
        weights: tf.Tensor,
        shares: tf.Tensor,
        x: tf.Tensor,
        condition: tf.Tensor,
        keys: tf.Tensor,
        *noise: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        keys = keys if self._has_dropout else None
        narrow = {"bfloat16": tf.bfloat16, "float16": tf.float16}.get(self.model.precision)
        with scope.using(
            dropout_keys=keys, recompute=self.recompute, keep_products=keep_products, network_dtype=narrow
        ):
            forward = self.model.forward(weights, x, noise, condition)
        (gradient,) = tf.gradients(tf.reduce_sum(shares * self._losses(forward)), weights)
        if gradient is None and self.model.layout.size:
            raise FlowsError(
                "the loss does not depend on the weights: compute it with TensorFlow from its argument"
            )
        gradient = tf.zeros_like(weights) if gradient is None else gradient
        return gradient, tf.stack(list(forward.terms))

    def _losses(self, forward: Forward) -> tf.Tensor:
        losses, wanted = self.loss(forward), forward.log_weight
        if not (tf.is_tensor(losses) and losses.dtype.is_floating and losses.shape == wanted.shape):
            found = f"{losses.dtype.name} {losses.shape}" if tf.is_tensor(losses) else type(losses).__name__
            raise FlowsError(
                f"the loss must return a float tensor [N], one value for each image, not {found}"
            )
        return tf.cast(losses, wanted.dtype)

    def size(self, count: int) -> int:
        """The micro-batch for a batch of `count` images."""
        size = min(self.micro_batch or count, count)
        if count and not (self.micro_batch or backend.on_gpu()):
            per_thread = math.ceil(count / backend.workers())
            size = math.ceil(per_thread / math.ceil(per_thread / self.model.micro_batch))
        return min(size, self.fitted or size)

    def _plan(self, x: np.ndarray, condition: np.ndarray) -> Plan:
        """The fastest plan that needs half of the free memory at most. The rest is for all else."""
        count, cores = len(x), backend.workers()
        if backend.on_gpu():
            return Plan(cores, cores, False)
        if not self._is_planned:
            size, weights = self.size(count), self.model.layout.size * self.model.dtype.size
            specs = [tf.TensorSpec(shape, dtype) for shape, dtype in self._signature(size, x, condition)]

            def needs(plan: Plan) -> int:
                each = self._graphs[plan.keep_products].peak_bytes(*specs) + weights
                return each * min(plan.threads, math.ceil(count / size))

            if not (self.plan and self.plan.cores == cores and needs(self.plan) <= self.memory):
                plans = [Plan(cores, cores, True)] * (self.recompute and self.model.xla == "blocks")
                plans += [Plan(cores, threads, False) for threads in range(cores, 0, -1)]
                self.plan = next((plan for plan in plans if needs(plan) <= self.memory / 2), plans[-1])
            if self.plan.threads < cores:
                log.info("the free memory lets %d of %d cores work at a time", self.plan.threads, cores)
            self._is_planned = True
        assert self.plan
        return self.plan

    def _signature(self, size: int, *examples: np.ndarray) -> list[tuple[tuple[int, ...], tf.DType]]:
        """The shapes and types of the graph's arguments."""
        model = self.model
        keys, noise = training_noise(model.noise_shapes, 0, 0, range(size))
        own: list[Any] = [((model.layout.size,), model.dtype), ((size,), model.dtype)]
        own += [((size, *array.shape[1:]), tf.as_dtype(array.dtype)) for array in examples]
        return own + [(array.shape, tf.as_dtype(array.dtype)) for array in (keys, *noise)]

    @contextlib.contextmanager
    def compiling(self, x: Any, condition: Any = None) -> Iterator[None]:
        """Trace and compile for batches like this one in the background, while the block runs."""
        if isinstance(x, int):
            x, condition = np.zeros((x, *self.model.shape), np.uint8), np.zeros(x, np.int32)
        count = len(x)

        def rehearse() -> None:
            with contextlib.suppress(Exception):  # a real fault will show again in the first step
                graph = self._graphs[self._plan(x, condition).keep_products]
                signature = self._signature(self.size(count), x, condition)
                graph(*(tf.zeros(shape, dtype) for shape, dtype in signature))

        with ThreadPoolExecutor(1) as background:
            if count and not backend.on_gpu():  # a GPU may not have the memory for both
                background.submit(rehearse)
            yield

    def _noise(self, seed: seeds.Seed, step: int, positions: tuple[int, ...]) -> list[np.ndarray]:
        """The dropout keys and the noise of `step`. A thread draws those of the next one meanwhile."""
        wanted = [(seed, step, positions), (seed, step + 1, positions)]
        self._ahead = {
            key: self._ahead.get(key) or self._drawer.submit(training_noise, self.model.noise_shapes, *key)
            for key in wanted
        }
        keys, noise = self._ahead[wanted[0]].result()
        return [keys, *noise]
