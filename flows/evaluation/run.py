"""An evaluation from start to end: load, take up saved progress, score, save, write the result."""

import dataclasses
import hashlib
import logging
import time
from pathlib import Path
from typing import Any, Literal

import numpy as np

from flows.data.options import Split
from flows.data.provenance import overlap, provenance_warnings
from flows.data.store import ArrayOptions, ImageSet
from flows.distributed import ClusterOptions, Group, StopSignals, job
from flows.errors import FlowsError
from flows.evaluation.options import EvaluationOptions
from flows.evaluation.progress import Progress
from flows.evaluation.result import Evaluation
from flows.evaluation.scoring import ROUND_SECONDS, score
from flows.files import PathLike
from flows.models.model import Model
from flows.models.sums import in_bits, milestones
from flows.runs.checkpoints import Checkpoint
from flows.runs.load import Constructor, load_shared
from flows.using.inputs import Data, checksums_of, first_rows, open_for
from flows.using.outputs import check_files
from flows.version import __version__

log = logging.getLogger("flows")

REPEATABLE = 1e-4  # bits/dim within which a saved draw must come out again


class Stopped(Exception):
    """A signal ended the evaluation. Its progress is saved, and the same call continues it."""


def evaluate(
    checkpoint: PathLike,
    data: Data,
    *,
    iw_samples: int = EvaluationOptions.iw_samples,
    limit: int | None = None,
    seed: int = 0,
    weights: str = "ema",
    precision: Literal["float32", "float64"] = "float32",
    json: PathLike | None = None,
    per_image: PathLike | None = None,
    save_every: float = EvaluationOptions.save_every,
    micro_batch: int | None = None,
    flow_constructor: Constructor = None,
    split: Split = "valid",
    arrays: ArrayOptions | None = None,
    cluster: ClusterOptions | None = None,
) -> Evaluation:
    """The `iw_samples`-sample bound of `checkpoint` on `data`, a folder, a file or an array of images.

    The arguments are the flags of `flows evaluate`. Under `mpiexec` all ranks call this, and all get the
    result. After SIGTERM, SIGUSR1 or SIGINT all raise `Stopped`.
    """
    files: Any = (json, per_image)
    options = EvaluationOptions(
        iw_samples, limit, seed, precision, *files, split, arrays or ArrayOptions(), save_every, micro_batch
    )
    with StopSignals() as stop, job(cluster) as group:
        model, stored = load_shared(group, checkpoint, weights, flow_constructor, precision)
        return EvaluationJob(group, model, stored, weights, data, options).run(stop)


def evaluate_run(
    group: Group,
    stop: StopSignals,
    model: Model,
    stored: Checkpoint,
    images: ImageSet,
    options: EvaluationOptions,
    labels: np.ndarray | None = None,
) -> Evaluation | None:
    """The closing evaluation of a run, whose averaged weights `model` holds. None if `stop` came first."""
    try:
        return EvaluationJob(group, model, stored, "ema", images, options).run(stop)
    except Stopped:
        return None


class Evaluator:
    def __init__(self, group: Group, model: Model, stored: Checkpoint, *rest: Any) -> None:
        options = dataclasses.replace(rest[4], arrays=rest[3])
        self.run = lambda stop: evaluate_run(group, stop, model, stored, rest[1], options)


