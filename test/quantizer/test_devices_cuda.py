"""A model on a real GPU lowers to a program on the CPU, whatever stays outside the delegate.

Without one, test_devices.py runs this file on a simulated device.
"""

import copy

import pytest
import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from helpers import Fn
from steps import cpu_operators
from torch import nn
from torchao.quantization.pt2e import disable_observer, move_exported_model_to_eval
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e, prepare_qat_pt2e

import torch_ethosu
from torch_ethosu import runtime, testing

DEVICE = getattr(torch.accelerator.current_accelerator(check_available=True), "type", None)
pytestmark = pytest.mark.skipif(DEVICE not in ("cuda", "simulated"), reason="needs a CUDA GPU")
FLOWS = pytest.mark.parametrize("flow", ["transform_and_lower", "to_backend"])
TABLE = torch.linspace(-1, 1, 8)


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
    loaded = runtime.load(pte := edge.to_executorch().buffer)
    got = torch.stack([loaded(x.cpu())[0].clone() for x in calls])
    want = torch.stack(want).detach().cpu()
    assert (got - want).norm() < 0.06 * want.norm()
    return pte


@FLOWS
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


@FLOWS
def test_the_parameters_of_an_operator_on_the_cpu(flow):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)).eval().to(DEVICE)
    calls = list(torch.randn(4, 2, 8, device=DEVICE))
    module = torch.export.export(model, (calls[0],)).module()
    prepared = prepare_pt2e(module, quantizer().set_module_name("1", None))
    for x in calls:
        prepared(x)
    check(prepared, calls, list(map(model, calls)), flow)


@FLOWS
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


def with_cpu_constants(m, x):
    """Each line reads a tensor that is on the CPU, as PyTorch allows."""
    x = m.linear(x) / torch.tensor(8.0).sqrt()
    x = torch.where(x > 0, x, torch.tensor(0.0))[:, torch.tensor([0, 2, 5, 7])]
    x = x + torch.arange(4).to(x.device).sin() * TABLE[:4].type_as(x)
    hidden = torch.ones(4, 4).triu(1).bool().to(x.device)
    return torch.cat([torch.zeros(4, 2).to(x), x.masked_fill(hidden, -torch.inf).softmax(-1)], 1)


def writing_copies(m, x):
    """On one device, each of these transfers would return its operand."""
    y = m.linear(x)
    doubled = y.cpu().mul_(2).to(x.device)
    return doubled + y + TABLE.to(x.device).neg_() + TABLE.type_as(x).mul_(3)


PARTLY_ON_THE_CPU = {
    "constants": with_cpu_constants,
    "activations": lambda m, x: (m.linear(x).cpu() * TABLE).tanh().to(x.device).abs().cpu(),
    "copies": writing_copies,
    "input": lambda m, x: m.linear((x * TABLE - 0.5).to(DEVICE)),
}


@pytest.mark.parametrize(("is_qat", "flow"), [(False, "transform_and_lower"), (True, "to_backend")])
@pytest.mark.parametrize("part", PARTLY_ON_THE_CPU)
def test_what_the_model_has_on_the_cpu_is_delegated_too(part, is_qat, flow):
    model = Fn(PARTLY_ON_THE_CPU[part], linear=nn.Linear(8, 8)).to(DEVICE)
    x = torch.randn(4, 8, device="cpu" if part == "input" else DEVICE)
    prepare = prepare_qat_pt2e if is_qat else prepare_pt2e
    prepared = prepare(torch.export.export(model, (x,)).module(), quantizer(is_qat))
    prepared(x)
    pte = check(prepared, [x], [model(x)], flow)
    others = [name for name in cpu_operators(pte) if "quantize" not in name]
    keeps_copy = (part, flow) == ("input", "to_backend")  # there, no node may be removed
    assert others == ["dim_order_ops::_to_dim_order_copy.out"] * keeps_copy
    assert TABLE.is_cpu


def test_a_written_input_on_the_cpu_is_refused():
    model = Fn(lambda m, x: m.linear(x[:2].add_(1).to(DEVICE)), linear=nn.Linear(8, 8)).to(DEVICE)
    module = torch.export.export(model, (torch.randn(4, 8),)).module()
    with pytest.raises(NotImplementedError, match=r"writes its input .* which is on the CPU"):
        prepare_pt2e(module, quantizer())


class Remembering(nn.Module):
    """It has a device and a tensor that ``Module.cpu`` does not move."""

    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.total, self.device, self.table = (
            Total().to(device),
            torch.device(device),
            TABLE.to(device),
        )

    def forward(self, input):  # copying a graph renames an input that is named as a builtin is
        return self.total(input * self.table + torch.arange(8, device=self.device) / 8)


@pytest.mark.parametrize("is_exported", [False, True])
def test_compile_takes_the_model_and_its_data_where_they_are(is_exported):
    def compiled(model, data):
        model = torch.export.export(model, (data[:1],)) if is_exported else model
        return torch_ethosu.compile(model, None if is_exported else data[:1], calibration=data)

    model, data = Remembering(DEVICE).eval(), torch.randn(16, 8)
    got, want = compiled(model, data.to(DEVICE)), compiled(Remembering("cpu").eval(), data)
    assert got.pte == want.pte
    assert torch.equal(got(data[:1].to(DEVICE)), want(data[:1]))
    assert {model.total.total.device.type, model.table.device.type, model.device.type} == {DEVICE}


def test_a_view_of_state_stays_one():
    def forward(m, x):
        m.both.add_(x)
        return x[:, :4] + m.half_of_it

    both = torch.zeros(1, 8, device=DEVICE)
    model, data = Fn(forward, both=both, half_of_it=both[:, 4:]), torch.rand(8, 8, device=DEVICE)
    compiled = torch_ethosu.compile(model, data[:1], calibration=data)
    for x in data.split(1):
        torch.testing.assert_close(compiled(x), model(x).cpu(), atol=0.15, rtol=0)


def test_a_device_that_is_named_in_the_code_is_refused_with_a_cure_that_works():
    model = Fn(lambda m, x: m.linear(x) + torch.ones(8, device=DEVICE), linear=nn.Linear(8, 8))
    model, x = model.to(DEVICE), torch.randn(4, 8, device=DEVICE)
    with pytest.raises(ValueError, match=r"cuda.py:\d+.*compile the ExportedProgram"):
        torch_ethosu.compile(model, x, calibration=x)
    got = torch_ethosu.compile(torch.export.export(model, (x,)), calibration=x)(x)
    torch.testing.assert_close(got, model(x).cpu(), atol=0.05, rtol=0)


def test_check_takes_a_model_on_the_device():
    x = torch.randn(16, 8, device=DEVICE)
    assert testing.check(nn.Linear(8, 8).eval().to(DEVICE), (x,)).sqnr_db > 30
