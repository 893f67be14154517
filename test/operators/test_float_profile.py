"""The operator table in TOSA's float profile, and what only floats can get wrong."""

import importlib
import math
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import Fn
from operators.table import FLOWS, each
from torch import nn

import torch_ethosu
from torch_ethosu import testing
from torch_ethosu.runtime.pte import read_pte

FP = "TOSA-1.0+FP"
FAMILIES = "exact_values logic movement odd_data pointwise reductions spectra weighted windows"
ROWS = {
    f"{family}-{name}": row
    for family in FAMILIES.split()
    for name, row in importlib.import_module(f"operators.test_{family}").ROWS.items()
}
#: The rows in which some operator runs on the CPU. Every other is one delegate.
_PARTLY_ON_CPU = """
    exact_values-a_divisor_for_each_column exact_values-exact_multiples exact_values-large_ids
    exact_values-sums_with_an_integer_dtype logic-bitwise logic-bitwise_with_scalars
    logic-casts_from_float logic-casts_from_whole_floats logic-heaviside logic-int64_arithmetic
    logic-shifts_of_narrow_ints movement-index_put_accumulates movement-index_put_at_run_time
    movement-scatter odd_data-indices_computed_in_the_model odd_data-other_float_types_inside
    odd_data-rank7 pointwise-asinh pointwise-atan2 pointwise-div_rounded
    pointwise-div_rounded_by_tensor pointwise-div_rounded_whole_numbers pointwise-exp
    pointwise-fake_quantize pointwise-hypot pointwise-remainder pointwise-remainder_by_tensor
    pointwise-sign pointwise-tan reductions-amax_of_ints reductions-argmax_of_ints
    reductions-cumsum_of_ints reductions-last_topk_stays_on_the_cpu reductions-prod_of_ints
    reductions-sum_of_ints reductions-topk
    weighted-mm_of_ints windows-bicubic_antialiased
    windows-bilinear_antialiased windows-col2im
"""
PARTLY_ON_CPU = set(_PARTLY_ON_CPU.split())
#: These are lookup tables on an NPU. TOSA has no float form of them, and ExecuTorch no kernel.
REFUSED = {"pointwise-erf", "pointwise-special", "pointwise-more_special"}
pytestmark = pytest.mark.filterwarnings("ignore::torch_ethosu.FallbackWarning")


def assert_is_in_the_profile(pte, folder):
    """MLIR's validator knows which operators each profile has. The reference model does not."""
    tool = shutil.which("tosa-opt", path=Path(sys.executable).parent) or "tosa-opt"
    for delegate in read_pte(pte).method().delegates:
        (folder / "graph.tosa").write_bytes(delegate.data)
        passes = [
            "--tosa-deserialize=tosa-flatbuffer-filename=graph.tosa",
            "--tosa-attach-target=specification_version=1.0 profiles=pro_fp level=8k",
            "--tosa-validate=strict-op-spec-alignment",
        ]
        empty = "func.func @main() { return }"
        done = subprocess.run(
            [tool, *passes], input=empty, cwd=folder, capture_output=True, text=True
        )
        assert not done.returncode, done.stderr[:1000]


def row_cases():
    for name in ROWS:
        for flow in FLOWS:
            is_quick = flow == "compile" and zlib.crc32(name.encode()) % 64 == 0
            yield pytest.param(name, flow, marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "flow"), list(row_cases()))
def test_row(name, flow, tmp_path):
    row = ROWS[name]
    calls = [row.draw() for _ in range(2)]
    if name in REFUSED:
        with pytest.raises(NotImplementedError, match="float profile has no such operation"):
            testing.check(row.module(), calls[0], FP, flow=flow)
        return
    where = {"delegates": None, "cpu_operators": None} if name in PARTLY_ON_CPU else {}
    result = testing.check(
        row.module(), calls[0], FP, evaluation=calls, flow=flow, min_sqnr=80, **where
    )
    if flow == "compile":
        assert bool(result.cpu_operators) == (name in PARTLY_ON_CPU)
        assert_is_in_the_profile(result.pte, tmp_path)


INF, NAN = math.inf, math.nan
SPECIAL = torch.tensor(
    [NAN, INF, -INF, 0, -0.0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-9, -1e-9, 30, -30]
)
X, Y = (each.contiguous() for each in torch.meshgrid(SPECIAL, SPECIAL, indexing="ij"))
LARGE = torch.tensor([-(2**31), 2**31 - 1, 2**24, 2**24 + 1, -(2**24) - 1, 65536, -65535, -1, 0, 7])
I, J = (each.int().contiguous() for each in torch.meshgrid(LARGE, LARGE, indexing="ij"))  # noqa: E741
BYTES = torch.arange(256, dtype=torch.uint8)
UNARY = """abs neg exp expm1 log log1p log2 log10 sqrt rsqrt reciprocal sin cos tanh sigmoid erf
    floor ceil trunc round sign frac relu isnan isinf isfinite nan_to_num exp2 square"""
SCATTERED = torch.where(torch.arange(96).reshape(1, 2, 6, 8) == 18, INF, torch.ones(1))
HIDDEN = torch.tensor([[0, 0, 0], [1, 0, 1], [0, 1, 0]]).bool()

