"""One HTML page about a run, which needs no other file, no network and no script."""

import base64
import contextlib
import json
import logging
import math
import statistics
import tempfile
from collections.abc import Callable
from importlib import resources
from pathlib import Path

import jinja2
import numpy as np

from flows.data.provenance import checksum
from flows.data.store import ArrayOptions, ImageSet
from flows.distributed import Group, StopSignals
from flows.errors import FlowsError
from flows.evaluation.options import EvaluationOptions, ReportOptions
from flows.evaluation.result import circumstances, remarks
from flows.evaluation.run import EvaluationJob
from flows.evaluation.saved import SavedEvaluation, read_evaluation
from flows.files import write_text
from flows.gate import Output, guard
from flows.models.code import Code, is_builtin
from flows.models.model import Model
from flows.reports import charts
from flows.reports.groups import flattened
from flows.runs.checkpoints import Checkpoint, find_checkpoint, read_checkpoint
from flows.runs.layout import Run
from flows.runs.load import load
from flows.using.grids import encode_png, make_grid
from flows.using.inputs import open_for
from flows.version import __version__

log = logging.getLogger("flows")

EXTREMES = 8  # images shown from each end of the histogram
_AUDIT = "checkpoint weights weights_hash step seed precision bits images_trained_on device version"


def write_report(run: Path, options: ReportOptions, code: Code) -> Path:
    """Write the page for `run`, and say where. What cannot be shown is left out, and the page says why.

    It shows `options.evaluation`, or else the run's newest. Where that is missing, or has K = 1 and so no
    curve, a quick one is made on the spot.
    """
    out, data = options.out or Run(run).report, options.data
    if not run.is_dir():
        raise FlowsError(f"{run} is not a folder: give the --logdir of a run")
    if out.suffix.lower() not in (".html", ".htm"):
        raise FlowsError(f"--out {out} must end in .html")
    saved = read_evaluation(options.evaluation) if options.evaluation else _newest_evaluation(Run(run))
    if saved and not {"curve", "weights_hash", "data"} <= saved.fields.keys():
        raise FlowsError(f"--evaluation {saved.path} lacks what a report shows: give the --json file")
    stored = read_checkpoint(_checkpoint_for(run, saved), groups=())
    guard(
        [Output("--out", out, _is_report)],
        [stored.path, saved.path if saved else None, data],
        options.overwrite,
    )
    gaps: list[str] = []
    model, samples, weights = None, [], "raw" if saved and saved.fields["weights"] == "raw" else "ema"
    if code.names() or is_builtin(stored.spec):
        model = load(stored.path or run, weights, code)
        try:
            samples = [(t, _png(make_grid(model.sample(options.count, t)))) for t in options.temperatures]
        except FlowsError as error:
            gaps.append(f"no samples: {error}")
    else:
        gaps.append(
            "no samples: this model has code of your own, so give --model, --coupling or --conditioner"
        )
    if model and saved and saved.fields["weights_hash"] != model.weights_hash():
        gaps.append(f"the evaluation is of other weights than the samples, which are of step {stored.step}")
    images, by_k, has_bound = None, saved, not stored.spec.noise_std
    try:
        images = _open_data(stored, saved, data, options.arrays) if has_bound else None
    except FlowsError as error:
        if data:
            raise
        gaps.append(f"no evaluated images are shown; give --data ({error})")
    if model and images and (saved is None or (saved.fields["iw_samples"] == 1 and not model.parts.exact)):
        try:
            by_k = _evaluate(model, stored, weights, images, options)
        except FlowsError as error:
            gaps.append(f"no quick evaluation: {error}")
    shown = saved or by_k
    extremes = _extremes(shown, images) if shown and images else {}
    if shown and images and not extremes:
        gaps.append(f"{images.path} does not hold the images that were evaluated: give --data")
    for gap in gaps:
        log.warning("%s", gap)
    curves = charts.curves_of(Run(run), "bpd" if has_bound else "loss")
    unit = "bits/dim" if has_bound else "loss"
    page = _template().render(
        name=run.resolve().name,
        checkpoint=stored,
        status=Run(run).read_status(),
        gaps=gaps,
        result=shown and shown.fields,
        result_file=saved and saved.path,
        by_k=by_k and by_k.fields,
        curves_chart=curves and _svg(charts.learning_curves(curves, unit)),
        bound_chart=by_k and _svg(charts.bound_against_k(by_k.fields["curve"])),
        histogram=shown and _svg(charts.histogram(shown.bpd)),
        extremes=extremes,
        samples=samples,
        unit=unit,
        tables={"Speed and memory": _speed(Run(run))} | _tables(stored, shown),
        version=__version__,
    )
    write_text(out, page.encode(errors="replace").decode())  # a path need not be valid Unicode
    return out


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return b" flowbits report</title>" in file.read(4096)


