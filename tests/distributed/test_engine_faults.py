"""The rows of the faults table in docs/clusters.md that end a process, again with each engine at work.

test_commands.py has the other rows.
"""

import signal
import time

import pytest

from tests.distributed import test_faults as plain
from tests.distributed.jobs import ENGINES, Job, linux_only, scenario

pytestmark = [linux_only, pytest.mark.faults]


@pytest.fixture(params=ENGINES, autouse=True)
def engine(request, monkeypatch, stand_in):
    for name, value in (stand_in | {"FLOWS_TEST_ENGINE": request.param}).items():
        monkeypatch.setenv(name, value)


ROWS = {
    "raises": lambda: plain.test_a_mistake_on_some_ranks_is_one_line("2", "wait"),
    "raises-beside-a-busy-rank": lambda: plain.test_a_bug_shows_one_traceback("0", "busy"),
    "killed": lambda: plain.test_a_killed_rank_ends_the_job(0),
    "stopped": lambda: plain.test_a_silent_rank_ends_the_job(2),
    "transfer-hangs": plain.test_a_hung_transfer_ends_the_job,
    "never-starts": plain.test_a_rank_that_never_starts_ends_the_job,
    "other-calls": lambda: plain.test_ranks_that_make_different_calls_do_not_hang("out_of_step"),
    "other-launcher": plain.test_ranks_that_cannot_find_each_other_do_not_each_work_alone,
    "later-signal": plain.test_the_ranks_flag_passes_on_later_signals,
}


@pytest.mark.parametrize("row", ROWS)
def test_row(row):
    ROWS[row]()


def test_a_paused_rank_is_waited_for_and_sigterm_still_stops_the_job():
    """TensorFlow's own heartbeat would give up after 10 s, and its handler would swallow the signal."""
    with Job(scenario("steps", 300)) as job:
        job.wait_for("running")
        for number, seconds in [(signal.SIGSTOP, 25), (signal.SIGCONT, 1), (signal.SIGTERM, 0)]:
            job.signal_rank(1, number)
            time.sleep(seconds)
        assert plain.stopped_together(job.finish(expect=75))
