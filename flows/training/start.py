"""Where weights come from: the run's own checkpoints, another checkpoint, or initialisation."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flows.backend import tf
from flows.errors import FlowsError
from flows.models.model import Model
from flows.models.probe import disagreement
from flows.runs.checkpoints import Checkpoint, find_checkpoint, read_checkpoint
from flows.runs.folder import RunFolder
from flows.runs.load import pack_group, require_unedited
from flows.training.batches import init_batch
from flows.training.config import TrainConfig
from flows.training.datasets import Datasets
from flows.training.optimizer import WEIGHTS, Optimizer, select
from flows.training.state import FIRST_LOSS_SCALE, State

log = logging.getLogger("flows")


@dataclass(frozen=True)
class Start:
    """For rank 0. `resume` and `begin` fill the optimiser's vectors, and return the state to go with them."""

    config: TrainConfig
    model: Model
    datasets: Datasets
    optimizer: Optimizer

    def resume(self, folder: RunFolder, checkpoints: list[Path]) -> State:
        state = folder.load_newest(checkpoints, self._continue)
        if state.best_step is not None and not folder.checkpoint(state.best_step).exists():
            log.warning("the best checkpoint so far, of step %d, is gone: choosing anew", state.best_step)
            state.forget_best()
        return state

    def _continue(self, path: Path) -> State:
        stored, valid = read_checkpoint(path, groups=()), self.datasets.valid
        self.datasets.train.verify(stored.data or {})
        if valid is not None and stored.state.get("validated_on"):
            valid.verify(stored.state["validated_on"])
        self._load(path, self.optimizer.vectors)
        state, weights = State.of(stored), self.optimizer.tensor("raw")
        if valid is not None and stored.state.get("validated_on", {}) is None:
            state.forget_best()  # nothing says that it was chosen on these images
        require_unedited(self.model, stored, "raw", weights)
        if (
            self.model.code.edited
            and "probe" in stored.state
            and disagreement(self.model, weights, stored.state["probe"]["raw"])
        ):
            state.forget_best()  # the scores so far are another model's
            if state.validated_step == state.step:
                state.validated_step -= 1
        return state

    def begin(self, from_origin: bool = True) -> State:
        origin, vectors = self.config.origin, self.optimizer.vectors
        state = State(loss_scale=FIRST_LOSS_SCALE if self.config.precision == "float16" else 1.0)
        self.optimizer.reset()
        source = from_origin and (origin.restore_checkpoint or origin.init_from)
        stored = read_checkpoint(source, groups=()) if source else None
        if stored:
            state.trained_before, state.data_places = (
                self._other_data(stored),
                [*dict.fromkeys(stored.data_places)],
            )
        if stored and origin.restore_checkpoint:
            return self._restore(stored, state)
        weights = self._borrow(find_checkpoint(source)) if source else self._initialize()
        vectors["raw"].assign(weights)
        vectors["ema"].assign(weights)
        return state

    def _other_data(self, source: Checkpoint) -> list:
        """What `source` has seen beside this run's own images."""
        own = self.datasets.train.full_identity()
        return [
            seen
            for seen in source.trained_on
            if not (seen and all(seen.get(key) == own[key] for key in ("fingerprint", "content")))
        ]

    def _load(self, path: Path, groups: Iterable[str]) -> None:
        for group in groups:  # one at a time, so that a large model is never in memory twice
            layout = self.optimizer.layouts[group]
            self.optimizer.vectors[group].assign(pack_group(layout, read_checkpoint(path, [group]), group))

    def _restore(self, stored: Checkpoint, state: State) -> State:
        """Take over another run's step, weights and, where they fit, the optimiser's slots."""
        path, last_step = Path(stored.path or ""), self.config.last_step(len(self.datasets.train))
        if last_step is not None and last_step < stored.step:
            raise FlowsError(
                f"{path} is at step {stored.step}, past this run's last step, {last_step}: --steps is a "
                f"total, so give more than {stored.step}, or use --init-from to count from 0"
            )
        state.step = state.first_step = state.ema_steps = stored.step
        was, now = (stored.config or {}).get("optimizer", "adam"), self.config.update.optimizer
        self._load(path, WEIGHTS)
        require_unedited(self.model, stored, "raw", self.optimizer.tensor("raw"))
        if set(self.optimizer.vectors) == set(stored.groups) and (was == "adamax") == (now == "adamax"):
            self._load(path, self.optimizer.slots)
            before = State.of(stored)
            state.optimizer_steps, state.warmup_from = before.optimizer_steps, before.warmup_from
            state.ema_steps = stored.state.get("ema_steps", stored.step)
        else:
            log.warning("%s holds no state for %s, which starts afresh with a new warm-up", path, now)
            state.warmup_from = stored.step
        log.info("restored step %d from %s", stored.step, path)
        return state

    def _initialize(self) -> tf.Tensor:
        config, model, train = self.config, self.model, self.datasets.train
        images, labels = init_batch(train, config.init_bs, config.seed, self.datasets.labels(train))
        log.info("initialising the weights on %d images", len(images))
        model.initialize(model.to_levels(images), config.seed, labels)
        return model.weights

    def _borrow(self, source: Path) -> np.ndarray:
        """The weights of `source`: all of them, or the chosen parts over a fresh initialisation."""
        origin, shapes = self.config.origin, self.model.layout.shapes
        stored = read_checkpoint(source, [origin.init_weights])
        theirs = stored.tensors[origin.init_weights]
        if not origin.init_only:
            if stored.spec.shape != self.model.shape:
                self.model.require_any_size(stored.spec.shape, self.model.shape)
            try:
                weights = pack_group(self.model.layout, stored, origin.init_weights)
            except FlowsError as error:
                raise FlowsError(
                    f"{error}; to take the parts that do fit, name them with --init-only"
                ) from error
            spec, was = self.model.spec, stored.spec  # other settings or sizes compute something else
            if replace(was, dropout_p=spec.dropout_p, model_args=spec.model_args | was.model_args) == spec:
                require_unedited(self.model, stored, origin.init_weights, weights)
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
