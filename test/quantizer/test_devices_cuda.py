"""A model on a real GPU lowers to a program on the CPU, whatever stays outside the delegate.

Without one, test_devices.py runs this file on a simulated device.
"""

import copy
from types import SimpleNamespace

import pytest
import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from helpers import Fn
from steps import cpu_operators
from torch import nn
from torch.utils._pytree import tree_leaves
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


def on_device(forward, **parts):
    torch.manual_seed(0)
    return Fn(forward, linear=nn.Linear(8, 8), **parts).to(DEVICE)


def assert_follows(compiled, model, device=DEVICE):
    """Both get the same new calls, from their initial state."""
    for x in torch.rand(4, 4, 8, device=device):
        want = model(x.clone()).cpu()
        assert (tree_leaves(compiled(x.clone()))[-1] - want).norm() < 0.05 * want.norm()


def needs_its_device(m, x):
    assert x.device.type == DEVICE
    return m.linear(x)


NAMING_THE_DEVICE = {
    "constant": lambda m, x: m.linear(x) + torch.ones(8, device=DEVICE),
    "input": lambda m, x: m.linear(x.to(DEVICE)),
    "result": lambda m, x: m.linear(x).to(DEVICE).cpu().mul_(2),
    "written input": lambda m, x: m.linear(x.mul_(0.5)) + torch.ones(8, device=DEVICE),
    "assertion": needs_its_device,
}


@pytest.mark.parametrize("example_on", [DEVICE, "cpu"])
@pytest.mark.parametrize("form", NAMING_THE_DEVICE)
def test_a_model_that_names_its_device_is_exported_there(form, example_on):
    model, data = on_device(NAMING_THE_DEVICE[form]), torch.rand(16, 4, 8)
    compiled = torch_ethosu.compile(model, data[0].to(example_on), calibration=data)
    assert_follows(compiled, model)


def test_such_a_model_is_still_checked_for_hidden_state():
    def forward(m, x):
        m.last = m.linear(x) + getattr(m, "last", torch.ones(8, device=DEVICE))
        return m.last

    x = torch.rand(4, 8, device=DEVICE)
    with pytest.raises(ValueError, match=r"keeps state in self\.last"):
        torch_ethosu.compile(on_device(forward), x, calibration=x)


def writing_a_copy(m, x):
    y = m.linear(x)
    return y.cpu().mul_(2).to(x.device) + y


#: Each model, and what the error says of it.
UNLIKE_THEIR_CPU_COPIES = {
    "activation": (writing_a_copy, r"output 0 differs.*aten\.add.*helpers\.py:\d+"),
    "input": (lambda m, x: m.linear(x.cpu().mul_(2).to(x.device)), "input 0 differs"),
    "global": (lambda m, x: m.linear(x) + TABLE.to(x.device).neg_(), "in call 2"),
    "branch": (lambda m, x: m.linear(x) * (1 if x.is_cpu else 1.05), "output 0 differs"),
    "drift": (
        lambda m, x: m.linear(x) / m.variance.cpu().add_(1e-4).sqrt().to(x.device),
        r"only the copy writes self\.variance",
    ),
    "global drift": (
        lambda m, x: m.linear(x) + TABLE.to(x.device).add_(1e-4),
        "only the copy writes a global tensor",
    ),
}


@pytest.mark.parametrize("form", UNLIKE_THEIR_CPU_COPIES)
def test_a_model_that_is_unlike_its_cpu_copy_is_refused_with_a_cure_that_works(form):
    forward, cause = UNLIKE_THEIR_CPU_COPIES[form]
    model, data = on_device(forward, variance=torch.ones(8)), torch.rand(16, 4, 8, device=DEVICE)
    for arguments in ({"example_inputs": data[0]}, {"example_inputs": data[0].cpu()}):
        with pytest.raises(ValueError, match=rf"(?s)on its device than its copy.*{cause}"):
            torch_ethosu.compile(model, calibration=data, **arguments)
    assert torch.equal(TABLE, torch.linspace(-1, 1, 8)) and (model.variance == 1).all()
    program = torch.export.export(model, (data[0],))
    assert_follows(torch_ethosu.compile(program, calibration=data), model)


