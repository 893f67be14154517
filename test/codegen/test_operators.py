"""Each CPU operator of a library gives ExecuTorch's bytes, under ASan and UBSan."""

import math

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.passes import MemoryPlanningPass
from helpers import Fn

import torch_ethosu
from codegen import native
from torch_ethosu import runtime

runtime.register()  # the quantized operators' out variants
SCOPE = {"torch": torch, "F": F, "q": torch.ops.quantized_decomposed, "aten": torch.ops.aten}
INPUTS = {
    "x": lambda: torch.randn(2, 3, 4, 5),
    "nhwc": lambda: torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "row": lambda: torch.randn(5),
    "odd": lambda: torch.tensor([math.nan, math.inf, -math.inf, 0.5, -2.5, 3e9, 1, math.nan]),
    "ties": lambda: torch.randint(4, (3, 200)).float(),
    "n": lambda: torch.randint(-9, 9, (3, 4)),
    "d": lambda: torch.randint(1, 5, (4,)) * torch.tensor([1, -1, 1, -1]),
    "i8": lambda: torch.randint(-128, 128, (3, 7), dtype=torch.int8),
    "u8": lambda: torch.randint(256, (3, 7), dtype=torch.uint8),
    "i32": lambda: torch.randint(-(2**31), 2**31, (6,), dtype=torch.int32),
    "i": lambda: torch.randint(3, (2, 2)),
    "mask": lambda: torch.rand(4, 5) < 0.5,
}
# Each line is an expression of those inputs. Each group is one program.
CASES = {
    "boundaries": """
        q.quantize_per_tensor(x, 0.013, -7, -128, 127, torch.int8)
        q.quantize_per_tensor(nhwc, 0.013, 130, 0, 255, torch.uint8)
        q.quantize_per_tensor(ties, 2.0, 1, -32767, 32767, torch.int16)
        q.dequantize_per_tensor(i8, 0.013, -7, -128, 127, torch.int8)
        q.dequantize_per_tensor(u8, 0.7, 200, 0, 255, torch.uint8)
        n.int()
        nhwc.contiguous()
        x.contiguous(memory_format=torch.channels_last)
        torch.cat([x, x[:, 1:]], 1)
        x.view(6, 20)
        F.embedding(i, ties)
        x[0, :, :, 0].gather(0, i)
        x[:, i, 1:, -i[0]]
        ties.topk(3)[1]
        ties.topk(40)[1]
    """,
    "quantization": """
        q.dequantize_per_tensor(i8.short(), 0.013, 0, -32767, 32767, torch.int16)
        q.dequantize_per_tensor(i32, 0.013, 0, -2**31, 2**31 - 1, torch.int32)
        q.dequantize_per_channel(i8, row[:3].abs(), n[:, 0], 0, -128, 127, torch.int8)
        q.dequantize_per_channel(u8, ties[0, :7].double() + 0.1, None, 1, 0, 255, torch.uint8)
        q.embedding_byte(i8, row[:3], None, -128, 127, i)
        q.embedding_byte(u8[:, :6], x[0, :, 0, :2], ties[:, :2], 0, 255, i)
    """,
    "casts": """
        (x * 50).to(torch.int8)
        (x * 1e10).long()
        odd.int()
        odd.bool()
        i32.float()
        i32.to(torch.uint8)
        mask.float()
        x.double()
        nhwc.to(torch.int32, memory_format=torch.contiguous_format)
    """,
    "movement": """
        x.permute(3, 0, 2, 1)
        x[:, 1:, ::3, -4:-1]
        x[:, 5:]
        x[-1, :, 2]
        x[:1].squeeze(0).unsqueeze(2)
        row.expand(2, 3, 5)
        x.flip(0, 3)
        n.repeat(2, 1, 3)
        torch.cat([n[:0], n, n], 0)
        torch.stack([row, row.flip(0)], 1)
        x.split([1, 3], 2)[1]
        x.unbind(1)[2]
        x.slice_scatter(x[..., :2] * 2, 3, 1, 5, 2)
        x.select_scatter(x[:, 0] * 2, 1, -1)
        x.as_strided((3, 4), (2, 7), 5)
        F.pad(x, (1, 2, 0, 3), value=-1.5)
        F.pad(n, (2, 0))
        torch.full((3, 2), -math.inf) + row[:2]
        torch.full_like(n, 2**40)
        torch.arange(3, 11, 2) + d
        aten.copy(x, row)
    """,
    "indexing": """
        x.index_select(1, i[0])
        x.index_select(-1, i[1].int())
        x.gather(2, i[None, None])
        x[:, i]
        x[:, :, i, i[0]]
        x[i[0] % 2, :, i]
        n.scatter(0, i, n.flip(0))
        n.scatter(1, i, 77)
        x.index_put((i[0, :1] % 2,), row)
        aten.index_put(x, [None, None, i[0, :1]], x[:, :, :1] * 2)
    """,
    "arithmetic": """
        x + row
        x - 1.5
        x * nhwc.contiguous()
        x / row
        x / 3
        n * 0.5
        i8 + i8.flip(0)
        i8 * u8
        i32 * i32
        -i32
        i32.abs() - i32
        n // d
        torch.div(n, d, rounding_mode="trunc")
        n.abs() % d.abs()
        torch.maximum(odd, odd.flip(0))
        torch.minimum(n, d)
        odd.abs()
        odd.relu()
        odd.clamp(-1, 2)
        i8.clamp(min=-3)
        F.hardtanh(x)
        torch.stack([odd.floor(), odd.ceil(), odd.round(), odd.trunc()])
    """,
    "logic": """
        torch.stack([x < row, x <= row, x > 0.1, x >= 0.1])
        torch.stack([n == d, n != d, n == 2, n != 2, n < 1, n <= 1, n > d, n >= d])
        u8 >= 0
        n > 0.5
        odd.isnan() | odd.isinf()
        torch.stack([mask & (row > 0), mask ^ (row > 0), ~mask])
        torch.stack([n & 5, n | 5, n ^ 5, ~n])
        torch.stack([n.logical_and(d), n.logical_or(n), n.logical_xor(d), n.logical_not()])
        torch.where(mask, x, row)
        x.masked_fill(mask, -math.inf)
    """,
    "reductions": """
        ties.argmax(1)
        ties.argmin()
        odd.argmax()
        x.amax((1, 3))
        i8.amin(0, keepdim=True)
        ties.max(0)[1]
        ties.min(1)[0]
        x.max()
        mask.any(0)
        n.any()
        i32.sum()
        mask.sum(1)
        n.cumsum(0)
        odd.topk(4)[1]
        odd.topk(7, largest=False)[1]
        x.topk(2, 1)[0]
        ties.topk(1)[1]
        ties.topk(200)[1]
        ties.topk(90, largest=False, sorted=False)[1]
        i8.topk(3)[1]
    """,
}


