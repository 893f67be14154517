"""Writes in place, views and aliases give what they give in eager mode."""

import copy

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge
from helpers import U85, Fn
from steps import lowered, partitioner, quantized, quantizer
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_pt2e

import torch_ethosu
from torch_ethosu import runtime
from torch_ethosu._support.compat import tree_leaves
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.passes.canonicalize.aliases import is_in_place
from torch_ethosu.passes.fx import state
from torch_ethosu.passes.ir import DType, ops
from torch_ethosu.passes.legalize.qparams import QParams
from torch_ethosu.passes.legalize.tensors import Deferred, calibrated


def after(write, read=lambda y: y):
    """Returns a model that takes a view of a tensor, writes to the tensor, and returns both."""

    def forward(x):
        y = x * 2
        earlier = read(y)
        write(y, x)
        return y + 1, earlier + 1

    return Fn(forward)


def resized_out(x):
    out, values, indices = torch.empty(0), torch.empty(0), torch.empty(0, dtype=torch.int64)
    torch.add(x, 1, out=out)
    torch.max(x, 1, out=(values, indices))
    return out.mul_(2), values + indices


def with_other_storage(x):
    y, z = x + 1, torch.empty(0)
    z.set_(y)
    z.mul_(3)
    return y + 0, z.resize_(2, 5) + 0


def row_by_row(x):
    y = torch.zeros_like(x)
    for step in range(1, 6):
        y[step] = y[step - 1] * 0.5 + x[step]
    return y, y[1:4] + 1


WRITES = {
    "strided": after(lambda y, _: y.as_strided((6,), (7,)).zero_(), lambda y: y[1]),
    "strided_block": after(lambda y, _: y[1:].as_strided((2, 2), (1, 12)).add_(1)),
    "strided_read": after(lambda y, _: y.add_(1), lambda y: y.as_strided((3, 3), (2, 1), 4)),
    "strided_scatter": Fn(lambda x: x.as_strided_scatter(x[:2, :2] + 1, (2, 2), (1, 12), 3)),
    "transposed": after(lambda y, _: y.t_(), lambda y: y.view(6, 6)),
    "transposed_then_written": after(lambda y, _: y.t_()[0].mul_(3), lambda y: y.view(-1)),
    "unsqueezed": after(lambda y, _: y.unsqueeze_(0)[:, 1].zero_(), lambda y: y[:2]),
    "out": after(lambda y, x: torch.tanh(x[:2], out=y[:2])),
    "out_of_a_composite": after(lambda y, x: torch.matmul(x[:2], x, out=y[2:4])),
    "out_resized": Fn(resized_out),
    "set_and_resize": Fn(with_other_storage),
    "foreach": after(lambda y, x: torch._foreach_add_([y[0], y[2:]], [x[1], x[:4]])),
    "unfold": after(lambda y, _: y.unfold(1, 2, 3).mul_(3)),
    "diagonal": after(lambda y, _: y.fill_diagonal_(5), lambda y: y.diagonal(1)),
    "chunks": after(lambda y, _: y.chunk(3, 1)[1].neg_(), lambda y: y.split([1, 5], 1)[1]),
    "rows": after(lambda y, _: [row.add_(i) for i, row in enumerate(y)], lambda y: y.unbind(1)[2]),
    "expanded": after(lambda y, _: y[0].relu_(), lambda y: y[:1].expand(3, 6)),
    "reshape_that_copies": after(lambda y, _: y.t().reshape(-1).zero_()),
    "reshape_that_does_not": after(lambda y, _: y.t().reshape(2, 3, 6)[0].zero_()),
    "contiguous": after(lambda y, _: (y.contiguous().add_(1), y.t().contiguous().zero_())),
    "no_cast": after(lambda y, x: (y.float().add_(1), y.type_as(x).mul_(2), y.int().zero_())),
    "dropout": after(lambda y, _: F.dropout(y, 0.5, False).add_(1)),
    "dropout_in_place": after(lambda y, _: F.dropout(y, 0.5, False, True).add_(1)),
    "einsum": after(lambda y, _: torch.einsum("ij->ji", y)[0].zero_()),
    "broadcast": after(lambda y, x: y.add_(1), lambda y: torch.broadcast_tensors(y[0], y)[0]),
    "other_strides": after(lambda y, x: y.copy_(x.t()).view(-1)[::5].zero_()),
    "indexed": after(lambda y, x: y[1:].index_put_((torch.tensor([0, 3]),), x[0])),
    "row_by_row": Fn(row_by_row),
    "input": Fn(lambda x: (x[0].zero_(), x.t() * 2)[1]),
}