def _speed(run: Run) -> dict[str, str]:
    """From the log: the median rate, which start-up and validations hardly move, and rank 0's peaks."""
    lines = [line for stage in run.stages() or [run] for line in stage.read_metrics()]
    rows: dict[str, tuple[str, Callable[[list[float]], float], str]] = {
        "throughput": ("images_per_second", statistics.median, "{:,.1f} images a second (median)"),
        "peak memory": ("memory_mb", max, "{:,.0f} MB on rank 0"),
        "peak GPU memory": ("gpu_memory_mb", max, "{:,.0f} MB on rank 0"),
    }
    return {
        title: form.format(reduce(values))
        for title, (key, reduce, form) in rows.items()
        if (values := [line[key] for line in lines if isinstance(line.get(key), int | float)])
    }


def _newest_evaluation(run: Run) -> SavedEvaluation | None:
    """The JSON result that was last written to the run folder, by training, `evaluate` or `--watch`."""
    files = [*run.path.glob("*.json"), *run.evaluation_folder.glob("*.json")]
    files = [file for file in files + [stage.evaluation for stage in run.stages()] if file.is_file()]
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns, reverse=True):
        with contextlib.suppress(FlowsError):  # config.json and the like
            return read_evaluation(file)
    return None


def _checkpoint_for(run: Path, saved: SavedEvaluation | None) -> Path:
    """The checkpoint that was evaluated, if the run still has it; otherwise its newest."""
    evaluated = Path(str(saved.fields.get("checkpoint"))).parts if saved else ()
    for path in Run(run).checkpoints():
        within = path.relative_to(run).parts
        if evaluated[-len(within) :] == within:
            return path
    return find_checkpoint(run)


def _open_data(
    stored: Checkpoint, saved: SavedEvaluation | None, data: Path | None, arrays: ArrayOptions
) -> ImageSet:
    """The user's `data`; or else what was evaluated; or else the run's validation images."""
    if data:
        return open_for(stored.spec, data, "valid", arrays)
    if saved and saved.fields["data_path"]:
        fields = saved.fields
        options = ArrayOptions(**fields["data_options"])
        images = open_for(stored.spec, fields["data_path"], fields["data_split"], options)
        return images.subset(*fields["data"].get("rows", (0, len(images))))
    config = {name.rpartition(".")[2]: value for name, value in flattened(stored.config or {}).items()}
    if not (path := config.get("valid_data") or config.get("data")):
        raise FlowsError("the checkpoint names no data")
    return open_for(stored.spec, path, "valid", arrays)


def _evaluate(
    model: Model, stored: Checkpoint, weights: str, images: ImageSet, options: ReportOptions
) -> SavedEvaluation:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "quick.json")
        quick = EvaluationOptions(options.iw_samples, options.limit, json=file)
        EvaluationJob(Group(), model, stored, weights, images, quick).run(StopSignals())
        return read_evaluation(file)


def _extremes(saved: SavedEvaluation, images: ImageSet) -> dict[str, list[tuple[int, float, str]]]:
    """Row, bits/dim and picture of the most and least likely images; nothing if `images` are other ones."""
    order = np.argsort(saved.bpd, kind="stable")  # NaN sorts last, among the least likely
    count = min(EXTREMES, math.ceil(len(order) / 2))
    ends = {"Most likely": order[:count], "Least likely": order[::-1][:count]}
    if len(images) < len(order):
        return {}
    pixels = {row: images.read([row])[0] for rows in ends.values() for row in rows}
    if any(checksum(image) != saved.checksums[row] for row, image in pixels.items()):
        return {}
    return {end: [(row, saved.bpd[row], _png(pixels[row])) for row in rows] for end, rows in ends.items()}


def _tables(stored: Checkpoint, shown: SavedEvaluation | None) -> dict[str, dict[str, str]]:
    fields = shown.fields if shown else {}
    tables = {
        "Training data": stored.data or {"provenance": "not recorded"},
        "Evaluation data": shown and {"path": fields["data_path"], **fields["data"]},
        "Evaluation settings": {name: fields[name] for name in _AUDIT.split() if name in fields},
        "Model": stored.spec.to_json(),
        "Training config": stored.config,
    }
    return {
        title: {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in flattened(table).items()
            if name != "sketch"
        }
        for title, table in tables.items()
        if table
    }


def _png(image: np.ndarray) -> str:
    return "data:image/png;base64," + base64.b64encode(encode_png(image)).decode()


def _svg(chart: bytes) -> str:
    return "data:image/svg+xml;base64," + base64.b64encode(chart).decode()


def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"circumstances": circumstances, "remarks": remarks}
    environment.filters["figure"] = lambda value, digits=4: (
        "not finite" if value is None else f"{value:.{digits}f}"
    )
    return environment.from_string(
        resources.files("flows.reports").joinpath("report.html").read_text("utf-8")
    )
