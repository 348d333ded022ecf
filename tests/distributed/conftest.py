import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The environment in which CPU ranks find stand_in.c in place of the GPU's driver and NCCL."""
    if not shutil.which("cc"):
        return {}
    folder, source = tmp_path_factory.mktemp("stand-in"), Path(__file__).with_name("stand_in.c")
    subprocess.run(
        ["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True
    )
    (folder / "libnccl.so.2").symlink_to("libcuda.so.1")
    return {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
