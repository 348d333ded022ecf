import pytest

from flows.errors import FlowsError
from flows.families.registry import presets
from flows.training.config import ScheduleOptions
from flows.training.schedules import Schedule
from flows.training.settings import configure

IMAGENET32 = {2500: 5e-4, 50_000: 1e-3, 60_000: 1e-3 * 0.99995**10_000, 200_000: 3e-4}
IMAGENET64 = {
    5000: 2e-4,
    50_000: 4e-4,
    54_999: 4e-4 * 0.99995**4999,
    55_000: 3e-4,
    229_999: 3e-4,
    230_000: 0,
    235_000: 5e-6,
    279_999: 1e-5,
    280_000: 0,
    285_000: 5e-7,
    400_000: 1e-6,
}
# Batch, init batch, EMA decay, and the rate at some steps.
PUBLISHED = {
    "flowpp-cifar10": (64, 128, 0.999, {1000: 1.5e-4, 2000: 3e-4, 300_000: 3e-4}),
    "vflow-cifar10": (64, 64, 0.999, {1000: 6e-4, 50_000: 1.2e-3, 150_000: 4.41453e-4, 300_000: 3e-4}),
    "flowpp-imagenet32": (32, 32, 0.999222, IMAGENET32),
    "vflow-imagenet32": (32, 32, 0.999222, IMAGENET32),
    "flowpp-imagenet64": (72, 72, 0.999, IMAGENET64),
    "vflow-imagenet64": (72, 72, 0.999, IMAGENET64),
    "flowpp-imagenet64-5bit": (
        *(60, 60, 0.999),
        {10_000: 4e-4, 50_100: 4e-4 * 0.9995**100, 60_000: 3e-4, 110_000: 0, 120_000: 5e-6, 200_000: 1e-5},
    ),
}


def schedule(last_step=None, **options):
    return Schedule(ScheduleOptions(**{"lr": 1.0, "warmup_steps": 10} | options), last_step)


@pytest.mark.parametrize("preset", PUBLISHED)
def test_published_recipes(preset):
    config = configure({}, presets()[preset].recipe)
    *sizes, rates = PUBLISHED[preset]
    update = config.update
    assert [config.total_bs, config.init_bs, update.ema_decay] == sizes
    assert (update.optimizer, update.beta1, update.beta2, update.epsilon) == ("adam", 0.9, 0.999, 1e-8)
    assert (update.max_grad_norm, update.ema_ramp) == (1, False)
    rate = Schedule(config.schedule, config.limits.steps)
    assert {step: rate(step) for step in rates} == pytest.approx(rates, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, {1: 0.1, 10: 1, 109: 1}),
        ({"warmup_steps": 0}, {1: 1}),
        ({"lr_schedule": "linear", "lr_floor": 0.2}, {5: 0.5, 10: 1, 60: 0.6, 109: 0.208}),
        ({"lr_schedule": "linear", "decay_fraction": 0.2}, {90: 1, 100: 0.5}),
        ({"lr_schedule": "cosine"}, {10: 1, 35: 0.5 + 0.5**1.5, 60: 0.5}),
        ({"lr_schedule": "exponential", "decay_rate": 0.5, "lr_floor": 0.1}, {10: 1, 12: 0.25, 20: 0.1}),
        (
            {"lr_schedule": "piecewise", "lr_pieces": ("40-50:.2", "20:5e-1")},
            {19: 1, 20: 0.5, 45: 0.1, 99: 0.2},
        ),
    ],
)
def test_shapes(options, rates):
    rate = schedule(109, **options)
    assert {step: rate(step) for step in rates} == pytest.approx(rates)


@pytest.mark.parametrize(
    ("over", "rates"), [("auto", (0.5, 0.1)), ("steps", (0.5, 0.5)), ("minutes", (0.8, 0.1))]
)
def test_budget_is_steps_or_time(over, rates):
    rate = schedule(109, lr_schedule="linear", decay_over=over)
    assert (rate(60, time_used=0.2), rate(60, time_used=0.9)) == pytest.approx(rates)


def test_a_function_is_taken_as_it_is_except_after_a_restart():
    rate = schedule(lr_schedule=lambda step: 1 / step)
    assert (rate(2), rate(25, restart=20), rate(40, restart=20)) == pytest.approx((1 / 2, 0.5 / 25, 1 / 40))
    assert schedule()(23, restart=20) == pytest.approx(0.3)


@pytest.mark.parametrize("value", [None, -1, float("nan"), "0.1"])
def test_a_function_must_give_a_rate(value):
    with pytest.raises(FlowsError, match="lr_schedule gave"):
        schedule(lr_schedule=lambda step: value)(1)
