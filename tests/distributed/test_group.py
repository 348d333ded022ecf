import os
import sys

import pytest

from flows.cli.main import main
from flows.distributed import ClusterOptions, job
from flows.distributed.jobs import Claim, choose_engine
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
def test_buffers_over_2_gb(engine):
    assert finish(scenario("over_2_gb", engine)).count("passed") == 2


def test_tensorflow_engine_after_the_first_tensor_is_explained():
    assert finish(scenario("tensor_before_job"), expect=1).count("before TensorFlow makes its first") == 1


def test_doctor_works_without_an_mpi_library():
    output = finish([sys.executable, "-m", "flows", "doctor"], MPI4PY_LIBMPI="no-such-libmpi.so")
    assert "pip install mpich" in output and "rank 0" in output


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


def test_automatic_engine_prefers_nccl():
    assert choose_engine(nccl=False, horovod=True, too_late=False)[0] == "mpi"
    assert choose_engine(nccl=True, horovod=True, too_late=True)[0] == "horovod"
    assert choose_engine(nccl=True, horovod=False, too_late=False)[0] == "tensorflow"
    assert choose_engine(nccl=True, horovod=False, too_late=True)[0] == "mpi"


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
    claims = [Claim(frozenset(mask)) for mask in masks]
    assert [claim.cores_among(claims) for claim in claims] == cores


def test_a_shared_gpu_is_not_a_ranks_own():
    claims = [Claim(frozenset([0]), "GPU 0", key) for key in "aab"] + [Claim(frozenset([0]))]
    assert [claim.has_own_gpu(claims) for claim in claims] == [False, False, True, False]
