"""Carrying out a plan of draws on all ranks, from saved progress and saving on the way."""

import datetime
import logging
import time
from pathlib import Path
from typing import Any

import numpy as np

from flows.distributed import Group, StopSignals
from flows.errors import FlowsError
from flows.evaluation.estimate import Plan
from flows.evaluation.options import EvaluationOptions
from flows.evaluation.progress import Progress
from flows.evaluation.scoring import ROUND_SECONDS, Scorer
from flows.models.sums import in_bits

log = logging.getLogger("flows")

REPEATABLE = 1e-4  # bits/dim within which a saved draw must come out again
REPEATED_DRAWS = 8
LONG_SECONDS = 600


class Drawing:
    """Every rank draws. Only rank 0 has the records, follows the plan and touches files."""

    def __init__(self, scorer: Scorer, options: EvaluationOptions, key: dict[str, Any], code: str) -> None:
        self._scorer, self._options, self._code = scorer, options, code
        self._file = options.json or options.per_image
        self._progress = progress = Progress(self._file.parent if self._file else Path(), key)
        model, count = scorer.model, len(scorer.images)
        goal = 1 if model.parts.exact else options.iw_samples
        self.plan = Plan(
            lambda k: progress.at(k)[:count], count, model.dims, goal, options.tolerance, options.seed
        )
        self.drawn = 0
        """By this start, as against earlier ones."""
        self._requests, self._saved_at = iter(self.plan), time.monotonic()

    def run(self, group: Group, stop: StopSignals) -> bool:
        """Whether the plan was carried out before `stop` came."""
        group.on_chief(self._take_up)
        seconds = min(ROUND_SECONDS, self._options.save_every)
        while request := group.on_chief(self._next_request):
            rows, starts, goal = request
            left, met = int((goal - starts["draws"]).sum(dtype=np.int64)), 0.0
            is_forecast_due = len(rows) == self.plan.count and goal == self.plan.iw_samples
            for news in self._scorer.score(group, rows, starts, goal, lambda: stop.received, seconds):
                left, now = left - news.draws, time.monotonic()
                if group.is_chief:
                    self.drawn += news.draws
                    self._progress.add(news.rows, news.records)
                    if is_forecast_due and met:  # the first round compiles, so the second is timed
                        self._forecast(left / news.draws * (now - met))
                        is_forecast_due = False
                    if now - self._saved_at >= self._options.save_every:
                        self._progress.ended = None
                        self._save()
                met = now
            if left:
                group.on_chief(self._leave)
                return False
        return True

    def secure(self) -> None:
        """Save the finished work before its result is written. A short job with no file leaves none."""
        progress, plan = self._progress, self.plan
        if not progress.exceeds(plan.count, plan.iw_samples):
            progress.ended, progress.unsaved = self._file.name if self._file and plan.estimate else "", True
        if self._file or plan.estimate or progress.path.exists():
            self._save()

    def tidy(self, keep_draws: bool) -> None:
        """Once the result is written, delete this evaluation's progress or else that of earlier ones."""
        if not self._progress.path.exists():
            return
        if keep_draws:
            self._progress.tidy(replaced=self._file.name if self._file else "")
        elif not self._progress.exceeds(self.plan.count, self.plan.iw_samples):
            self._progress.path.unlink(missing_ok=True)

    def _take_up(self) -> None:
        progress, scorer, plan = self._progress, self._scorer, self.plan
        marks = scorer.images.checksums()
        if scorer.labels is not None:  # an image whose label has changed is drawn again too
            marks += scorer.labels.astype(np.uint64)
        progress.load()
        progress.prepare(marks, plan.iw_samples)
        if reason := self._why_not_reuse():
            log.warning("%s in %s: starting again", reason, progress.path)
            progress.forget()
            progress.prepare(marks, plan.iw_samples)
        progress.code = self._code
        log.info("evaluating %d images with K = %d", plan.count, self._options.iw_samples)
        if self._options.iw_samples > plan.iw_samples:
            log.info("this model is exact, so one draw of each image gives the figure for every K")
        if saved := int(progress.starts(np.arange(plan.count), plan.iw_samples)["draws"].sum(dtype=np.int64)):
            log.info(
                "%s", f"reusing {saved:,} of {plan.count * plan.iw_samples:,} draws from {progress.path}"
            )

    def _why_not_reuse(self) -> str | None:
        model, progress, first = self._scorer.model, self._progress, self.plan.at(1)
        if not len(rows := np.flatnonzero(first["draws"])):
            return None
        # Drawing again also catches what no digest of the code can, such as another library's arithmetic.
        rows = np.unique(rows[np.linspace(0, len(rows) - 1, REPEATED_DRAWS).astype(int)])
        levels, labels = self._scorer.inputs(rows)
        again = model.draw_terms(levels, rows, range(1), self._scorer.seed, labels).log_weight[:, 0]
        now, before = in_bits(again, model.dims), in_bits(first["log_sum"][rows], model.dims)
        if not np.allclose(now, before, rtol=1e-6, atol=REPEATABLE, equal_nan=True):
            return "the model no longer gives the numbers"
        if progress.code != self._code and (progress.code or model.checked is not None):
            return "the model's code may have been edited since the draws"
        if self._options.tolerance and progress.lacks_pairs():
            return "--tolerance cannot use the draws of release 0.1.0"
        return None

    def _next_request(self) -> tuple[np.ndarray, np.ndarray, int] | None:
        """Rows, the records that they start from, and their goal; None when the plan wants no more."""
        before = self.plan.estimate
        for rows, goal in self._requests:
            if ((starts := self._progress.starts(rows, goal))["draws"] < goal).any():
                if (found := self.plan.estimate) and found is not before:
                    log.info("within %.5f so far, with %d images at K", found.half_width, len(found.subset))
                return rows, starts, goal
        return None

    def _forecast(self, seconds: float) -> None:
        could_estimate = seconds > LONG_SECONDS and self.plan.iw_samples > 16 and not self._options.tolerance
        advice = "; --tolerance 0.001 estimates the figure to within that, from far fewer draws"
        log.info("expected time: %s%s", datetime.timedelta(seconds=round(seconds)), advice * could_estimate)

    def _save(self) -> bool:
        try:
            if self._progress.unsaved:
                self._progress.save()
        except FlowsError as error:
            log.warning("progress is not saved: %s", error)
        self._saved_at = time.monotonic()
        return not self._progress.unsaved

    def _leave(self) -> None:
        self._progress.ended = None
        saved = self._save() and self._progress.path.exists()
        log.info("stopped%s", f"; the same command continues from {self._progress.path}" if saved else "")
