"""No small benchmark model gets slower, larger or less accurate unnoticed."""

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
