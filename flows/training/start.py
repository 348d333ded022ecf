"""Where weights come from: the run's own checkpoints, another checkpoint, or initialisation.

Rank 0 does the reading and initialising, then sends the result to the others.
"""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from flows.backend import tf
from flows.errors import FlowsError
from flows.runs.checkpoints import DamagedCheckpoint, find_checkpoint, read_checkpoint
from flows.runs.layout import Run, step_of
from flows.runs.load import pack_group
from flows.training.batches import init_batch
from flows.training.optimizer import GROUPS, SLOTS
from flows.training.paths import select, summarize
from flows.training.state import State
from flows.training.trainer import FIRST_LOSS_SCALE, Trainer

log = logging.getLogger("flows")


def start(trainer: Trainer) -> None:
    """Continue from the newest sound checkpoint in the run folder, or else begin the run."""

    def on_chief() -> State:
        paths = Run(trainer.folder.path).checkpoints()
        if not paths and trainer.folder.mirror:
            trainer.folder.mirror.require_empty()
        return _resume(trainer, paths) if paths else _begin(trainer)

    _share(trainer, on_chief)


def roll_back(trainer: Trainer) -> None:
    """Go back to the last good checkpoint, to warm up again from there with fresh noise."""
    now = trainer.state

    def on_chief() -> State:
        paths = good_checkpoints(trainer)
        state = _resume(trainer, paths) if paths else _begin(trainer)
        state.seconds, state.skipped, state.skipped_in_a_row = now.seconds, now.skipped, 0
        state.rollbacks, state.warmup_from = now.rollbacks + 1, state.step
        return state

    _share(trainer, on_chief)


def good_checkpoints(trainer: Trainer) -> list[Path]:
    """Those from which at least one finite step was taken."""
    last_finite = trainer.step - trainer.state.skipped_in_a_row
    return [path for path in Run(trainer.folder.path).checkpoints() if step_of(path) < last_finite]


def _share(trainer: Trainer, load: Callable[[], State]) -> None:
    group, optimizer = trainer.group, trainer.optimizer
    trainer.state = group.on_chief(load)
    trainer.saved = dataclasses.replace(trainer.state)
    for name in GROUPS if group.size > 1 else ():
        received = group.broadcast_array(optimizer.array(name) if group.is_chief else None)
        if not group.is_chief:
            optimizer.vectors[name].assign(received)


def _resume(trainer: Trainer, paths: list[Path]) -> State:
    damaged: list[DamagedCheckpoint] = []
    for path in reversed(paths):
        try:
            state = State.of(read_checkpoint(path, groups=()))
            _load(trainer, path, GROUPS)
            break
        except DamagedCheckpoint as error:
            damaged.append(error)
    else:
        raise FlowsError(
            f"{damaged[0]}; the run has no sound checkpoint, so to start over choose another --logdir"
        )
    for problem in damaged:
        log.warning("%s is DAMAGED (%s): falling back to step %d", problem.path, problem.cause, state.step)
        problem.path.replace(problem.path.with_suffix(".damaged"))
    if state.best_step is not None and not Run(trainer.folder.path).checkpoint(state.best_step).exists():
        log.warning("the best checkpoint so far, of step %d, is gone: choosing anew", state.best_step)
        state.forget_best()
    log.info("continuing from %s", path)
    return state


def _load(trainer: Trainer, path: Path, groups: tuple[str, ...]) -> None:
    for group in groups:  # one at a time, so that a large model is never in memory twice
        flat = pack_group(trainer.model, read_checkpoint(path, [group]), group)
        trainer.optimizer.vectors[group].assign(flat)


def _begin(trainer: Trainer) -> State:
    config, vectors = trainer.config, trainer.optimizer.vectors
    state = State(loss_scale=FIRST_LOSS_SCALE if config.precision == "float16" else 1.0)
    for slot in SLOTS:
        vectors[slot].assign(tf.zeros([trainer.optimizer.size]))
    if config.origin.restore_checkpoint:
        return _restore(trainer, find_checkpoint(config.origin.restore_checkpoint), state)
    weights = _borrow(trainer, config.origin.init_from) if config.origin.init_from else _initialize(trainer)
    vectors["raw"].assign(weights)
    vectors["ema"].assign(weights)
    return state


def _restore(trainer: Trainer, path: Path, state: State) -> State:
    """Take over another run's step, weights and, where they fit, the optimiser's slots."""
    stored = read_checkpoint(path, groups=())
    if trainer.last_step is not None and trainer.last_step < stored.step:
        raise FlowsError(
            f"{path} is at step {stored.step}, past this run's last step, {trainer.last_step}: --steps is a "
            f"total, so give more than {stored.step}, or use --init-from to count from 0"
        )
    state.step = state.first_step = state.ema_steps = stored.step
    was, now = (stored.config or {}).get("optimizer", "adam"), trainer.config.update.optimizer
    _load(trainer, path, ("raw", "ema"))
    if set(SLOTS) <= set(stored.groups) and (was == "adamax") == (now == "adamax"):
        _load(trainer, path, SLOTS)
        before = State.of(stored)
        state.optimizer_steps, state.warmup_from = before.optimizer_steps, before.warmup_from
        state.ema_steps = stored.state.get("ema_steps", stored.step)
    else:
        log.warning("%s holds no state for %s, which starts afresh with a new warm-up", path, now)
        state.warmup_from = stored.step
    log.info("restored step %d from %s", stored.step, path)
    return state


def _initialize(trainer: Trainer) -> tf.Tensor:
    config, model = trainer.config, trainer.model
    model.initialize(
        model.to_levels(init_batch(trainer.datasets.train, config.init_bs, config.seed)), config.seed
    )
    return model.weights


def _borrow(trainer: Trainer, source: Path) -> np.ndarray:
    """The weights of `source`: all of them, or the chosen parts over a fresh initialisation."""
    origin, layout = trainer.config.origin, trainer.model.layout
    stored = read_checkpoint(source, [origin.init_weights])
    theirs = stored.tensors[origin.init_weights]
    if not origin.init_only:
        try:
            weights = pack_group(trainer.model, stored, origin.init_weights)
        except FlowsError as error:
            raise FlowsError(f"{error}; to take the parts that do fit, name them with --init-only") from error
        log.info("loaded all %s weights from %s", origin.init_weights, stored.path)
        return weights

    wanted = select(layout.shapes, origin.init_only, "--init-only")
    loaded = {path for path in wanted if path in theirs and theirs[path].shape == tuple(layout.shapes[path])}
    if not loaded:
        raise FlowsError(
            f"{stored.path} has nothing of the right shape under --init-only: use the same sizes"
        )
    weights = _initialize(trainer).numpy()
    for path in loaded:
        weights[layout.slices[path]] = theirs[path].ravel()
    log.info("loaded from %s: %s", stored.path, summarize(loaded, layout.shapes))
    log.info("not loaded, so newly initialised: %s", summarize(layout.shapes.keys() - loaded, layout.shapes))
    log.info("in that checkpoint but not used: %s", summarize(theirs.keys() - loaded, theirs))
    if wanted - loaded:
        log.warning(
            "asked for, but missing or of another shape: %s", summarize(wanted - loaded, layout.shapes)
        )
    return weights
