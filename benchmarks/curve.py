"""Plots CIFAR-10 bits/dim against CPU-minutes, beside the published figures.

    python -m benchmarks.curve runs/large --point swift-cifar10 76 3.145 --out curve.png

The line is the run's validation score. Each point is the test score of a finished run.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import tyro
from matplotlib.figure import Figure

PUBLISHED = {"Glow": 3.35, "Flow++": 3.08, "VFlow": 2.98}


@dataclass(frozen=True)
class Flags:
    run: tyro.conf.Positional[Path]
    """The run folder."""
    cores: int = 2
    """How many cores the run had."""
    point: tyro.conf.UseAppendAction[list[tuple[str, float, float]]] = field(default_factory=list)
    """A name, CPU-minutes and bits/dim. Give it once for each point."""
    out: Path = Path("curve.png")


def main(flags: Flags) -> None:
    lines = map(json.loads, (flags.run / "metrics.jsonl").read_text().splitlines())
    validations = [line for line in lines if line.get("valid_bpd")]
    minutes = [flags.cores * line["seconds"] / 60 for line in validations]
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(
        minutes, [line["valid_bpd"] for line in validations], ".-", label="held-out images, during the run"
    )
    for number, (name, cpu_minutes, bpd) in enumerate(flags.point):
        axes.plot(cpu_minutes, bpd, "o", color="C1", label=None if number else "test images, after a run")
        axes.annotate(
            f"{name}\n{bpd}",
            (cpu_minutes, bpd),
            xytext=(0, -7),
            textcoords="offset points",
            ha="center",
            va="top",
            size=8,
        )
    for name, bpd in PUBLISHED.items():
        axes.axhline(bpd, color="grey", linestyle="--", linewidth=1)
        axes.text(
            0.01, bpd, f"{name}, {bpd}", transform=axes.get_yaxis_transform(), va="bottom", color="grey"
        )
    axes.set(
        xlim=(0, 1.15 * max(minutes)), xlabel="CPU-minutes (minutes × cores)", ylabel="bits/dim on CIFAR-10"
    )
    axes.margins(y=0.1)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(flags.out, dpi=120)


if __name__ == "__main__":
    main(tyro.cli(Flags))
