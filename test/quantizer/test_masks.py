"""A masked position weighs exactly nothing, and a value that is never used sets no range."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from helpers import U55, U85, Fn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_qat_pt2e

from torch_ethosu import (
    AccuracyWarning,
    EthosUQuantizer,
    get_symmetric_a16w8_quantization_config,
    get_symmetric_quantization_config,
)
from torch_ethosu.testing import check

LOWEST = torch.finfo(torch.float32).min
WAYS = [(U55, 8), (U85, 16), (U85, 8), (U55, 16)]


def config(bits):
    return get_symmetric_a16w8_quantization_config() if bits == 16 else None


def every_way(names, quick_one_in=8):
    """Each name on both NPUs in both widths. All but a few of those are slow."""
    return [
        pytest.param(name, *way, marks=pytest.mark.slow if (row - column) % quick_one_in else ())
        for row, name in enumerate(names)
        for column, way in enumerate(WAYS)
    ]


@pytest.mark.parametrize(
    ("size", "target", "bits"), every_way([(64, 1.0), (8, 0.05), (24, 8.0), (300, 1.0)], 16)
)
def test_causal_attention_does_not_see_the_future(size, target, bits):
    length, gain = size
    q, k, v = torch.randn(3, 1, 1, length, 8)
    first = (q * gain, k, v)
    past = torch.arange(length)[:, None] < 3
    second = (q * gain, torch.where(past, k, -k), torch.where(past, v, 2.0))
    model = Fn(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True))
    options = {"config": config(bits), "evaluation": [first, second], "min_sqnr": None}
    (before,), (after,) = check(model, first, target, **options).outputs
    assert torch.equal(before[:, :, :3], after[:, :, :3])
    assert not torch.equal(before, after)


def additive(keep, value):
    return torch.where(keep, 0.0, value)


def written(x, _):
    logits = x.clone()
    logits[:, 0] = -1e9
    return logits.softmax(-1)


def by_hand(scores):
    exp = (scores - scores.amax(-1, keepdim=True)).exp()
    return exp / exp.sum(-1, keepdim=True)


def after(x, keep):
    weights = x.softmax(-1) * keep
    return weights / weights.sum(-1, keepdim=True)


FIRST = torch.arange(16) < 3
# A function of scores and a mask, and how that mask is made from a bool one that keeps positions.
MASKS = {
    "subtracted": (lambda x, m: (x - 1e9 * m).softmax(-1), lambda k: (~k).float()),
    "from_bool": (lambda x, k: (x + (1 - k.float()) * LOWEST).softmax(-1), None),
    "blended": (lambda x, m: (x * m + (m - 1) * 1e4).softmax(-1), torch.Tensor.float),
    "logarithm": (lambda x, m: (x + m.log()).softmax(-1), torch.Tensor.float),
    "additive_input": (lambda x, m: (x + m).softmax(-1), lambda k: additive(k, -math.inf)),
    "alpha": (lambda x, m: torch.add(x, m, alpha=-1e4).softmax(-1), lambda k: (~k).float()),
    "hundred": (lambda x, k: x.masked_fill(~k, -100).softmax(-1), None),
    "scaled_later": (lambda x, k: (x.masked_fill(~k, -1e9) / 50).softmax(-1), None),
    "large_scores": (lambda x, m: ((x * 300 + m) / 300).softmax(-1), lambda k: additive(k, -1e9)),
    "capped": (lambda x, k: (30 * (x.masked_fill(~k, LOWEST) / 30).tanh()).softmax(-1), None),
    "two_masks": (
        lambda x, m: (x + (m + additive(~FIRST, -1e9))).softmax(-1),
        lambda k: additive(k, -1e9),
    ),
    "concatenated": (
        lambda x, k: torch.cat([x.masked_fill(~k, -math.inf), x[:, :2]], 1).softmax(-1)[:, :16],
        None,
    ),
    "softmin": (lambda x, k: F.softmin(x.masked_fill(~k, math.inf), -1), None),
    "by_hand": (lambda x, k: by_hand(x.masked_fill(~k, -1e9)), None),
    "after_the_softmax": (after, None),
    "sigmoid": (lambda x, k: x.masked_fill(~k, -math.inf).sigmoid(), None),
    "exp": (lambda x, m: (x / 2 + m).exp(), lambda k: additive(k, -1e4)),
    "exp_of_log_softmax": (lambda x, k: x.masked_fill(~k, -1e9).log_softmax(-1).exp(), None),
}


def scores_and_masks(count, make=None, share=0.6):
    keep = (torch.rand(count, 4, 16) < share) | (torch.arange(16) == 5)
    scores = torch.randn(count, 4, 16).clamp(-2, 2)
    return [(x, make(k) if make else k) for x, k in zip(scores, keep, strict=True)], keep


def run(function, calibration, evaluation, target=U55, bits=8, db=(28, 42), **options):
    return check(
        Fn(function),
        calibration[0],
        target,
        config=config(bits),
        calibration=calibration,
        evaluation=evaluation,
        min_sqnr=db and db[bits == 16],
        **{"flow": "compile" if bits == 8 else "three-object", **options},
    )


@pytest.mark.parametrize(("name", "target", "bits"), every_way(MASKS, 16))
def test_a_masked_position_weighs_nothing(name, target, bits):
    function, make = MASKS[name]
    evaluation, keep = scores_and_masks(2, make)
    result = run(function, scores_and_masks(24, make)[0], evaluation, target, bits)
    assert not torch.stack([out for (out,) in result.outputs])[~keep].any()


@pytest.mark.parametrize(
    ("name", "target", "bits"), every_way([x for x in MASKS if x != "after_the_softmax"], 20)
)
def test_a_mask_that_calibration_never_shows_active(name, target, bits):
    function, make = MASKS[name]
    calibration, _ = scores_and_masks(24, make, share=1)
    evaluation, keep = scores_and_masks(2, make, share=0.9)
    result = run(function, calibration, evaluation, target, bits, db=(20, 20))
    assert not torch.stack([out for (out,) in result.outputs])[~keep].any()


def padded(x, keep):
    return torch.where(keep, x, 1e6)


def branches(x, _):
    positive = x.abs() * x[0, 0]
    return torch.cond(x[0, 0] > 0, lambda y: (y + 1).log(), lambda y: (y * 1e-3).exp(), (positive,))


def mean_of_kept(x, keep):
    keep = (keep & (x[:, :1] > -1)).float()  # some rows keep nothing
    return (x * keep).sum(1) / keep.sum(1).clamp(min=1e-9)


ROW = torch.linspace(-1, 1, 16 * 16).sin().reshape(16, 16)
# Functions of scores and a bool mask, in which some values are huge or not finite, and never used.
UNUSED = {
    "written": written,
    "padded": lambda x, _: F.pad(x, (0, 3), value=-1e9).softmax(-1),
    "logsumexp": lambda x, k: x.masked_fill(~k, -math.inf).logsumexp(-1),
    "logaddexp": lambda x, k: torch.logaddexp(x.masked_fill(~k, -1e9), x.flip(0)),
    "amax": lambda x, k: (x + (k.float() - 1) * 1e9).amax(-1),
    "amin": lambda x, k: x.masked_fill(~k, math.inf).amin(-1),
    "max_pool": lambda x, k: F.max_pool1d(x.masked_fill(~k, LOWEST)[:, 2:8], 4, 1),
    "log_probability": lambda x, k: x.masked_fill(~k, -math.inf).log_softmax(-1)[:, 5],
    "mean_of_kept": mean_of_kept,
    "logarithm": lambda x, k: torch.where(k, ((x + 3) * k).log(), x),
    "quotient": lambda x, k: torch.where(k, x / ((x.flip(1) + 4) * k), 0),
    "times_zero": lambda x, k: (padded(x, k) + x.flip(0)) * k,
    "sliced_away": lambda x, _: (x * torch.where(FIRST, 1e6, 1) + x.flip(0)).tanh()[:, 3:],
    "rows_of_a_layer": lambda x, k: F.linear(padded(x, k[:, :1]), ROW) * k[:, :1],
    "values_without_weight": lambda x, k: (
        x.masked_fill(~k[0], -math.inf).softmax(-1) @ padded(x, k[0]).T
    ),
    "branch_not_taken": branches,
}


@pytest.mark.parametrize(("name", "target", "bits"), every_way(UNUSED, 16))
def test_unused_values_set_no_range(name, target, bits):
    calibration, _ = scores_and_masks(24)
    floors = (28, 36) if name == "rows_of_a_layer" else (28, 42)
    run(UNUSED[name], calibration, calibration[:4], target, bits, floors)


def test_large_negative_scores_are_no_mask():
    a = -1500 - 100 * torch.stack([torch.arange(4.0).roll(i) for i in range(4)])
    run(lambda a, b: (a + b).softmax(-1), [(a, a / 2)], None)


@pytest.mark.parametrize("value", [-1e9, pytest.param(-1e4, marks=pytest.mark.slow)])
def test_a_row_that_is_wholly_masked(value):
    calibration, _ = scores_and_masks(8, lambda k: additive(k, value))
    calibration[0][1][0] = value
    function = MASKS["additive_input"][0]
    if value == -1e9:  # float32 loses the scores too
        run(function, calibration, calibration[:2])
        return
    with pytest.warns(AccuracyWarning, match="every position is masked"):
        result = run(function, calibration, calibration[:1], db=None, flow="three-object")
    assert (result.outputs[0][0] - result.expected[0][0])[1:].abs().max() < 0.01


@pytest.mark.slow
def test_masked_log_probabilities_saturate_and_say_so():
    calibration, keep = scores_and_masks(8)

    def function(x, k):
        return x.masked_fill(~k, -math.inf).log_softmax(-1)

    with pytest.warns(AccuracyWarning, match="in place of -inf"):
        result = run(function, calibration, calibration[:1], db=None, flow="three-object")
    got, want = result.outputs[0][0], result.expected[0][0]
    assert (got - want)[keep[0]].abs().max() < 0.05
    assert not got[~keep[0]].exp().any()


def test_infinity_that_is_used_is_an_error():
    with pytest.raises(ValueError, match="NaN or infinity"):
        run(lambda x, k: torch.where(k, x, x / k), scores_and_masks(2)[0], None)


@pytest.mark.parametrize("name", ["additive_input", "subtracted"])
def test_masks_in_training_survive_a_copy_and_a_checkpoint(name):
    function, make = MASKS[name]
    samples, keep = scores_and_masks(6, make)

    def prepare():
        quantizer = EthosUQuantizer(U55).set_global(get_symmetric_quantization_config(is_qat=True))
        return prepare_qat_pt2e(torch.export.export(Fn(function), samples[0]).module(), quantizer)

    trained, restored = copy.deepcopy(prepare()), prepare()
    for x, mask in samples:
        trained(x.clone().requires_grad_(), mask).square().sum().backward()
    restored.load_state_dict(trained.state_dict())
    for model in (trained, restored):
        got = convert_pt2e(model)(*samples[0])
        assert (got - function(*samples[0])).abs().max() < 0.02
        assert not got[~keep[0]].any()
