"""The program that leaves the partitioner is on the CPU. Fake tensors play the GPU."""

import pytest
import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from helpers import Fn
from steps import lowered, partitioner, quantized, quantizer
from torch import nn

from torch_ethosu import runtime
from torch_ethosu._support.compat import tree_map_only
from torch_ethosu.passes.fx.devices import is_on_cpu

GPU = torch.device("cuda:0")


class OnGpu(torch.Tensor):
    """A tensor with data that says it is on a GPU, until it is moved."""

    @property
    def device(self):
        return GPU

    def cpu(self):
        return self.as_subclass(torch.Tensor)


def program_with_state_and_cpu_operators():
    def forward(m, x):
        return m.norm(m.total.add_(m.fc(x)))

    model = Fn(forward, fc=nn.Linear(8, 8), norm=nn.LayerNorm(8), total=torch.ones(2, 8))
    x = torch.randn(2, 8)
    return quantized(model, [x], quantizer().set_module_name("norm", None)), x


def move_examples_to_gpu(program):
    def fake(x):
        with x.fake_mode:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=GPU)

    for node in program.graph.nodes:
        node.meta["val"] = tree_map_only(torch.Tensor, fake, node.meta.get("val"))


@pytest.mark.parametrize("flow", ["transform_and_lower", "to_backend"])
def test_the_program_is_moved_and_the_callers_is_not(flow):
    program, x = program_with_state_and_cpu_operators()
    (want,) = runtime.run(lowered(program), [x])
    if flow == "to_backend":
        manager = to_edge(program)
        program = manager.exported_program()
    move_examples_to_gpu(program)
    weight = program.state_dict["norm.weight"].detach().as_subclass(OnGpu)
    program.state_dict["norm.weight"] = nn.Parameter(weight)
    if flow == "to_backend":
        edge = manager.to_backend(partitioner())
    else:
        edge = to_edge_transform_and_lower(program, partitioner=[partitioner()])
    assert is_on_cpu(edge.exported_program())
    assert program.state_dict["norm.weight"].device == GPU
    assert program.graph.find_nodes(op="placeholder")[-1].meta["val"].device == GPU
    torch.testing.assert_close(runtime.run(edge.to_executorch().buffer, [x])[0], want)


def test_device_arguments_are_moved():
    model = Fn(lambda x: x + torch.arange(8, device=x.device))
    program = torch.export.export(model, (torch.randn(8),))
    (arange,) = (node for node in program.graph.nodes if "device" in node.kwargs)
    arange.update_kwarg("device", GPU)
    assert is_on_cpu(partitioner().transform_for_pre_decomposition(program))
    assert arange.kwargs["device"] == GPU
