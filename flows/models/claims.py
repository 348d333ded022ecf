"""What a layer claims, each against a truth that the layer has no say in.

Each function raises a `Fault` with both figures, or returns whether the numbers were sound enough to judge.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from flows.backend import tf
from flows.bijections.base import Bijection, Context, Shapes, Value, check_logdet_shape
from flows.bijections.coupling import Elementwise
from flows.bijections.jacobian import Map, flat, image, jacobian
from flows.models.densities import Density, StandardNormal
from flows.models.lifts import Lift
from flows.nn.module import Fault

LOGDET_ERROR = 1e-4  # nats per value, which leaves room for an epsilon inside a logarithm
VALUE_ERROR = 1e-3  # relative, which leaves room for an inverse that iterates
HUGE = 1e4  # past this a perturbed layer has blown up, and rounding says more than its formula does
RARELY = 0.01  # the share of values that may be off, as where a safeguard clips a far tail


def images_apart(layer: object, run: Callable[..., Any], inputs: tuple[Any, ...]) -> bool:
    """An image's result is the same alone as in its batch."""
    result = run(*inputs)
    if isinstance(layer, Bijection):
        check_logdet_shape(layer, inputs[0], result)
    tensors = [item for item in tf.nest.flatten([inputs, result]) if tf.is_tensor(item)]
    if len({tuple(item.shape[:1]) for item in tensors}) != 1 or not tensors[0].shape[:1]:
        return True  # an inner layer that does not work on batches; its parent is checked
    for together, alone in zip(*map(tf.nest.flatten, (result, run(*image(inputs, 0)))), strict=True):
        if not tf.is_tensor(together):
            continue
        if not _sound(together[0], HUGE * np.size(tensors[0][0])):
            return False
        if off := _off(alone[0], together[0], VALUE_ERROR):
            raise Fault(
                layer,
                f"an image's result depends on the rest of its batch, or on chance: it is {off[0]:.5g} alone "
                f"and {off[1]:.5g} beside others",
            )
    return True


def invertible(layer: Bijection, x: Value, context: Context = None) -> bool:
    """`inverse`, if there is one, gives back the input and the opposite log-determinant."""
    y, logdet = layer.forward(x, context)
    if flat(y).shape != flat(x).shape:
        raise Fault(layer, f"{flat(x).shape[1]} values went in, but {flat(y).shape[1]} came out")
    with contextlib.suppress(NotImplementedError):
        back, opposite = check_logdet_shape(layer, y, layer.inverse(y, context))
        if not _sound(flat(back)):
            return False
        if off := _off(flat(back), flat(x), VALUE_ERROR, RARELY):
            raise Fault(layer, f"its inverse gives back {off[0]:.5g} for the input {off[1]:.5g}")
        size = flat(x).shape[1]
        if off := _off(opposite / size, -logdet / size, VALUE_ERROR):
            found, expected = (size * figure for figure in off)
            raise Fault(
                layer, f"the log-determinant of its inverse is {found:.6g}, and should be {expected:.6g}"
            )
    return True


def log_determinant(layer: Bijection, x: Value, context: Context = None) -> bool:
    claimed = float(layer.forward(x, context)[1][0])
    true = _true_logdet(lambda *inputs: layer.forward(*inputs)[0], x, context, claimed)
    if true is not None and true != claimed:
        raise Fault(layer, f"its log-determinant is {claimed:.6g}, but that of its Jacobian is {true:.6g}")
    return true is not None


def log_q(layer: Lift, noise: tf.Tensor, context: Context = None) -> bool:
    """log q = log N(noise) - log|det ∂value/∂noise|."""
    log_noise, claimed = float(StandardNormal().log_prob(noise)[0]), float(layer.draw(noise, context)[1][0])
    true = _true_logdet(lambda *inputs: layer.draw(*inputs)[0], noise, context, log_noise - claimed)
    if true is not None and true != log_noise - claimed:
        raise Fault(layer, f"its log q is {claimed:.6g}, but by its Jacobian it is {log_noise - true:.6g}")
    return true is not None


def _true_logdet(function: Map, x: Value, context: Context, claimed: float) -> float | None:
    """`claimed` itself if the Jacobian bears it out; None if there are no finite numbers to compare."""
    found = []
    for step in (0.0, 1e-6):  # a hand-written or stopped gradient must not condemn a right formula
        try:
            matrix = jacobian(function, x, context, step)
        except LookupError:  # an operation without a gradient
            continue
        if not (math.isfinite(claimed) and _sound(matrix, HUGE**2)):
            return None
        found.append(float(np.linalg.slogdet(matrix)[1]))
        if abs(found[-1] - claimed) <= LOGDET_ERROR * len(matrix):
            return claimed
    return found[0]


