#!/bin/sh
# Build .venv-horovod: this package on TensorFlow 2.15, with Horovod compiled against the mpich wheel.
# Horovod 0.28.1, its last release, does not compile against current TensorFlow.
# Needs Python 3.11 (TensorFlow 2.15 has no wheels for later ones), CMake and a C++ compiler.
# Running it again only installs what is missing.
set -eu
cd "$(dirname "$0")/.."
venv="$PWD/.venv-horovod"

for tool in "${PYTHON:=python3.11}" cmake c++; do
    command -v "$tool" >/dev/null || { echo "error: building Horovod needs $tool on PATH" >&2; exit 1; }
done

[ -x "$venv/bin/uv" ] || { "$PYTHON" -m venv "$venv" && "$venv/bin/python" -m pip install --quiet uv; }
PATH="$venv/bin:$PATH"  # Horovod's build looks for mpicxx here
uv pip install --quiet --compile-bytecode --python "$venv" "tensorflow==2.15.1" \
    "numpy<2" "setuptools<80" wheel --editable ".[mpich,parquet,hdf5,lmdb,heic,test]"

if ! uv pip show --quiet --python "$venv" horovod; then
    echo "compiling Horovod, which takes a few minutes"
    # Without the cache: a wheel built earlier may belong to another TensorFlow or MPI.
    HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_MPI=1 \
        HOROVOD_WITHOUT_GLOO=1 HOROVOD_WITHOUT_PYTORCH=1 HOROVOD_WITHOUT_MXNET=1 \
        MAKEFLAGS="-j$(nproc)" \
        python -m pip install --quiet --no-build-isolation --no-cache-dir "horovod==0.28.1"
fi
TF_CPP_MIN_LOG_LEVEL=3 python -c "import horovod.tensorflow as hvd; assert hvd.mpi_built()"
echo "ready: $venv"
