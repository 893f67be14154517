"""What a model keeps outside its buffers is found, and is as it was after a compile."""

import functools
import sys
import types

import numpy as np
import pytest
import torch
from helpers import Fn
from steps import compiled_and_warned as compiled
from torch import nn

import torch_ethosu as te
from torch_ethosu._api.source import Source

#: Each is a file of the user's, whose ``Model`` keeps state, and the name that the error gives.
STATE = {
    "global": (
        "h = torch.zeros(1, 8)\n"
        "def forward(self, x):\n global h\n h = h / 2 + x\n return h\n"
        "read = lambda: h",
        "the global h",
    ),
    "global that acts late": (
        "n = 0\n"
        "def gain():\n global n\n n += 1\n return 1 if n < 500 else 2\n"
        "forward = torch.no_grad()(lambda self, x: x * gain())\n"
        "read = lambda: n",
        "the global n",
    ),
    "global of another file": (
        "import types\n"
        "shared = types.ModuleType('shared')\n"
        "shared.n = 0\n"
        "def forward(self, x):\n shared.n += 1\n return x * shared.n\n"
        "read = lambda: shared.n",
        "the global shared.n",
    ),
    "closure beside one of the same name": (
        "def make(step):\n"
        " n = 0\n"
        " def f(x):\n  nonlocal n\n  n += step\n  return x * (n < 20)\n"
        " return f\n"
        "layers = [make(0), make(1), make(0)]\n"
        "forward = lambda self, x: sum(f(x) for f in layers)\n"
        "read = lambda: [cell.cell_contents for cell in layers[1].__closure__]",
        "the closure variable n",
    ),
    "default argument": (
        "def forward(self, x, h=[torch.zeros(1, 8)]):\n h[0] = h[0] + x\n return h[0]\n"
        "read = lambda: forward.__defaults__",
        "forward.__defaults__",
    ),
    "class attribute": (
        "class Shared:\n h = torch.zeros(1, 8)\n"
        "def forward(self, x):\n Shared.h = Shared.h + x\n return Shared.h\n"
        "read = lambda: Shared.h",
        "Shared.h",
    ),
    "slot": (
        "class Memory:\n __slots__ = ('h',)\n"
        "memory = Memory()\n"
        "def forward(self, x):\n memory.h = getattr(memory, 'h', 0) + x\n return memory.h\n"
        "read = lambda: hasattr(memory, 'h')",
        "the global memory.h",
    ),
    "array behind a tensor": (
        "a = numpy.zeros((1, 8), 'f')\n"
        "t = torch.from_numpy(a)\n"
        "def forward(self, x):\n a[:] += 1\n return x + t\n"
        "read = lambda: a",
        "the global a",
    ),
}
CACHES = {
    "dict": (
        "masks = {}\n"
        "def mask(n):\n"
        " if n not in masks:\n  masks[n] = torch.ones(n, n).tril()\n"
        " return masks[n]"
    ),
    "lru_cache": "mask = functools.lru_cache(lambda n: torch.ones(n, n).tril())",
    "with a flag": (
        "ready = False\n"
        "def mask(n):\n"
        " global ready, table\n"
        " if not ready:\n  ready, table = True, torch.ones(n, n).tril()\n"
        " return table"
    ),
}
USING_THE_CACHE = "\nforward = lambda self, x: x @ mask(8)\nother = lambda self, x: -x @ mask(8)"


@pytest.fixture
def load(monkeypatch):
    def load(source, is_installed=False):
        file = types.ModuleType("installed_model" if is_installed else "own_model")
        file.__file__ = pytest.__file__ if is_installed else __file__
        monkeypatch.setitem(sys.modules, file.__name__, file)
        vars(file).update(torch=torch, numpy=np, functools=functools, other=None)
        model = "\nclass Model(torch.nn.Module):\n forward, other = forward, other"
        exec(source + model, vars(file))
        return file

    return load


