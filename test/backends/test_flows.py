"""``compile`` and the three-object flow share one partitioner, and ``check`` runs either."""

import pytest
import torch
from helpers import U55, Fn
from torch import nn

import torch_ethosu as te
from torch_ethosu.backends.delegate import backend, outline
from torch_ethosu.testing import check

X = torch.linspace(-2, 2, 32).reshape(4, 8)


@pytest.mark.parametrize("flow", ["three-object", "compile"])
def test_either_flow_warns_once_and_leaves_the_same_operator_on_the_cpu(flow):
    model = Fn(lambda m, x: m.layer(x).topk(2)[0], layer=nn.Linear(8, 8)).eval()
    with pytest.warns(te.FallbackWarning) as caught:
        result = check(model, [X], flow=flow, cpu_operators=["aten.topk.default"])
    assert sum(each.category is te.FallbackWarning for each in caught) == 1
    assert torch.equal(result.expected[0][0], model(X))


@pytest.mark.parametrize(
    "options",
    [
        {"flow": "other"},
        {"flow": "compile", "fold_quantize": False},
        {"flow": "compile", "partitioner": object()},
    ],
)
def test_check_refuses_options_that_its_flow_cannot_honour(options):
    with pytest.raises(ValueError, match="three-object"):
        check(nn.ReLU(), [X], **options)


def test_a_failed_compile_releases_its_outlined_partitions(monkeypatch):
    def fail(*_):
        raise RuntimeError(f"{len(outline._partitions)} open")

    monkeypatch.setattr(backend, "compile_graph", fail)
    with pytest.raises(RuntimeError, match="1 open"):
        te.compile(nn.Linear(8, 8).eval(), X, U55, calibration=[X])
    assert not outline._partitions
