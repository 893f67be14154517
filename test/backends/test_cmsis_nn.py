"""A layer on the CPU is right on portable kernels, and on CMSIS-NN after the Cortex-M passes."""

import copy

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.dialects._ops import ops as edge_ops
from helpers import U55, U85, Fn
from steps import INT8, INT16, cpu_operators, partitioner, quantized, quantizer
from torch import nn

import torch_ethosu
from torch_ethosu._support.sqnr import sqnr_db

PER_TENSOR = torch_ethosu.get_symmetric_quantization_config(is_per_channel=False)


def between(layer, before=torch.tanh, after=torch.tanh):
    return Fn(lambda m, x: after(m.cpu_layer(before(x))), cpu_layer=layer)


def lower(model, x, config=INT8, target=U55, **options):
    program = quantized(model, [x], quantizer(config, target), [[x], [2 * x], [-x]])
    options = options or {"keep_on_cpu": ["cpu_layer"]}
    with pytest.warns(torch_ethosu.FallbackWarning) as caught:
        edge = to_edge_transform_and_lower(program, partitioner=[partitioner(target, **options)])
    return edge, "\n".join(str(each.message) for each in caught)


def after_cortex_m_passes(edge):
    """Returns the program, and the names of its operators."""
    from executorch.backends.cortex_m.passes.cortex_m_pass_manager import CortexMPassManager

    program = CortexMPassManager(copy.deepcopy(edge.exported_program())).transform()
    calls = (node for node in program.graph.nodes if node.op == "call_function")
    return program, [getattr(node.target, "__name__", "") for node in calls]


def run_with_python_kernels(program, x):
    """Runs the delegates' own graphs, and ExecuTorch's models of the CMSIS-NN kernels."""
    return program.module(check_guards=False)(x)


def case(model, shape, kernels, *, config=INT8, channels_last=False, target=U55, quick=False):
    values = (model, shape, kernels, config, channels_last, target)
    return pytest.param(*values, marks=[] if quick else [pytest.mark.slow])


CONV, DEPTHWISE = "quantized_conv2d", "quantized_depthwise_conv2d"
IMAGE = (1, 4, 6, 6)
CASES = {
    "linear": case(
        between(nn.Sequential(nn.Linear(8, 6), nn.ReLU())), (2, 3, 8), [CONV], quick=True
    ),
    "convolution": case(between(nn.Conv2d(4, 6, 3, 2, 1)), IMAGE, [CONV]),
    "channels last": case(between(nn.Conv2d(4, 6, 3)), IMAGE, [CONV], channels_last=True),
    "per tensor": case(between(nn.Linear(8, 6)), (1, 8), [CONV], config=PER_TENSOR, target=U85),
    "depthwise": case(between(nn.Conv2d(4, 8, 3, groups=4, bias=False)), IMAGE, [DEPTHWISE]),
    "grouped": case(between(nn.Conv2d(4, 6, 3, padding="same", groups=2)), IMAGE, [CONV]),
    "one channel": case(between(nn.Conv2d(1, 1, 3)), (2, 1, 6, 6), [CONV]),
    "one output channel": case(between(nn.Conv2d(4, 1, 3)), (2, 4, 6, 6), [CONV]),
    "one input channel": case(between(nn.Conv2d(1, 4, 3)), (1, 1, 6, 6), [DEPTHWISE]),
    "one pixel": case(between(nn.Conv2d(4, 16, 6)), IMAGE, [CONV]),
    "1d": case(between(nn.Conv1d(4, 6, 3, 2, 1)), (2, 4, 12), [CONV]),
    "transposed": case(
        between(nn.ConvTranspose2d(4, 3, 2, 2)), IMAGE, ["quantized_transpose_conv2d"]
    ),
    "inner clamp": case(
        between(nn.Sequential(nn.Linear(8, 16), nn.Hardtanh(0.1, 0.4))), (4, 8), [CONV]
    ),
    "permuted": case(
        between(nn.Conv2d(6, 4, 1), lambda x: x.permute(0, 3, 1, 2), lambda y: y + 1), IMAGE, [CONV]
    ),
    "all on the CPU": case(
        between(
            nn.Sequential(
                *(nn.Conv2d(4, 4, 3), nn.ReLU6(), nn.Conv2d(4, 2, 1)),
                *(nn.Flatten(), nn.Linear(32, 16)),
            ),
            *(lambda x: x,) * 2,
        ),
        IMAGE,
        [CONV] * 3,
    ),
}


@pytest.mark.parametrize(
    ("model", "shape", "kernels", "config", "channels_last", "target"), CASES.values(), ids=CASES
)
def test_a_cpu_layer_is_right_on_both_kinds_of_kernel(
    model, shape, kernels, config, channels_last, target
):
    torch.manual_seed(0)
    x = torch.randn(shape)
    if channels_last:
        x = x.contiguous(memory_format=torch.channels_last)
    unseen = 1.3 * x  # between two calibration samples, so that the ranges cover it
    edge, _ = lower(model, x, config, target)
    want = model(unseen).detach()

    program, calls = after_cortex_m_passes(edge)
    pte = edge.to_executorch().buffer
    assert "aten::linear.out" not in cpu_operators(pte)
    (portable,) = torch_ethosu.runtime.run(pte, [unseen])
    assert sqnr_db(want, portable) > 20

    assert [x.split(".")[1] for x in calls if "conv" in x or "mm" in x] == kernels
    assert sqnr_db(portable, run_with_python_kernels(program, unseen)) > 35


class NoConvolution:
    def is_node_supported(self, submodules, node):
        return node.target != edge_ops.edge.aten.convolution.default


@pytest.mark.slow
def test_a_check_on_edge_operators_selects_the_layer_and_keeps_its_reason():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64, 4)).eval()
    edge, warning = lower(model, torch.randn(IMAGE), additional_checks=[NoConvolution()])
    assert "2 operator(s)" in warning and "aten.conv2d.default in module '0'" in warning
    assert "NoConvolution rejects it" in warning
    _, calls = after_cortex_m_passes(edge)
    assert sum(CONV in call for call in calls) == calls.count("executorch_call_delegate") == 1


@pytest.mark.slow
def test_the_copies_around_a_layer_make_no_delegate_and_its_weights_are_stored_once():
    model = between(nn.Conv2d(64, 64, 3), *(lambda x: x,) * 2)
    edge, _ = lower(model, torch.randn(1, 64, 4, 4))
    pte = edge.to_executorch().buffer
    assert b"EthosUBackend" not in pte and len(pte) < 1.3 * model.cpu_layer.weight.numel()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "config"),
    [(nn.Conv2d(4, 4, 3), INT16), (nn.ConvTranspose2d(4, 4, 2, groups=2), INT8)],
    ids=["16 bits", "grouped and transposed"],
)
def test_a_layer_without_a_kernel_stays_right_in_float(layer, config):
    model, x = between(layer), torch.randn(IMAGE)
    program, calls = after_cortex_m_passes(lower(model, x, config)[0])
    assert "aten.convolution.default" in calls
    assert sqnr_db(model(x).detach(), run_with_python_kernels(program, x)) > 25
