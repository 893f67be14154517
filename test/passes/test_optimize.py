"""What the tuned pipeline makes of the patterns that it is tuned for. Each is executed as well."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from helpers import TARGETS, U55, U85, Fn
from torch import nn

import torch_ethosu
from torch_ethosu._support.sqnr import sqnr_db, tensors_in
from torch_ethosu.backends.compiler import pipeline
from torch_ethosu.backends.settings import Settings
from torch_ethosu.backends.stream.compiled import build_stream
from torch_ethosu.backends.stream.cost import corrected_cycles
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.fx.nodes import QUANTIZE
from torch_ethosu.passes.ir import DType, Graph, build, ops
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.quantizer.algorithms.converted import qparams_of, set_qparams


@pytest.fixture
def lower(monkeypatch):
    """Gives the graph that Vela got, once the program has been shown to be right."""
    graphs, verify = [], pipeline._verify

    def recorded(graph, compiled, *rest):
        graphs.append(compiled.graph)
        verify(graph, compiled, *rest)

    monkeypatch.setattr(pipeline, "_verify", recorded)

    def run(module, x, target=U55, min_sqnr=28):
        program = torch_ethosu.compile(module.eval(), (x,), target, calibration=[(x,)])
        with torch.no_grad():
            for want, got in zip(*(tensors_in(f(x)) for f in (module, program)), strict=True):
                assert sqnr_db(want, got) >= min_sqnr
        (graph,) = graphs
        graphs.clear()
        return graph

    return run


def count(graph):
    return Counter(v.op for v in graph.values())


def found(graph, op):
    return [v for v in graph.values() if v.op is op]


def channels_last(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def conv(a, b, kernel=1, **options):
    return nn.Conv2d(a, b, kernel, padding=kernel // 2, **options)


@pytest.mark.parametrize("target", TARGETS)
def test_a_channels_last_network_has_no_transpose(lower, target):
    def forward(m, x):
        y = m.a(x).relu()
        y = torch.cat([y + m.b(y), F.max_pool2d(y, 3, 1, 1)], 1)
        return m.c(y * y.mean((2, 3), keepdim=True).sigmoid())

    net = Fn(forward, a=conv(8, 16, 3), b=conv(16, 16, 3), c=conv(32, 8))
    assert not count(lower(net, channels_last(1, 8, 6, 6), target))[ops.TRANSPOSE]


def test_a_flatten_is_folded_into_the_next_weights(lower):
    net = nn.Sequential(conv(8, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 16, 4))
    assert not count(lower(net, channels_last(1, 8, 4, 4)))[ops.TRANSPOSE]


def test_pads_and_batch_norm_go_into_the_convolution(lower):
    norm = nn.BatchNorm2d(8)
    norm.running_var.uniform_(0.5, 2)
    net = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(40, 8, 3, 2), norm, nn.ReLU6())
    graph = lower(net, torch.randn(1, 40, 8, 8))
    assert [v.pad for v in found(graph, ops.CONV2D)] == [(0, 1, 0, 1)]
    assert not count(graph)[ops.PAD] + count(graph)[ops.DEPTHWISE_CONV2D]


def test_a_chain_of_functions_is_one_table(lower):
    net = Fn(
        lambda x: torch.where(x > 0, x * x.sigmoid(), 0.5 * x * (1 + (x + 0.04 * x**3).tanh())) + 1
    )
    graph = lower(net, torch.randn(4, 32), min_sqnr=38)
    assert [v.op for v in graph.values() if v.op is not ops.RESHAPE] == [ops.INPUT, ops.TABLE]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(3, 16, 8, 8), (1, 3, 32, 32)),
        (lambda: nn.Conv1d(1, 8, 20, 6, 4), (1, 1, 400)),
        (lambda: nn.Conv1d(8, 8, 3, dilation=8, padding=8), (1, 8, 50)),
        (lambda: nn.Conv2d(8, 8, 3, dilation=6, padding=6), (1, 8, 15, 14)),
        (lambda: nn.AvgPool2d(4), (1, 8, 16, 16)),
    ],
)
def test_vela_gets_no_stride_or_dilation_that_it_would_split(lower, layer, shape, target):
    graph = lower(layer(), torch.randn(shape), target)
    windows = found(graph, ops.CONV2D) + found(graph, ops.DEPTHWISE_CONV2D)
    assert windows and all(max(v.stride) <= 3 and max(v.dilation) <= 2 for v in windows)


@pytest.mark.parametrize("target", TARGETS)
def test_an_nchw_image_is_not_transposed(lower, target):
    net = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    graph = lower(net, torch.rand(1, 3, 64, 64), target)
    assert not count(graph)[ops.TRANSPOSE]
    assert (2, 2) not in [v.stride for v in found(graph, ops.CONV2D)]


def test_a_one_channel_stem_fills_the_lanes(lower):
    graph = lower(nn.Conv2d(1, 64, (10, 4), 2, (4, 1)), channels_last(1, 1, 49, 10))
    assert found(graph, ops.CONV2D)[-1].inputs[0].shape[3] == 8


@pytest.mark.parametrize("target", TARGETS)
def test_channel_shuffles_go_into_the_weights(lower, target):
    def shuffled(x):
        return x.reshape(1, 2, 16, 6, 6).transpose(1, 2).reshape(x.shape)

    def forward(m, x):
        x = m.stem(x)
        for branch in m.branches:
            kept, worked = x.chunk(2, 1)
            x = shuffled(torch.cat([kept, branch(worked).relu()], 1))
        return m.head(m.depthwise(x)).amax((2, 3))

    branches = nn.ModuleList(conv(16, 16) for _ in range(2))
    net = Fn(
        forward,
        stem=conv(8, 32),
        branches=branches,
        depthwise=conv(32, 32, 3, groups=32),
        head=conv(32, 8),
    )
    graph = lower(net, channels_last(1, 8, 6, 6), target)
    assert not count(graph)[ops.TRANSPOSE]
    assert all(
        conv.inputs[1].data.min() < 0 for conv in found(graph, ops.CONV2D)
    )  # none only picks


def test_constant_and_unread_channels_are_removed(lower):
    first, depthwise, last = conv(8, 24), nn.Conv2d(24, 24, 3, groups=24), conv(24, 8)
    with torch.no_grad():
        first.weight[:6] = 0
        last.weight[:, 20:] = 0
    graph = lower(
        nn.Sequential(first, nn.ReLU(), depthwise, nn.Hardswish(), last), channels_last(1, 8, 6, 6)
    )
    assert [v.shape[3] for v in found(graph, ops.CONV2D)] == [14, 8]


@pytest.mark.parametrize("target", TARGETS)
def test_the_last_layer_runs_for_the_one_token_that_is_read(lower, target):
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True)
    graph = lower(Fn(lambda m, x: m.layer(x)[:, 0], layer=layer), torch.randn(1, 12, 32), target)
    assert [v.shape[1] for v in found(graph, ops.MATMUL)] == [1, 1]
    assert found(graph, ops.CONV2D)[-1].size == 32


def test_a_recurrent_layer_projects_its_input_once(lower):
    graph = lower(Fn(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(24, 16)), torch.randn(5, 1, 24), U85, 25)
    assert sum(v.inputs[1].shape[3] == 24 for v in found(graph, ops.CONV2D)) == 3
    tables = {v.table.tobytes() for v in found(graph, ops.TABLE)}
    assert len(tables) == 4  # one for each gate, and one that subtracts from the zero state


@pytest.mark.parametrize("mask", [torch.ones(8, 8, dtype=torch.bool), torch.zeros(8, 8)])
def test_a_mask_that_hides_nothing_costs_nothing(lower, mask):
    x = torch.randn(1, 2, 8, 16)
    masked = lower(Fn(lambda m, x: F.scaled_dot_product_attention(x, x, x, m.mask), mask=mask), x)
    assert count(masked) == count(lower(Fn(lambda x: F.scaled_dot_product_attention(x, x, x)), x))


@pytest.mark.parametrize("pool", [nn.MaxPool2d(4), nn.AvgPool2d((1, 6)), nn.MaxPool2d(5)], ids=str)
def test_pools_with_long_strides_need_no_transpose(lower, pool):
    graph = lower(nn.Sequential(conv(8, 16), pool, conv(16, 8)), channels_last(1, 8, 20, 24))
    assert not count(graph)[ops.TRANSPOSE]


def test_no_accumulator_is_stored_for_two_rescales(lower):
    graph = lower(
        nn.Sequential(conv(8, 16), nn.PReLU(16), conv(16, 8)), channels_last(1, 8, 16, 16), U85
    )
    readers = graph.readers()
    assert all(len(readers[v]) == 1 for v in found(graph, ops.DEPTHWISE_CONV2D))


def test_the_row_that_a_stem_never_reads_is_cropped_after_the_transpose(lower):
    graph = lower(nn.Conv2d(3, 16, 3, 2), torch.randn(1, 3, 32, 32))
    assert not [v for v in found(graph, ops.SLICE) if v.inputs[0].op is ops.INPUT]


def test_a_batched_transpose_costs_its_pools():
    config = VelaConfig.load(Target.named(U55))
    x = ops.INPUT(shape=(12, 6, 2, 256), dtype=DType.INT8)
    graph = Graph((x,), (build.transpose(x, (0, 2, 1, 3)),))
    plain = build_stream(graph, config).stream
    assert corrected_cycles(plain, config.target) > plain.cycles + 8 * x.size
    tuned = pipeline.compile_graph(graph, Settings(config.target, config)).stream
    assert corrected_cycles(tuned, config.target) < x.size


def test_the_maxima_of_many_short_rows_fill_the_channels(lower):
    graph = lower(nn.Softmax(-1), torch.randn(1, 640, 6))
    assert [pool.shape[3] for pool in found(graph, ops.MAX_POOL2D)] == [8]


@pytest.mark.parametrize(("channels", "mean"), [(10, 0.0), (130, -3.0), (10, 5.0)])
def test_prelu_is_exact_but_for_one_rounding(lower, channels, mean):
    prelu = nn.PReLU(channels)
    nn.init.uniform_(prelu.weight, -0.5, 1.2)
    graph = lower(prelu, channels_last(1, channels, 6, 6) + mean, min_sqnr=36)
    assert len(found(graph, ops.TABLE)) == -(-channels // 128) and not found(graph, ops.ADD)


@pytest.mark.parametrize(("channels", "target"), [(2, U55), (10, U85), (24, U55)])
def test_prelu_from_16_bits_to_8_is_one_table_that_saturates(channels, target):
    torch.manual_seed(0)
    prelu, x = nn.PReLU(channels).eval(), channels_last(1, channels, 8, 8)
    nn.init.uniform_(prelu.weight, -0.5, 1.2)
    program = torch_ethosu.quantize(prelu, x, target, calibration=x).module()
    first, last = (q for q in program.graph.nodes if q.target is QUANTIZE)
    set_qparams(first, (float(2 * x.abs().max() / 32767), 0, -32767, 32767, torch.int16))
    program.recompile()
    compiled = torch_ethosu.compile(torch.export.export(program, (x,)), target=target)
    assert compiled.report(accuracy="none").memory.flash < 3000  # one table
    for unseen in (x.flip(3), 10 * x):
        assert (compiled(unseen)[0] - program(unseen)[0]).abs().max() <= 1.01 * qparams_of(last)[0]


def test_prelu_takes_about_the_sram_of_leaky_relu():
    def sram(activation):
        model, x = (
            nn.Sequential(conv(4, 10, 3), activation, nn.MaxPool2d(2)),
            torch.randn(1, 4, 80, 80),
        )
        compiled = torch_ethosu.compile(model.eval(), x, U55, calibration=x)
        return compiled.report(accuracy="none").memory.sram_peak

    assert sram(nn.PReLU(10)) < 1.5 * sram(nn.LeakyReLU())
