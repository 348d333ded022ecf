import signal

import pytest

from flows.distributed import StopSignals
from flows.errors import FlowsError
from flows.runs.lock import FolderLock, is_locked
from tests.distributed.jobs import Job, scenario


def test_the_lock_names_its_holder_and_dies_with_it(tmp_path):
    with Job(scenario("hold_lock", tmp_path, ranks=1)) as job:
        job.wait_for("locked")
        with pytest.raises(FlowsError, match=f"process {job.process.pid} on"), FolderLock(tmp_path):
            pass
        assert is_locked(tmp_path)
    assert not is_locked(tmp_path)
    with FolderLock(tmp_path):
        assert is_locked(tmp_path)
    assert not is_locked(tmp_path) and not list(tmp_path.iterdir())


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "run").write_text("mine")
    with pytest.raises(FlowsError, match="cannot write to"), FolderLock(tmp_path / "run"):
        pass
    assert not is_locked(tmp_path / "run") and (tmp_path / "run").read_text() == "mine"


def test_signal_handlers_are_put_back():
    before = signal.getsignal(signal.SIGUSR1)
    with StopSignals() as stop:
        assert not stop.received
        signal.raise_signal(signal.SIGUSR1)
        assert stop.received
    assert signal.getsignal(signal.SIGUSR1) == before
