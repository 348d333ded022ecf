"""Trains each family for the same time, and plots bits/dim against minutes beside PNG and lossless WebP.

The families are run one after another, so the whole takes a little over `minutes` times their number.
Finished runs in `out` are kept, so an interrupted benchmark continues.
"""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import tyro
from matplotlib.figure import Figure

from benchmarks.footprint import run_flows
from flows.data.photos import write_demo_data
from flows.data.store import open_images

SHORT_RUN = "--total-bs 16 --lr-schedule linear --warmup-steps 50 --ema-decay 0.98 --steps-per-val 500"
FAMILIES = {  # sized for about ten minutes on two cores
    "swift": "--model swift",
    "flow++": f"--model flowpp-tiny --filters 32 --lr 5e-3 {SHORT_RUN}",
    "glow": f"--model glow --filters 64 --steps-per-level 6 --optimizer adam --lr 3e-3 {SHORT_RUN}",
    "realnvp": f"--model realnvp --filters 24 --blocks 1 --lr 4e-3 {SHORT_RUN}",
    "tarflow": f"--model tarflow-tiny --lr 3e-3 {SHORT_RUN}",
}
CODECS = {
    "PNG": (".png", [cv2.IMWRITE_PNG_COMPRESSION, 9]),
    "WebP": (".webp", [cv2.IMWRITE_WEBP_QUALITY, 101]),
}
CURVE_IMAGES = 256


@dataclass(frozen=True)
class Flags:
    data: Path | None = None
    """A folder with training and test images; by default the demo's photographs."""
    out: Path = Path("runs/families")
    """The folder for the runs and the plot."""
    minutes: float = 10
    """Training time of each family, start-up included."""
    families: tuple[str, ...] = tuple(FAMILIES)
    """Which to train."""


def codec_bits_per_dim(images: np.ndarray, extension: str, options: list[int]) -> float:
    """One file per image, headers included."""
    size = sum(len(cv2.imencode(extension, image[..., ::-1], options)[1]) for image in images)
    return 8 * size / images.size


def train_and_score(name: str, data: Path, flags: Flags) -> tuple[list[dict], dict]:
    """The run's validation lines, and the evaluation of its last checkpoint on all the test images."""
    run, result = flags.out / name, flags.out / f"{name}.json"
    if not result.exists():
        options = f"{FAMILIES[name]} --minutes {flags.minutes} --valid-limit {CURVE_IMAGES}".split()
        run_flows("train", "--data", data, "--logdir", run, *options)
        run_flows("evaluate", run, "--data", data, "--iw-samples", 1, "--json", result)
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line.get("valid_bpd")], json.loads(result.read_text())


def main(flags: Flags) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    with tempfile.TemporaryDirectory() as scratch:
        data = flags.data or Path(scratch)
        if flags.data is None:
            write_demo_data(data)
        print("| | steps | bits/dim on all test images |\n|---|---|---|")
        for name in flags.families:
            curve, result = train_and_score(name, data, flags)
            axes.plot([p["seconds"] / 60 for p in curve], [p["valid_bpd"] for p in curve], ".-", label=name)
            print(
                f"| {name} | {result['step']:,} | {result['bpd']:.3f} ± {result['bpd_stderr']:.3f} |",
                flush=True,
            )
        test = open_images(data, "valid")
        images = test.read(np.arange(len(test)))
    for (name, codec), style in zip(CODECS.items(), ["--", ":"], strict=True):
        axes.axhline(codec_bits_per_dim(images[:CURVE_IMAGES], *codec), color="grey", ls=style, label=name)
        print(f"| {name} | | {codec_bits_per_dim(images, *codec):.3f} |")
    axes.set(
        xlabel="minutes, start-up included", ylabel=f"bits/dim, first {CURVE_IMAGES} test images", xlim=0
    )
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    figure.savefig(flags.out / "families.png", dpi=120)


if __name__ == "__main__":
    main(tyro.cli(Flags))
