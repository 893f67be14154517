"""The rows of the operator tests. A new operator needs one rule, and one row in a file here.

Each row runs on both NPUs in 8 and 16 bits. The quick suite takes one of those four, by its name.
"""

import copy
import warnings
import zlib

import pytest
import torch
from helpers import U55, U85, Fn

import torch_ethosu
from torch_ethosu import testing

CONFIGS = {
    8: torch_ethosu.get_symmetric_quantization_config(),
    16: torch_ethosu.get_symmetric_a16w8_quantization_config(),
}
#: dB in 8 and in 16 bits. 8-bit weights bound the second.
PLAIN, WEIGHTED, STEEP = (30, 60), (30, 36), (20, 45)


def between(low, high, *shape):
    return lambda: torch.empty(shape).uniform_(low, high)


def ints(low, high, *shape, dtype=torch.int32):
    return lambda: torch.randint(low, high + 1, shape).to(dtype)


def longs(low, high, *shape):
    return ints(low, high, *shape, dtype=torch.int64)


def wholes(low, high, *shape):
    return ints(low, high, *shape, dtype=torch.float32)


def mask(*shape):
    return ints(0, 1, *shape, dtype=torch.bool)


def distinct(*shape):
    """No two elements tie, in 8 bits as well if there are at most 250."""
    return lambda: torch.randperm(torch.Size(shape).numel()).reshape(shape) * 0.37 - 5


def channels_last(*shape):
    return lambda: torch.randn(shape).contiguous(memory_format=torch.channels_last)


def wave(*shape):
    """A constant between -1 and 1."""
    return (torch.arange(torch.Size(shape).numel()) * 1.7 + 0.5).sin().reshape(shape)


def each(*functions):
    """Several functions of the same inputs, which share one trip through the flow."""
    return lambda *inputs: [function(*inputs) for function in functions]


class Each(torch.nn.ModuleList):
    """The same for modules."""

    def __init__(self, *layers):
        super().__init__(layers)

    def forward(self, *inputs):
        return [layer(*inputs) for layer in self]


class Row:
    """A function or a module, and its inputs: shapes of normal noise, or functions that make them.

    ``cpu`` lists the operators that stay on the CPU, and ``u55_cpu`` those that do on the U55.
    ``calls`` is how many sets of inputs it is calibrated and run on.
    """

    def __init__(self, model, *inputs, db=PLAIN, cpu=(), u55_cpu=None, calls=1, warns=None):
        self.model, self.inputs, self.db, self.calls, self.warns = model, inputs, db, calls, warns
        self.cpu = {U85: cpu, U55: cpu if u55_cpu is None else u55_cpu}

    def module(self):
        if not isinstance(self.model, torch.nn.Module):
            return Fn(self.model)
        module = copy.deepcopy(self.model).eval()
        for part in module.modules():  # under the test's seed, whatever was imported before it
            getattr(part, "reset_parameters", getattr(part, "_reset_parameters", lambda: None))()
            if "Norm" in type(part).__name__ or isinstance(part, torch.nn.PReLU):
                for tensor in part.state_dict().values():
                    if tensor.is_floating_point():
                        tensor.uniform_(0.5, 1.5)
        return module

    def draw(self):
        return [make() if callable(make) else torch.randn(make) for make in self.inputs]

    def check(self, target, bits, fold_quantize):
        module, calls = self.module(), [self.draw() for _ in range(self.calls)]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", torch_ethosu.AccuracyWarning)
            testing.check(
                module,
                calls[0],
                target,
                config=CONFIGS[bits],
                calibration=calls,
                fold_quantize=fold_quantize,
                delegates=None if self.cpu[target] else 1,
                cpu_operators=[f"aten.{name}" for name in self.cpu[target]],
                min_sqnr=self.db[bits == 16],
            )
        said = "".join(str(w.message) for w in caught if w.category is torch_ethosu.AccuracyWarning)
        assert self.warns in said if self.warns else not said, f"the warnings are: {said!r}"


def as_test(rows):
    """The test of a table. ``fold_quantize`` is off for one width on each NPU."""
    ways = [(U55, 8), (U55, 16), (U85, 16), (U85, 8)]
    cases = [
        pytest.param(
            row,
            target,
            bits,
            (way + (number := zlib.crc32(name.encode())) // 4) % 2 == 0,
            id=f"{name}-{target[6:9]}-{bits}",
            marks=() if way == number % 4 else pytest.mark.slow,
        )
        for name, row in rows.items()
        for way, (target, bits) in enumerate(ways)
    ]

    @pytest.mark.parametrize(("row", "target", "bits", "fold_quantize"), cases)
    def test(row, target, bits, fold_quantize):
        row.check(target, bits, fold_quantize)

    return test