def inside_unit_cube(layer: Lift, noise: tf.Tensor, context: Context = None) -> bool:
    """A dequantizer that leaves the cube takes probability that belongs to other images."""
    for scale in (1, -1, 3, -3):
        u = layer.draw(scale * noise, context)[0].numpy()
        if len(outside := u[(u < -1e-6) | (u > 1 + 1e-6)]):
            worst = outside[np.argmax(abs(outside - 0.5))]
            raise Fault(layer, f"a dequantizer must stay between 0 and 1, but it drew {worst:.5g}")
    return True


def elementwise(layer: Elementwise, seen: tf.Tensor) -> bool:
    """Slope and inverse at many points, also far out, unless the inputs `seen` all lie in [0, 1]."""
    rng, size, dtype = np.random.default_rng(0), 2048, seen.dtype
    unit = np.min(seen) >= 0 and np.max(seen) <= 1
    x = tf.constant(rng.random(size) if unit else 2.5 * rng.standard_normal(size), dtype)
    for spread in (0.5, 1.5):
        h = tf.constant(spread * rng.standard_normal((layer.count, size)), dtype)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y, log_slope = layer.apply(x, h)
        slope = tape.gradient(y, x, unconnected_gradients="zero").numpy()
        rise = (layer.apply(x + 1e-6, h)[0] - layer.apply(x - 1e-6, h)[0]).numpy() / 2e-6
        usable = (np.abs(log_slope) < 7) & (np.abs(y) < HUGE)
        if np.mean(slope * (layer.apply(x + 2 * (not unit), h)[0] - y) < -1e-9) > RARELY / 2:
            raise Fault(
                layer, f"it both rises and falls, with slopes from {slope.min():.3g} to {slope.max():.3g}"
            )
        with np.errstate(divide="ignore"):
            offs = [_off(log_slope[usable], np.log(abs(s[usable])), 1e-3, RARELY) for s in (slope, rise)]
        if offs[0] and offs[1]:
            raise Fault(
                layer, f"its log-slope is {offs[0][0]:.5g} where that of its Jacobian is {offs[0][1]:.5g}"
            )
        if off := _off(layer.apply(x[:8], h[:, :8])[0][usable[:8]], y[:8][usable[:8]], VALUE_ERROR):
            raise Fault(layer, f"a value depends on the rest of its batch: {off[0]:.5g}, or {off[1]:.5g}")
        with contextlib.suppress(NotImplementedError):
            back, opposite = layer.undo(y, h)
            if off := _off(back[usable], x[usable], VALUE_ERROR, RARELY):
                raise Fault(layer, f"its inverse gives back {off[0]:.5g} for the input {off[1]:.5g}")
            if off := _off(opposite[usable], -log_slope[usable], 10 * VALUE_ERROR, RARELY):
                raise Fault(
                    layer, f"the log-slope of its inverse is {off[0]:.5g}, and should be {off[1]:.5g}"
                )
    return True


def normalised(base: Density, latent: Shapes) -> None:
    """Where the elements are alike and independent, the density of one integrates to 1."""
    while isinstance(latent, list):
        latent = latent[0]
    size, rng = math.prod(latent), np.random.default_rng(0)
    grid = 0.1 * np.sinh(np.linspace(-15, 15, 1201))

    def log_prob(rows: np.ndarray) -> np.ndarray:
        y = tf.reshape(tf.constant(np.broadcast_to(rows, (len(rows), size)), tf.float32), [-1, *latent])
        return np.asarray(check_logdet_shape(base, y, (y, base.log_prob(y)))[1], float)

    each = np.concatenate([log_prob(rows[:, None]) for rows in np.array_split(grid, 1 + size // 4096)]) / size
    mixed = rng.choice(np.flatnonzero(each > np.nanmax(each) - 5), (2, size))
    if off := _off(log_prob(grid[mixed])[:1], log_prob(grid[mixed[:1]]), VALUE_ERROR):
        raise Fault(
            base, f"an image's result depends on the rest of its batch: {off[0]:.5g}, or {off[1]:.5g}"
        )
    if _off(log_prob(grid[mixed]) / size, each[mixed].mean(1), 1e-4):
        return
    density = np.nan_to_num(np.exp(each))
    mass = np.sum((density[1:] + density[:-1]) / 2 * np.diff(grid))
    jumps = np.max(np.abs(np.diff(density, 2)) * np.diff(grid)[1:])
    if not abs(mass - 1) <= 1e-3 + 2 * min(jumps, 0.05):
        raise Fault(base, f"the density of one element must integrate to 1, and integrates to {mass:.5g}")


def _sound(values: Any, limit: float = HUGE) -> bool:
    return bool((np.abs(values) < limit).all())


def _off(found: Any, expected: Any, error: float, share: float = 0.0) -> tuple[float, float] | None:
    """A typical pair that differs by more than `error`, if more than this `share` of them do."""
    found, expected = np.ravel(found), np.ravel(expected)
    wrong = np.flatnonzero(~np.isclose(found, expected, rtol=error, atol=error, equal_nan=True))
    return (found[wrong[0]], expected[wrong[0]]) if len(wrong) > share * len(found) else None
