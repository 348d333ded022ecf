"""The check that a user's own code passes before it is trained or evaluated.

A twin of the model is initialised on a few images, while the inputs of each of the user's layers are noted.
Each layer is then run alone on those inputs, innermost first, with its weights perturbed, since a layer at
its initial identity passes anything. `claims` holds what a layer must satisfy.
"""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from flows.backend import tf
from flows.bijections.base import Bijection
from flows.bijections.coupling import Elementwise
from flows.bijections.jacobian import flat
from flows.errors import FlowsError
from flows.models import claims
from flows.models.bound import build_forward
from flows.models.graphs import ModelGraphs
from flows.models.lifts import Lift
from flows.models.probe import probe_images
from flows.nn import scope
from flows.nn.layout import bind
from flows.nn.module import HOW_TO_DECLARE, Fault, Module, Parameter, naming_faults

log = logging.getLogger("flows")

IMAGES = 4
QUICK_JACOBIAN = 512  # values per image; a layer with more is first tried in a model of smaller images
LARGEST_JACOBIAN = 12_288  # 64 × 64 × 3, which takes 1.2 GB
SMALL_SIDES = (6, 12, 8, 16)  # those that a layer is least likely to have hard-coded come first
PERTURBATIONS = (1.0, 0.1, 0.0)  # the next is tried where the layer overflows
METHODS = ("forward", "__call__", "context", "draw")


@dataclasses.dataclass(frozen=True)
class Call:
    layer: Any
    method: str
    inputs: tuple[Any, ...]
    named: dict[str, Any]

    @property
    def arguments(self) -> tuple[Any, ...]:
        return *self.inputs, *self.named.values()

    @property
    def has_logdet(self) -> bool:
        return self.is_bijection or (isinstance(self.layer, Lift) and self.method == "draw")

    @property
    def is_bijection(self) -> bool:
        return isinstance(self.layer, Bijection) and self.method == "forward"


def check_model(model: ModelGraphs) -> None:
    """Raise a FlowsError that names the layer, unless every layer of the user's is what it claims."""
    stored = {parameter: parameter.stored for parameter in model.parts.parameters().values()}
    try:
        with tf.device("CPU"):
            _check(model)
    except FlowsError as error:
        raise FlowsError(f"{error}. If you are sure that it is right, pass --no-check") from None
    finally:  # a constructor may hand out the same layers to the twin
        for parameter, value in stored.items():
            parameter.stored = value


def _check(model: ModelGraphs) -> None:
    small = functools.cache(lambda: _on_small_images(model))
    passed_small = functools.cache(lambda: _verdicts((small() or (None, []))[1]))
    size_matters = any(isinstance(layer, Bijection | Lift) for layer in _users_layers(model))
    twin, calls = (None if size_matters else small()) or _initialized(model, model.shape)
    with naming_faults(twin.parts):
        for call in calls:
            _on_perturbed(call, _check_alone)
            if not call.has_logdet:
                continue
            if call.layer is twin.parts.dequant_flow:
                _on_perturbed(call, lambda call: claims.inside_unit_cube(call.layer, *call.arguments))
            size = flat(call.inputs[0]).shape[1]
            if size > QUICK_JACOBIAN and (verdict := passed_small().get(type(call.layer))) is not None:
                if verdict is True:
                    continue
                if size > LARGEST_JACOBIAN:  # otherwise the real size decides: it may be made for that alone
                    raise Fault(call.layer, f"{verdict}, on small images")
            if size <= LARGEST_JACOBIAN:
                _on_perturbed(call, _check_logdet)
            else:
                name = type(call.layer).__name__
                log.warning(
                    "%s is too large for its log-determinant to be checked, and has no small form", name
                )
        if _is_users(model.parts.base):
            claims.normalised(model.parts.base, model.parts.latent_shape)
    if twin.parts.exact:
        _check_exact(twin)


def _on_small_images(model: ModelGraphs) -> tuple[ModelGraphs, list[Call]] | None:
    for side in (side for side in SMALL_SIDES if side**2 < model.shape[0] * model.shape[1]):
        with contextlib.suppress(Exception):  # not made for this size; a real fault shows again at its own
            return _initialized(model, (side, side, model.shape[2]))
    return None


def _verdicts(calls: list[Call]) -> dict[type, bool | str]:
    """For each class of layer: True, or what is wrong with its log-determinant."""
    verdicts: dict[type, bool | str] = {}
    for call in calls:
        if call.has_logdet and verdicts.setdefault(type(call.layer), True) is True:
            try:
                _on_perturbed(call, _check_logdet)
            except Fault as fault:
                verdicts[type(call.layer)] = fault.problem
    return verdicts


def _initialized(model: ModelGraphs, shape: Any) -> tuple[ModelGraphs, list[Call]]:
    """A twin for images of `shape`, and a call to each distinct layer of the user's, innermost first."""
    twin = ModelGraphs(dataclasses.replace(model.spec, shape=shape), model.code)
    own = _users_layers(twin)
    with naming_faults(twin.parts):
        known = {id(member) for _, member in twin.parts.walk()}
        for holder in [*own, twin.parts.base]:
            _refuse_strangers(holder, known)
        calls: dict[Any, Call] = {}
        if own:
            with _noting(own, calls):
                _forward(twin, init=True)
    return twin, list(calls.values())


