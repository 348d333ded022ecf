"""How much memory a traced graph needs at least, found without running it."""

import collections
import itertools

from flows.backend import tf

# Operations that may hand on their inputs' buffers, and inputs, which exist already.
_ALIASES = {"Identity", "IdentityN", "StopGradient", "Reshape", "SplitV", "ExpandDims", "Squeeze"}
_GIVEN = {"Placeholder", "ReadVariableOp", "Const"}


def peak_bytes(graph: tf.Graph) -> int:
    """The most that the operations' results take at once, in the order in which they were traced.

    What an operation needs while it runs is not counted, so neither is anything inside an XLA program.
    """
    operations = graph.get_operations()
    owner: dict[str, str | None] = {}
    born, last_read = {}, {}
    for time, operation in enumerate(operations):
        last_read.update({owner.get(tensor.name): time for tensor in operation.inputs})
        for i, tensor in enumerate(operation.outputs):
            if operation.type in _ALIASES:
                source = operation.inputs[i if operation.type == "IdentityN" else 0]
                owner[tensor.name] = owner.get(source.name)
            elif operation.type not in _GIVEN and (tensor.dtype.is_floating or tensor.dtype.is_integer):
                owner[tensor.name] = tensor.name
                born[tensor.name] = time, (tensor.shape.num_elements() or 0) * tensor.dtype.size
    changes: collections.Counter[int] = collections.Counter()
    for name, (time, size) in born.items():
        changes[time] += size
        changes[last_read.get(name, time) + 1] -= size
    return max(itertools.accumulate(changes[time] for time in sorted(changes)), default=0)