def lower(module, example, **config):
    exported = torch.export.export(module, tuple(example))
    edge = to_edge(exported, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    return edge.to_executorch(ExecutorchBackendConfig(**config)).buffer


def program_of(lines):
    """Returns a program with an output for each expression, and three calls."""
    function = eval(f"lambda {', '.join(INPUTS)}: [{', '.join(lines)}]", SCOPE | {"math": math})
    calls = [[make() for make in INPUTS.values()] for _ in range(3)]
    return lower(Fn(function), calls[0]), calls


@pytest.mark.parametrize(
    "group", [pytest.param(x, marks=[pytest.mark.slow] * (x != "boundaries")) for x in CASES]
)
def test_operators_give_executorchs_bytes(group, tmp_path):
    lines = [line.strip() for line in CASES[group].strip().splitlines()]
    pte, calls = program_of(lines)
    native.check_against_executorch(pte, calls, tmp_path, lines, self_test=False)
    for compiler in (("cc", "-std=c99"), ("c++", "-x", "c++", "-std=c++11")):
        native.shell(*compiler, *native.STRICT, "-O2", "-c", "model.c", cwd=tmp_path)


@pytest.mark.slow
def test_top_k_breaks_ties_as_executorch_does(tmp_path):
    """Rows that rise and fall make quickselect give up and use its heap."""
    ramp = torch.arange(512.0)
    shaped = [ramp, -ramp, torch.minimum(ramp, 511 - ramp), ramp % 2, ramp % 37, ramp * 0]
    x = torch.stack([*shaped, *(torch.randint(n, (512,)).float() for n in range(2, 200, 3))])
    counts = (1, 2, 7, 8, 9, 17, 18, 100, 256, 511, 512)
    pte = lower(Fn(lambda x: [x.topk(k, largest=k % 2 > 0)[1] for k in counts]), [x])
    native.check_against_executorch(pte, [[x], [-x]], tmp_path)


@pytest.mark.parametrize("planned", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_views_and_writes_of_state_and_inputs(planned, tmp_path):
    def forward(m, x, y):
        oldest = m.older.view(6) + 0
        m.older.copy_(m.newer.permute(0, 1))
        m.newer.copy_(x.view(2, 3))
        y.add_(m.table.view(6))
        return oldest, m.older.view(3, 2), x, m.table

    state = {name: torch.zeros(2, 3) for name in ("older", "newer")}
    calls = [[torch.randn(6), torch.randn(6)] for _ in range(4)]
    planning = MemoryPlanningPass(alloc_graph_input=planned)
    model = Fn(forward, table=torch.randn(3, 2), **state)
    pte = lower(model, [x.clone() for x in calls[0]], memory_planning_pass=planning)
    runner = native.check_against_executorch(pte, calls, tmp_path)
    assert torch.equal(native.run(runner, pte, calls)[1][3][1], calls[1][0])


@pytest.mark.slow
def test_where_executorchs_kernels_are_wrong_a_library_gives_pytorchs_result(tmp_path):
    """Its remainder has the dividend's sign, and many of its kernels ignore the dim order."""
    lines = ["n % d", "torch.cat([nhwc, x], 3)", "nhwc[:, 1:, ::2]", "nhwc[:, i]", "nhwc + x"]
    lines += ["nhwc.topk(2, 1)[1]", "F.pad(nhwc, (1, 0, 0, 2))", "nhwc.argmax(1)"]
    pte, calls = program_of(lines)
    _, got = native.run(native.build_runner(pte, tmp_path, self_test=False), pte, calls)
    values = [dict(zip(INPUTS, call, strict=True)) for call in calls]
    native.assert_same(got, [[eval(line, SCOPE | x) for line in lines] for x in values], lines)


def test_bad_indices_and_divisors_are_errors(tmp_path):
    table, good = torch.randn(4, 3), [torch.tensor([3]), torch.tensor([-4]), torch.tensor([-1])]
    lowest = torch.tensor([-(2**63)])
    pte = lower(Fn(lambda i, j, d: (F.embedding(i, table), table[j], lowest // d)), good)
    runner = native.build_runner(pte, tmp_path, self_test=False)
    assert native.run(runner, pte, [good])[0] == 0
    for at, value, status in [(0, 4, 5), (0, -1, 5), (0, 2**32, 5), (1, -5, 5), (2, 0, 6)]:
        call = [*good[:at], torch.tensor([value]), *good[at + 1 :]]
        assert native.run(runner, pte, [call])[0] == status


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.erf().atan2(x), r"operators aten::erf\.out, aten::atan2\.out$"),
        (lambda x: x.sum(0), r"operator aten::sum\.IntList_out of floats"),
        (lambda x: x.half(), "dtype float16"),
        pytest.param(lambda x: x[x > 0], "dynamic shapes", marks=pytest.mark.slow),
        pytest.param(
            lambda x: torch.cond(x[0] > 0, lambda x: -x, lambda x: x * x, (x,)),
            "control flow",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_anything_else_is_refused_by_name(function, message, tmp_path):
    with pytest.raises(torch_ethosu.UnsupportedProgram, match=message):
        torch_ethosu.save_library(lower(Fn(function), [torch.randn(3)]), tmp_path / "library")
    assert not list(tmp_path.iterdir())
