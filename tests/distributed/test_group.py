import os
import sys

import pytest

from flows.cli.main import main
from flows.distributed import ClusterOptions, job
from flows.distributed.devices import RankDevices
from flows.errors import FlowsError
from tests.distributed.jobs import ENGINES, HAS_HOROVOD, finish, linux_only, scenario

pytestmark = linux_only


@pytest.mark.parametrize("ranks", [1, 3])
def test_collectives(ranks):
    output = finish(scenario("collectives", ranks=ranks))
    expected = [f"rank {rank} of {ranks} passed" for rank in range(ranks)]
    assert sorted(output.splitlines()) == ["only the chief says this", *expected]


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


def test_doctor_works_without_an_mpi_library():
    output = finish(
        [sys.executable, "-m", "flows", "doctor", "--no-model"], MPI4PY_LIBMPI="no-such-libmpi.so"
    )
    assert "pip install mpich" in output and "rank 0" in output


def test_doctor_finds_this_device_right(capsys):
    assert main(["doctor"]) == 0
    assert "model on rank 0    correct" in capsys.readouterr().out


@pytest.mark.parametrize("found", [(2e-4, 0.0), (0.0, 2e-3), (float("nan"), 0.0), (0.0, float("nan"))])
def test_doctor_refuses_a_device_that_is_off(capsys, monkeypatch, found):
    monkeypatch.setattr("flows.doctor.differences_from_cpu", lambda: found)
    assert main(["doctor"]) == 1
    assert "rank 0 computes a small model wrongly" in capsys.readouterr().err


@pytest.mark.skipif(HAS_HOROVOD, reason="Horovod is installed")
def test_missing_horovod_says_how_to_get_it(capsys):
    assert main(["doctor", "--engine", "horovod"]) == 1
    assert "scripts/horovod-env.sh" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"engine": "horovd"}, "did you mean 'horovod'"),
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
