"""Products of two activations as convolutions: exact, faster, and MATMUL where that is better."""

from __future__ import annotations

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from executorch.exir.backend.compile_spec_schema import CompileSpec
from helpers import Fn
from torch import nn

import torch_ethosu
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.backends import tosa
from torch_ethosu.backends.compiler.pipeline import compile_graph
from torch_ethosu.backends.settings import SETTINGS_KEY, Settings
from torch_ethosu.backends.stream import packing, payload, stand_in
from torch_ethosu.backends.stream.compiled import build_stream
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir import DType, Graph, build, evaluate, ops
from torch_ethosu.passes.ir.target import NPUS, Target
from torch_ethosu.passes.optimize.symmetric_operands import as_convolutions
from torch_ethosu.passes.vela_workarounds import apply_workarounds
from torch_ethosu.runtime import ExecutionError, run_payload
from torch_ethosu.runtime.commands import Commands

INT8, INT16, INT32 = DType.INT8, DType.INT16, DType.INT32
WITHOUT_MATMUL = [npu for npu in NPUS if not npu.has_native_matmul]
U55 = VelaConfig.load(Target.named("u55-128"))


def product(batch, rows, depth, columns, by_column=True, dtype=INT8, marked=True):
    a = ops.INPUT(shape=(batch, rows, depth), dtype=INT8)
    operand = b = ops.INPUT(shape=(batch, depth, columns), dtype=INT8)
    if by_column:
        b = ops.INPUT(shape=(batch, columns, depth), dtype=INT8)
        operand = build.transpose(b, (0, 2, 1))
    total = ops.MATMUL(a, operand, a_zp=3, as_convolution=marked)
    factor = {INT8: 1 / 130, INT16: 1.5, INT32: math.sqrt(depth)}[dtype] / math.sqrt(depth)
    return Graph((a, b), (build.rescale(total, dtype, factor, 0, -5 * (dtype is INT8)),))


def marks(compiled):
    return [v.as_convolution for v in compiled.graph.values() if v.op is ops.MATMUL]


def drawn(graph, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(-127, 128, v.shape).astype(np.int8) for v in graph.inputs]


def exactly_compiled(graph, config):
    compiled = build_stream(apply_workarounds(graph, config.target), config)
    inputs = drawn(graph)
    got = run_payload(compiled.payload, inputs, fast_scratch_size=compiled.stream.fast_scratch)
    for output, want in zip(got, evaluate(graph, inputs), strict=True):
        np.testing.assert_array_equal(output.ravel(), want.ravel())
    return compiled


@pytest.mark.parametrize("seeds", [range(18), pytest.param(range(18, 400), marks=pytest.mark.slow)])
def test_random_products_are_exact_on_every_u55_and_u65(seeds):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        spans = ((1, 4), (1, 80), (1, 200 if seed % 5 else 12), (1, 250 if seed % 7 else 18))
        sizes = [int(rng.integers(*span)) for span in spans]
        mode = [None, "Sram_Only", "Shared_Sram"][rng.integers(3)]
        flags = [[], ["--optimise=Size"], ["--cop-format=COP2"]][rng.integers(3)]
        config = VelaConfig.load(WITHOUT_MATMUL[seed % 6], memory_mode=mode, flags=flags)
        graph = product(*sizes, bool(rng.integers(2)), [INT8, INT16, INT32][rng.integers(3)])
        assert marks(exactly_compiled(graph, config)) == [True], f"seed {seed}"


@pytest.mark.parametrize("columns", [1, 17, 33])
def test_the_second_core_may_have_fewer_groups_of_columns(columns):
    config = VelaConfig.load(Target.named("u65-512"))
    assert marks(exactly_compiled(product(2, 9, 32, columns), config)) == [True]


