"""No step makes a tensor on another device than its neighbours'. These tests need no GPU."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from steps import quantizer
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

# Python's indexing needs the device's own build of PyTorch, so the cases that index run on "meta".
CASES = [
    ("cuda:0", "weighted", "layer_norm group_norm conv2d_batch conv_transpose2d_batch_norm"),
    ("mps:0", "weighted", "layer_norm"),
    ("cuda:0", "movement", "roll diagonal"),
    ("cuda:0", "logic", "one_hot"),
    ("cuda:0", "pointwise", "prelu"),
    ("meta", "weighted", "attention lstm_cell normalize conv2d_padding_modes"),
    ("meta", "windows", "adaptive_max_pool_indices nearest_exact im2col bilinear_antialiased"),
    ("meta", "movement", "unfold as_strided_of_views written_through_views scatter"),
    ("meta", "logic", "masked_fill tril"),
]


def devices_in(module):
    values = [node.meta.get("val") for node in module.graph.nodes]
    tensors = tree_leaves([values, list(module.buffers()), list(module.parameters())])
    return {each.device.type for each in tensors if isinstance(each, torch.Tensor)}


def moved_to(device, module):
    """As if it had been exported there. Only fake tensors can be on a device that is absent."""
    mode = FakeTensorMode()

    def fake(x):
        with mode:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)

    for node in module.graph.nodes:
        if "val" in node.meta:
            node.meta["val"] = tree_map_only(torch.Tensor, fake, node.meta["val"])
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda x: device if isinstance(x, torch.device) else x
        )
    for owner in module.modules():
        for table in (owner._parameters, owner._buffers, vars(owner)):
            table.update({k: fake(x) for k, x in table.items() if isinstance(x, torch.Tensor)})
    return module


@pytest.mark.parametrize(
    ("device", "family", "name"),
    [(*case, name) for *case, names in CASES for name in names.split()],
)
def test_the_quantizer_stays_on_the_models_device(family, name, device):
    row, device = (
        importlib.import_module(f"operators.test_{family}").ROWS[name],
        torch.device(device),
    )
    module = torch.export.export(row.module(), tuple(row.draw())).module()
    using = quantizer()
    using.annotate(using.transform_for_annotation(moved_to(device, module)))
    assert devices_in(module) == {device.type}
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    assert any("quantization_annotation" in node.meta for node in calls)
    assert all(node.kwargs.get("device", device) == device for node in calls)


def test_the_tests_for_a_gpu_pass_on_a_simulated_device():
    tests = Path(__file__).with_name("test_devices_cuda.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "quantizer.simulated_device", tests]
    command += ["-k", "not (batch_norm and to_backend)"]  # torchao takes 20 s for each flow
    done = subprocess.run(command, cwd=tests.parents[1], capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
