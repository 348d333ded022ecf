"""The training loop. Every decision in it is taken from `trainer.state`, so all ranks take the same one."""

import logging
from collections.abc import Sequence

from flows.errors import FlowsError
from flows.training.console import Display
from flows.training.hooks import Hook
from flows.training.monitor import Monitor
from flows.training.start import good_checkpoints, roll_back
from flows.training.trainer import Trainer

log = logging.getLogger("flows")

SIGNAL = "signal"


def run_loop(trainer: Trainer, monitor: Monitor, display: Display, hooks: Sequence[Hook]) -> str:
    """Train until there is a reason to stop, which is returned."""
    options = trainer.config.monitoring
    _validate_and_save(trainer, monitor)  # a signal may have cut the last validation short
    while not (reason := _reason_to_stop(trainer)):
        from_checkpoint = trainer.step == trainer.saved.step
        bpd = trainer.take_step()
        step = trainer.step

        if options.profile_steps:
            monitor.profile()
        if due := [hook for hook in hooks if step % hook.every == 0]:
            for hook in due:
                hook.function(trainer)
            trainer.agree()
        logged = _crossed(options.steps_per_log, step - 1, step) or step == trainer.last_step
        if logged:
            monitor.log()
        display.update(step, trainer.state.seconds, bpd, logged)

        if bpd is None:
            if trainer.state.skipped_in_a_row >= trainer.config.limits.max_skipped:
                _recover(trainer, monitor)
            continue
        if from_checkpoint:  # only now is the newest checkpoint known to be good
            _prune(trainer)
        _validate_and_save(trainer, monitor)
        if _crossed(options.steps_per_samples, step - 1, step):
            monitor.sample()
    return reason


def close_loop(trainer: Trainer, monitor: Monitor, reason: str) -> str:
    """The last log, validation, checkpoint and grid. Returns `reason`, unless a signal came meanwhile."""
    state = trainer.state
    if monitor.logged_step < state.step:
        monitor.log()
    monitor.validate(counts_for_patience=False)
    if state.skipped_in_a_row and state.validated_step == state.step and state.valid_bpd is None:
        raise _divergence(trainer)
    unchanged = (state.step, state.validated_step) == (trainer.saved.step, trainer.saved.validated_step)
    if not unchanged or state.step == state.first_step:
        trainer.save()
    if not state.skipped_in_a_row:
        _prune(trainer)
    monitor.sample()
    return SIGNAL if trainer.signalled else reason


def _reason_to_stop(trainer: Trainer) -> str | None:
    state, limits = trainer.state, trainer.config.limits
    if trainer.signalled:
        return SIGNAL
    if limits.target_bpd is not None and state.valid_bpd is not None and state.valid_bpd <= limits.target_bpd:
        return "target_bpd"
    if limits.patience and state.validations_since_best >= limits.patience:
        return "patience"
    if trainer.last_step is not None and state.step >= trainer.last_step:
        return "steps"
    if trainer.deadline and state.seconds >= trainer.deadline:
        return "minutes"
    return trainer.stop_request


def _crossed(every: int, before: int, now: int) -> bool:
    """Whether a multiple of `every` lies after `before`, up to `now`."""
    return every > 0 and now // every > before // every


def _validate_and_save(trainer: Trainer, monitor: Monitor) -> None:
    """Do each if it is due, or overdue because the step that it fell on was skipped."""
    state, saved, saving = trainer.state, trainer.saved, trainer.config.saving
    if _crossed(monitor.options.steps_per_val, state.validated_step or state.first_step, state.step):
        monitor.validate()
    if (
        state.best_step != saved.best_step
        or _crossed(saving.steps_per_dump, saved.step, state.step)
        or (state.step > saved.step and 0 < saving.minutes_per_dump <= (state.seconds - saved.seconds) / 60)
    ):
        trainer.save()


def _prune(trainer: Trainer) -> None:
    if trainer.group.is_chief:
        trainer.folder.prune(trainer.config.saving.keep_last, trainer.state.best_step)


def _recover(trainer: Trainer, monitor: Monitor) -> None:
    diverged_at, allowed = trainer.step, trainer.config.limits.max_rollbacks
    if trainer.state.rollbacks >= allowed:
        raise _divergence(trainer)
    roll_back(trainer)
    log.warning(
        "diverged at step %d: back to step %d, to warm up again with fresh noise (rollback %d of %d)",
        *(diverged_at, trainer.step, trainer.state.rollbacks, allowed),
    )
    monitor.rewind()
    trainer.save()


def _divergence(trainer: Trainer) -> FlowsError:
    state, good = trainer.state, trainer.group.on_chief(lambda: good_checkpoints(trainer))
    kept = f"the last good checkpoint is {good[-1]}" if good else "no good checkpoint was saved before that"
    return FlowsError(
        f"training diverged: the {state.skipped_in_a_row} steps up to step {state.step} were not finite, and "
        f"{kept}. Raise --max-rollbacks to try again from there, or start a run with a lower --lr; "
        "--debug names the layer"
    )
