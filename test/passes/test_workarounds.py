"""Each workaround has graphs that Vela gets wrong without it, and right with it."""

import importlib
import sys
from pathlib import Path

import numpy as np
import pytest
from property.patterns import (
    I8,
    I16,
    I32,
    case,
    combined,
    convolve,
    depthwise,
    matmul,
    new,
    noise,
    table,
    upsample,
)
from property.streams import mismatch, problems

from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir import Graph, build, evaluate, ops, to_text
from torch_ethosu.passes.ir.build import (
    concat,
    narrow,
    pad_axis,
    rescale,
    reshape,
    transpose,
    widen,
)
from torch_ethosu.passes.ir.refusal import Unsupported
from torch_ethosu.passes.ir.support import check_trusted
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.optimize.pipeline import optimize
from torch_ethosu.passes.vela_workarounds import WORKAROUNDS, apply_workarounds

ROOT = Path(__file__).parents[2]
U55, U85 = "u55-128", "u85-256"
BOTH = (U55, U85)


def fork(x, *readers):
    return tuple(reader(x) for reader in readers)


def itself(x):
    return x


def square(x):
    return combined(ops.MUL, x, x)


def picked(x):
    return build.exact_convolution(x, np.eye(x.shape[3])[:, None, None])


def turned(x):
    return transpose(x, (0, 2, 1))


def overlapping_halves(x):
    return combined(ops.MAXIMUM, narrow(x, 2, 0, 32), narrow(x, 2, 28, 32))


def spread(shape):
    other = [3 if size == 1 and axis else 1 for axis, size in enumerate(shape)]
    return lambda x: combined(ops.MINIMUM, reshape(x, shape), new(x.dtype, *other))


def shifted_copies(dtype, weights, op):
    def shifted(by):
        total = build.accumulate(new(dtype, 1, 4, 6, 16), weights, op)
        bias = build.const(np.arange(16) * by, total.dtype)
        return rescale(total.rebuilt(*total.inputs[:2], bias), dtype, 0.25)

    return tuple(map(shifted, (0, 5, -9)))


def weights_and_data():
    result = depthwise(new(I8, 1, 4, 4, 24), (1, 1))
    return result, combined(ops.MINIMUM, result.inputs[0].inputs[1], new(I8, 1, 1, 24, 8))


def run_time_convolution():
    weights, bias = new(I8, 2, 1, 1, 4), build.const([0, 0], I32)
    return ops.CONV2D(new(I8, 1, 3, 3, 4), weights, bias)


def two_rescales(total):
    return rescale(total, I16, 0.002), rescale(total, I8, 1e-5)


def loop(x):
    def subgraph(results):
        arguments = new(I32, 1), new(x.dtype, *x.shape)
        return Graph(arguments, results(*arguments))

    count = build.clamp(new(I32, 1), 2, 2)
    test = subgraph(lambda n, _: (build.binary(ops.GREATER, n, 0),))
    body = subgraph(lambda n, y: (build.binary(ops.SUB, n, 1), depthwise(y)))
    return ops.RESULT(ops.WHILE_LOOP(count, x, test=test, body=body), index=1)


def cascade(middle):
    first = middle(convolve(new(I8, 1, 48, 24, 4), 24))
    return convolve(convolve(first, 24, (3, 3), stride=(3, 3), pad=(1, 2, 0, 0)), 2)


