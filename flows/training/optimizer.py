"""One compiled update over flat vectors: clip, optimiser, moving average.

With gradient g, update count t, m <- b1 m + (1 - b1) g and m' = m / (1 - b1^t), the weights move by
w <- w - lr (p + weight_decay w), where p is

    adam, adamw   m' / (sqrt(v / (1 - b2^t)) + eps),  v <- b2 v + (1 - b2) g^2
    adamax        m' / (v + eps),                     v <- max(b2 v, |g|)
    adamp         Adam's, less its component along w where w is scale-invariant

(Kingma and Ba 2015; Loshchilov and Hutter 2019; Heo et al. 2021).
"""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from flows.backend import tf
from flows.errors import FlowsError, unknown
from flows.models.batching import Graph
from flows.training.config import OptimizerOptions

SLOTS = ("optimizer/m", "optimizer/v")
GROUPS = ("raw", "ema", *SLOTS)


class Optimizer:
    """Holds the weights, their average and the two slots: `vectors`, by their names in a checkpoint.

    `shapes` gives the parameters in the order in which they fill a flat vector.
    """

    def __init__(self, options: OptimizerOptions, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.options = options
        sizes = [math.prod(shape) for shape in shapes.values()]
        self.size = sum(sizes)
        self.vectors = {group: tf.Variable(tf.zeros([self.size]), trainable=False) for group in GROUPS}

        frozen = select(shapes, options.freeze, "--freeze")
        if len(frozen) == len(shapes):
            raise FlowsError("there is no parameter to train: use a model that has some, and --freeze fewer")
        self._trainable = tf.constant(np.repeat([p not in frozen for p in shapes], sizes)) if frozen else None

        runs = itertools.groupby(zip(shapes, sizes, strict=True), lambda entry: entry[0].split("/")[0])
        self._runs = [(flow, sum(size for _, size in run)) for flow, run in runs]
        self.flows = list(dict.fromkeys(flow for flow, _ in self._runs))
        self._project = _Projection(list(shapes.values())) if options.optimizer == "adamp" else None
        # XLA fuses the elementwise work. AdamP's segment sums are left to TensorFlow's own kernels.
        self._measure, self._update = (
            Graph(graph, self._project is None) for graph in (self._measure_graph, self._update_graph)
        )

    def measure(self, gradient: tf.Tensor, scale: float) -> tuple[tf.Tensor, tf.Tensor]:
        """`scale` times `gradient`, 0 where frozen; and its norm, followed by the norm of each of `flows`."""
        return self._measure(gradient, np.float32(scale))

    def apply(self, gradient: tf.Tensor, norm: float, lr: float, t: int, ema_t: int) -> None:
        """Make update number `t` (from 1; `ema_t` for the average) with what `measure` gave."""
        options = self.options
        ema_decay = min(options.ema_decay, (1 + ema_t) / (10 + ema_t) if options.ema_ramp else 1)
        scalars = [norm, lr, 1 - options.beta1**t, 1 - options.beta2**t, 1 - ema_decay]
        self._update(gradient, np.array(scalars, np.float32))

    def tensor(self, group: str) -> tf.Tensor:
        return tf.convert_to_tensor(self.vectors[group])

    def array(self, group: str) -> np.ndarray:
        """A read-only view; on a CPU nothing is copied."""
        return np.asarray(memoryview(self.tensor(group)))

    def _measure_graph(self, gradient: tf.Tensor, scale: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        gradient = self._masked(gradient * scale)
        squares = dict.fromkeys(self.flows, 0.0)
        for (flow, _), part in zip(self._runs, tf.split(gradient, [n for _, n in self._runs]), strict=True):
            squares[flow] += 2 * tf.nn.l2_loss(part)
        return gradient, tf.sqrt([tf.add_n(list(squares.values())), *squares.values()])

    def _update_graph(self, gradient: tf.Tensor, scalars: tf.Tensor) -> None:
        norm, lr, correction1, correction2, ema_rate = tf.unstack(scalars)
        limit, (weights, ema, _, _) = self.options.max_grad_norm, self.vectors.values()
        clipped = gradient * (limit / tf.maximum(norm, limit)) if limit else gradient
        weights.assign_sub(lr * self._masked(self._direction(clipped, correction1, correction2)))
        ema.assign_add(ema_rate * (weights - ema))

    def _direction(self, g: tf.Tensor, correction1: tf.Tensor, correction2: tf.Tensor) -> tf.Tensor:
        """Advance the slots, and return p + weight_decay w."""
        options, (w, _, m, v) = self.options, self.vectors.values()
        m.assign_add((1 - options.beta1) * (g - m))
        if options.optimizer == "adamax":
            v.assign(tf.maximum(options.beta2 * v, tf.abs(g)))
            p = m / correction1 / (v + options.epsilon)
        else:
            v.assign_add((1 - options.beta2) * (tf.square(g) - v))
            p = m / correction1 / (tf.sqrt(v / correction2) + options.epsilon)
        decay = options.weight_decay
        if self._project:
            p, decay_ratio = self._project(w, g, p)
            decay *= decay_ratio
        return p + decay * w if options.weight_decay else p

    def _masked(self, vector: tf.Tensor) -> tf.Tensor:
        return vector if self._trainable is None else tf.where(self._trainable, vector, 0.0)


def select(paths: Collection[str], prefixes: Iterable[str], flag: str) -> set[str]:
    """The `paths` under any of `prefixes`. Names match whole: "flow/1" does not cover "flow/10"."""
    chosen: set[str] = set()
    for prefix in prefixes:
        under = {path for path in paths if f"{path}/".startswith(prefix.rstrip("/") + "/")}
        if not under:
            depth = prefix.rstrip("/").count("/") + 1
            raise unknown(f"{flag} path", prefix, {"/".join(path.split("/")[:depth]) for path in paths})
        chosen |= under
    return chosen


class _Projection:
    """AdamP's projection, for all parameters at once.

    A parameter of two or more axes counts as scale-invariant if |cos(w, g)| < DELTA / sqrt(n) in each of
    its output channels (the last axis) of n values; failing that, if the same holds for it as a whole.
    The step then loses its component along w, in each channel or as a whole, and weight decay is cut.
    """

    DELTA = 0.1
    DECAY_RATIO = 0.1
    EPSILON = 1e-8

    def __init__(self, shapes: list[tuple[int, ...]]) -> None:
        sizes = np.array([math.prod(shape) for shape in shapes])
        widths = np.array([shape[-1] if len(shape) > 1 else 1 for shape in shapes])
        firsts = np.cumsum(widths) - widths
        channels = [f + np.arange(n) % w for f, n, w in zip(firsts, sizes, widths, strict=True)]
        self.channel = tf.constant(np.concatenate(channels, dtype=np.int32))  # of each value
        self.parameter = np.repeat(np.arange(len(shapes)), widths)  # of each channel
        self.count = len(shapes)
        self.eligible = np.repeat([len(shape) > 1 for shape in shapes], widths)
        self.channel_size = np.repeat(sizes / widths, widths).astype(np.float32)
        self.parameter_size = np.repeat(sizes, widths).astype(np.float32)

    def __call__(self, w: tf.Tensor, g: tf.Tensor, p: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The projected `p`, and the factor on weight decay; all flat."""

        def over_parameter(per_channel: tf.Tensor) -> tf.Tensor:
            return tf.gather(
                tf.math.unsorted_segment_sum(per_channel, self.parameter, self.count), self.parameter
            )

        def view(sums: list[tf.Tensor], n: np.ndarray) -> tuple[tf.Tensor, tf.Tensor]:
            ww, gg, wg, wp = sums
            cosine = tf.abs(wg) / (tf.sqrt(ww) + self.EPSILON) / (tf.sqrt(gg) + self.EPSILON)
            misses = over_parameter(tf.cast(cosine >= self.DELTA / np.sqrt(n), tf.float32))
            return tf.equal(misses, 0) & self.eligible, wp / tf.square(tf.sqrt(ww) + self.EPSILON)

        products = (w * w, g * g, w * g, w * p)
        sums = [tf.math.unsorted_segment_sum(x, self.channel, len(self.parameter)) for x in products]
        by_channel, channel_share = view(sums, self.channel_size)
        as_whole, whole_share = view([over_parameter(x) for x in sums], self.parameter_size)
        along_w = tf.where(by_channel, channel_share, tf.where(as_whole, whole_share, 0.0))
        decay_ratio = tf.where(by_channel | as_whole, self.DECAY_RATIO, 1.0)
        return p - tf.gather(along_w, self.channel) * w, tf.gather(decay_ratio, self.channel)