@pytest.mark.parametrize(("name", "columns", "depth"), [("u55-128", 120, 96), ("u65-512", 96, 64)])
def test_the_npu_writes_the_bytes_that_vela_writes(name, columns, depth):
    config = VelaConfig.load(Target.named(name), flags=["--disable-buffering"])
    weights = np.random.default_rng(0).integers(-127, 128, (columns, 1, 1, depth)).astype(np.int8)
    x = ops.INPUT(shape=(1, 1, 197, depth), dtype=INT8)
    layer = Graph((x,), (build.rescale(build.accumulate(x, weights), INT8, 0.001),))
    stream = build_stream(layer, config).stream
    commands = Commands(stream.commands)
    (conv,) = commands.offsets("CONV")
    b = ops.INPUT(shape=(1, 1, columns, depth), dtype=INT8)
    block_depth = commands.register("OFM_BLK_DEPTH_M1", conv) + 1
    halves = packing.stream_halves(packing.Matrices(b, True), block_depth, config.target)
    ours = evaluate(Graph((b,), tuple(map(packing.summed, halves))), [weights.reshape(b.shape)])
    assert len(ours) == config.target.cores
    for core, written in zip(("", "1"), ours, strict=False):
        base, length = (commands.register(f"WEIGHT{core}_{x}", conv) for x in ("BASE", "LENGTH"))
        assert written.tobytes() == stream.weights[base : base + length]


@pytest.mark.parametrize("name", ["u55-128", "u65-512"])
def test_the_emulator_fails_the_stream_without_a_wait_of_the_hand_over(name):
    graph = product(2, 16, 32, 32)
    stream = exactly_compiled(graph, VelaConfig.load(Target.named(name))).stream
    commands = Commands(stream.commands)
    convolutions = [
        at
        for at in commands.offsets("CONV")
        if commands.register("WEIGHT_LENGTH", at) >= 512
        and commands.register("WEIGHT_BASE", at) >= stream.scratch - 1056
        and commands.register("WEIGHT_REGION", at) == 1
    ]
    assert len(convolutions) == 2
    for wait in ("DMA_WAIT", "KERNEL_WAIT"):
        last = max(at for at in commands.offsets(wait) if at < convolutions[1])
        broken = replace(stream, commands=commands.replaced({last: b""}))
        with pytest.raises(ExecutionError, match=f"hazard: .* no {wait}"):
            run_payload(payload.pack(broken), drawn(graph))


def test_a_product_whose_stream_is_not_kept_falls_back_to_matmul(monkeypatch):
    read = stand_in._Lowering._read

    def only_before(self, x, low):
        if low == -1:
            read(self, x, low)

    monkeypatch.setattr(stand_in._Lowering, "_read", only_before)
    assert marks(exactly_compiled(product(3, 64, 32, 64), U55)) == [False]


def test_a_wrong_guess_of_the_block_depth_is_corrected(monkeypatch):
    def wrong(pieces, _):
        for piece in pieces:
            piece.block_depth = 8

    monkeypatch.setattr("torch_ethosu.backends.stream.compiled._guess_block_depths", wrong)
    assert marks(exactly_compiled(product(1, 32, 64, 64), U55)) == [True]


def test_reported_cycles_are_velas_for_the_tosa_plus_the_patch():
    compiled = exactly_compiled(product(2, 32, 32, 64), U55)
    velas = vela.compile_tosa(compiled.tosa, U55)
    copies = 2 * 2 * (32 * 64) // 8  # each of two streams is read and written, 8 bytes a cycle
    assert velas.cycles + copies < compiled.cycles < 1.25 * velas.cycles
    assert sum(layer.cycles for layer in compiled.stream.layers) == compiled.cycles
    assert compiled.tosa != tosa.serialize(compiled.graph)


def test_each_product_is_chosen_by_its_cost():
    many, one = product(2, 48, 32, 48, marked=False), product(2, 1, 32, 48, marked=False)
    graph = Graph(many.inputs + one.inputs, many.outputs + one.outputs)
    fast = compile_graph(graph, Settings(U55.target, U55, fast_matmul=True))
    plain = compile_graph(graph, Settings(U55.target, U55))
    assert (marks(fast), marks(plain)) == ([True, False], [False, False])
    assert 2 * fast.cycles < plain.cycles


@pytest.mark.parametrize(("rows", "stays_fast"), [(96, True), (12, False)])
def test_the_least_sram_is_taken_from_either_form(rows, stays_fast):
    graph = product(2, rows, 64, 48, marked=False)
    settings = Settings(U55.target, U55, fast_matmul=True)
    assert marks(compile_graph(graph, settings)) == [True]
    least = compile_graph(graph, replace(settings, optimize="size"))
    assert set(marks(least)) == {stays_fast}
    assert compile_graph(graph, replace(settings, sram_limit=least.sram)).sram == least.sram


