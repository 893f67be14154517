"""The forms that calibration data takes."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from torch_ethosu._api.samples import Input, Signature, rows_in

X, Y = torch.arange(30.0).reshape(5, 2, 3), torch.arange(5)
ONE = Signature([Input("x", (1, 2, 3), torch.float32)])
TWO = Signature([Input("x", (1, 2, 3), torch.float32), Input("ids", (1,), torch.int64)])


def column(signature, data, index=0):
    return torch.cat([sample[index] for sample in signature.samples(data)])


@pytest.mark.parametrize(
    "data",
    [
        X,
        X[:, None],
        X.double().numpy(),
        X.numpy().astype(">i2"),
        list(X),
        tuple(X),
        [(x[None],) for x in X],
        X.split(2),
        {"x": X, "labels": Y},
        {"anything": X},
        [({"X": x}, y) for x, y in zip(X, Y, strict=True)],
        TensorDataset(X, Y),
        DataLoader(TensorDataset(X, Y), batch_size=2),
    ],
)
def test_one_input(data):
    torch.testing.assert_close(column(ONE, data), X, rtol=0, atol=0)
    assert ONE.count(data) in (None, 5, 3)


@pytest.mark.parametrize(
    "data",
    [
        (X, Y),
        [X, Y.double().numpy()],
        {"ids": Y, "x": X},
        list(zip(X, Y, strict=True)),
        DataLoader([{"ids": y, "x": x, "label": 0} for x, y in zip(X, Y, strict=True)], 2),
    ],
)
def test_two_inputs(data):
    assert torch.equal(column(TWO, data), X)
    assert torch.equal(column(TWO, data, 1), Y)


def test_rows_are_joined_into_the_examples_batches():
    signature = Signature([Input("x", (2, 2, 3), torch.float32)])
    samples = list(signature.samples(iter(X)))
    assert torch.equal(torch.cat([x for (x,) in samples]), X[[0, 1, 2, 3, 4, 4]])
    assert [rows_in(sample, 2) for sample in samples] == [2, 2, 1]


def test_inputs_without_a_common_batch_axis_are_stacked():
    signature = Signature([Input("x", (2, 3), torch.float32), 7, Input("n", (), torch.int64)])
    assert [(x.sum(), k, n) for x, k, n in signature.samples((X, Y))] == [
        (x.sum(), 7, n) for x, n in zip(X, Y, strict=True)
    ]


@pytest.mark.parametrize(
    ("signature", "data", "message"),
    [
        (ONE, X.mT, r"shape \[1, 2, 3\], and the data has \[5, 3, 2\]"),
        (ONE, np.array(["a"]), "array of numbers"),
        (TWO, [(X,)], "takes 2 tensors, and the data gives 1"),
        (TWO, (X, Y[:4]), "5 for 'x', 4 for 'ids'"),
        (TWO, (X, Y / 2), "cannot hold the data"),
        (TWO, {"x": X, "y": Y}, "inputs are named"),
        (Signature([Input("x", (1, 3, 4, 4), torch.float32)]), torch.ones(2, 4, 4, 3), "be last"),
    ],
)
def test_data_that_does_not_fit(signature, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(signature.samples(data))
