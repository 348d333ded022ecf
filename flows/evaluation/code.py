"""A digest of what a model computes, so that saved numbers never outlive an edit of its code."""

import functools
import hashlib
import secrets
from importlib import resources
from typing import Any

import numpy as np

from flows.backend import tf
from flows.models.model import Model

_PACKAGES = ("nn", "bijections", "models", "families")


def code_digest(model: Model) -> str:
    """Of this package's model code and, if the model has code of the user's, of the graph of its log w.

    The graph shows an edit wherever it was made: in a helper's module, a notebook or the environment.
    """
    digest = hashlib.sha256(_sources())
    if model.checked is not None:
        shapes = [(1, *shape) for shape in model.noise_shapes]
        function = tf.function(lambda *given: model.forward(*given).terms, autograph=False)
        traced = function.get_concrete_function(
            tf.TensorSpec(model.weights.shape, model.dtype),
            tf.TensorSpec((1, *model.shape), tf.uint8),
            [tf.TensorSpec(shape, model.dtype) for shape in shapes],
            tf.TensorSpec([1], tf.int32),
        )
        digest.update(_graph_digest(traced.graph.as_graph_def()))
        for constant in traced.captured_inputs:
            digest.update(
                secrets.token_bytes() if constant.dtype == tf.resource else np.asarray(constant).tobytes()
            )
    return digest.hexdigest()[:32]


@functools.cache
def _sources() -> bytes:
    folders = (resources.files(f"flows.{package}") for package in _PACKAGES)
    files = (file for folder in folders for file in sorted(folder.iterdir(), key=lambda file: file.name))
    return b"".join(file.read_bytes() for file in files if file.name.endswith(".py"))


def _graph_digest(graph: Any) -> bytes:
    """Of operations, constants and wiring. Names hold counters of the process, so places stand for them."""
    library = {function.signature.name: function for function in graph.library.function}

    @functools.cache
    def of_function(name: str) -> bytes:
        body = library[name]
        results = [body.ret[result.name] for result in body.signature.output_arg]
        return of_nodes(body.node_def, body.signature.input_arg, results)

    def of_nodes(nodes: Any, arguments: Any, results: list[str]) -> bytes:
        places = {item.name: place for place, item in enumerate([*arguments, *nodes])}

        def wires(names: Any) -> list[tuple[int, str]]:
            return [(places[node], port) for node, _, port in (n.lstrip("^").partition(":") for n in names)]

        digest = hashlib.sha256(repr(wires(results)).encode())
        for node in nodes:
            digest.update(repr((node.op, wires(node.input))).encode())
            if "PyFunc" in node.op:  # it calls back into Python, where nothing can be seen
                digest.update(secrets.token_bytes())
            for name, value in sorted(node.attr.items()):
                if called := [f.name for f in (value.func, *value.list.func) if f.name]:
                    digest.update(b"".join(map(of_function, called)))
                elif not name.startswith(("_", "config", "executor")):
                    digest.update(value.SerializeToString(deterministic=True))
        return digest.digest()

    return of_nodes(graph.node, (), [])
