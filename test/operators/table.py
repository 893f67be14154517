"""The rows of the operator tests. A new operator needs one rule, and one row in a file here.

Each row runs on both NPUs, in 8 and 16 bits, through both flows, on inputs that calibration has not
seen. It must reach its SQNR, and have no gain or mean error beyond what its noise explains. The
quick suite takes one of the eight settings, by the hash of the row's name.
"""

import copy
import warnings
import zlib

import pytest
import torch
from helpers import U55, U85, Fn
from operators.systematic import systematic_errors
from operators.unseen import split_draws

import torch_ethosu
from torch_ethosu import testing

CONFIGS = {
    8: torch_ethosu.get_symmetric_quantization_config(),
    16: torch_ethosu.get_symmetric_a16w8_quantization_config(),
}
FLOWS = ("compile", "three-object")
#: The least SQNR in 8 and in 16 bits, in dB. 8-bit weights bound the second.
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
    ``warns`` is part of the ``AccuracyWarning`` that it must give. If only some settings give it,
    it is a dict with keys such as ``"8-compile"``.
    ``adds_constant`` says that an output is an input plus a number, whose rounding is a bias.
    ``xfail`` maps the end of a test's id, such as ``"16-compile"``, to the reason why it fails.
    """

    def __init__(
        self,
        model,
        *inputs,
        db=PLAIN,
        cpu=(),
        u55_cpu=None,
        warns=None,
        adds_constant=False,
        xfail=None,
    ):
        self.model, self.inputs, self.db, self.warns = model, inputs, db, warns
        self.cpu = {U85: cpu, U55: cpu if u55_cpu is None else u55_cpu}
        self.adds_constant, self.xfail = adds_constant, xfail or {}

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

    def run(self, target, bits, flow="compile", fold_quantize=True):
        """Returns the ``testing.Result`` of unseen inputs, having checked SQNR and warnings."""
        module = self.module()
        quantizer = torch_ethosu.EthosUQuantizer(torch_ethosu.EthosUCompileSpec(target))
        calibration, evaluation = split_draws(
            module, self.draw, quantizer.set_global(CONFIGS[bits])
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", torch_ethosu.AccuracyWarning)
            result = testing.check(
                module,
                calibration[0],
                target,
                config=CONFIGS[bits],
                calibration=calibration,
                evaluation=evaluation,
                flow=flow,
                fold_quantize=fold_quantize,
                delegates=None if self.cpu[target] else 1,
                cpu_operators=[f"aten.{name}" for name in self.cpu[target]],
                min_sqnr=self.db[bits == 16],
            )
        said = "".join(str(w.message) for w in caught if w.category is torch_ethosu.AccuracyWarning)
        warns = self.warns.get(f"{bits}-{flow}") if isinstance(self.warns, dict) else self.warns
        assert warns in said if warns else not said, f"the warnings are: {said!r}"
        return result

    def check(self, target, bits, flow="compile", fold_quantize=True):
        """Runs the row, and also asserts the gain and the mean error of each float output."""
        result = self.run(target, bits, flow, fold_quantize)
        faults = systematic_errors(
            result.expected, result.outputs, bits, self.db[1], self.adds_constant
        )
        assert not faults, "; ".join(faults)
        return result


def settings(name):
    """Yields a row's (target, bits, flow, fold_quantize), and whether the quick suite runs it.

    The quick suite gives most rows to ``compile``, which is several times faster. In the
    three-object flow, ``fold_quantize`` is off for one width on each NPU.
    """
    number = zlib.crc32(name.encode())
    quick_flow = "three-object" if number // 8 % 16 == 0 else "compile"
    for index, (target, bits) in enumerate([(U55, 8), (U55, 16), (U85, 16), (U85, 8)]):
        for flow in FLOWS:
            fold_quantize = flow == "compile" or (index + number // 4) % 2 == 0
            yield (target, bits, flow, fold_quantize), (index, flow) == (number % 4, quick_flow)


def as_test(rows):
    """Returns the test function for a table of rows."""
    cases = []
    for name, row in rows.items():
        for setting, is_quick in settings(name):
            target, bits, flow, _ = setting
            test_id = f"{name}-{target[6:9]}-{bits}-{flow}"
            marks = [] if is_quick else [pytest.mark.slow]
            for ending, reason in row.xfail.items():
                if test_id.endswith(ending):
                    marks.append(pytest.mark.xfail(reason=reason, strict=True))
            cases.append(pytest.param(row, setting, id=test_id, marks=marks))

    @pytest.mark.parametrize(("row", "setting"), cases)
    def test(row, setting):
        row.check(*setting)

    return test