EDGES = {
    "pow": (
        each(torch.pow, lambda _, y: 2**y, lambda _, y: (-2.0) ** y, lambda _, y: 0.0**y),
        X,
        Y,
    ),
    "pow_by_number": (lambda x: [x**n for n in (0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.5, 41)], SPECIAL),
    "unary": (each(*(getattr(torch, name) for name in UNARY.split())), SPECIAL),
    "activations": (
        each(F.elu, F.leaky_relu, F.softplus, F.hardsigmoid, F.relu6, F.silu, F.logsigmoid),
        SPECIAL,
    ),
    "binary": (
        each(torch.div, torch.maximum, torch.minimum, torch.fmax, torch.xlogy, torch.logaddexp),
        X,
        Y,
    ),
    "compare": (each(torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge), X, Y),
    "select": (lambda x, y: (torch.where(x > 0, x, y), x.bool(), x.clamp(2, 1)), X, Y),
    "rows": (
        lambda x: (
            [f(x, 0) for f in (torch.amax, torch.argmax, torch.argmin, torch.logsumexp)]
            + [f(x, 0) for f in (torch.softmax, torch.log_softmax, torch.cumsum, torch.nansum)]
        ),
        torch.stack([X.flatten(), Y.flatten()]),
    ),
    "infinity_stays_in_its_windows": (
        each(
            lambda x: F.adaptive_avg_pool2d(x, (4, 3)),
            lambda x: F.avg_pool2d(x, 3, 2, 1),
            lambda x: F.max_pool2d(-x, 2, 1, 1, 2),
            lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
            lambda x: F.conv2d(x.repeat(1, 2, 1, 1), torch.ones(2, 2, 1, 1), groups=2),
            lambda x: F.conv_transpose2d(x, torch.ones(2, 1, 3, 3), stride=2, groups=2),
        ),
        SCATTERED,
    ),
    "attention_with_an_empty_row": (
        lambda q, mask: F.scaled_dot_product_attention(q, -q, q, mask),
        torch.arange(12.0).reshape(1, 1, 3, 4) * 100,
        HIDDEN,
    ),
    "whole_quotients_and_roots": (
        lambda a, b: ((a * b / b).floor(), (a * 41 / 41).int(), (a * a).sqrt() == a, a / b >= 3),
        *torch.cartesian_prod(torch.arange(0.0, 200), torch.arange(1.0, 200)).T.contiguous(),
    ),
    "rounded_quotients": (lambda x, y: ((x / y).floor(), x.sqrt().ceil()), X, Y),
    "layer_norm_of_a_constant": (nn.LayerNorm(7), torch.full((2, 7), 1000.1)),
    "large_integers": (
        each(
            *(torch.eq, torch.lt, torch.ge, torch.add, torch.sub, torch.mul, torch.maximum),
            lambda i, j: torch.where(i > 0, i, j).t().flip(0),
            lambda i, j: torch.cat([i, -j]).float(),
            lambda i, _: (i == 2**24 + 1, i.abs(), i // 7, i % -7, i.fmod(7), i.clamp(min=-5)),
        ),
        I,
        J,
    ),
    "bytes_wrap_around": (lambda x: (x + 200, x * x, 3 - x, x.to(torch.int8), x.sum()), BYTES),
}
QUICK = ("pow", "large_integers", "whole_quotients_and_roots")


def assert_matches(module, inputs, compiled):
    """Compares element by element, as an SQNR hides the small values next to a large one."""
    want, got = module(*inputs), compiled(*inputs)
    torch.testing.assert_close(got, want, rtol=2e-5, atol=1e-12, equal_nan=True)


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in EDGES],
)
def test_special_values_give_what_pytorch_gives(name, tmp_path):
    function, *inputs = EDGES[name]
    module = Fn(function) if not isinstance(function, nn.Module) else function.eval()
    compiled = torch_ethosu.compile(module, tuple(inputs), FP)
    report = compiled.report(accuracy="none")
    assert (report.delegates, report.fallbacks, report.warnings) == (1, [], [])
    assert_matches(module, inputs, compiled)
    if name not in QUICK[1:]:
        assert_is_in_the_profile(compiled.pte, tmp_path)


WHOLE = torch.arange(1.0, 200)
INEXACT = {
    "floor_of_a_logarithm": (lambda x: x.log2().floor(), 2 ** WHOLE[:99], "no exact logarithm"),
    "int64_product": (lambda x: (x * 2**30 + 1).flip(0) > 2**31, WHOLE.long(), "32 bits"),
    "int64_input": (lambda x: x + 1, WHOLE.long() << 32, "32 bits"),
    "float_to_int64": (lambda x: (x * 1e12).long(), WHOLE, "32 bits"),
    "sum_of_int32": (lambda x: x.sum(dtype=torch.int32), WHOLE.int() * 99_999, "2**24"),
    "bitwise": (lambda x: x & 5, WHOLE.int(), "no bitwise"),
    "remainder": (lambda x: x % 0.3, WHOLE, "exact remainder"),
    "no_operator": (lambda x: x.atan() + 1, WHOLE, "no such operation"),
}


@pytest.mark.parametrize(
    "name",
    [*list(INEXACT)[:2], *(pytest.param(n, marks=pytest.mark.slow) for n in list(INEXACT)[2:])],
)
def test_what_cannot_be_exact_runs_on_the_cpu(name):
    function, x, reason = INEXACT[name]
    with pytest.warns(torch_ethosu.FallbackWarning, match=re.escape(reason)):
        compiled = torch_ethosu.compile(Fn(function), x, FP)
    assert_matches(function, [x], compiled)


@pytest.mark.slow
def test_an_int64_input_beyond_32_bits_is_refused():
    compiled = torch_ethosu.compile(Fn(lambda x: x > 0), WHOLE.long(), FP)
    with pytest.raises(OverflowError, match="32-bit"):
        compiled(WHOLE.long() << 32)
