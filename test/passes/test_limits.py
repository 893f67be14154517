"""The table of target limits against Vela: what it lets through must compile, and be right."""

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
from property.streams import problems

from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir import DType, InvalidGraph, build, evaluate, ops
from torch_ethosu.passes.ir.refusal import Unsupported
from torch_ethosu.passes.ir.support import check_supported, check_trusted
from torch_ethosu.passes.ir.target import NPUS, Target
from torch_ethosu.passes.optimize.pipeline import optimize
from torch_ethosu.passes.vela_workarounds import apply_workarounds

LONG, LONG_PRIME = 66_000, 65_537
QUICK = [Target.named("u55-128"), Target.named("u85-256")]


def total(x, axis):
    summed = ops.REDUCE_SUM(build.rescale(x, I32, 1 if x.dtype is not I32 else 2**-12), axis=axis)
    return build.rescale(summed, I16, 2**-9)


def small(x):
    return build.const(noise(I8, x.shape) % 7 + 1, x.dtype)


def pool(op, kernel, stride=(1, 1), padded=False):
    pad = [(size // 2) * padded for size in kernel for _ in range(2)]
    sides = [
        k + 2 * s - sum(pad[2 * i : 2 * i + 2])
        for i, (k, s) in enumerate(zip(kernel, stride, strict=True))
    ]
    return lambda dtype: op(new(dtype, 1, *sides, 3), kernel=kernel, stride=stride, pad=pad)


def window(make, kernel, stride=(1, 1), dilation=(1, 1), pad=0):
    sides = [(k - 1) * d + 1 + 2 * s for k, s, d in zip(kernel, stride, dilation, strict=True)]
    pads = [
        pad * s * (pad < 9 or k > 1) for k, s in zip(kernel, stride, strict=True) for _ in range(2)
    ]
    attrs = {"kernel": kernel, "stride": stride, "dilation": dilation, "pad": pads}
    return lambda dtype: make(new(dtype, 1, *sides, 3), **attrs)


def dense(x, **attrs):
    return convolve(x, 4, **attrs)


ANY_SHAPE = {
    "rescale": lambda x: build.rescale(x, I8, 100 / min(x.dtype.max, 2**22)),
    "table": table,
    "clamp": lambda x: build.clamp(x, -50, 90),
    "add": lambda x: combined(ops.ADD, x, new(x.dtype, *x.shape)),
    "broadcast": lambda x: combined(ops.MAXIMUM, x, new(x.dtype, *x.shape[:-1], 1)),
    "shift": lambda x: ops.ARITHMETIC_RIGHT_SHIFT(x, small(x)),
    "left shift": lambda x: ops.LOGICAL_LEFT_SHIFT(x, small(x)),
    "divide": lambda x: ops.INTDIV(x, small(x)),
    "and": lambda x: ops.BITWISE_AND(x, small(x)),
    "compare": lambda x: ops.GREATER(x, small(x)),
    "transpose": lambda x: build.transpose(x, range(x.rank)[::-1]),
    "swap": lambda x: build.move_axis(x, -1, -2),
    "tile": lambda x: ops.TILE(x, multiples=(2, *[1] * (x.rank - 1))),
    "linear": lambda x: convolve(build.reshape(x, (1, 1, -1, x.shape[-1])), 2),
}
ANY_AXIS = {
    "sum": total,
    "max": lambda x, axis: ops.REDUCE_MAX(x, axis=axis),
    "min": lambda x, axis: ops.REDUCE_MIN(x, axis=axis),
    "argmax": lambda x, axis: ops.ARGMAX(x, axis=axis),
    "slice": lambda x, axis: build.narrow(x, axis, 1, x.shape[axis] - 1),
    "pad": lambda x, axis: build.pad_axis(x, axis, 1, 2, 5),
    "concat": lambda x, axis: build.concat([x, new(x.dtype, *x.shape)], axis),
    "flip": lambda x, axis: build.take(x, axis, np.arange(x.shape[axis])[::-1]),
    "stride": lambda x, axis: build.take(x, axis, np.arange(0, x.shape[axis], 2)),
}


def on_shapes(*shapes):
    def on(shape, make, *axis):
        return lambda dtype: make(new(dtype, *shape), *axis)

    found = {f"{name} {s}": on(s, make) for s in shapes for name, make in ANY_SHAPE.items()}
    for s in shapes:
        for axis in {0, len(s) - 1, int(np.argmax(s))}:
            found |= {f"{name} {s} {axis}": on(s, make, axis) for name, make in ANY_AXIS.items()}
    return found


def products(*sizes):
    def product(n, h, c, w):
        return lambda dtype: matmul(new(dtype, n, h, c), new(dtype, n, c, w))

    return {f"matmul {each}": product(*each) for each in sizes}


def resizes():
    def resize(shape, factor, bilinear):
        def make(dtype):
            y = upsample(new(dtype, *shape), factor, bilinear=bilinear)
            return build.rescale(y, dtype, 1 / (2 * factor) ** 2) if bilinear else y

        return make

    shapes = ((1, 1, 1, 3), (1, 1, 4, 3), (1, 4, 1, 3), (2, 3, 2, 3), (2, 1, 1, 3))
    each = [(s, factor, mode) for s in shapes for factor in (2, 3, 8, 32) for mode in (False, True)]
    return {f"resize {options}": resize(*options) for options in each}


KERNELS = ((1, 9), (9, 1), (17, 17), (64, 2), (65, 1), (1, 65), (1, 257), (257, 1), (70, 70))
STEPS = [(s, d) for s in ((1, 1), (4, 1), (2, 7), (3, 3)) for d in ((1, 1), (2, 2), (3, 1), (5, 9))]
SWEEPS = {
    "ranks": on_shapes((5,), (3, 130), (2, 3, 4, 5), (2, 3, 2, 3, 4), (2, 3, 2, 3, 2, 3), (2,) * 7),
    "kernels": {
        f"{make.__name__} {kernel} {pad}": window(make, kernel, pad=pad)
        for make in (dense, depthwise)
        for kernel in KERNELS
        for pad in (0, 2, 130)[: 3 if max(kernel) > 200 else 2]
    },
    "steps": {
        f"{make.__name__} {steps} {pad}": window(make, (3, 2), *steps, pad=pad)
        for make in (dense, depthwise)
        for steps in STEPS
        for pad in (0, 1, 5)
    },
    "pools": {
        f"{op} {kernel} {stride} {padded}": pool(op, kernel, stride, padded)
        for op in (ops.MAX_POOL2D, ops.AVG_POOL2D)
        for kernel in ((2, 2), (8, 8), *KERNELS[:-1])
        for stride in ((1, 1), (3, 2), (4, 4))
        for padded in (False, True)
    },
    "products": products(
        (1, 1, 1, 1), (20, 2, 3, 2), (1, 300, 2, 3), (1, 2, 5000, 2), (1, 2, 3, 300)
    ),
    "resizes": resizes(),
    "long axes": on_shapes((LONG,), (LONG_PRIME, 2), (2, LONG_PRIME), (1, LONG, 1, 2)),
    "long products": products((1, LONG, 2, 2), (1, 1, LONG, 2), (1, 65_536, 2, 2)),
}


def graphs(sweep):
    for name, make in SWEEPS[sweep].items():
        for dtype in (I8, I16, I32):
            try:
                result = make(dtype)
            except InvalidGraph:  # TOSA itself has no such operator
                continue
            if result.inputs:
                yield f"{name} {dtype}", *case(result)


def is_allowed(graph, target):
    try:
        check_supported(graph.values(), target)
        check_trusted(graph.values(), target)
    except Unsupported:
        return False
    return True


def sweeps():
    for sweep in SWEEPS:
        for target in NPUS:
            slow = target not in QUICK or sweep.startswith("long")
            marks = [pytest.mark.slow] * slow
            yield pytest.param(sweep, target, id=f"{sweep}-{target.name}", marks=marks)


@pytest.mark.parametrize(("sweep", "target"), list(sweeps()))
def test_what_the_limits_allow_compiles_and_is_right(sweep, target):
    config = VelaConfig.load(target)
    trials = {
        name: (apply_workarounds(optimize(graph, target), target), config, x, evaluate(graph, x))
        for name, graph, x in graphs(sweep)
        if is_allowed(graph, target)
    }
    found = zip(trials, problems(list(trials.values())), strict=True)
    assert trials
    assert not "\n".join(f"{name}: {problem}" for name, problem in found if problem)


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (ops.GREATER(new(I32, 4), new(I32, 4)), "has no GREATER operation"),
        (ops.BITWISE_AND(new(I8, 4), new(I8, 4)), "has no BITWISE_AND operation"),
        (ops.INTDIV(new(I32, 4), new(I32, 4)), "has no INTDIV operation"),
        (ops.GATHER(new(I8, 1, 4, 4), new(I32, 1, 2)), "has no GATHER operation"),
        (ops.LOGICAL_NOT(new(DType.BOOL, 4)), "has no LOGICAL_NOT operation"),
        (ops.ARITHMETIC_RIGHT_SHIFT(new(I8, 4), new(I8, 4)), "operation for int8"),
        (ops.REDUCE_MAX(new(I32, 4, 4), axis=0), "operation for int32"),
        (matmul(new(I16, 1, 4, 4), new(I16, 1, 4, 4)), "operation for int16"),
        (upsample(new(I8, 1, 4, 4, 4), bilinear=True), "other than nearest"),
        (upsample(new(I8, 1, 4, 4, 4), 3), "by 2, 4 or 8"),
        (ops.ARGMAX(new(I8, 2, 128), axis=1), "at most 127 channels"),
        (table(new(I8, *[2] * 7)), "rank 7, and the limit is 6"),
    ],
)
def test_what_the_u55_is_denied_vela_refuses_too(result, reason):
    graph, inputs = case(result)
    with pytest.raises(Unsupported, match=reason):
        check_supported(graph.values(), QUICK[0])
    (problem,) = problems([(graph, VelaConfig.load(QUICK[0]), inputs, [])])
    assert problem.startswith("Vela refused")


def test_long_32_bit_moves_are_left_to_the_cpu_on_the_u55_only():
    flipped = build.take(new(I32, 2000), 0, np.arange(2000)[::-1])
    for result in (flipped, build.pad_axis(new(I32, 2, 40_000), 0, 1, 1)):
        assert [is_allowed(case(result)[0], target) for target in QUICK] == [False, True]
