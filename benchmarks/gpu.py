"""What a training step of each preset asks of a GPU, at its published batch: the table in gpu.md.

    python -m benchmarks.gpu [--presets NAME ...] [--counts module:function]

Each preset trains for three steps on random images, then validates and draws a grid, in a process of its own.
"""

import json
import pkgutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import tyro

COLUMNS = ("batch", "micro-batch", "XLA calls", "launches", "waits", "peak GB")


@dataclass(frozen=True)
class Flags:
    presets: tuple[str, ...] = ()
    """By default all."""
    counts: str | None = None
    """A function that gives the driver's `launches` and `waits` since its last call, as a dict."""


def measure(name: str, counter: str | None) -> dict[str, Any]:
    counts = pkgutil.resolve_name(counter) if counter else dict

    import flows
    from flows.backend import tf
    from flows.models.registry import presets

    found: dict[str, Any] = {}

    def after_step(trainer: Any) -> None:
        """The last step's figures stand, since earlier ones include the search for a micro-batch."""
        batch, gradients = trainer.config.total_bs, trainer.gradients
        *_, traced = gradients._graphs[False]._traced.values()
        calls = sum("_XlaMustCompile" in op.node_def.attr for op in traced.graph.get_operations())
        size = gradients.size(batch)
        calls = -(-batch // size) * (1 if trainer.model.one_program else calls)
        found.update(counts(), **{"batch": batch, "micro-batch": size, "XLA calls": calls})

    shape = presets()[name].shape or ((64, 64, 3) if name == "tarflow" else (32, 32, 3))
    with tempfile.TemporaryDirectory() as folder:
        for split, count in ("train", 512), ("valid", 256):
            images = np.random.default_rng(count).integers(256, size=(count, *shape), dtype=np.uint8)
            np.save(f"{folder}/{split}_{shape[0]}x{shape[1]}.npy", images)
        flows.train(model=name, data=folder, logdir=f"{folder}/run", steps=3, iw_samples=0, hooks=after_step)
    return found | {"peak GB": round(tf.config.experimental.get_memory_info("GPU:0")["peak"] / 1e9, 1)}


def main(flags: Flags) -> None:
    from flows.models.registry import presets

    print(f"| preset | {' | '.join(COLUMNS)} |\n|---{'|---' * len(COLUMNS)}|")
    for name in flags.presets or presets():
        program = f"import json, benchmarks.gpu as gpu; print(json.dumps(gpu.measure{name, flags.counts}))"
        output = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE).stdout
        found = json.loads(output.splitlines()[-1]) if output else {}
        print(f"| `{name}` | {' | '.join(str(found.get(column, '')) for column in COLUMNS)} |", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Flags))