# By workaround: the NPUs, each with any memory mode and flags after it, and the graph's outputs.
EXAMPLES = {
    "shift_without_rounding": [
        (U55, build.binary(ops.ARITHMETIC_RIGHT_SHIFT, new(I32, 64), 3, round=False)),
    ],
    "scalar_first_operand_above_rank_4": [
        (U55, ops.ADD(new(I32, 1, 1, 1, 1, 1, 1), new(I32, 3, 1, 1, 3, 1, 10))),
    ],
    "view_into_two_way_broadcast": [
        (U55, fork(new(I8, 4, 5, 6), spread((1, 4, 1, 30)), spread((1, 1, 20, 6)))),
        (U55, fork(new(I16, 1, 4, 1, 30), spread((1, 4, 1, 30)), spread((1, 1, 20, 6)))),
    ],
    "resize_of_a_batch": [
        (U55, upsample(new(I8, 2, 3, 2, 5))),
    ],
    "transpose_of_a_long_axis": [
        (U55, transpose(new(I8, 2, 65_537), (1, 0))),
        (U55, transpose(new(I8, 1, 60_000, 1, 2), (3, 2, 1, 0))),
        (U55, ops.REDUCE_SUM(widen(new(I8, 2, 65_537)), axis=0)),
    ],
    "padding_beyond_the_register": [
        (BOTH, convolve(new(I8, 1, 1, 300, 3), 4, (1, 257), pad=(0, 0, 128, 128))),
        (BOTH, depthwise(new(I8, 1, 300, 1, 3), (257, 1), pad=(256, 0, 0, 0), input_zp=4)),
        (BOTH, ops.MAX_POOL2D(new(I8, 1, 300, 1, 3), kernel=(257, 1), pad=(128, 128, 0, 0))),
    ],
    "same_weights_with_another_bias": [
        (BOTH, shifted_copies(I8, np.eye(16)[:, None, None], ops.CONV2D)),
        (BOTH, shifted_copies(I16, np.ones((3, 3, 16, 1)), ops.DEPTHWISE_CONV2D)),
    ],
    "weights_that_are_also_data": [(BOTH, weights_and_data())],
    "short_rolling_buffer": [
        (f"{U55} Shared_Sram --optimise=Size", cascade(lambda x: ops.MAX_POOL2D(x, kernel=(1, 1)))),
    ],
    "sum_into_maximum": [
        (
            "u85-128 Dedicated_Sram",
            ops.REDUCE_MAX(ops.REDUCE_SUM(new(I32, 7, 20, 11), axis=1), axis=2),
        ),
    ],
    "shared_control_flow_operand": [
        (U85, fork(transpose(new(I16, 1, 10, 10, 12), (0, 1, 3, 2)), widen, loop)),
    ],
    "rescale_with_two_readers_beyond_a_view": [
        (U85, square(reshape(rescale(new(I16, 1, 24, 20, 3), I8, 0.004), (1, 1, 90, 16)))),
        (
            U85,
            overlapping_halves(reshape(rescale(new(I32, 1, 1, 1, 180), I16, 0.005), (1, 3, 60, 1))),
        ),
        (U55, overlapping_halves(rescale(new(I32, 1, 1, 60, 4), I8, 3e-5))),
        (
            BOTH,
            fork(
                reshape(
                    rescale(new(I16, 3, 7, 2, 34), I32, np.linspace(0.2, 0.9, 34)), (6, 14, 17)
                ),
                lambda x: ops.MINIMUM(x, x),
            ),
        ),
    ],
    "shared_widening": [],  # see test_a_shared_widening_is_fused_into_each_reader
    "shared_accumulator": [
        (U55, two_rescales(build.accumulate(new(I16, 1, 2, 2, 4), noise(I8, (3, 1, 1, 4))))),
    ],
    "channel_scales_without_weights": [
        (
            BOTH,
            rescale(
                concat([new(I8, 1, 1, 9, 2), new(I8, 1, 1, 9, 2)], 3), I8, [0.2, 0.4, 0.6, 0.8]
            ),
        ),
        (U85, rescale(ops.MATMUL(new(I8, 1, 6, 5), new(I8, 1, 5, 2)), I8, [0.001, 0.003])),
        (U85, rescale(run_time_convolution(), I8, [0.001, 0.003])),
    ],
    "widening_rescale_is_clamped": [
        (U85, rescale(ops.MAX_POOL2D(new(I8, 1, 4, 4, 8), kernel=(2, 2)), I16, 100)),
        (U85, rescale(combined(ops.MAXIMUM, new(I8, 40), new(I8, 40)), I16, 256)),
        (BOTH, rescale(picked(new(I8, 1, 2, 2, 8)), I16, 256)),
    ],
    "saturation_between_rescales": [
        (U85, rescale(rescale(ops.ADD(new(I32, 64), new(I32, 64)), I16), I16, 0.3)),
        (BOTH, rescale(combined(ops.ADD, new(I8, 64), new(I8, 64), 1), I8, 0.3)),
    ],
    "long_multiplier_on_48_bits": [(U85, rescale(picked(new(I16, 1, 8, 6, 9)), I16, 0.197419))],
    "unit_rescale_where_types_are_not_checked": [
        (U55, rescale(upsample(new(I8, 1, 2, 4, 9)), I8, 1, 0, 9)),
        (U55, rescale(upsample(new(I8, 1, 3, 3, 2)), I8, [1, 0.5])),
        (U55, widen(upsample(new(I8, 1, 2, 4, 9)))),
        (U55, upsample(rescale(new(I8, 1, 2, 4, 9), I16))),
        (U55, upsample(picked(new(I16, 1, 2, 4, 9)))),
        (U85, convolve(rescale(new(I8, 1, 2, 4, 9), I16), 6)),
        (U85, ops.BITWISE_NOT(picked(new(I16, 1, 2, 4, 9)))),
    ],
    "add_with_unequal_whole_scales": [
        (
            U55,
            rescale(
                ops.ADD(widen(new(I16, 64), 0, 1024), widen(new(I16, 64), 0, 2048)), I16, 2**-12
            ),
        ),
    ],
    "slice_of_a_batch_in_another_rank": [
        (BOTH, table(reshape(narrow(new(I8, 1, 3, 4, 5, 9), 3, 1, 3), (3, 4, 3, 9)))),
    ],
    "slice_into_split_operation": [
        (U55, matmul(narrow(new(I8, 2, 7, 9), 2, 1, 5), new(I8, 2, 5, 6))),
        (U85, convolve(narrow(new(I8, 2, 6, 6, 8), 3, 2, 4), 4, (3, 3), pad=(1, 1, 1, 1))),
    ],
    "slice_into_reduction": [
        (BOTH, ops.REDUCE_SUM(widen(narrow(new(I8, 1, 5, 6, 8), 1, 1, 3)), axis=3)),
        (U85, ops.REDUCE_MAX(narrow(new(I32, 1, 5, 6, 4), 3, 1, 3), axis=3)),
    ],
    "split_operation_into_concat": [
        (U85, concat([new(I8, 1, 4, 5, 1), ops.REDUCE_MAX(new(I8, 1, 4, 5, 3), axis=3)], 2)),
        (BOTH, pad_axis(depthwise(new(I8, 1, 8, 10, 20), multiple=2), 2, 2, 3)),
        (U55, pad_axis(build.with_rank(matmul(new(I8, 1, 6, 20), new(I8, 1, 20, 7)), 4), 1, 1, 2)),
    ],
    "chained_unary_into_concat": [
        (U85, pad_axis(ops.CLZ(ops.ABS(new(I32, 1, 11, 7, 10))), 2, 0, 1))
    ],
    "rescale_between_concats": [
        (
            BOTH,
            pad_axis(
                rescale(concat([new(I8, 1, 17, 1, 4), new(I8, 1, 7, 1, 4)], 1), I8, 0.6, -34),
                1,
                1,
                0,
            ),
        ),
    ],
    "int32_rescale_into_concat": [
        (U55, concat([new(I8, 2, 7, 6, 5), rescale(new(I32, 1, 7, 6, 5), I8, 3e-5)], 0)),
        (U55, pad_axis(rescale(rescale(new(I32, 1, 7, 6, 5), I16, 3e-5), I8), 1, 2, 0)),
    ],
    "int32_rescale_after_slice_or_concat": [
        (U55, rescale(concat([new(I32, 4, 2, 8), new(I32, 5, 2, 8)], 0), I8, 3e-5)),
        (U55, rescale(narrow(new(I16, 14), 0, 2, 11), I32, 0.5)),
    ],
    "pad_of_zeros_into_convolution": [
        (BOTH, convolve(pad_axis(new(I8, 1, 4, 4, 8), 1, 1, 1), 4, (3, 3), input_zp=-20)),
    ],
    "output_beside_merged_transposes": [
        (BOTH, fork(turned(new(I8, 2, 3, 4)), itself, lambda x: transpose(x, (1, 0, 2)))),
        (BOTH, fork(table(new(I8, 2, 5, 8)), itself, lambda x: table(turned(turned(x))))),
        (
            BOTH,
            fork(turned(new(I8, 2, 8, 5)), itself, lambda x: matmul(new(I8, 2, 3, 8), turned(x))),
        ),
        (BOTH, fork(turned(new(I32, 2, 8, 5)), itself, lambda x: ops.REDUCE_SUM(x, axis=1))),
    ],
    "table_after_transpose": [
        ("u55-32 Sram_Only", table(turned(new(I8, 9, 9, 8)))),
        ("u55-64", table(depthwise(new(I8, 1, 4, 4, 8), multiple=2))),
        (U55, concat([new(I8, 9, 8, 9), table(turned(new(I8, 9, 9, 8)))], 2)),
    ],
    "activations_around_a_transpose": [
        (U85, table(transpose(table(new(I8, 3, 3, 12)), (2, 1, 0)), 1)),
        (U85, table(turned(build.clamp(new(I8, 3, 3, 12), -20, 50)))),
        (U85, build.clamp(turned(table(new(I8, 3, 3, 12))), -20, 50)),
    ],
    "two_tables_in_a_chain": [
        (U85, fork(new(I16, 1, 4, 4, 8), lambda x: table(combined(ops.MUL, table(x), x), 1))),
    ],
    "clamp_after_shift": [
        (U85, ops.CLAMP(build.binary(ops.LOGICAL_RIGHT_SHIFT, new(I8, 2, 6), 1), low=2, high=8)),
    ],
}


