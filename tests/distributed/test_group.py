import json
import os
import sys

import pytest

from flows.distributed import ClusterOptions, job
from flows.distributed.devices import RankDevices
from flows.errors import FlowsError
from tests.distributed.jobs import ENGINES, HOOKS, Job, finish, linux_only, scenario

pytestmark = linux_only


@pytest.mark.parametrize("ranks", [1, 3])
def test_collectives(ranks):
    output = finish(scenario("collectives", ranks=ranks))
    expected = [f"rank {rank} of {ranks} passed" for rank in range(ranks)]
    assert sorted(output.splitlines()) == ["only the chief says this", *expected]


@pytest.mark.parametrize("network", ["ucx", "ofi"])
def test_the_ranks_flag_opens_no_port_to_other_hosts(network):
    """Even with the settings that a cluster's modules make for several hosts."""
    with Job(scenario("spawn", "steps", ranks=1), MPIR_CVAR_CH4_NETMOD=network, UCX_TLS="all") as job:
        job.wait_for("running")
        assert len(job.processes()) == 3
        assert {host for host, _ in job.listening()} <= {"127.0.0.1", "::1"}


def test_ranks_import_what_one_process_would(tmp_path):
    """-P starts Python as the `flows` command does: without the working folder on its path."""
    for name in ("socks", "runpy", "json", "numpy"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a stray file was run')")
    python = [sys.executable, "-P", "-s", "-m", HOOKS]
    path, *_ = json.loads(finish([*python, "show_imports"], cwd=tmp_path))
    command = [*python, "spawn", "show_imports"]
    assert list(map(json.loads, finish(command, cwd=tmp_path).splitlines())) == [[path, 1, command]] * 2


@pytest.mark.skipif("FLOWS_TEST_LARGE" not in os.environ, reason="needs 16 GB: set FLOWS_TEST_LARGE=1")
@pytest.mark.parametrize("engine", ENGINES)
def test_buffers_over_2_gb(engine, stand_in):
    assert finish(scenario("over_2_gb", engine), **stand_in).count("passed") == 2


def test_engines_that_cannot_start_are_explained():
    output = finish(scenario("tensor_before_job"), expect=1, CUDA_VISIBLE_DEVICES="")
    assert (
        output.count("NCCL does not work, so the engine is mpi") == output.count("a GPU for each rank") == 1
    )
    assert output.count("2 ranks, engine mpi") == output.count("before TensorFlow makes its first") == 1


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"engine": "horovd"}, "--engine.*horovd"),
        ({"stall_timeout": 0}, "--stall-timeout"),
        ({"stall_timeout": float("nan")}, "--stall-timeout"),
        ({"ranks": 0}, "--ranks"),
        ({"ranks": 10**6}, "--ranks"),
        ({"ranks": 2}, "mpiexec -n 2"),
    ],
)
def test_bad_options(settings, message):
    with pytest.raises(FlowsError, match=message), job(ClusterOptions(**settings)):
        pass


@pytest.mark.parametrize(
    "masks, cores",
    [
        ([range(8)] * 2, [4, 4]),
        ([range(4), range(4, 8)], [4, 4]),
        ([range(4), range(4), range(4, 8)], [2, 2, 4]),
        ([range(2)] * 3, [1, 1, 1]),
    ],
)
def test_cores_are_divided_only_among_ranks_that_share_them(masks, cores):
    claims = [RankDevices(frozenset(mask)) for mask in masks]
    assert [claim.cores_among(claims) for claim in claims] == cores


def test_a_shared_gpu_is_not_a_ranks_own():
    claims = [RankDevices(frozenset([0]), "GPU 0", key) for key in "aab"] + [RankDevices(frozenset([0]))]
    assert [claim.has_own_gpu(claims) for claim in claims] == [False, False, True, False]
