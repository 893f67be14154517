"""The steps of the flow one at a time, for tests that look between them."""

import warnings

import torch
from executorch.exir import to_edge_transform_and_lower
from helpers import U55

import torch_ethosu
from torch_ethosu.passes.fx import nodes
from torch_ethosu.quantizer import calibrate

INT8 = torch_ethosu.get_symmetric_quantization_config()
INT16 = torch_ethosu.get_symmetric_a16w8_quantization_config()


def quantizer(config=INT8, target=U55):
    return torch_ethosu.EthosUQuantizer(torch_ethosu.EthosUCompileSpec(target)).set_global(config)


def partitioner(target=U55, **options):
    return torch_ethosu.EthosUPartitioner(torch_ethosu.EthosUCompileSpec(target), **options)


def quantized(model, inputs, using=None, calibration=None):
    """The exported program of the converted model."""
    module = torch.export.export(model, tuple(inputs)).module()
    converted = calibrate.quantize(module, using or quantizer(), calibration or [inputs])
    return torch.export.export(converted, tuple(inputs))


def lowered(program, target=U55, **options):
    edge = to_edge_transform_and_lower(program, partitioner=[partitioner(target)], **options)
    return edge.to_executorch().buffer


def calls(program, op):
    return [node for node in program.graph.nodes if nodes.calls_operator(node, op)]


def cpu_operators(pte):
    """As the runtime sees them, quantize and dequantize included."""
    return sorted(torch_ethosu.runtime.pte.read_pte(pte).method("forward").cpu_operators)


def compiled_and_warned(model, data=None, **options):
    """Returns the compiled model, and the text of its accuracy warnings."""
    data = torch.randn(16, 8) if data is None else data
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = torch_ethosu.compile(model, data[:1], **{"calibration": data} | options)
    return result, "\n".join(
        str(w.message) for w in caught if w.category is torch_ethosu.AccuracyWarning
    )