def config_for(description):
    npu, *memory_mode = description.split()[:2]
    flags = description.split()[2:]
    return VelaConfig.load(Target.named(npu), None, next(iter(memory_mode), None), flags)


def examples():
    for name in WORKAROUNDS:
        for index, (npus, outputs) in enumerate(EXAMPLES[name]):
            for npu in [npus] if isinstance(npus, str) else npus:
                yield pytest.param(name, npu, outputs, id=f"{name}-{index}-{npu.split()[0]}")


def as_case(outputs):
    return case(*(outputs if isinstance(outputs, tuple) else (outputs,)))


@pytest.mark.parametrize(("name", "npu", "outputs"), list(examples()))
def test_wrong_without_the_workaround_and_right_with_it(name, npu, outputs):
    (graph, inputs), config = as_case(outputs), config_for(npu)
    applied, skipped = (apply_workarounds(graph, config.target, skip) for skip in ((), [name]))
    want = evaluate(graph, inputs)
    applied.verify()
    assert mismatch(evaluate(applied, inputs), want) is None
    assert len(apply_workarounds(applied, config.target).values()) <= len(applied.values())
    with_it, without_it = problems([(each, config, inputs, want) for each in (applied, skipped)])
    assert with_it is None
    assert without_it is not None


def test_a_shared_widening_is_fused_into_each_reader():
    wide = widen(new(I8, 1, 16, 16, 16))
    graph, _ = case(rescale(ops.MUL(wide, wide), I8, 0.01))
    (product,) = apply_workarounds(graph, Target.named(U55)).outputs[0].inputs
    assert product.inputs[0] is not product.inputs[1]


