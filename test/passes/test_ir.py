import numpy as np
import pytest
import torch

from torch_ethosu.passes.ir import (
    DType,
    Graph,
    InvalidGraph,
    Origin,
    build,
    coming_from,
    evaluate,
    ops,
    to_text,
)
from torch_ethosu.passes.ir.target import NPUS, Target

INT8, INT32 = DType.INT8, DType.INT32


def port(*shape, dtype=INT8):
    return ops.INPUT(shape=shape, dtype=dtype)


def test_text_shows_types_origins_and_what_is_not_a_default():
    x = port(2, 3)
    with coming_from(Origin("relu", "aten.relu.default")):
        y = build.clamp(build.rescale(x, INT8, 0.5, input_zp=3), 0, 127)
    assert to_text(Graph((x,), (build.transpose(y, (1, 0)), y))).splitlines() == [
        "%0: int8[2, 3] = INPUT()",
        "%1: int8[2, 3] = RESCALE(%0, input_zp=3, multiplier=[1073741824], shift=[31])  # relu",
        "%2: int8[2, 3] = CLAMP(%1, low=0, high=127)  # relu",
        "%3: int8[3, 2] = TRANSPOSE(%2, perm=[1, 0])",
        "return %3, %2",
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.ADD(port(2), port(2)), "takes only int32"),
        (lambda: ops.MUL(port(2, 3), port(3)), "ranks differ"),
        (lambda: ops.MUL(port(2, 3), port(2, 2)), "do not broadcast"),
        (lambda: ops.RESHAPE(port(2, 3), shape=(7,)), r"cannot become \[7\]"),
        (lambda: ops.SLICE(port(4), start=(2,), shape=(3,)), "out of bounds"),
        (lambda: ops.SLICE(port(4), start=(2,), shape=(0,)), "empty"),
        (lambda: build.rescale(port(2, dtype=DType.INT16), INT8, input_zp=1), "zero point 1"),
        (lambda: ops.MAX_POOL2D(port(1, 5, 5, 1), kernel=(2, 2), stride=(2, 2)), "must end"),
        (lambda: build.const([200], INT8), "exceeds int8"),
    ],
)
def test_an_ill_typed_value_cannot_be_built(make, message):
    with pytest.raises(InvalidGraph, match=message):
        make()


def test_the_verifier_finds_an_undeclared_input_and_a_wrong_type():
    x, stray = port(2), port(2)
    Graph((x, stray), (ops.MUL(x, stray),)).verify()
    with pytest.raises(InvalidGraph, match="declared inputs"):
        Graph((x,), (ops.MUL(x, stray),)).verify()
    forged = type(x)(ops.MUL, (x, x), {"shift": 0}, (3,), INT32)
    with pytest.raises(InvalidGraph, match=r"should be int32\[2\]"):
        Graph((x,), (forged,)).verify()


def test_a_rescale_rounds_ties_upwards_and_saturates():
    x = port(6, dtype=INT32)
    (result,) = evaluate(Graph((x,), (build.rescale(x, INT8, 0.5),)), [[-3, -1, 1, 3, 999, -999]])
    assert result.tolist() == [-1, 0, 1, 2, 127, -128]


@pytest.mark.parametrize("bits", [15, 31])
def test_fixed_point_keeps_all_the_bits_that_it_has(bits):
    factors = np.append(np.geomspace(1e-9, 1e3, 200), 1 - 2.0**-40)
    multipliers, shifts = build.fixed_point(factors, bits)
    assert max(multipliers) < 2**bits
    np.testing.assert_allclose(
        np.ldexp(np.array(multipliers, float), -np.array(shifts)), factors, rtol=2.0**-bits * 1.01
    )


def test_a_deep_graph_needs_no_recursion():
    x = y = port(1, dtype=INT32)
    for _ in range(5000):
        y = build.binary(ops.ADD, y, 1)
    assert evaluate(Graph((x,), (y,)), [[7]])[0].item() == 5007


def test_targets_have_several_spellings():
    assert len(NPUS) == 11
    assert Target.named("u55-128") == Target.named(" Ethos-U55-128 ") == Target("u55", 128)
    with pytest.raises(ValueError, match=r"unknown target 'u55-512'.*ethos-u85-2048"):
        Target.named("u55-512")


@pytest.mark.parametrize("depth", [255, 257, 511, 1023])
def test_a_product_is_exact_on_both_sides_of_what_float32_holds(depth):
    x, bias = port(1, 1, depth, depth), 2**30 + 1

    def weighted(op, *shape):
        weights = build.const(np.full(shape, 127), INT8)
        biases = build.const([bias] * (depth if op is ops.DEPTHWISE_CONV2D else 1), INT32)
        return op(x, weights, biases, input_zp=-128)

    matrix = ops.RESHAPE(x, shape=(1, depth, depth))
    totals = (
        weighted(ops.CONV2D, 1, 1, 1, depth),
        weighted(ops.DEPTHWISE_CONV2D, 1, depth, depth, 1),
        ops.MATMUL(matrix, matrix, a_zp=-128, b_zp=-128),
    )
    convolved, depthwise, squared = evaluate(Graph((x,), totals), [np.full(x.shape, 127)])
    assert (convolved == 255 * 127 * depth + bias).all()
    assert (depthwise == 255 * 127 * depth + bias).all()
    assert (squared == 255 * 255 * depth).all()


def test_a_convolution_in_blocks_of_rows_is_pytorchs():
    random = np.random.default_rng(0)
    data, weights = (random.integers(-127, 128, s) for s in ((2, 101, 61, 32), (5, 3, 2, 32)))
    x, window = port(*data.shape), {"stride": (2, 1), "dilation": (1, 3)}
    total = ops.CONV2D(
        x, build.const(weights, INT8), build.const([0] * 5, INT32), pad=(1, 1, 2, 2), **window
    )
    (got,) = evaluate(Graph((x,), (total,)), [data])
    operands = (torch.tensor(each).double().permute(0, 3, 1, 2) for each in (data, weights))
    want = torch.conv2d(*operands, padding=(1, 2), **window).permute(0, 2, 3, 1)
    assert np.array_equal(got, want)


@pytest.mark.parametrize("is_unsigned", [False, True])
def test_a_long_int8_rescale_gives_what_short_ones_do(is_unsigned):
    def rescaled(data):
        x, scale = port(len(data)), {"multiplier": (1234567890,), "shift": (30,)}
        y = ops.RESCALE(
            x, dtype=INT8, input_zp=99, output_zp=-7, input_unsigned=is_unsigned, **scale
        )
        return evaluate(Graph((x,), (y,)), [data])[0]

    levels = np.arange(-128, 128)
    assert np.array_equal(rescaled(np.tile(levels, 2)), np.tile(rescaled(levels), 2))