class EvaluationJob:
    """One model on one set of images. Every rank builds one and runs it; only rank 0 touches files."""

    def __init__(
        self,
        group: Group,
        model: Model,
        stored: Checkpoint,
        weights: str,
        data: Data,
        options: EvaluationOptions,
    ) -> None:
        whole = open_for(model.spec, data, options.split, options.arrays)
        self._group, self._model, self._options = group, model, options
        model.micro_batch = options.micro_batch or model.micro_batch
        self._images = first_rows(whole, options.limit)
        self._cautions = provenance_warnings(stored.data, self._images.identity())
        outputs = {"--json": options.json, "--per-image": options.per_image}
        group.on_chief(lambda: check_files(outputs, [stored.path, whole.path]))
        self._checksums = checksums_of(self._images)
        key = {
            "weights_hash": model.weights_hash(),
            "model": model.spec.to_json(),
            "data": whole.identity()["fingerprint"],
            "seed": options.seed,
            "bits": model.spec.bits,
            "precision": options.precision,
        }
        images_hash = hashlib.sha256(self._checksums.tobytes()).hexdigest()[:32]
        group.require_same("the evaluation", {**key, "data": images_hash, "iw_samples": options.iw_samples})
        result_file = options.json or options.per_image
        self.progress = Progress(result_file.parent if result_file else Path(), key)
        self.audit: dict[str, Any] = {
            **key,
            "weights": weights,
            "step": stored.step,
            "checkpoint": stored.path and str(stored.path.absolute()),
            "data": whole.identity(),
            "images_hash": images_hash,
            "data_path": whole.path and str(whole.path.absolute()),
            "data_split": options.split,
            "data_options": dataclasses.asdict(options.arrays),
            "trained_on": stored.data,
            "chosen_on_these_images": _was_chosen_on(stored, self._images),
            "device": group.device,
            "ranks": group.size,
            "version": __version__,
        }

    def run(self, stop: StopSignals) -> Evaluation:
        """The result, on every rank. All raise `Stopped` if `stop` comes first."""
        group, options = self._group, self._options
        for caution in self._cautions:
            log.warning("%s", caution)
        starts = group.on_chief(self._take_up_progress)
        self.audit["reused_draws"] = int(starts["draws"].sum(dtype=np.int64))
        saved_at = time.monotonic()
        work = (self._model, group, self._images, starts, options.iw_samples, options.seed)
        for rows, records in score(*work, lambda: stop.received, min(ROUND_SECONDS, options.save_every)):
            if group.is_chief:
                self.progress.add(rows, records)
                if time.monotonic() - saved_at >= options.save_every:
                    self._save()
                    saved_at = time.monotonic()
        if result := group.on_chief(self._finish):
            return result
        raise Stopped

    def _take_up_progress(self) -> np.ndarray:
        count, iw_samples = len(self._images), self._options.iw_samples
        self.progress.load()
        starts = self.progress.prepare(self._checksums, iw_samples)
        if starts["draws"].any() and not self._repeats(int(np.argmax(starts["draws"] > 0))):
            log.warning("the model no longer gives the numbers in %s: starting again", self.progress.path)
            self.progress.forget()
            starts = self.progress.prepare(self._checksums, iw_samples)
        log.info("evaluating %d images with K = %d", count, iw_samples)
        if iw_samples > 1 and self._model.parts.exact:
            log.info("note: this model's bound is exact, so --iw-samples 1 gives the same figure sooner")
        if reused := int(starts["draws"].sum(dtype=np.int64)):
            log.info("%s", f"reusing {reused:,} of {count * iw_samples:,} draws from {self.progress.path}")
        return starts

    def _repeats(self, row: int) -> bool:
        """Whether a saved draw comes out again. No key can tell that a constructor's code was edited."""
        model, rows = self._model, np.array([row])
        terms = model.draw_terms(model.to_levels(self._images.read(rows)), rows, range(1), self._options.seed)
        nats = np.array([terms.log_weight[0, 0], self.progress.at(1)["log_sum"][row]])
        return bool(np.isclose(*in_bits(nats, model.dims), rtol=1e-6, atol=REPEATABLE, equal_nan=True))

    def _save(self) -> bool:
        try:
            if self.progress.unsaved:
                self.progress.save()
        except FlowsError as error:
            log.warning("progress is not saved: %s", error)
        return not self.progress.unsaved

    def _finish(self) -> Evaluation | None:
        options, count = self._options, len(self._images)
        sums = {draws: self.progress.at(draws)[:count] for draws in milestones(options.iw_samples)}
        if not sums[options.iw_samples]["draws"].all():
            saved = self._save() and self.progress.path.exists()
            log.info("stopped%s", f"; the same command continues from {self.progress.path}" if saved else "")
            return None
        if options.json or options.per_image or self.progress.path.exists():
            self._save()  # a short evaluation that was asked for no file leaves none
        result = Evaluation.from_sums(sums, self._checksums, self._model.dims, self.audit, self._cautions)
        for warning in result.warnings[len(self._cautions) :]:
            log.warning("%s", warning)
        for note in result.notes:
            log.info("note: %s", note)
        try:
            if options.per_image:
                result.write_csv(options.per_image)
            if options.json:
                result.write_json(options.json)
        except FlowsError:
            log.info("%s", result.summary())  # days of work must not go with a full disk
            raise
        return result


def _was_chosen_on(stored: Checkpoint, images: ImageSet) -> bool:
    """Whether `stored` was its run's best checkpoint by a validation on any of `images`."""
    selected_on = stored.state.get("selected_on")
    is_best = stored.state.get("best_step") == stored.step
    return bool(is_best and selected_on and overlap(selected_on, images.identity()))
