"""The check that every built-in bijection passes, for use on your own."""

import numpy as np

from flows.backend import tf
from flows.bijections.base import Bijection, Shapes, Value
from flows.bijections.jacobian import flat, image, jacobian
from flows.nn import scope
from flows.nn.layout import Layout, bind, randomize
from flows.nn.module import Shape

MAX_ELEMENTS = 1024  # the full Jacobian has the square of this


def check_bijection(
    bijection: Bijection,
    shape: Shapes,
    context_shape: Shape | None = None,
    *,
    between: tuple[float, float] | None = None,
    perturbation: float = 0.1,
    tolerance: float = 1e-7,
    seed: int = 0,
) -> None:
    """Raise AssertionError unless a newly made `bijection` is what it claims, in float64, on two inputs.

    It is built for `shape`, initialised, and its weights are perturbed, since a layer at its initial identity
    passes anything. Then: the log-determinant must equal that of the full autodiff Jacobian, images must not
    affect each other, and the inverse must give back the input and the opposite log-determinant.

    Inputs are standard normal, or uniform `between` two bounds.
    """
    rng = np.random.default_rng(seed)

    def draw(shape: Shapes, count: int, bounds: tuple[float, float] | None = None) -> Value:
        if isinstance(shape, list):
            return [draw(item, count, bounds) for item in shape]
        size = (count, *shape)
        return tf.constant(rng.uniform(*bounds, size) if bounds else rng.standard_normal(size))

    def inputs(count: int) -> tuple[Value, tf.Tensor | None]:
        return draw(shape, count, between), draw(context_shape, count) if context_shape else None

    declared = bijection.build(shape, context_shape)
    Layout(bijection)  # refuses a layer that is used twice
    randomize(bijection, seed, tf.float64)
    with scope.using(initializing=True):
        bijection.forward(*inputs(32))
    weights = np.concatenate([[], *(np.ravel(p.value) for p in bijection.parameters().values())])
    weights += perturbation * rng.standard_normal(weights.size)

    x, context = inputs(2)
    size = flat(x).shape[1]
    if size > MAX_ELEMENTS:
        raise ValueError(f"{size} elements are too many for a full Jacobian: use at most {MAX_ELEMENTS}")

    def close(found: Value, expected: Value, problem: str) -> None:
        assert np.shape(found) == np.shape(expected), f"{problem}: shape {np.shape(found)}"
        np.testing.assert_allclose(found, expected, tolerance, tolerance, equal_nan=False, err_msg=problem)

    with bind(bijection, tf.constant(weights)):
        y, logdet = bijection.forward(x, context)
        assert _shapes(y) == declared, f"build promised {declared}, but forward gave {_shapes(y)}"
        assert flat(y).shape[1] == size, f"{size} elements went in, but {flat(y).shape[1]} came out"
        for row in range(2):
            alone = image([x, context], row)
            close(
                flat(bijection.forward(*alone)[0])[0],
                flat(y)[row],
                "an image's output depends on the rest of the batch",
            )
            assert np.shape(logdet) == (2,), f"logdet must have shape [N], not {np.shape(logdet)}"
            matrix = jacobian(lambda *inputs: bijection.forward(*inputs)[0], alone[0], alone[1])
            close(logdet[row], np.linalg.slogdet(matrix)[1], "logdet is not that of the Jacobian")
        back, inverse_logdet = bijection.inverse(y, context)
    close(flat(back), flat(x), "the inverse does not give back the input")
    close(inverse_logdet, -logdet, "the inverse's logdet is not the opposite of the forward one")


def _shapes(value: Value) -> Shapes:
    return [_shapes(item) for item in value] if isinstance(value, list | tuple) else tuple(value.shape[1:])
