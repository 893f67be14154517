"""The table's own checks fail when they should."""

import dataclasses

import pytest
import torch
from helpers import U55, Fn
from operators.table import CONFIGS, WEIGHTED, Row
from operators.unseen import split_draws
from torch import nn

from torch_ethosu import EthosUCompileSpec, EthosUQuantizer
from torch_ethosu._support.sqnr import sqnr_db

CONV = Row(nn.Conv2d(3, 8, 3, padding=1), (1, 3, 9, 10), db=WEIGHTED)
ADD = Row(torch.add, (2, 5, 7), (2, 5, 7))
GELU = Row(nn.GELU(), (2, 5, 7))


def step_of(outputs):
    return float(torch.stack([got for (got,) in outputs]).unique().diff().min())


def assert_is_noticed(row, bits, result, gain, bias, message):
    """Distorts a result so little that it keeps the row's SQNR, and expects the row to fail."""
    faulty = [[got * gain + bias] for (got,) in result.outputs]
    want, got = (torch.stack([x for (x,) in calls]) for calls in (result.expected, faulty))
    assert sqnr_db(want, got) > row.db[bits == 16]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(AssertionError, match=message):
        patch.setattr(row, "run", lambda *_: dataclasses.replace(result, outputs=faulty))
        row.check(U55, bits)


@pytest.mark.parametrize(
    ("row", "bits"),
    [(CONV, 8), (CONV, 16), (ADD, 8), (GELU, 8)],
    ids=["conv-8", "conv-16", "add-8", "gelu-8"],
)
def test_a_scale_error_of_one_percent_or_a_bias_fails_a_row(row, bits):
    result = row.check(U55, bits)
    # In 16 bits, the rounding of 8-bit weights is worth many steps.
    bias = step_of(result.outputs) * (0.5 if bits == 8 else 32)
    for sign in (1, -1):
        assert_is_noticed(row, bits, result, 1 + sign / 100, 0, "has a gain error")
        assert_is_noticed(row, bits, result, 1, sign * bias, "has a mean error")


def test_evaluation_inputs_are_new_and_within_every_calibrated_range():
    quantizer = EthosUQuantizer(EthosUCompileSpec(U55)).set_global(CONFIGS[8])
    module = Fn(lambda x, y: x * y + x)
    calibration, evaluation = split_draws(module, ADD.draw, quantizer)
    assert len(evaluation) == 12
    assert not any(torch.equal(a[0], b[0]) for a in calibration for b in evaluation)
    for tensor in (lambda x, _: x, lambda _, y: y, torch.mul, module):
        seen, unseen = (
            torch.stack([tensor(*call) for call in calls]) for calls in (calibration, evaluation)
        )
        assert seen.min() <= unseen.min() and unseen.max() <= seen.max()
