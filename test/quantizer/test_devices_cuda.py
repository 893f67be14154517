"""A model on a real GPU lowers to a program on the CPU, whatever stays outside the delegate."""

import copy

import pytest
import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch import nn
from torchao.quantization.pt2e import disable_observer, move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import torch_ethosu
from torch_ethosu import runtime

DEVICE = "cuda"
pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    pytest.mark.parametrize("flow", ["transform_and_lower", "to_backend"]),
]


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("total", torch.ones(1, 8))

    def forward(self, x):
        return self.total.add_(self.linear(x)).tanh()


def spec():
    return torch_ethosu.EthosUCompileSpec("ethos-u55-128")


def quantizer(is_qat=False):
    config = torch_ethosu.get_symmetric_quantization_config(is_qat=is_qat)
    return torch_ethosu.EthosUQuantizer(spec()).set_global(config)


def check(prepared, calls, want, flow):
    program = torch.export.export(convert_pt2e(prepared), (calls[0],))
    partitioner = torch_ethosu.EthosUPartitioner(spec())
    if flow == "to_backend":
        edge = to_edge(program).to_backend(partitioner)
    else:
        edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
    lowered = edge.exported_program()
    stored = [*lowered.state_dict.values(), *lowered.constants.values()]
    assert all(x.device.type == "cpu" for x in stored)
    assert any(x.device.type == DEVICE for x in program.state_dict.values())  # it is the caller's
    loaded = runtime.load(edge.to_executorch().buffer)
    got = torch.stack([loaded(x.cpu())[0].clone() for x in calls])
    want = torch.stack(want).detach().cpu()
    assert (got - want).norm() < 0.06 * want.norm()


def test_a_state_buffer(flow):
    model = Total().eval().to(DEVICE)
    calls = list(torch.randn(4, 1, 8, device=DEVICE))
    with torch.no_grad():
        want = list(map(copy.deepcopy(model), calls))
        prepared = prepare_pt2e(torch.export.export(model, (calls[0],)).module(), quantizer())
        for x in calls:
            prepared(x)
        prepared.total.fill_(1)
    check(prepared, calls, want, flow)


def test_the_parameters_of_an_operator_on_the_cpu(flow):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)).eval().to(DEVICE)
    calls = list(torch.randn(4, 2, 8, device=DEVICE))
    module = torch.export.export(model, (calls[0],)).module()
    prepared = prepare_pt2e(module, quantizer().set_module_name("1", None))
    for x in calls:
        prepared(x)
    check(prepared, calls, list(map(model, calls)), flow)


def test_training_with_a_batch_norm(flow):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).to(DEVICE)
    x = torch.randn(4, 3, 6, 6, device=DEVICE)
    prepared = prepare_qat_pt2e(torch.export.export(model, (x,)).module(), quantizer(is_qat=True))
    optimizer = torch.optim.SGD(prepared.parameters(), 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        prepared(x).square().mean().backward()
        optimizer.step()
    move_exported_model_to_eval(prepared.apply(disable_observer))
    check(prepared, [x], [prepared(x)], flow)