def test_a_sum_longer_than_one_stream_is_split():
    graph = product(1, 16, 2100, 16, dtype=INT16, marked=False)
    assert marks(compile_graph(graph, Settings(U55.target, U55, fast_matmul=True))) == [True] * 2


@pytest.mark.parametrize("zero_point", [-128, -9, 0, 127])
@pytest.mark.parametrize("source", ["rescale", "input", "also an output"])
def test_operands_become_symmetric_and_the_product_keeps_its_scale(zero_point, source):
    a = ops.INPUT(shape=(1, 8, 64), dtype=INT8)
    b = operand = ops.INPUT(shape=(1, 64, 8), dtype=INT8)
    if source != "input":  # it saturates, as a ReLU's does
        operand = build.rescale(b, INT8, 1.3, 0, zero_point)
    total = ops.MATMUL(a, operand, a_zp=5, b_zp=zero_point)
    outputs = (build.rescale(total, INT16, 0.04), *[operand] * (source == "also an output"))
    graph = Graph((a, b), outputs)
    changed = as_convolutions(graph, [total])
    (marked,) = (v for v in changed.values() if v.op is ops.MATMUL)
    inputs = [drawn(graph)[0], np.resize(np.arange(-128, 128), b.shape).astype(np.int8)]
    assert marked.as_convolution
    assert evaluate(Graph((a, b), marked.inputs[1:]), inputs)[0].min() >= -127
    (want, *kept), (got, *same) = evaluate(graph, inputs), evaluate(changed, inputs)
    assert sqnr_db(torch.tensor(want).float(), torch.tensor(got).float()) > 37
    np.testing.assert_array_equal(kept, same)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)
        nn.init.normal_(self.qkv.weight, std=0.15)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4).unbind(0)
        return self.out(
            nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        )


@pytest.fixture(scope="module")
def attention():
    torch.manual_seed(0)
    model, data = Attention().eval(), torch.randn(12, 50, 64)

    def compiled(target="ethos-u55-128", **options):
        result = torch_ethosu.compile(model, data[:1], target, calibration=data[:8], **options)
        got = torch.cat([result(x[None]) for x in data[8:]])
        return result.report(accuracy="none"), sqnr_db(model(data[8:]).detach(), got)

    return compiled


def test_attention_is_faster_and_as_accurate(attention):
    (plain, before), (fast, after) = attention(), attention(fast_matmul=True)
    assert 2 * fast.cycles < plain.cycles
    assert after > before - 0.7


def test_an_input_is_observed_symmetrically_and_so_rounded_once():
    torch.manual_seed(0)
    model, a, b = Fn(lambda a, b: a @ b.mT), torch.randn(2, 32, 32), torch.randn(2, 32, 32) + 0.5
    compiled = torch_ethosu.compile(model, (a, b), calibration=[(a, b)], fast_matmul=True)
    first, second = compiled.report(accuracy="none").inputs
    assert first.zero_point != 0 == second.zero_point
    assert sqnr_db(model(a, b), compiled(a, b)) > 34


@pytest.mark.slow
def test_with_a_limit_on_sram_or_for_size(attention):
    least, _ = attention(fast_matmul=True, optimize="size")
    limited, sqnr = attention(fast_matmul=True, sram_limit=least.memory.sram_peak)
    assert limited.memory.sram_peak == least.memory.sram_peak
    assert least.memory.sram_peak <= attention(optimize="size")[0].memory.sram_peak
    assert sqnr > 22


@pytest.mark.slow
def test_16_bit_attention_gains_too(attention):
    plain, before = attention(activation_bits=16)
    fast, after = attention(activation_bits=16, fast_matmul=True)
    assert 1.5 * fast.cycles < plain.cycles
    assert after > before - 0.2


def test_settings_of_the_first_release_still_decode():
    fields = json.loads(Settings(U55.target, U55, fast_matmul=True).encode())
    assert fields.pop("fast_matmul") is True
    assert not Settings.decode([CompileSpec(SETTINGS_KEY, json.dumps(fields).encode())]).fast_matmul
    with pytest.raises(ValueError, match="must be True or False"):
        torch_ethosu.EthosUCompileSpec("u55-128", fast_matmul="no")
