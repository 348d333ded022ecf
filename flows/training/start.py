"""Where weights come from: the run's own checkpoints, another checkpoint, or initialisation."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from flows.backend import tf
from flows.data.store import ImageSet
from flows.errors import FlowsError
from flows.models.model import Model
from flows.runs.checkpoints import find_checkpoint, read_checkpoint
from flows.runs.folder import RunFolder
from flows.runs.load import pack_group
from flows.training.batches import init_batch
from flows.training.config import TrainConfig
from flows.training.optimizer import GROUPS, SLOTS, Optimizer, select
from flows.training.state import FIRST_LOSS_SCALE, State

log = logging.getLogger("flows")


@dataclass(frozen=True)
class Start:
    """For rank 0. `resume` and `begin` fill the optimiser's vectors, and return the state to go with them."""

    config: TrainConfig
    model: Model
    images: ImageSet
    optimizer: Optimizer

    def resume(self, folder: RunFolder, checkpoints: list[Path]) -> State:
        state = folder.load_newest(checkpoints, lambda path: self._load(path, GROUPS))
        if state.best_step is not None and not folder.checkpoint(state.best_step).exists():
            log.warning("the best checkpoint so far, of step %d, is gone: choosing anew", state.best_step)
            state.forget_best()
        return state

    def begin(self) -> State:
        origin, vectors = self.config.origin, self.optimizer.vectors
        state = State(loss_scale=FIRST_LOSS_SCALE if self.config.precision == "float16" else 1.0)
        for slot in SLOTS:
            vectors[slot].assign(tf.zeros([self.optimizer.size]))
        if origin.restore_checkpoint:
            return self._restore(find_checkpoint(origin.restore_checkpoint), state)
        weights = self._borrow(origin.init_from) if origin.init_from else self._initialize()
        vectors["raw"].assign(weights)
        vectors["ema"].assign(weights)
        return state

    def _load(self, path: Path, groups: Iterable[str]) -> State:
        for group in groups:  # one at a time, so that a large model is never in memory twice
            self.optimizer.vectors[group].assign(
                pack_group(self.model, read_checkpoint(path, [group]), group)
            )
        return State.of(read_checkpoint(path, groups=()))

    def _restore(self, path: Path, state: State) -> State:
        """Take over another run's step, weights and, where they fit, the optimiser's slots."""
        stored, last_step = read_checkpoint(path, groups=()), self.config.last_step(len(self.images))
        if last_step is not None and last_step < stored.step:
            raise FlowsError(
                f"{path} is at step {stored.step}, past this run's last step, {last_step}: --steps is a "
                f"total, so give more than {stored.step}, or use --init-from to count from 0"
            )
        state.step = state.first_step = state.ema_steps = stored.step
        was, now = (stored.config or {}).get("optimizer", "adam"), self.config.update.optimizer
        self._load(path, ("raw", "ema"))
        if set(SLOTS) <= set(stored.groups) and (was == "adamax") == (now == "adamax"):
            before = self._load(path, SLOTS)
            state.optimizer_steps, state.warmup_from = before.optimizer_steps, before.warmup_from
            state.ema_steps = stored.state.get("ema_steps", stored.step)
        else:
            log.warning("%s holds no state for %s, which starts afresh with a new warm-up", path, now)
            state.warmup_from = stored.step
        log.info("restored step %d from %s", stored.step, path)
        return state

    def _initialize(self) -> tf.Tensor:
        config, model = self.config, self.model
        model.initialize(model.to_levels(init_batch(self.images, config.init_bs, config.seed)), config.seed)
        return model.weights

    def _borrow(self, source: Path) -> np.ndarray:
        """The weights of `source`: all of them, or the chosen parts over a fresh initialisation."""
        origin, shapes = self.config.origin, self.model.layout.shapes
        stored = read_checkpoint(source, [origin.init_weights])
        theirs = stored.tensors[origin.init_weights]
        if not origin.init_only:
            try:
                weights = pack_group(self.model, stored, origin.init_weights)
            except FlowsError as error:
                raise FlowsError(
                    f"{error}; to take the parts that do fit, name them with --init-only"
                ) from error
            log.info("loaded all %s weights from %s", origin.init_weights, stored.path)
            return weights

        wanted = select(shapes, origin.init_only, "--init-only")
        loaded = {path for path in wanted if path in theirs and theirs[path].shape == tuple(shapes[path])}
        if not loaded:
            raise FlowsError(
                f"{stored.path} has nothing of the right shape under --init-only: use the same sizes"
            )
        weights = self._initialize().numpy()
        for path in loaded:
            weights[self.model.layout.slices[path]] = theirs[path].ravel()
        log.info("loaded from %s: %s", stored.path, _summarize(loaded, shapes))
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
