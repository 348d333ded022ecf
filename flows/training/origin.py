"""Where a new run's model and weights come from: initialisation on the data, or another checkpoint."""

import hashlib
import logging
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from flows.backend import tf
from flows.errors import FlowsError
from flows.models.load import pack_group, require_unedited
from flows.models.model import Model
from flows.run_layout import HIDDEN_PATH, Record
from flows.runs.checkpoints import Checkpoint, newest_checkpoint, read_checkpoint
from flows.training.batches import TrainingExamples
from flows.training.config import OriginOptions, TrainConfig
from flows.training.optimizer_step import WEIGHTS, Updater, select
from flows.training.resume import load_vectors
from flows.training.state import FIRST_LOSS_SCALE, State

log = logging.getLogger("flows")


def read_source(origin: OriginOptions) -> Checkpoint | None:
    """The checkpoint to start from, without its tensors. Of a run, one restores the newest."""
    if origin.restore_checkpoint:
        return read_checkpoint(newest_checkpoint(origin.restore_checkpoint), groups=())
    return read_checkpoint(origin.init_from, groups=()) if origin.init_from else None


def source_id(source: Checkpoint) -> str:
    """Its run's id and its step. A checkpoint of no run is known by the checksums in its header."""
    with open(source.path or "", "rb") as file:
        header = file.read(int.from_bytes(file.read(8), "little"))
    return f"{source.run_id or hashlib.sha256(header).hexdigest()[:32]}:{source.step}"


def require_same_source(stored: Record, origin: OriginOptions) -> None:
    """A resume need not name the checkpoint that the run began from, and it may be gone. But no other."""
    for name in ("restore_checkpoint", "init_from"):
        if not (path := getattr(origin, name)):
            continue
        was, is_same = stored.get("started_from") or "", bool(stored.get(name))
        if is_same and ":" not in was:  # only its path is known, and it may have moved
            is_same = Path(stored[name]).name in (path.resolve().name, path.name, HIDDEN_PATH)
        elif is_same and path.exists():
            now = source_id(read_checkpoint(newest_checkpoint(path), groups=()))
            is_same = was.split(":")[0] == now.split(":")[0] if path.is_dir() else was == now
        if not is_same:
            raise FlowsError(
                f"the run in --logdir did not begin with --{name.replace('_', '-')} {path}: leave that out "
                "to continue it, or choose another --logdir"
            )


def begin(
    config: TrainConfig,
    source: Checkpoint | None,
    model: Model,
    optimizer: Updater,
    examples: TrainingExamples,
) -> State:
    """Give the optimiser the run's first weights, and return the state to go with them."""
    origin, state = (
        config.origin,
        State(loss_scale=FIRST_LOSS_SCALE if config.precision == "float16" else 1.0),
    )
    optimizer.reset()
    if source and origin.restore_checkpoint:
        _restore(source, config.last_step(len(examples.images)), model, optimizer, state)
        return state
    if source and not origin.init_only:
        weights = _all_weights(source, origin.init_weights, model)
    else:
        batch = examples.sample(config.init_bs)
        log.info("initialising the weights on %d images", len(batch))
        model.initialize(model.space.to_model(batch.x), config.seed, batch.condition)
        weights = _with_parts_of(source, origin, model) if source else model.weights
    for group in WEIGHTS:
        optimizer.vectors[group].assign(weights)
    return state


def _restore(
    source: Checkpoint, last_step: int | None, model: Model, optimizer: Updater, state: State
) -> None:
    """Take over another run's step, weights and, where it fits, the optimiser's state."""
    path = Path(source.path or "")
    if last_step is not None and last_step < source.step:
        raise FlowsError(
            f"{path} is at step {source.step}, past this run's last step, {last_step}: --steps is a "
            f"total, so give more than {source.step}, or use --init-from to count from 0"
        )
    state.step = state.first_step = state.ema_steps = source.step
    load_vectors(optimizer, path, WEIGHTS)
    require_unedited(model, source, "raw", optimizer.tensor("raw"))
    if optimizer.can_continue((source.config or {}).get("optimizer", "adam"), source.groups):
        load_vectors(optimizer, path, optimizer.slots)
        before = State.of(source)
        state.optimizer_steps, state.warmup_from = before.optimizer_steps, before.warmup_from
        state.ema_steps = source.state.get("ema_steps", source.step)
    else:
        log.warning("%s holds no state for this optimiser, which starts afresh with a new warm-up", path)
        state.warmup_from = source.step
    log.info("restored step %d from %s", source.step, path)


def _all_weights(source: Checkpoint, group: str, model: Model) -> np.ndarray:
    stored = read_checkpoint(source.path or "", [group])
    if stored.spec.shape != model.shape:
        model.require_any_size(stored.spec.shape, model.shape)
    try:
        weights = pack_group(model.layout, stored, group)
    except FlowsError as error:
        raise FlowsError(f"{error}; to take the parts that do fit, name them with --init-only") from error
    spec, was = model.spec, stored.spec  # other settings or sizes compute something else
    if replace(was, dropout_p=spec.dropout_p, model_args=spec.model_args | was.model_args) == spec:
        require_unedited(model, stored, group, weights)
    log.info("loaded all %s weights from %s", group, stored.path)
    return weights


def _with_parts_of(source: Checkpoint, origin: OriginOptions, model: Model) -> tf.Tensor:
    """The model's weights, with the parts under --init-only taken from `source`."""
    shapes, weights = model.layout.shapes, model.weights.numpy()
    theirs = read_checkpoint(source.path or "", [origin.init_weights]).tensors[origin.init_weights]
    wanted = select(shapes, origin.init_only, "--init-only")
    loaded = {path for path in wanted if path in theirs and theirs[path].shape == tuple(shapes[path])}
    if not loaded:
        raise FlowsError(
            f"{source.path} has nothing of the right shape under --init-only: use the same sizes"
        )
    for path in loaded:
        weights[model.layout.slices[path]] = theirs[path].ravel()
    log.info("loaded from %s: %s", source.path, _summarize(loaded, shapes))
    log.info("not loaded, so newly initialised: %s", _summarize(shapes.keys() - loaded, shapes))
    log.info("in that checkpoint but not used: %s", _summarize(theirs.keys() - loaded, theirs))
    if wanted - loaded:
        log.warning("asked for, but missing or of another shape: %s", _summarize(wanted - loaded, shapes))
    return weights


def _summarize(chosen: Collection[str], paths: Iterable[str]) -> str:
    """The fewest prefixes that cover `chosen` and no other of `paths`."""

    def prefixes(path: str) -> list[str]:
        return [path.rsplit("/", cuts)[0] for cuts in range(path.count("/"), -1, -1)]

    mixed = {prefix for path in paths if path not in chosen for prefix in prefixes(path)}
    covers = {next((p for p in prefixes(path) if p not in mixed), path) for path in chosen}
    return ", ".join(sorted(covers)) or "nothing"
