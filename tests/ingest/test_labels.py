import gzip
import json
import pickle
import struct

import numpy as np
import pytest

from flows.cli.main import main
from flows.data.store import open_images
from flows.errors import FlowsError
from flows.ingest.prepare import prepare
from tests.ingest.builders import (
    encode,
    idx,
    noise,
    npy,
    npz,
    planar,
    pngs,
    write_file,
    write_folder,
    write_tar,
    write_zip,
)

LABELS = np.array([2, 0, 1, 1, 0, 2, 2, 1])
NAMES = ["cat", "dog9", "dog10"]
IMAGES = noise(8, (32, 32, 3))
IMAGES[:, 0, 0, 0] = LABELS  # so that each image shows its label, wherever it ends up


def labelled(sources, tmp_path, count=8, **flags):
    """Check the labels of every file written; return the class names."""
    written = prepare(sources, tmp_path / "out/x.npy", labels=True, overwrite=True, **flags)
    sets = [open_images(path, "train") for path in written]
    assert sum(map(len, sets)) == count
    for images in sets:
        assert images.labels().tolist() == images.read(range(len(images)))[:, 0, 0, 0].tolist()
    return sets[0].class_names


def class_folders(pattern, rows=range(8)):
    return {pattern.format(NAMES[LABELS[row]], row): encode(IMAGES[row]) for row in rows}


@pytest.mark.parametrize("write", [write_folder, write_zip])
@pytest.mark.parametrize("pattern", ["{}/{}.png", "pets/all/{}/images/{}.png"])
def test_class_folders_follow_a_holdout_and_skipped_images(tmp_path, write, pattern):
    source = write(tmp_path / "s", class_folders(pattern) | {pattern.format("cat", 0): b"broken"})
    assert labelled(source, tmp_path, set_aside=3, skip_broken=True) == NAMES


def test_a_split_that_lacks_classes_keeps_the_numbers(tmp_path):
    files = class_folders("train/{}/{}.png") | class_folders("val/{}/{}.png", [0, 5])
    source = write_folder(tmp_path / "s", files | pngs(IMAGES[:1], "test/images/{}.png"))
    assert labelled(source, tmp_path, 2, split="valid") == NAMES
    with pytest.raises(FlowsError, match="test/images are in none of the class folders"):
        labelled(source, tmp_path, split="all")


def test_cifar(tmp_path):
    def batch(rows):
        return pickle.dumps(
            {
                b"data": planar(IMAGES[rows]),
                b"fine_labels": LABELS[rows].tolist(),
                b"coarse_labels": [7] * 4,
                b"batch_label": b"b",
            }
        )

    def binary(rows):
        return b"".join(bytes([7, row[0]]) + row.tobytes() for row in planar(IMAGES[rows]))

    for write, suffix, meta in [
        (batch, "", {"meta": pickle.dumps({b"fine_label_names": [name.encode() for name in NAMES]})}),
        (binary, ".bin", {"fine_label_names.txt": "\n".join([*NAMES, ""]).encode()}),
    ]:
        files = {f"data_batch_2{suffix}": write(slice(4, 8)), f"data_batch_1{suffix}": write(slice(0, 4))}
        assert labelled(write_tar(tmp_path / "c.tgz", files | meta, "w:gz"), tmp_path, size=32) == NAMES


def test_chrabaszczs_labels_count_from_1(tmp_path):
    labelled(write_file(tmp_path / "val_data.npz", npz(data=planar(IMAGES), labels=LABELS + 1)), tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {
            "train-images-idx3-ubyte.gz": gzip.compress(idx(IMAGES[..., 0])),
            "train-labels-idx1-ubyte.gz": gzip.compress(
                struct.pack(">II", 0x801, 8) + bytes(LABELS.tolist())
            ),
        },
        {"a.npy": npy(IMAGES), "a.labels.npy": npy(LABELS)},
        {"x_train.npy": npy(IMAGES), "y_train.npy": npy(LABELS[:, None]), "y_test.npy": npy(LABELS[::-1])},
    ],
    ids=lambda files: next(iter(files)),
)
def test_a_file_of_labels_is_found_however_the_images_are_given(tmp_path, files):
    folder = write_folder(tmp_path / "s", files)
    paths = [folder / name for name in files]
    for sources in (folder, paths[0], paths, write_tar(tmp_path / "s.tar", files)):
        assert labelled(sources, tmp_path, set_aside=2) is None


def test_parquet(tmp_path):
    arrow, parquet = (
        pytest.importorskip(name, exc_type=ImportError) for name in ("pyarrow", "pyarrow.parquet")
    )
    cells = [{"bytes": encode(image)} for image in IMAGES]
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": NAMES}}}})}
    for labels, more in [(LABELS, metadata), ([NAMES[label] for label in LABELS], None)]:
        parquet.write_table(
            arrow.table({"img": cells, "label": labels}, metadata=more), tmp_path / "a.parquet"
        )
        assert labelled(tmp_path / "a.parquet", tmp_path) == NAMES


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (pngs(IMAGES), "has no labels"),
        (class_folders("{}/{}.png") | pngs(IMAGES[:1]), "none of the class folders"),
        ({"a.npy": npy(IMAGES), "a.labels.npy": npy(LABELS[1:])}, "7 labels for 8 images"),
        ({"a.npy": npy(IMAGES), "a.labels.npy": npy(LABELS), "b.npy": npy(IMAGES)}, "b.npy has no labels"),
        ({"a.npz": npz(x=IMAGES, y=LABELS - 1)}, "negative"),
    ],
)
def test_missing_or_bad_labels_are_refused(tmp_path, files, message):
    with pytest.raises(FlowsError, match=message):
        labelled(write_folder(tmp_path / "s", files), tmp_path)
    assert list((tmp_path / "out").iterdir()) == []


def test_stale_labels_are_never_left_or_used(tmp_path, capsys):
    source, out = write_folder(tmp_path / "s", class_folders("{}/{}.png")), tmp_path / "x.npy"
    labels = tmp_path / "x.labels.npy"
    for change in (lambda: np.save(labels, LABELS), lambda: np.save(out, IMAGES)):
        assert main(["prepare", str(source), "--labels", "--overwrite", "--out", str(out)]) == 0
        change()
        with pytest.raises(FlowsError, match="stale"):
            open_images(out, "train").labels()
        with pytest.raises(FlowsError, match="--overwrite"):
            prepare(source, out)
    assert "with labels of 3 classes (cat, dog9, dog10)" in capsys.readouterr().out
    prepare(source, out, labels=True, overwrite=True)
    assert labelled(out, tmp_path, set_aside=2) == NAMES
    prepare(source, out)
    assert not labels.exists()
