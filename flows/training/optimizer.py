"""One compiled update over flat vectors: clip, optimiser, moving average.

With gradient g, update count t, m <- b1 m + (1 - b1) g and m' = m / (1 - b1^t), the weights move by
w <- w - lr (p + weight_decay w), where p is

    adam, adamw   m' / (sqrt(v / (1 - b2^t)) + eps),  v <- b2 v + (1 - b2) g^2
    adamax        m' / (v + eps),                     v <- max(b2 v, |g|)
    adamp         Adam's, less its component along w where w is scale-invariant
    soap          Adam's, in the eigenbasis of the gradient's covariances (soap.py)

(Kingma and Ba 2015; Loshchilov and Hutter 2019; Heo et al. 2021).
"""

import itertools
import math
from collections.abc import Collection, Iterable

import numpy as np

from flows.backend import tf
from flows.distributed import Group
from flows.errors import FlowsError, unknown
from flows.models.batching import Graph
from flows.nn.layout import Layout
from flows.training.config import OptimizerOptions
from flows.training.soap import Eigenbases, renews_after

WEIGHTS = ("raw", "ema")


class Optimizer:
    """Holds the weights, their average and the `slots`: `vectors`, by their names in a checkpoint."""

    def __init__(self, options: OptimizerOptions, layout: Layout, group: Group | None = None) -> None:
        self.options, self.group, self.size = options, group or Group(), layout.size
        shapes, sizes = layout.shapes, [math.prod(shape) for shape in layout.shapes.values()]
        self.layouts = dict.fromkeys([*WEIGHTS, "optimizer/m", "optimizer/v"], layout)
        self.vectors = {name: tf.Variable(tf.zeros([self.size]), trainable=False) for name in self.layouts}
        self._soap = Eigenbases(layout, options.beta2) if options.optimizer == "soap" else None
        if self._soap:
            own = {"optimizer/covariance": self._soap.covariances, "optimizer/basis": self._soap.bases}
            self.vectors |= own
            self.layouts |= dict.fromkeys(own, self._soap.layout)
        self.slots = [name for name in self.vectors if name not in WEIGHTS]

        frozen = select(shapes, options.freeze, "--freeze")
        if len(frozen) == len(shapes):
            raise FlowsError("there is no parameter to train: use a model that has some, and --freeze fewer")
        self._trainable = tf.constant(np.repeat([p not in frozen for p in shapes], sizes)) if frozen else None

        runs = itertools.groupby(zip(shapes, sizes, strict=True), lambda entry: entry[0].split("/")[0])
        self._runs = [(flow, sum(size for _, size in run)) for flow, run in runs]
        self.flows = list(dict.fromkeys(flow for flow, _ in self._runs))
        self._project = _Projection(layout) if options.optimizer == "adamp" else None
        # XLA fuses the elementwise work. Segment sums and small products are left to TensorFlow's kernels.
        self._measure, self._update, self._move = (
            Graph(graph, self._project is None)
            for graph in (self._measure_graph, self._update_graph, self._move_graph)
        )
        self._direction, self._renew = Graph(self._direction_graph), Graph(self._renew_graph)

    def reset(self) -> None:
        """Forget all gradients."""
        for slot in self.slots:
            self.vectors[slot].assign(tf.zeros_like(self.vectors[slot]))
        if self._soap:
            self._soap.reset()

    def measure(self, gradient: tf.Tensor, scale: float) -> tuple[tf.Tensor, tf.Tensor]:
        """`scale` times `gradient`, 0 where frozen; and its norm, followed by the norm of each of `flows`."""
        return self._measure(gradient, np.float32(scale))

    def apply(self, gradient: tf.Tensor, norm: float, lr: float, t: int, ema_t: int) -> None:
        """Make update number `t` (from 1; `ema_t` for the average) with what `measure` gave."""
        options = self.options
        ema_decay = min(options.ema_decay, (1 + ema_t) / (10 + ema_t) if options.ema_ramp else 1)
        scalars = np.array([norm, lr, 1 - options.beta1**t, 1 - options.beta2**t, 1 - ema_decay], np.float32)
        if not self._soap:
            self._update(gradient, scalars)
            return
        # Eigenvectors depend on a machine's rounding, so rank 0 alone finds the step, and all take it.
        direction = self._direction(gradient, scalars) if self.group.is_chief else tf.zeros_like(gradient)
        self._move(self.group.sum(direction), scalars)
        if self.group.is_chief and renews_after(t):
            self._renew()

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
        self._move_graph(self._direction_graph(gradient, scalars), scalars)

    def _move_graph(self, direction: tf.Tensor, scalars: tf.Tensor) -> None:
        (_, lr, _, _, ema_rate), weights, ema = tf.unstack(scalars), self.vectors["raw"], self.vectors["ema"]
        weights.assign_sub(lr * self._masked(direction))
        ema.assign_add(ema_rate * (weights - ema))

    def _direction_graph(self, gradient: tf.Tensor, scalars: tf.Tensor) -> tf.Tensor:
        """Clip, advance the slots, and return p + weight_decay w."""
        norm, _, correction1, correction2, _ = tf.unstack(scalars)
        options, (w, _, m, v, *_) = self.options, self.vectors.values()

        def adam(g: tf.Tensor) -> tf.Tensor:
            m.assign_add((1 - options.beta1) * (g - m))
            if options.optimizer == "adamax":
                v.assign(tf.maximum(options.beta2 * v, tf.abs(g)))
                return m / correction1 / (v + options.epsilon)
            v.assign_add((1 - options.beta2) * (tf.square(g) - v))
            return m / correction1 / (tf.sqrt(v / correction2) + options.epsilon)

        limit, decay = options.max_grad_norm, options.weight_decay
        g = gradient * (limit / tf.maximum(norm, limit)) if limit else gradient
        p = self._soap.apply(g, adam) if self._soap else adam(g)
        if self._project:
            p, decay_ratio = self._project(w, g, p)
            decay *= decay_ratio
        return p + decay * w if options.weight_decay else p

    def _renew_graph(self) -> None:
        assert self._soap
        self._soap.renew(self.vectors["optimizer/m"], self.vectors["optimizer/v"])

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

    A parameter counts as scale-invariant if |cos(w, g)| < DELTA / sqrt(n) in each of its output channels
    of n > 1 values; failing that, if the same holds for it as a whole.
    The step then loses its component along w, in each channel or as a whole, and weight decay is cut.
    """

    DELTA = 0.1
    DECAY_RATIO = 0.1
    EPSILON = 1e-8

    def __init__(self, layout: Layout) -> None:
        shapes = [shape or (1,) for shape in layout.shapes.values()]
        axes = list(layout.outputs.values())
        sizes = np.array([math.prod(shape) for shape in shapes])
        widths = np.array([shape[axis] for shape, axis in zip(shapes, axes, strict=True)])
        firsts = np.cumsum(widths) - widths
        channels = [
            (first + np.indices(shape, sparse=True)[axis] + np.zeros(shape, int)).ravel()
            for first, shape, axis in zip(firsts, shapes, axes, strict=True)
        ]
        self.channel = tf.constant(np.concatenate(channels, dtype=np.int32))  # of each value
        self.parameter = np.repeat(np.arange(len(shapes)), widths)  # of each channel
        self.count = len(shapes)
        self.eligible = np.repeat(sizes > widths, widths)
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