def first_call(m, x):
    y = torch.where(m.a > 0, x, -x)
    m.a.fill_(-1)
    return y


def flag(m, x):
    y = torch.where(m.flag, x, -x)
    m.flag.fill_(False)
    return y


def swapped(m, x):
    old = m.a.clone()
    m.a.copy_(m.b)
    m.b.copy_(old)
    return m.a + x


def delayed(m, x):
    old = m.a.clone()
    m.a.copy_(m.b)
    m.b.copy_(x)
    return old


def rebound(m, x):
    old = m.a
    m.a = x + 1
    return old, old[0]


def written_without_grad(m, x):
    with torch.no_grad():
        return m.a.mul_(0.5).add_(x) * 2


def overlapping(m, x):
    m.a.add_(x[:4])
    return m.b * 2


def buffers(forward, **others):
    return Fn(forward, **{"a": torch.rand(6, 6), "b": torch.randn(6, 6)} | others)


def views_of_one(forward, a, b):
    whole = torch.randn(7, 6)
    return Fn(forward, a=whole[a], b=whole[b])


STATE = {
    "constant": lambda: buffers(first_call),
    "flag": lambda: buffers(flag, flag=torch.tensor(True)),
    "cleared": lambda: buffers(lambda m, x: (m.a + x, m.a.zero_())[0]),
    "copied_from_a_constant": lambda: buffers(lambda m, x: (m.a + x, m.a.copy_(m.b))[0]),
    "swapped": lambda: buffers(swapped),
    "delayed": lambda: buffers(delayed),
    "rebound": lambda: buffers(rebound),
    "one_value_twice": lambda: buffers(lambda m, x: (m.a - m.b, m.a.copy_(x), m.b.copy_(x))[0]),
    "returned_view": lambda: buffers(lambda m, x: (m.a[1], m.a.add_(x))),
    "only_written": lambda: buffers(lambda m, x: (x * 2, m.a.copy_(x))[0]),
    "foreach": lambda: buffers(
        lambda m, x: (torch._foreach_add_([m.a, m.b], [x, x]), m.a * m.b)[1]
    ),
    "parameter": lambda: Fn(written_without_grad, a=nn.Parameter(torch.rand(6, 6))),
    "part_of_another": lambda: views_of_one(overlapping, slice(1, 5), slice(None)),
    "overlapping": lambda: views_of_one(overlapping, slice(4), slice(2, 7)),
    "one_tensor_twice": lambda: Fn(overlapping, a=(both := torch.rand(4, 6)), b=both),
}
MODELS = {name: lambda model=model: model for name, model in WRITES.items()} | {
    f"state_{name}": make for name, make in STATE.items()
}
QUICK = [
    "state_cleared",
    "strided",
    "out",
    "state_flag",
    "state_swapped",
    "state_rebound",
    "state_part_of_another",
]


def results(function, calls):
    """Returns each output, stacked over the calls."""
    with torch.no_grad():
        outputs = [copy.deepcopy(tree_leaves(function(*copy.deepcopy(call)))) for call in calls]
    return [torch.stack(each) for each in zip(*outputs, strict=True)]


def prepared(model, *inputs):
    return prepare_pt2e(torch.export.export(model, copy.deepcopy(inputs)).module(), quantizer())


@pytest.mark.parametrize("name", MODELS)
def test_the_prepared_model_computes_the_same(name):
    model, calls = MODELS[name](), [(torch.randn(6, 6),) for _ in range(4)]
    want = results(copy.deepcopy(model), calls)
    module = prepared(model, *calls[0])
    assert list(filter(is_in_place, module.graph.nodes)) == state.final_writes(module.graph)
    torch.testing.assert_close(results(module, calls), want)


