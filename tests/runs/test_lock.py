import os
import signal
import time

import pytest

from flows.distributed import StopSignals
from flows.errors import FlowsError
from flows.runs import lock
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


@pytest.fixture
def quick_lock(monkeypatch):
    monkeypatch.setattr(lock, "_TOUCH_SECONDS", 0.05)
    monkeypatch.setattr(lock, "_WATCH_SECONDS", 1.0)


def test_a_job_on_another_host_is_found_where_locks_are_local(tmp_path, monkeypatch, quick_lock):
    """As on Lustre with `localflock`, where each host's flock succeeds."""
    monkeypatch.setattr(lock.fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(lock.socket, "gethostname", lambda: "node1")
    with FolderLock(tmp_path):
        monkeypatch.setattr(lock.socket, "gethostname", lambda: "node2")
        assert is_locked(tmp_path)
        with pytest.raises(FlowsError, match="on node1"), FolderLock(tmp_path):
            pass
        assert (tmp_path / ".lock").read_text().endswith("node1")
    assert not is_locked(tmp_path)


@pytest.mark.parametrize("age, seems_alive", [(0, True), (3600, False)])
def test_the_lock_of_a_job_killed_on_another_host_is_taken_over(tmp_path, quick_lock, age, seems_alive):
    (file := tmp_path / ".lock").write_text("process 7 on elsewhere")
    os.utime(file, (time.time() - age,) * 2)
    assert is_locked(tmp_path) == seems_alive
    with FolderLock(tmp_path):
        assert str(os.getpid()) in file.read_text()


def test_a_file_in_place_of_the_folder(tmp_path):
    (tmp_path / "run").write_text("mine")
    with pytest.raises(FlowsError, match=str(tmp_path)), FolderLock(tmp_path / "run"):
        pass
    assert not is_locked(tmp_path / "run") and (tmp_path / "run").read_text() == "mine"


def test_signal_handlers_are_put_back():
    before = signal.getsignal(signal.SIGUSR1)
    with StopSignals() as stop:
        assert not stop.received
        signal.raise_signal(signal.SIGUSR1)
        assert stop.received
    assert signal.getsignal(signal.SIGUSR1) == before
