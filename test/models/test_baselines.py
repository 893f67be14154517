"""No small benchmark model gets slower, larger or less accurate unnoticed."""

import functools
import statistics

import pytest
from helpers import U55, U85
from models.baselines import MODELS, TARGETS, figures_of, read_baselines, regressions

QUICK = {("tcn", U55), ("gru_denoiser", U85), ("conformer", U55)}
CASES = [
    pytest.param(model, target, marks=() if (model, target) in QUICK else pytest.mark.slow)
    for model in MODELS
    for target in TARGETS
]


@pytest.mark.parametrize(("model", "target"), CASES)
def test_no_figure_is_worse_than_its_baseline(model, target):
    found = regressions(figures_of(model, target), read_baselines()[target][model])
    assert not found, f"{'; '.join(found)}. If that is intended: python test/models/baselines.py"


@functools.cache
def gains_of_the_default(model, target):
    plain, default = read_baselines()[target][model], figures_of(model, target, "one-call")
    assert default["cpu_operators"] <= plain["cpu_operators"]
    gains = {key: plain[key] / default[key] for key in ("cycles", "flash")}
    return gains | {"sqnr_db": default["sqnr_db"] - plain["sqnr_db"]}


@pytest.mark.parametrize(("model", "target"), CASES)
def test_the_default_quantization_costs_no_model_much(model, target):
    gains = gains_of_the_default(model, target)
    assert gains["sqnr_db"] > -0.5 and gains["cycles"] > 0.95 and gains["flash"] > 0.98


@pytest.mark.slow
@pytest.mark.parametrize(("target", "cycles", "flash"), [(U55, 1.15, 1.24), (U85, 0.99, 1.12)])
def test_the_default_quantization_gains_on_average(target, cycles, flash):
    gains = [gains_of_the_default(model, target) for model in MODELS]
    assert statistics.geometric_mean(each["cycles"] for each in gains) > cycles
    assert statistics.geometric_mean(each["flash"] for each in gains) > flash
    assert statistics.mean(each["sqnr_db"] for each in gains) > 0.7


@pytest.mark.parametrize(
    ("key", "accepted", "refused"),
    [
        ("cycles", 1010, 1030),
        ("sram", 500, 1030),
        ("flash", 1010, 1030),
        ("cpu_operators", 0, 1),
        ("sqnr_db", 29.7, 29.3),
    ],
)
def test_each_figure_can_regress(key, accepted, refused):
    baseline = {"cycles": 1000, "sram": 1000, "flash": 1000, "cpu_operators": 0, "sqnr_db": 30.0}
    assert not regressions(baseline | {key: accepted}, baseline)
    (message,) = regressions(baseline | {key: refused}, baseline)
    assert message.startswith(f"{key} is {refused}")