def _forward(twin: ModelGraphs, **options: Any) -> tf.Tensor:
    levels = probe_images(twin.shape, twin.levels, IMAGES)
    levels[1::2] = np.random.default_rng(0).integers(twin.levels, size=levels[1::2].shape)
    labels = np.arange(IMAGES) % (twin.spec.classes or 1)
    return build_forward(**twin.arguments(levels, labels, tf.float32), **options).log_weight


def _users_layers(model: ModelGraphs) -> list[Module]:
    return [member for _, member in model.parts.walk() if isinstance(member, Module) and _is_users(member)]


def _is_users(layer: object) -> bool:
    return type(layer).__module__.partition(".")[0] != "flows"


def _refuse_strangers(layer: Any, known: set[int]) -> None:
    """Refuse weights that `layer` holds and the model does not know."""
    for name, value in vars(layer).items():
        for item in [value] if isinstance(value, tf.Module) else _items(value):
            keras = any("keras" in kind.__module__.split(".")[0] for kind in type(item).__mro__)
            if isinstance(item, tf.Variable | tf.Module) or (keras and hasattr(item, "trainable")):
                raise Fault(layer, f"self.{name} holds a {type(item).__name__}. {HOW_TO_DECLARE}")
            if isinstance(item, Module | Parameter) and item.size and id(item) not in known:
                raise Fault(layer, f"self.{name} was not registered. {HOW_TO_DECLARE}")


def _items(value: Any) -> list[Any]:
    if not isinstance(value, dict | list | tuple):
        return [value]
    return [
        item for inner in (value.values() if isinstance(value, dict) else value) for item in _items(inner)
    ]


@contextlib.contextmanager
def _noting(layers: list[Module], calls: dict[Any, Call]) -> Iterator[None]:
    """Fill `calls` as the `layers` return, and refuse one that reads a variable."""
    ours = set(map(id, layers))

    def noting(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(layer: Any, *inputs: Any, **named: Any) -> Any:
            with tf.GradientTape() as tape:
                result = original(layer, *inputs, **named)
            for variable in tape.watched_variables():
                raise Fault(layer, f"it reads the variable {variable.name}. {HOW_TO_DECLARE}")
            if id(layer) in ours:
                shapes = [getattr(item, "shape", None) for item in _items(inputs)]
                calls.setdefault((_likeness(layer), method, str(shapes)), Call(layer, method, inputs, named))
            return result

        return call

    with contextlib.ExitStack() as undo:
        kinds = set(map(type, layers))
        methods = [(k, name, getattr(k, name)) for k in kinds for name in METHODS if name in dir(k)]
        for kind, name, original in methods:
            undo.callback(
                *((setattr, kind, name, vars(kind)[name]) if name in vars(kind) else (delattr, kind, name))
            )
            setattr(kind, name, noting(name, original))
        yield


def _likeness(layer: Module) -> Any:
    """Equal for layers of one class, structure and constants. Functions that they hold are not compared."""
    members = [layer, *(member for _, member in layer.walk())]
    constants = (bool, int, float, str, np.ndarray)
    return repr([(type(m), [v for v in _items(vars(m)) if isinstance(v, constants)]) for m in members])


def _on_perturbed(call: Call, check: Callable[[Call], bool]) -> None:
    """Run `check`, which says whether its numbers were finite, in float64 if the layer can."""

    def attempt(dtype: tf.DType) -> None:
        def cast(item: Any) -> Any:
            return tf.cast(item, dtype) if tf.is_tensor(item) and item.dtype.is_floating else item

        inputs, named = tf.nest.map_structure(cast, (call.inputs, call.named))
        for size in PERTURBATIONS:
            with bind(call.layer, tf.constant(_perturbed(call.layer, size), dtype)), scope.using(plain=True):
                if check(Call(call.layer, call.method, inputs, named)):
                    return
        log.warning(
            "%s overflows on the images of the check, so it is partly unchecked", type(call.layer).__name__
        )

    try:
        attempt(tf.float64)
    except (tf.errors.OpError, TypeError, ValueError):
        attempt(tf.float32)


def _perturbed(layer: Module, size: float) -> np.ndarray:
    """Its weights, moved by 0.2, or in a large matrix by as much as moves each output by about a half."""
    rng, pieces = np.random.default_rng(0), [np.zeros(0)]
    for parameter in layer.parameters().values():
        deviation = min(0.2, 0.5 / np.sqrt(np.prod(parameter.shape[:-1])))
        pieces.append(np.ravel(parameter.value) + size * deviation * rng.standard_normal(parameter.size))
    return np.concatenate(pieces)


def _check_alone(call: Call) -> bool:
    """The claims that cost a few passes, at any size."""
    layer = call.layer
    if isinstance(layer, Elementwise):
        return claims.elementwise(layer, call.inputs[0])
    if not claims.images_apart(
        layer, functools.partial(getattr(layer, call.method), **call.named), call.inputs
    ):
        return False
    if call.is_bijection:
        return claims.invertible(layer, *call.arguments)
    return True


def _check_logdet(call: Call) -> bool:
    claim = claims.log_determinant if call.is_bijection else claims.log_q
    return claim(call.layer, *call.arguments)


def _check_exact(twin: ModelGraphs) -> None:
    _forward(twin, init=True)
    first, second = (_forward(twin, seed=seed).numpy() for seed in (0, 1))
    if not np.allclose(first, second, rtol=2e-6, atol=1e-4 * twin.dims**0.5):
        raise FlowsError(
            f"the model says exact=True, but two draws for one image give log w = {first[0]:.5g} and "
            f"{second[0]:.5g}"
        )
