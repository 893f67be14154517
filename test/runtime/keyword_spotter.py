"""A network with the layers and sizes of MLPerf Tiny's keyword spotter, and its compilation."""

from __future__ import annotations

from typing import Any

import torch
from executorch.exir import to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e


def keyword_spotter(blocks: int = 4) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    layers: list[nn.Module] = [nn.Conv2d(1, 64, (10, 4), 2, (5, 1)), nn.ReLU()]
    for _ in range(blocks):
        layers += [nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.ReLU()]
        layers += [nn.Conv2d(64, 64, 1), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 12))
    for layer in model:
        if isinstance(layer, nn.Conv2d):  # with the default weights, the input would fade away
            nn.init.kaiming_normal_(layer.weight)
    return model.eval(), torch.randn(1, 1, 49, 10)


def compile_with(api: Any, model: nn.Module, example: torch.Tensor, target: str) -> bytes:
    """The three-object flow, with the classes of ``api``."""
    spec = api.EthosUCompileSpec(target)
    quantizer = api.EthosUQuantizer(spec)
    quantizer.set_global(api.get_symmetric_quantization_config())
    graph = torch.export.export(model, (example,)).module(check_guards=False)
    graph = prepare_pt2e(graph, quantizer)
    with torch.no_grad():
        graph(example)
    exported = torch.export.export(convert_pt2e(graph), (example,))
    edge = to_edge_transform_and_lower(exported, partitioner=[api.EthosUPartitioner(spec)])
    return edge.to_executorch().buffer


def sqnr_db(wanted: torch.Tensor, got: torch.Tensor) -> float:
    return float(20 * (wanted.norm() / (wanted - got).norm()).log10().detach())