@pytest.mark.parametrize(
    ("name", "flow"),
    [
        pytest.param(name, flow, marks=() if name in QUICK and i == 0 else pytest.mark.slow)
        for name in MODELS
        for i, flow in enumerate(["compile", "three_objects", "to_backend"])
        if name != "input"
    ],
)
def test_the_program_computes_the_same(name, flow):
    model, calls = MODELS[name](), [(torch.randn(6, 6),) for _ in range(4)]
    want = results(copy.deepcopy(model), calls)
    if flow == "compile":
        program = torch_ethosu.compile(model, calls[0], U85, calibration=calls)
    elif flow == "three_objects":
        program = runtime.load(lowered(quantized(model, calls[0], calibration=calls), U85))
    else:
        edge = to_edge(quantized(model, calls[0], calibration=calls))
        program = runtime.load(edge.to_backend(partitioner(U85)).to_executorch().buffer)
    for expected, got in zip(want, results(program, calls), strict=True):
        assert sqnr_db(expected, got) > 25


def test_an_embedding_with_a_largest_norm_keeps_no_state():
    model, indices = nn.Embedding(10, 8, max_norm=1.0), torch.tensor([[1, 7, 3]])
    weight = model.weight.detach().clone()
    module = prepared(model, indices)
    assert not state.writes(module.graph)
    got = module(indices + 2)
    assert torch.equal(model.weight, weight)
    torch.testing.assert_close(got, model(indices + 2))


def test_many_slice_writes_become_one_concat():
    def forward(x):
        y = torch.zeros_like(x)
        for step in range(40):
            y[:, step] = x[:, step] + y[:, step - 1] / 2
        return y

    x = torch.randn(1, 40, 2)
    module = prepared(Fn(forward), x)
    targets = [str(node.target) for node in module.graph.nodes]
    assert targets.count("aten.cat.default") == 1 and "aten.slice_scatter.default" not in targets
    torch.testing.assert_close(module(x), forward(x))


def grown(m, x):
    m.a = torch.cat([m.a, x])
    return m.a + 1


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (grown, r"buffer 'a'.*\[12, 6\].*keep its shape"),
        (lambda m, x: setattr(m.a, "data", x + 1) or m.a * 2, r"assignment to \.data"),
        (lambda m, x: m.a.t_() + x, r"aten.t_.*of 'a' in place"),
        (lambda m, x: (x + 1).resize_(7, 7), r"resize_.*contents are unknown"),
    ],
)
def test_what_a_program_cannot_do_is_refused(forward, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        prepared(buffers(forward), torch.randn(6, 6))


def test_an_assignment_that_export_cannot_record_is_refused():
    model, x = buffers(lambda m, x: (m.a + x, setattr(m, "a", x))[0]), torch.randn(6, 6)
    with pytest.raises(NotImplementedError, match=r"self\.buffer = x\.clone\(\)"):
        torch_ethosu.compile(model, x, calibration=x)


@pytest.mark.slow
def test_hundreds_of_slice_writes_compile():
    def forward(x):
        y = torch.zeros_like(x)
        for step in range(400):
            y[:, step] = x[:, step] * 2
        return y

    x = torch.randn(1, 400, 4)
    assert sqnr_db(x * 2, torch_ethosu.compile(Fn(forward), x, calibration=x)(x)) > 30


def test_a_chain_of_deferred_tensors_may_be_deeper_than_the_stack():
    qparams = QParams(DType.INT8, 1.0, 0)
    value = ops.INPUT(shape=(2, 3), dtype=DType.INT8)
    tensor = Deferred(value.shape, qparams.bounds, lambda _: value)
    for _ in range(2000):
        tensor = calibrated(tensor, qparams)
    assert tensor.to(qparams) is value


@pytest.mark.slow
def test_hundreds_of_writes_to_single_elements_compile():
    def forward(x):
        y = torch.zeros_like(x)
        for index in range(256):
            y[index % 16, index // 16] = x[index // 16, index % 16]
        return y

    x = torch.randn(16, 16)
    assert sqnr_db(x.t(), torch_ethosu.compile(Fn(forward), x, calibration=x)(x)) > 25
