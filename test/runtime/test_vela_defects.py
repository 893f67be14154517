"""A graph for each pattern that the random tests leave out, to show that it has to be left out.

When a new Vela compiles one of them correctly, its test fails: drop the pattern then.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from differential import difference
from random_ir import Case
from vela_defects import DEFECTS, defects_in

from torch_ethosu.backends import tosa
from torch_ethosu.backends.stream.compiled import build_stream
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir import DType, Graph, Value, ops
from torch_ethosu.passes.ir.build import (
    binary,
    concat,
    const,
    narrow,
    pad_axis,
    rescale,
    reshape,
    transpose,
    widen,
)
from torch_ethosu.passes.ir.graph import ancestors
from torch_ethosu.passes.ir.target import Target

BOOL, I8, I16, I32 = DType.BOOL, DType.INT8, DType.INT16, DType.INT32


def new(dtype: DType, *shape: int) -> Value:
    return ops.INPUT(shape=shape, dtype=dtype)


def small() -> Value:
    return rescale(new(I16, 1, 8, 8, 8), I16, 2**-12, double_round=True)


def noise(dtype: DType, shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    reach = min(dtype.max, 1 << 22)
    data = np.random.default_rng(seed).integers(max(dtype.min, -reach), reach, shape, endpoint=True)
    return data.astype(dtype.numpy)


def weighted(op: Any, x: Value, shape: tuple[int, ...], **window: Any) -> Value:
    channels = shape[2] * shape[3] if op is ops.DEPTHWISE_CONV2D else shape[0]
    bias = const(np.zeros(channels), I32 if x.dtype is I8 else DType.INT48)
    return op(x, const(noise(I8, shape), I8), bias, **window)


def window_after_scatter() -> Value:
    written = ops.SCATTER(new(I8, 1, 3, 2), const(np.ones((1, 1)), I32), new(I8, 1, 1, 2))
    window = {"dilation": (1, 4), "pad": (0, 2, 2, 24), "stride": (3, 2)}
    return weighted(ops.DEPTHWISE_CONV2D, reshape(written, (1, 1, 3, 2)), (3, 8, 2, 1), **window)


def depthwise(x: Value, multiple: int = 1) -> Value:
    total = weighted(ops.DEPTHWISE_CONV2D, x, (3, 3, x.shape[3], multiple), pad=(1, 1, 1, 1))
    return rescale(total, x.dtype, 0.003)


def convolve(x: Value, channels: int, size: int = 1, **window: Any) -> Value:
    total = weighted(
        ops.CONV2D, x, (channels, size, size, x.shape[3]), stride=(size, size), **window
    )
    return rescale(total, I8, 0.002)


def table(x: Value, seed: int = 0) -> Value:
    if x.dtype is I8:
        return ops.TABLE(x, table=noise(I8, (256,), seed))
    return rescale(ops.TABLE(x, table=noise(I16, (513,), seed) // 2), I16, 1 / 128)


def add(a: Value, b: Value, factor: float) -> Value:
    return rescale(ops.ADD(a, b), I16, factor)


def upsample(x: Value, **mode: bool) -> Value:
    return ops.RESIZE(x, scale=(2, 1, 2, 1), offset=(0, 0), border=(0, 0), **mode)


def twice(x: Value, body: Callable[[Value], Value]) -> Value:
    def region(results: Callable[[Value, Value], tuple[Value, ...]]) -> Graph:
        arguments = new(I32, 1), new(x.dtype, *x.shape)
        return Graph(arguments, results(*arguments))

    count = binary(ops.MAXIMUM, binary(ops.MINIMUM, new(I32, 1), 2), 2)
    test = region(lambda n, _: (binary(ops.GREATER, n, 0),))
    step = region(lambda n, y: (binary(ops.SUB, n, 1), body(y)))
    return ops.RESULT(ops.WHILE_LOOP(count, x, test=test, body=step), index=1)


def both(x: Value, *readers: Callable[[Value], Value]) -> tuple[Value, ...]:
    return tuple(reader(x) for reader in readers)


def _select(x: Value) -> Value:
    return ops.SELECT(const(noise(BOOL, x.shape), BOOL), const(noise(I16, x.shape), I16), x)


# By pattern: the NPU, its memory mode and any flags, and the graph's outputs.
U55, U85 = ("u55-128", "Shared_Sram"), ("u85-256", "Sram_Only")
EXAMPLES: dict[str, tuple[tuple[str, ...], Value | tuple[Value, ...]]] = {
    "slice_into_reduction": (U85, ops.REDUCE_SUM(narrow(new(I32, 1, 5, 6, 4), 3, 1, 3), axis=3)),
    "slice_into_split_window": (
        U55,
        ops.MATMUL(reshape(narrow(new(I8, 1, 1, 1, 5), 3, 2, 3), (1, 1, 3)), new(I8, 1, 3, 15)),
    ),
    "slice_of_everything": (
        U85,
        ops.ARGMAX(ops.SLICE(new(I8, 1, 1, 8, 30), start=(0,) * 4, shape=(1, 1, 8, 30)), axis=2),
    ),
    "reduction_into_concat": (
        U85,
        concat([new(I8, 1, 4, 5, 1), ops.REDUCE_MAX(new(I8, 1, 4, 5, 3), axis=3)], 2),
    ),
    "split_convolution_into_concat": (U85, pad_axis(depthwise(new(I8, 1, 8, 10, 20), 2), 2, 2, 3)),
    "rescale_between_concats": (
        U85,
        pad_axis(
            rescale(concat([new(I8, 1, 17, 1, 4), new(I8, 1, 7, 1, 4)], 1), I8, 0.6, -34), 1, 1, 0
        ),
    ),
    "channel_scales_after_concat": (
        U85,
        rescale(concat([new(I8, 1, 1, 9, 2), new(I8, 1, 1, 9, 2)], 3), I8, [0.2, 0.4, 0.6, 0.8]),
    ),
    "int32_rescale_beside_slice_or_concat": (
        U55,
        rescale(concat([new(I32, 4, 2, 8), new(I32, 5, 2, 8)], 0), I8, 3e-5),
    ),
    "chained_unary_into_concat": (U85, pad_axis(ops.CLZ(ops.ABS(new(I32, 1, 11, 7, 10))), 2, 0, 1)),
    "widening_rescale_is_clamped": (
        U85,
        rescale(ops.MAX_POOL2D(new(I8, 1, 4, 4, 8), kernel=(2, 2)), I16, 100),
    ),
    "channel_scales_that_start_with_one": (
        U55,
        rescale(upsample(new(I16, 1, 3, 3, 2)), I16, [1, 0.5]),
    ),
    "channel_scales_after_matmul": (
        U85,
        rescale(ops.MATMUL(new(I8, 1, 6, 5), new(I8, 1, 5, 2)), I8, [0.001, 0.003]),
    ),
    "double_rounding_after_negate": (
        U85,
        rescale(ops.NEGATE(new(I16, 100)), I16, 0.25, double_round=True),
    ),
    "double_rounding_after_bilinear_resize": (
        U85,
        rescale(upsample(new(I8, 1, 9, 9, 4), bilinear=True), I8, 0.25, double_round=True),
    ),
    "saturating_unit_rescale": (
        U85,
        rescale(rescale(ops.ADD(new(I32, 64), new(I32, 64)), I16), I32, 3),
    ),
    "double_rounding_before_add": (
        U55,
        add(widen(small(), 0, 2**14), rescale(small(), I32, 6156.06, double_round=True), 0.19),
    ),
    "add_with_unequal_whole_scales": (
        U55,
        add(widen(new(I16, 64), 0, 1024), widen(new(I16, 64), 0, 2048), 1 / 4096),
    ),
    "reshaped_rescale_with_two_readers": (
        U85,
        both(
            reshape(rescale(new(I16, 3, 7, 2, 34), I32, np.linspace(0.2, 0.9, 34)), (6, 14, 17)),
            lambda x: ops.MINIMUM(x, x),
        ),
    ),
    "reshaped_output_that_is_also_read": (
        U85,
        both(new(I16, 2, 1, 2, 13), lambda x: reshape(x, (52,)), _select),
    ),
    "minimum_beside_reshape": (
        U55,
        reshape(ops.REDUCE_MIN(new(I16, 1, 1, 5, 63), axis=3), (1, 1, 1, 5)),
    ),
    "transposed_output_transposed_again": (
        U55,
        both(
            transpose(new(I8, 2, 3, 4), (0, 2, 1)), lambda x: x, lambda x: transpose(x, (1, 0, 2))
        ),
    ),
    "table_after_transpose": (
        ("u55-32", "Sram_Only"),
        table(transpose(new(I8, 9, 9, 8), (0, 2, 1))),
    ),
    "activations_on_both_sides_of_transpose": (
        U85,
        table(transpose(table(new(I8, 3, 3, 12)), (2, 1, 0)), 1),
    ),
    "two_tables_in_a_chain": (
        U85,
        table(ops.BITWISE_OR(table(new(I16, 1, 2, 1, 3)), new(I16, 1, 2, 1, 3)), 1),
    ),
    "clamp_after_shift": (
        U85,
        ops.CLAMP(binary(ops.LOGICAL_RIGHT_SHIFT, new(I8, 2, 6), 1), low=2, high=8),
    ),
    "multiply_with_shift_above_31": (U85, ops.MUL(new(I32, 200), new(I32, 200), shift=33)),
    "narrowing_cast": (U55, ops.CAST(new(I32, 10), dtype=I16)),
    "shift_without_rounding": (
        U55,
        binary(ops.ARITHMETIC_RIGHT_SHIFT, new(I32, 10), 3, round=False),
    ),
    "scalar_first_operand_above_rank_4": (
        U55,
        ops.ADD(new(I32, 1, 1, 1, 1, 1, 1), new(I32, 3, 1, 1, 3, 1, 10)),
    ),
    "padded_transposed_convolution": (
        U55,
        rescale(
            weighted(
                ops.TRANSPOSE_CONV2D,
                new(I8, 1, 5, 5, 2),
                (9, 1, 1, 2),
                pad=(0, 1, 1, 0),
                stride=(2, 2),
            ),
            I8,
            0.01,
        ),
    ),
    "conv3d_over_padding_on_two_cores": (
        ("u65-512", "Shared_Sram"),
        ops.CONV3D(
            new(I8, 1, 2, 5, 4, 4),
            const(noise(I8, (10, 1, 2, 5, 4)), I8),
            const(np.arange(10), I32),
            pad=(0, 2, 0, 0, 0, 1),
            stride=(3, 3, 1),
        ),
    ),
    "cropped_transposed_convolution": (
        U85,
        weighted(
            ops.TRANSPOSE_CONV2D,
            new(I8, 1, 21, 3, 11),
            (24, 2, 5, 11),
            pad=(-1, -1, -4, -4),
            stride=(2, 2),
        ),
    ),
    "long_stride_with_long_dilation": (
        ("u85-128", "Dedicated_Sram", "--optimise=Size"),
        weighted(
            ops.DEPTHWISE_CONV2D,
            new(I8, 2, 9, 136, 30),
            (2, 12, 30, 1),
            dilation=(4, 3),
            pad=(1, 0, 14, 1),
            stride=(5, 3),
        ),
    ),
    "large_padded_average_with_batches": (
        ("u85-512", "Dedicated_Sram"),
        ops.AVG_POOL2D(new(I16, 3, 3, 2, 4), kernel=(3, 10), pad=(1, 2, 0, 8), stride=(3, 4)),
    ),
    "split_convolution_with_buffered_weights": (
        ("u85-128", "Dedicated_Sram"),
        rescale(
            weighted(
                ops.CONV2D,
                new(I16, 1, 20, 11, 53),
                (55, 3, 6, 53),
                dilation=(2, 1),
                pad=(0, 0, 0, 5),
                stride=(5, 5),
            ),
            I8,
            1e-6,
        ),
    ),
    "control_flow_operand_with_other_readers": (
        U85,
        both(
            transpose(new(I16, 1, 10, 10, 12), (0, 1, 3, 2)), widen, lambda x: twice(x, depthwise)
        ),
    ),
    "short_rolling_buffer": (
        (*U55, "--optimise=Size"),
        convolve(
            convolve(
                ops.MAX_POOL2D(convolve(new(I8, 1, 48, 24, 4), 24), kernel=(1, 1)),
                24,
                3,
                pad=(1, 2, 0, 0),
            ),
            2,
        ),
    ),
    "sum_into_maximum": (
        ("u85-128", "Dedicated_Sram"),
        ops.REDUCE_MAX(ops.REDUCE_SUM(new(I32, 7, 20, 11), axis=1), axis=2),
    ),
    "split_window_after_scatter": (("u85-1024", "Sram_Only"), window_after_scatter()),
    "buffered_weights_in_control_flow": (
        ("u85-512", "Shared_Sram"),
        twice(new(I8, 2, 8, 8, 32), lambda x: depthwise(depthwise(x))),
    ),
    "dedicated_sram_in_control_flow": (
        ("u85-512", "Dedicated_Sram"),
        twice(
            new(I8, 1, 17, 8, 10),
            lambda x: ops.MAX_POOL2D(table(x), kernel=(2, 2), pad=(0, 1, 1, 0)),
        ),
    ),
}


@pytest.mark.parametrize("name", DEFECTS)
def test_vela_still_miscompiles(name: str) -> None:
    (npu, memory_mode, *flags), outputs = EXAMPLES[name]
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    inputs = tuple(value for value in ancestors(outputs) if value.op is ops.INPUT)
    graph = Graph(inputs, outputs)
    config = VelaConfig.load(Target.named(npu), memory_mode=memory_mode, flags=flags)
    assert name in defects_in(graph, config)

    case = Case(graph, [noise(x.dtype, x.shape, seed) for seed, x in enumerate(inputs)])
    flatbuffer = tosa.serialize(graph)
    assert difference(case, flatbuffer, vela.compile_tosa(flatbuffer, config))


def test_the_compiler_adds_the_wait_that_vela_omits_after_a_scatter() -> None:
    output = window_after_scatter()
    graph = Graph(tuple(v for v in ancestors([output]) if v.op is ops.INPUT), (output,))
    compiled = build_stream(graph, VelaConfig.load(Target.named("u85-1024")))
    case = Case(graph, [noise(x.dtype, x.shape, seed) for seed, x in enumerate(graph.inputs)])
    assert difference(case, compiled.tosa, compiled.stream) is None