def test_an_unrounded_shift_is_exact_at_the_ends_of_its_range():
    graph, _ = case(ops.ARITHMETIC_RIGHT_SHIFT(new(I32, 6, 1), new(I32, 1, 32), round=False))
    inputs = [np.int32([[-(2**31), -(2**31) + 1, -1, 0, 1, 2**31 - 1]]).T, np.int32([range(32)])]
    trial = (
        apply_workarounds(graph, Target.named(U55)),
        config_for(U55),
        inputs,
        evaluate(graph, inputs),
    )
    assert problems([trial]) == [None]


@pytest.mark.parametrize("npu", BOTH)
@pytest.mark.parametrize(
    "outputs",
    [
        fork(new(I8, 4, 4), itself, table),
        fork(table(new(I8, 4, 4)), itself, itself),
        fork(table(new(I8, 4, 4)), itself, lambda x: reshape(x, (16,))),
        (table(new(I8, 4, 4)), build.const(noise(I16, (2, 3)), I16)),
    ],
    ids=["input", "twice", "reshaped", "constant"],
)
def test_any_value_can_be_an_output(npu, outputs):
    (graph, inputs), config = case(*outputs), config_for(npu)
    trial = apply_workarounds(graph, config.target), config, inputs, evaluate(graph, inputs)
    assert problems([trial]) == [None]