def test_a_module_without_weights_is_on_the_device_of_its_inputs():
    x = torch.rand(4, 8, device=DEVICE)
    with pytest.raises(ValueError, match="on its device than its copy"):
        torch_ethosu.compile(
            Fn(lambda x: writing_a_copy(SimpleNamespace(linear=abs), x)), x, calibration=x
        )


class TwoMethods(Total):
    def read(self, x):
        return self.reader(self, x) + self.total


@pytest.mark.parametrize("reader", [writing_a_copy, NAMING_THE_DEVICE["constant"]])
def test_several_methods_are_checked_on_the_device_too(reader):
    model, data = TwoMethods().eval().to(DEVICE), torch.rand(8, 1, 8, device=DEVICE)
    model.reader = reader
    methods = {"forward": data[0], "read": data[0]}
    calls = [(name, x) for x in data for name in methods]
    if reader is writing_a_copy:
        with pytest.raises(ValueError, match=r"its copy .* of method 'read'"):
            torch_ethosu.compile(model, methods=methods, calibration=calls)
        return
    compiled = torch_ethosu.compile(model, methods=methods, calibration=calls)
    for name, x in calls[:4]:
        got, want = compiled.methods[name](x), getattr(model, name)(x).cpu()
        torch.testing.assert_close(got, want, atol=0.15, rtol=0)


def deep():
    layers = [x for _ in range(24) for x in (nn.Conv2d(8, 8, 3, padding=1), nn.LeakyReLU(0.8))]
    for convolution in layers[::2]:
        nn.init.kaiming_normal_(convolution.weight, 0.8)
    return nn.Sequential(*layers)


def pooled_edge_filters():
    """The weights sum to zero, so pooling leaves little but their rounding."""
    convolution = nn.Conv2d(8, 16, 3, bias=False)
    convolution.weight.data -= convolution.weight.mean((2, 3), keepdim=True).data
    return nn.Sequential(convolution, nn.AdaptiveAvgPool2d(1))


def in_bfloat16_on_the_device(m, x):  # as under autocast
    dtype = x.dtype if x.is_cpu else torch.bfloat16
    return nn.functional.linear(x.to(dtype), m.linear.weight.to(dtype)).float()


@pytest.mark.filterwarnings("ignore::torch_ethosu.AccuracyWarning")
@pytest.mark.parametrize(
    "make",
    [deep, pooled_edge_filters, lambda: Fn(in_bfloat16_on_the_device, linear=nn.Linear(64, 8))],
)
def test_the_devices_rounding_is_no_difference(make):
    torch.manual_seed(0)
    model, x = make().eval(), 1 + torch.rand(1, 8, 64, 64)
    options = {"calibration": x, "plain_calibration": True}
    want = torch_ethosu.compile(model, x, **options)
    assert torch_ethosu.compile(model.to(DEVICE), x.to(DEVICE), **options).pte == want.pte


@pytest.mark.filterwarnings("ignore::torch_ethosu.FallbackWarning")
def test_another_order_of_equal_elements_is_only_a_warning():
    def forward(x):  # as if the device took the last of the zeros first
        scores = (x - 0.9).relu()
        return scores.topk(4).indices if x.is_cpu else 7 - scores.flip(1).topk(4).indices

    x = torch.rand(4, 8, device=DEVICE)
    with pytest.warns(UserWarning, match=r"(?s)on its device.*break ties differently in aten.topk"):
        torch_ethosu.compile(Fn(forward), x, calibration=x)


def test_a_model_that_fails_on_its_device_gets_a_warning():
    model, x = on_device(lambda m, x: m.linear(x) * TABLE), torch.rand(4, 8, device=DEVICE)
    with pytest.warns(UserWarning, match="does not run on its own device.*same device"):
        torch_ethosu.compile(model, x, calibration=x)


def test_check_takes_a_model_on_the_device():
    x = torch.randn(16, 8, device=DEVICE)
    assert testing.check(nn.Linear(8, 8).eval().to(DEVICE), (x,)).sqnr_db > 30
