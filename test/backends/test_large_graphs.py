"""What keeps the compile time of a large graph in proportion to its size."""

from collections import Counter

import numpy as np
import pytest
import torch

from torch_ethosu import EthosUCompileSpec
from torch_ethosu.backends import tosa, tosa_file
from torch_ethosu.backends.compile_spec import settings_of
from torch_ethosu.backends.compiler import headroom, self_check
from torch_ethosu.backends.compiler.weight_decoder import with_best_decoder
from torch_ethosu.backends.stream.compiled import build_stream
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.passes.ir import DType, Graph, build, evaluate, ops
from torch_ethosu.passes.legalize.dequantized import Dequantized, Rows
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.tensors import Const


def config(target="ethos-u85-256"):
    return settings_of(EthosUCompileSpec(target)).vela


def layers(widths, seed=0):
    """Linear layers of one row, each of which also appends its result to a cache of its own."""
    random = np.random.default_rng(seed)
    x = ops.INPUT(shape=(1, 1, 1, widths[0]), dtype=DType.INT8)
    inputs, outputs = [x], []
    for width in widths[1:]:
        weights = build.const(random.integers(-127, 128, (width, 1, 1, x.shape[3])), DType.INT8)
        total = ops.CONV2D(x, weights, build.const([0] * width, DType.INT32))
        x = build.rescale(total, DType.INT8, 1e-3)
        inputs.append(ops.INPUT(shape=(1, 1, 3, width), dtype=DType.INT8))
        outputs.append(build.concat([inputs[-1], x], 2))
    return Graph(tuple(inputs), (x, *reversed(outputs)))  # Vela starts from the last


def test_a_file_of_many_parts_means_the_same(monkeypatch):
    graph = layers([16, 24, 8, 40])
    whole = tosa.serialize(graph)
    monkeypatch.setattr(tosa_file, "PART_ENTRIES", 3)
    in_parts, inputs = tosa.serialize(graph), self_check.seeded_inputs(graph)
    assert len(in_parts) > len(whole)
    assert not self_check.mismatch(evaluate(graph, inputs), tosa.run_reference(in_parts, inputs))
    assert vela.compile_tosa(in_parts, config()) == vela.compile_tosa(whole, config())


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256"])
def test_headroom_leaves_the_allocator_nothing_to_search_for(target):
    graph, spared = layers(np.random.default_rng(1).integers(1, 40, 14) * 16), []

    def run_vela(given, config):
        spared.append(len(given.inputs) - len(graph.inputs))
        return build_stream(given, config)

    compiled = headroom.with_headroom(run_vela, graph, config(target))
    assert spared == [1]
    size, least = headroom.first_placement(vela.live_ranges(compiled.tosa, compiled.config))
    assert size == least == compiled.sram
    assert compiled.sram < 1.3 * build_stream(graph, config(target)).sram
    assert self_check.difference(graph, compiled.payload, self_check.seeded_inputs(graph)) is None


def test_only_many_long_lived_tensors_are_slow_to_allocate():
    assert not headroom.is_slow_to_allocate(layers([16] * 30), config())
    assert headroom.is_slow_to_allocate(layers([16] * 150), config())


def test_vela_runs_once_where_the_standard_decoder_cannot_keep_up():
    runs = []

    def run_vela(graph, config):
        runs.append(config.options)
        return build_stream(graph, config)

    with_best_decoder(layers([256, 256]), config(), run_vela, least_flash=False)
    assert runs == [{}]


def test_weights_in_8_bits_lower_as_their_floats_do():
    torch.manual_seed(0)
    integers = torch.randint(-127, 128, (300, 400), dtype=torch.int8)
    lazy = Dequantized(integers, (torch.rand(300, 1) + 0.1).expand(300, 400))
    plain, qparams = Const(lazy.tensor, lazy.scales), QParams(DType.INT8, 0.7, 3)
    assert lazy.bounds == plain.bounds == (float(lazy.tensor.min()), float(lazy.tensor.max()))
    assert np.array_equal(plain.to(qparams).data, qparams.quantize(lazy.tensor))
    assert np.array_equal(lazy.to(qparams).data, plain.to(qparams).data)
    rows, wanted = Rows(lazy), Rows(plain)
    assert np.allclose(rows.magnitudes, wanted.magnitudes)
    assert np.shares_memory(rows.quantized(wanted.scales)[0], integers.numpy())
    coarser = wanted.scales * np.where(np.arange(300) % 3, 1, 1.7)
    np.testing.assert_equal(rows.quantized(coarser), wanted.quantized(coarser))


def test_no_constant_has_many_readers(monkeypatch):
    readers = Counter()
    monkeypatch.setattr(
        tosa_file.BlockWriter, "add_operator", lambda _, op, inputs, *rest: readers.update(inputs)
    )
    tosa.serialize(layers([16] * 100))
    assert 1 < max(readers.values()) <= 32