def common_blocks():
    x, tokens = new(I8, 1, 8, 8, 16), new(I8, 1, 1, 8, 48)
    same = {"kernel": (3, 3), "pad": (1, 1, 1, 1)}
    yield build.clamp(combined(ops.ADD, x, convolve(table(depthwise(x, **same)), 16)), 0, 127)
    yield convolve(concat([convolve(narrow(x, 3, 8, 8), 8, **same), narrow(x, 3, 0, 8)], 3), 8)
    yield convolve(concat([upsample(ops.MAX_POOL2D(x, kernel=(2, 2), stride=(2, 2))), x], 3), 8)
    yield combined(ops.MUL, x, table(convolve(depthwise(x, (8, 8)), 16)))
    fused = convolve(tokens, 48)
    heads = [reshape(narrow(fused, 3, at, 16), (8, 2, 8)) for at in (0, 16, 32)]
    q, k, v = (transpose(each, (1, 0, 2)) for each in heads)
    yield matmul(table(matmul(q, turned(k))), v)


@pytest.mark.parametrize("npu", BOTH)
@pytest.mark.parametrize("result", list(common_blocks()))
def test_common_blocks_pay_nothing(npu, result):
    graph, _ = case(result)
    assert to_text(apply_workarounds(graph, Target.named(npu))) == to_text(graph)


def known_defects():
    """The graphs with which the emulator's tests show what they have to leave out."""
    folder = ROOT / "test" / "runtime"
    sys.path.insert(0, str(folder))
    try:
        return importlib.import_module("test_vela_defects").EXAMPLES
    finally:
        sys.path.remove(str(folder))


# Vela's memory planning inside a loop depends on its options, which the compiler sets.
PLANNING = ("buffered_weights_in_control_flow", "dedicated_sram_in_control_flow")
REFUSED = {
    *("double_rounding_after_negate", "double_rounding_after_bilinear_resize"),
    *("double_rounding_before_add", "multiply_with_shift_above_31", "narrowing_cast"),
    *("padded_transposed_convolution", "cropped_transposed_convolution"),
    *("conv3d_over_padding_on_two_cores", "large_padded_average_with_batches"),
}
KNOWN = {name: each for name, each in known_defects().items() if name not in PLANNING}


@pytest.mark.parametrize("name", KNOWN)
def test_every_known_defect_is_refused_or_compiled_right(name):
    setup, outputs = KNOWN[name]
    if getattr(outputs, "op", None) is ops.DEPTHWISE_CONV2D:  # as every rule ends a convolution
        outputs = rescale(outputs, I8, 0.002)
    (graph, inputs), config = as_case(outputs), config_for(" ".join(setup))
    if name in REFUSED:
        with pytest.raises(Unsupported, match="which Vela may miscompile"):
            check_trusted(graph.values(), config.target)
    else:
        ready = apply_workarounds(optimize(graph, config.target), config.target)
        assert problems([(ready, config, inputs, evaluate(graph, inputs))]) == [None]


def test_the_manual_lists_every_workaround():
    page = (ROOT / "docs" / "vela-defects.md").read_text()
    assert not [name for name in WORKAROUNDS if f"`{name}`" not in page]
