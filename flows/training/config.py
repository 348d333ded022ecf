"""Every setting of a training run. A field's name is also its flag, its TOML key and its keyword.

The defaults here are the general ones; `recipes` holds those of each preset.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import tyro

from flows.data.options import ArrayOptions
from flows.distributed import ClusterOptions
from flows.models.spec import ModelSettings


@dataclass(frozen=True)
class Inputs:
    """The images."""

    data: Path | None = None
    """A folder with train_HxW.npy and valid_HxW.npy, or the training file alone. Required."""
    valid_data: Path | None = None
    """The validation file, if it is not in the --data folder."""
    test_data: Path | None = None
    """Images for the closing evaluation only."""
    holdout: int = 0
    """Validate on this many images from the end of the training file, and do not train on them."""
    flip: bool = False
    """Mirror half of the training images left to right."""


@dataclass(frozen=True)
class Limits:
    """When to stop: at the first limit reached. Steps and minutes are totals over all restarts."""

    steps: int | None = None
    """Last step. Without this, --n-epochs or --minutes, the preset's length applies."""
    n_epochs: float | None = None
    """Passes over the training images by all ranks together, instead of --steps."""
    minutes: float | None = None
    """Wall-clock time, start-up included."""
    closing_seconds: float = 0.0
    """Time within --minutes, at most a tenth of it, left for the closing validation, grid and evaluation."""
    patience: int | None = None
    """Stop after this many validations in a row without a new best."""
    target_bpd: float | None = None
    """Stop once validation bits/dim is at most this."""
    max_skipped: int = 10
    """This many non-finite steps in a row count as divergence."""
    max_rollbacks: int = 0
    """How often a diverged run may go back to its last good checkpoint before it fails."""


@dataclass(frozen=True)
class ScheduleOptions:
    """The learning rate."""

    lr: float = 1e-3
    """The rate at the end of the warm-up."""
    warmup_steps: int = 100
    """Steps over which the rate rises linearly from 0."""
    lr_schedule: Annotated[str | Callable[[int], float], tyro.conf.arg(constructor=str, metavar="NAME")] = (
        "constant"
    )
    """After the warm-up: constant, linear, cosine, exponential, piecewise, or module:function of the step."""
    lr_floor: float = 0.0
    """Where linear, cosine and exponential end."""
    decay_start: int = 0
    """The step at which decay begins, if later than the end of the warm-up."""
    decay_rate: float = 0.99995
    """The factor per step of exponential."""
    decay_fraction: float = 1.0
    """Linear and cosine hold the rate, then decay over this last fraction of the budget."""
    decay_over: Literal["auto", "steps", "minutes"] = "auto"
    """The budget of linear and cosine; auto follows whichever limit is nearer."""
    lr_pieces: tuple[str, ...] = ()
    """STEP:RATE holds RATE from STEP on; START-END:RATE drops to 0 at START and rises to RATE at END."""


@dataclass(frozen=True)
class OptimizerOptions:
    """The update."""

    optimizer: Literal["adam", "adamw", "adamax", "adamp"] = "adam"
    """The update rule."""
    beta1: float = 0.9
    """Decay of the gradient's running mean."""
    beta2: float = 0.999
    """Decay of its running square."""
    epsilon: float = 1e-8
    """Added to the update's denominator."""
    weight_decay: float = 0.0
    """Decoupled decay per unit of learning rate, for adamw and adamp."""
    max_grad_norm: float = 1.0
    """Clip the gradient, in nats per image, to this global norm; 0 turns clipping off."""
    ema_decay: float = 0.999
    """Decay of the moving average of the weights."""
    ema_ramp: bool = True
    """Hold that decay under (1 + t) / (10 + t), so that short runs forget their initial weights."""
    freeze: tuple[str, ...] = ()
    """Do not train parameters under these paths, such as dequant."""


@dataclass(frozen=True)
class Origin:
    """Where a new run's weights come from, if not from data-dependent initialisation."""

    restore_checkpoint: Path | None = None
    """Start from this checkpoint's step, weights and optimiser."""
    init_from: Path | None = None
    """Start from this checkpoint's weights, at step 0 with a fresh optimiser."""
    init_weights: Literal["ema", "raw"] = "ema"
    """Which of its weights --init-from takes."""
    init_only: tuple[str, ...] = ()
    """Take only the parameters under these paths; the others are initialised as usual."""


@dataclass(frozen=True)
class Saving:
    """Checkpoints. One is always written when the run stops, and at each new best validation."""

    steps_per_dump: int = 5000
    """Steps between checkpoints; 0 for none."""
    minutes_per_dump: float = 30.0
    """Longest time between checkpoints; 0 for no limit."""
    keep_last: int = 3
    """Keep this many of the newest, and the best; 0 keeps all."""
    mirror: str | None = None
    """Also copy checkpoints to this folder: any tf.io.gfile path."""


@dataclass(frozen=True)
class Monitoring:
    """Logs, validation and samples. Each also happens at the end; an interval of 0 means only then."""

    steps_per_log: int = 100
    """Steps between lines of metrics.jsonl."""
    steps_per_val: int = 1000
    """Steps between validations."""
    valid_limit: int | None = None
    """Validate on the first N images, or with 0 not at all. Default: 256, fewer in a very short run."""
    steps_per_samples: int = 5000
    """Steps between sample grids."""
    sample_count: int = 16
    """Images in a grid; 0 for no grids."""
    iw_samples: int = 1
    """Importance samples of the closing evaluation; 0 skips it."""
    eval_limit: int | None = None
    """Images in the closing evaluation. Default: all of --test-data, or else as many as validation takes."""
    profile_steps: int = 0
    """Write a profiler trace of this many steps, after the first."""
    debug: bool = False
    """Stop at the first non-finite step and name the layer."""


@dataclass(frozen=True)
class Execution:
    """How a step is computed. These change speed and memory, and results only by rounding."""

    micro_batch: int | None = None
    """Images per forward and backward pass; their gradients are added up. Default: chosen by model size."""
    recompute: bool = True
    """Recompute activations in the backward pass instead of holding them."""
    deterministic: bool = False
    """Use only GPU operations that repeat bit for bit, at some cost in speed."""


@dataclass(frozen=True)
class TrainConfig:
    """Train a model, or continue the run in --logdir.

    A preset replaces some of the defaults shown here with its own: `flows info PRESET` lists them.
    """

    logdir: Path | None = None
    """The run folder. Required."""
    model: str | None = None
    """A preset or module:function. Default: the model of the checkpoint to start from, or else swift."""
    total_bs: Annotated[int, tyro.conf.arg(aliases=["--batch-size"])] = 32
    """Images per step, over all ranks."""
    init_bs: int = 64
    """Images for data-dependent initialisation."""
    seed: int = 0
    """Keys the initial weights, the order of the data and all noise."""
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    """The type that the networks compute in; float16 comes with dynamic loss scaling."""
    inputs: Inputs = field(default_factory=Inputs)
    limits: Limits = field(default_factory=Limits)
    architecture: ModelSettings = field(default_factory=ModelSettings)
    schedule: ScheduleOptions = field(default_factory=ScheduleOptions)
    update: OptimizerOptions = field(default_factory=OptimizerOptions)
    origin: Origin = field(default_factory=Origin)
    saving: Saving = field(default_factory=Saving)
    monitoring: Monitoring = field(default_factory=Monitoring)
    execution: Execution = field(default_factory=Execution)
    arrays: ArrayOptions = field(default_factory=ArrayOptions)
    cluster: ClusterOptions = field(default_factory=ClusterOptions)
