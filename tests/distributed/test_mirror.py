import pytest

from flows.cli.main import main
from flows.runs.mirror import Mirror
from tests.distributed.jobs import SMALL_RUN
from tests.helpers import write_dataset


@pytest.mark.parametrize("scheme", ["s3", "nosuch"])
def test_a_scheme_that_tensorflow_cannot_open_is_refused_at_the_start(tmp_path, capsys, scheme):
    data, run = write_dataset(tmp_path / "data", (4, 4, 3), 12, 7), tmp_path / "run"
    flags = ["--data", str(data), "--logdir", str(run), "--mirror", f"{scheme}://bucket/run"]
    assert main(["train", *SMALL_RUN, *flags]) == 1
    assert f"--mirror {scheme}://" in capsys.readouterr().err and not run.exists()


def test_a_scheme_that_it_can_open_is_used(tmp_path):
    (file := tmp_path / "step-00000001.safetensors").write_text("weights")
    mirror = Mirror(f"file://{tmp_path}/mirror")
    with mirror:
        mirror.copy(file)
    assert (tmp_path / "mirror/checkpoints" / file.name).read_text() == "weights"
