"""Reading and editing command streams from Python, and the waits that Vela leaves out."""

from __future__ import annotations

from dataclasses import replace

import handmade
import numpy as np
import pytest

from torch_ethosu.backends import tosa
from torch_ethosu.backends.stream import payload
from torch_ethosu.backends.stream.compiled import build_stream
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir import DType, Graph, build, evaluate, ops
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.runtime import ExecutionError, run_payload
from torch_ethosu.runtime.commands import Commands, encode

U85 = VelaConfig.load(Target.named("u85-256"))
TWO_COPIES = handmade.copy((1, 0), (1, 64), 32) + handmade.copy((1, 64), (2, 16), 48)


def test_registers_actions_and_accesses():
    commands = Commands(handmade.cop1(TWO_COPIES, handmade.U65))
    first, second = commands.work()
    assert [commands.register("DMA0_LEN", at) for at in (first, second)] == [32, 48]
    assert commands.register("WEIGHT_BASE", second) is None
    assert commands.accesses().tolist() == [
        (first, 1, 0, 0, 32),
        (first, 1, 1, 64, 96),
        (second, 1, 0, 64, 112),
        (second, 2, 1, 16, 64),
    ]


def test_a_wait_that_is_taken_out_is_found():
    commands = Commands(handmade.cop1(TWO_COPIES, handmade.U65))
    assert not commands.missing_waits()
    broken = Commands(commands.replaced({commands.offsets("DMA_WAIT")[0]: b""}))
    assert broken.missing_waits() == {broken.work()[1]: encode("DMA_WAIT")}


def test_bad_input_is_named():
    with pytest.raises(ExecutionError, match="neither COP1 nor COP2"):
        Commands(b"junk" * 20)
    with pytest.raises(ExecutionError, match="no command 0x000000ff"):
        Commands(handmade.cop1([0xFF]))
    with pytest.raises(ValueError, match="no command is named"):
        encode("NOTHING")
    with pytest.raises(ValueError, match="does not fit"):
        encode("WEIGHT_REGION", 1 << 16)


@pytest.mark.parametrize("container", ["COP1", "COP2"])
def test_branches_keep_their_targets_when_commands_are_added(container):
    def subgraph(op):
        x = ops.INPUT(shape=(4,), dtype=DType.INT32)
        return Graph((x,), (build.binary(op, x, 3),))

    x, flag = ops.INPUT(shape=(4,), dtype=DType.INT32), ops.INPUT(shape=(1,), dtype=DType.BOOL)
    choice = ops.COND_IF(flag, x, then=subgraph(ops.ADD), otherwise=subgraph(ops.SUB))
    graph = Graph((flag, x), (ops.RESULT(choice, index=0),))
    stream = build_stream(graph, U85.with_options({"cop-format": container})).stream
    commands = Commands(stream.commands)
    edits = {at: encode("DMA_WAIT") * 5 + commands.action(at) for at in commands.work()}
    longer = payload.pack(replace(stream, commands=commands.replaced(edits)))
    for taken in (True, False):
        inputs = [np.array([taken]), np.arange(4, dtype=np.int32)]
        assert (
            run_payload(longer, inputs)[0].ravel().tolist() == evaluate(graph, inputs)[0].tolist()
        )


def test_the_waits_that_vela_misses_around_indices_are_added():
    sizes = [(157, 4), (18, 4), (168, 8)]
    indices = [ops.INPUT(shape=(1, count), dtype=DType.INT32) for count, _ in sizes]
    tables = [np.arange(20 * width).reshape(1, 20, width) % (90 + n) for n, width in sizes]
    tables = [build.const(table - 100, DType.INT8) for table in tables]
    graph = Graph(tuple(indices), tuple(map(ops.GATHER, tables, indices)))
    assert Commands(vela.compile_tosa(tosa.serialize(graph), U85).commands).missing_waits()
    compiled = build_stream(graph, U85)
    assert not Commands(compiled.stream.commands).missing_waits()
    inputs = [np.arange(v.size, dtype=np.int32).reshape(v.shape) % 20 for v in indices]
    for got, want in zip(
        run_payload(compiled.payload, inputs), evaluate(graph, inputs), strict=True
    ):
        np.testing.assert_array_equal(got.ravel(), want.ravel())
