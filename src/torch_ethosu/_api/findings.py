"""Runs a finished program beside the caller's module, and says what is wrong with its outputs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ethosu._api.accuracy import output_accuracy
from torch_ethosu._api.samples import Sample
from torch_ethosu._report import words
from torch_ethosu._report.data import LayerAccuracy, OutputAccuracy
from torch_ethosu._support.slices import SliceComparison
from torch_ethosu._support.sqnr import Comparison
from torch_ethosu.passes.fx.methods import method_of

Model = Callable[[Sample], list[Tensor]]

#: Rounding moves a few values across a threshold. With a smaller share of equal ones, it warns.
_LEAST_AGREEMENT = 0.99
_MOST_BLAMED, _LEAST_BLAME = 3, 0.05
#: Calls are compared this many elements at a time, as a stream has many small ones.
_BATCH_ELEMENTS = 1 << 18
_CALLS_AHEAD = 256
_SAMPLES_FOR_LAYERS = 8
#: So many calls of other methods come before those, to fill the state.
_EARLIER_CALLS = 32


@dataclass(frozen=True)
class Remedies:
    """What is left to try for a poor output."""

    #: Whether any tensor is quantized. If none is, integers must be exact.
    is_quantized: bool
    has_8_bit_activations: bool
    can_use_min_sqnr: bool
    #: Whether the data at hand is other than the calibration data, or there was none of that.
    needs_calibration: bool

    def advice(self, is_real: bool) -> str:
        """Returns a sentence of advice that leaves out what is done already."""
        remedy = "keeping the layers that cause it in float, with the quantizer's set_module_name"
        if self.has_8_bit_activations:
            remedy = "16-bit activations"
            if is_real and self.can_use_min_sqnr:
                remedy = "min_sqnr (--min-sqnr)"
        if self.needs_calibration:
            remedy += ", or more calibration data"
        return f"Try {remedy}."


class OutputCheck:
    """Compares one output over any number of calls."""

    def __init__(self) -> None:
        self.whole, self.slices = Comparison(), SliceComparison()
        #: The NaNs and infinities of the model that the program does not give.
        self.lost_non_finite = 0
        self._shape: torch.Size | None = None
        self._waiting: list[tuple[Tensor, Tensor]] = []

    def add(self, want: Tensor, got: Tensor) -> None:
        """Adds a call. The figures include it after ``flush``."""
        if want.shape != got.shape:
            self.whole.add(want, got)  # which raises
        if self._waiting and want.shape != self._waiting[0][0].shape:  # a last batch that is short
            self.flush()
        self._waiting.append((want, got))
        if len(self._waiting) * want.numel() >= _BATCH_ELEMENTS:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        want, got = (torch.stack(column) for column in zip(*self._waiting, strict=True))
        if want.is_complex() and got.is_complex():
            want, got = torch.view_as_real(want), torch.view_as_real(got)
        self._waiting = []
        self.whole.add(want, got)
        self._shape = self._shape or want.shape[1:]
        if want.shape[1:] == self._shape:
            self.slices.add(want, got)
        same = (want == got) | (want.isnan() & got.isnan())
        self.lost_non_finite += int((~want.isfinite() & ~same).sum())

    def problems(self, must_be_exact: bool) -> list[str]:
        """Returns what is wrong, each as the rest of a sentence that starts with the output."""
        whole, accuracy, found = self.whole, output_accuracy(self.whole), []
        if self.lost_non_finite:
            found.append(
                f"is NaN or infinite in {self.lost_non_finite} of the model's {whole.count} "
                "values, where the program gives numbers"
            )
        constant = "constant: the program gives the same for every sample, and the model does not"
        if accuracy.is_poor and whole.non_finite < whole.count:
            also = f". It is {constant}" if self.slices.is_constant else ""
            found.append(f"is poor: {words.accuracy(accuracy)}{also}")
        elif self.slices.is_constant:
            found.append(f"is {constant}")
        elif not whole.is_real:
            if whole.agreement < (1 if must_be_exact else _LEAST_AGREEMENT):
                wrong = whole.count - whole.equal
                found.append(f"differs from the model's in {wrong} of {whole.count} values")
        elif part := self.slices.poor():
            text = (
                f"is poor at {part}: {part.sqnr_db:.1f} dB there, and {whole.sqnr_db:.1f} dB in all"
            )
            if part.is_constant:
                text += ". The program gives a constant there"
            if part.is_small:
                text += (
                    ". These values share a scale with much larger ones, which a separate output "
                    "would avoid"
                )
            found.append(text)
        return found


class Measurement:
    """One method's outputs, compared with the model's on some samples.

    Attributes:
        first: the first few samples, on which layers can be measured, among other methods' calls.
        random: the indices of the outputs that depend on random numbers.
    """

    def __init__(self, outputs: int, earlier: Sequence[Sample] = ()) -> None:
        self.outputs = [OutputCheck() for _ in range(outputs)]
        self.first = list(earlier)
        self.random: set[int] = set()
        self.count = 0

    @property
    def accuracies(self) -> list[OutputAccuracy]:
        return [output_accuracy(output.whole) for output in self.outputs]

    @property
    def worst(self) -> int | None:
        """The index of the real output with the lowest SQNR, leaving random ones out."""
        wholes = [output.whole for output in self.outputs]
        real = (i for i, each in enumerate(wholes) if each.is_real and i not in self.random)
        return min(real, key=lambda index: wholes[index].sqnr_db, default=None)

    def warnings(self, remedies: Remedies, layers: Sequence[LayerAccuracy] = ()) -> list[str]:
        """Returns a warning for each output that is wrong. ``layers`` are for the worst output."""
        found = []
        for index, output in enumerate(self.outputs):
            if index in self.random:
                found.append(
                    f"output {index} is random: the model gives other values for the same input "
                    "each time, so the program's accuracy cannot be measured"
                )
            elif problems := output.problems(must_be_exact=not remedies.is_quantized):
                sentences = [f"output {index} {'. It '.join(problems)}."]
                if len(problems) > bool(output.lost_non_finite):
                    sentences += _blame(layers) if index == self.worst else []
                    if remedies.is_quantized:
                        sentences.append(remedies.advice(output.whole.is_real))
                found.append(" ".join(sentences))
        return found


def _expected(
    new_reference: Callable[[], Model], samples: Iterable[Sample]
) -> Iterator[tuple[Sample, list[Tensor], set[int]]]:
    """Yields each sample, the model's outputs, and in a method's first call which are random.

    It runs ahead by many small calls, as taking turns with the program evicts both from caches.
    """
    reference, called, ready, size = new_reference(), set(), [], 0
    for sample in samples:
        generator = None if method_of(sample) in called else torch.get_rng_state()
        called.add(method_of(sample))
        want, random = reference(sample), set()
        if generator is not None and not torch.equal(generator, torch.get_rng_state()):
            pairs = enumerate(zip(want, new_reference()(sample), strict=True))
            random = {i for i, (a, b) in pairs if not a.allclose(b, 0, 0, True)}
        ready.append((sample, want, random))
        size += sum(x.numel() for x in (*sample, *want) if isinstance(x, Tensor))
        if size >= _BATCH_ELEMENTS or len(ready) == _CALLS_AHEAD:
            yield from ready
            ready, size = [], 0
    yield from ready


def measure(
    new_reference: Callable[[], Model], program: Model, samples: Iterable[Sample]
) -> dict[str | None, Measurement]:
    """Runs the model and the program on the samples in order, and compares each method's outputs.

    A model without named methods has the key None.
    """
    found: dict[str | None, Measurement] = {}
    earlier = deque[Sample](maxlen=_EARLIER_CALLS)
    for sample, want, random in _expected(new_reference, samples):
        if (name := method_of(sample)) not in found:
            found[name] = Measurement(len(want), earlier)
            found[name].random = random
        for output, a, b in zip(found[name].outputs, want, program(sample), strict=True):
            output.add(a, b)
        for each in found.values():
            if each.count < _SAMPLES_FOR_LAYERS and len(each.first) < 2 * _EARLIER_CALLS:
                each.first.append(sample)
        found[name].count += 1
        earlier.append(sample)
    for output in (output for each in found.values() for output in each.outputs):
        output.flush()
    return found


def _blame(layers: Sequence[LayerAccuracy]) -> list[str]:
    """Returns a sentence that names the noisiest layers, if there are any."""
    noisiest = sorted(layers, key=lambda layer: -layer.noise_share)[:_MOST_BLAMED]
    named = [
        f"{words.module_name(each.module)} ({words.operator_name(each.operator)}, "
        f"{each.noise_share:.0%})"
        for rank, each in enumerate(noisiest)
        if each.noise_share > (_LEAST_BLAME if rank else 0)
    ]
    return [f"The largest shares of its noise come from {', '.join(named)}."] if named else []