@pytest.mark.parametrize("has_methods", [False, True])
@pytest.mark.parametrize("place", STATE)
def test_state_outside_the_module_is_refused_by_name_and_left_as_it_was(load, place, has_methods):
    source, name = STATE[place]
    file = load(source)
    before = repr(file.read())
    with pytest.raises(ValueError, match=f"keeps state in {name}"):
        if has_methods:
            x = torch.randn(1, 8)
            te.compile(file.Model(), methods={"forward": x}, calibration=[("forward", x)])
        else:
            compiled(file.Model())
    assert repr(file.read()) == before


@pytest.mark.parametrize(
    ("kind", "is_installed"), [*((kind, False) for kind in CACHES), ("lru_cache", True)]
)
@pytest.mark.parametrize("names", [["forward"], ["forward", "other"]])
def test_a_cache_of_tensors_works_and_keeps_no_fake_one(load, kind, is_installed, names):
    model, x = load(CACHES[kind] + USING_THE_CACHE, is_installed).Model(), torch.rand(1, 8)
    if len(names) == 1:
        program = te.compile(model, x, calibration=x)
    else:
        calls = [(name, x) for name in names]
        program = te.compile(model, methods=dict(calls), calibration=calls).methods["forward"]
    assert type(model(x)) is torch.Tensor
    torch.testing.assert_close(program(x), model(x), atol=0.05, rtol=0)


def test_an_installed_packages_own_cache_is_refused_with_a_cure_that_works(load):
    source = CACHES["dict"] + USING_THE_CACHE
    with pytest.raises(ValueError, match=r"left a fake tensor there.*call the model once"):
        compiled(load(source, is_installed=True).Model())
    model = load(source, is_installed=True).Model()
    model(torch.zeros(1, 8))
    assert compiled(model)[1] == ""


@pytest.mark.parametrize("place", [*(x for x in STATE if "array" not in x), "cache"])
def test_the_reference_of_evaluate_carries_such_state_from_call_to_call(load, place):
    """``torch-ethosu evaluate`` takes any program, and does not check the export."""
    source = STATE[place][0] if place in STATE else CACHES["lru_cache"] + USING_THE_CACHE
    x, model = torch.rand(1, 8), load(source).Model()
    reference, twin = Source(model, x).reference(), load(source).Model()
    for _ in range(25):
        assert torch.equal(reference([x])[0], twin(x))
    assert torch.equal(model(x), load(source).Model()(x))


def test_what_is_done_once_is_not_done_again(load):
    file = load(
        "import itertools\n"
        "done, times = False, itertools.count()\n"
        "def forward(self, x):\n global done\n if not done:\n  done = next(times) == 0\n return -x"
    )
    compiled(file.Model())
    assert (file.done, next(file.times)) == (True, 1)


def test_an_array_that_shares_a_tensors_memory():
    def writing_the_array(m, x):
        m.array += 1
        return x + m.tensor

    def model_of(forward):
        model = Fn(forward, tensor=torch.from_numpy(array := np.zeros((1, 8), np.float32)))
        model.array = array
        return model

    with pytest.raises(ValueError, match=r"keeps state in self\.array, a NumPy array"):
        compiled(model_of(writing_the_array))
    _, said = compiled(model_of(lambda m, x: m.tensor.add_(x) + float(m.array[0, 0])))
    assert "shares the memory of self.array" in said
    assert compiled(model_of(lambda m, x: m.tensor + x + float(m.array[0, 0])))[1] == ""


@pytest.mark.parametrize(
    ("is_nested", "is_masked", "warns"),
    [(True, False, True), (True, True, False), (False, False, False)],
)
def test_the_encoders_fast_path_gets_a_warning_where_it_matters(is_nested, is_masked, warns):
    def forward(m, x):
        padding = (torch.arange(4) >= 2)[None]
        y = m.encoder(x.view(1, 4, 8), src_key_padding_mask=padding)
        return (y.masked_fill(padding[..., None], 0) if is_masked else y).mean(1)

    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = Fn(forward, encoder=nn.TransformerEncoder(layer, 1, enable_nested_tensor=is_nested))
    program, said = compiled(model, torch.randn(16, 32), plain_calibration=True)
    assert "fast path" in said if warns else not said
    x = torch.randn(1, 32)
    with torch.set_grad_enabled(warns):
        torch.testing.assert_close(program(x), model(x), atol=0.15, rtol=0)
    assert torch.backends.mha.get_fastpath_enabled()
