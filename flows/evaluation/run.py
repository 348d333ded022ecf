"""An evaluation from start to end: load, take up saved progress, score, save, write the result."""

import dataclasses
import logging
import time
from typing import Any, Literal

import numpy as np

from flows.data.options import ArrayOptions, Split
from flows.data.provenance import digest
from flows.data.store import ImageSet
from flows.distributed import ClusterOptions, Group, StopSignals, job
from flows.errors import FlowsError
from flows.evaluation.code import code_digest
from flows.evaluation.drawing import Drawing
from flows.evaluation.inputs import labels_for, leak_findings, was_chosen_on
from flows.evaluation.options import EvaluationOptions
from flows.evaluation.records import repeated
from flows.evaluation.result import Evaluation
from flows.evaluation.saved import result_outputs
from flows.evaluation.scoring import Scorer
from flows.files import PathLike
from flows.gate import guard
from flows.models.code import Code, Named
from flows.models.model import Model
from flows.models.sums import milestones
from flows.runs.checkpoints import Checkpoint
from flows.runs.load import Constructor, load_shared
from flows.using.inputs import Data, first_rows, fitted
from flows.version import __version__

log = logging.getLogger("flows")


class Stopped(Exception):
    """A signal ended the evaluation. Its progress is saved, and the same call continues it."""


def evaluate(
    checkpoint: PathLike | Model,
    data: Data,
    *,
    iw_samples: int = EvaluationOptions.iw_samples,
    tolerance: float | None = None,
    limit: int | None = None,
    seed: int = 0,
    labels: Any = True,
    weights: str = "ema",
    precision: Literal["float32", "float64"] = "float32",
    json: PathLike | None = None,
    per_image: PathLike | None = None,
    overwrite: bool = False,
    save_every: float = EvaluationOptions.save_every,
    micro_batch: int | None = None,
    flow_constructor: Constructor = None,
    coupling: Named = None,
    conditioner: Named = None,
    check: bool = True,
    edited: bool = False,
    split: Split = "valid",
    arrays: ArrayOptions | None = None,
    cluster: ClusterOptions | None = None,
) -> Evaluation:
    """The `iw_samples`-sample bound of a checkpoint or a model on `data`: a folder, a file or an array.

    The arguments are the flags of `flows evaluate`. `labels` may also be an array with each image's class.
    Under `mpiexec` all ranks call this, and all get the result. After SIGTERM, SIGUSR1 or SIGINT all raise
    `Stopped`.
    """
    given: dict[str, Any] = locals() | {"arrays": arrays or ArrayOptions(), "labels": labels is not False}
    options = EvaluationOptions(
        **{field.name: given[field.name] for field in dataclasses.fields(EvaluationOptions)}
    )
    code = flow_constructor
    if not isinstance(code, Code):
        code = Code(code, coupling, conditioner, check, edited)
    with StopSignals() as stop, job(cluster) as group:
        model, stored = load_shared(group, checkpoint, weights, code, precision)
        classes = None if isinstance(labels, bool) else labels
        return EvaluationJob(group, model, stored, weights, data, options, classes).run(stop)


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
    work = EvaluationJob(
        group, model, stored, "ema", images, dataclasses.replace(options, overwrite=True), labels
    )
    try:
        return work.run(stop, keep_draws=False).require_finite()
    except Stopped:
        return None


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
        labels: Any = None,
    ) -> None:
        model.require_bound()
        model, whole = fitted(model, data, options.split, options.arrays)
        group.on_chief(lambda: guard(result_outputs(options), [stored.path, whole.path], options.overwrite))
        self._group, self._stored, self.options = group, stored, options
        images = first_rows(whole, options.limit)
        known = labels_for(stored, whole, labels) if options.labels else None
        self._scorer = Scorer(model, images, None if known is None else known[: len(images)], options.seed)
        model.micro_batch = options.micro_batch or model.micro_batch
        model.check()
        self._key = {
            "weights_hash": model.weights_hash(),
            "model": model.spec.to_json(),
            "data": whole.identity()["fingerprint"],
            "seed": options.seed,
            "bits": model.spec.bits,
            "precision": options.precision,
            **({} if known is None else {"conditional": True}),
        }
        content = {
            "images_hash": digest(images.checksums()),
            "labels_hash": None if known is None else digest(known[: len(images)]),
        }
        amounts = {"iw_samples": options.iw_samples, "tolerance": options.tolerance}
        group.require_same("the evaluation", {**self._key, "data": content, **amounts})
        self.audit: dict[str, Any] = {
            **self._key,
            **content,
            "conditional": known is not None,
            "likelihood": "p(x)" if known is None else "p(x | y)",
            "exact": model.parts.exact,
            "tolerance": options.tolerance,
            "code_digest": group.on_chief(lambda: code_digest(model)),
            "checked": model.checked,
            "weights": weights if stored.path else "given",
            "step": stored.step,
            "checkpoint": stored.path and str(stored.path.absolute()),
            "image_shape": list(model.shape),
            "trained_shape": list(stored.spec.shape),
            "parameters": model.layout.size,
            "training": stored.config and {"seconds": stored.state.get("seconds"), "config": stored.config},
            "data": whole.identity(),
            "data_path": whole.path and str(whole.path.absolute()),
            "data_split": options.split,
            "data_options": dataclasses.asdict(options.arrays),
            "trained_on": stored.data,
            "chosen_on_these_images": was_chosen_on(stored, images),
            "device": group.device,
            "ranks": group.size,
            "version": __version__,
        }

    def run(self, stop: StopSignals, keep_draws: bool = True) -> Evaluation:
        """The result, on every rank. All raise `Stopped` if `stop` comes first."""
        group, began = self._group, time.monotonic()
        early = group.on_chief(lambda: leak_findings(self._stored, self._scorer.images)[1])
        for warning in early:
            log.warning("%s", warning)
        drawing = Drawing(self._scorer, self.options, self._key, self.audit["code_digest"])
        if not drawing.run(group, stop):
            raise Stopped

        def finish() -> Evaluation:
            drawing.secure()
            result = self._result(drawing, time.monotonic() - began)
            for warning in (warning for warning in result.warnings if warning not in early):
                log.warning("%s", warning)
            for note in result.notes:
                log.info("note: %s", note)
            try:
                result.write(self.options)
            except FlowsError:
                log.info("%s", result.summary())  # days of work must not go with a full disk
                raise
            drawing.tidy(keep_draws)
            return result

        return group.on_chief(finish)

    def _result(self, drawing: Drawing, seconds: float) -> Evaluation:
        plan, images, wanted = drawing.plan, self._scorer.images, milestones(self.options.iw_samples)
        sums = {k: repeated(plan.at(1), k) if self.audit["exact"] else plan.at(k) for k in wanted}
        seen, cautions = leak_findings(self._stored, images, wait=seconds)
        audit = self.audit | seen | {"draws": plan.draws, "reused_draws": plan.draws - drawing.drawn}
        result = Evaluation.from_sums(sums, images.checksums(), plan.dims, audit, cautions, plan.estimate)
        if result.non_finite:
            result.audit["non_finite_cause"] = self._scorer.why_not_finite(result.non_finite[0])
        return result
