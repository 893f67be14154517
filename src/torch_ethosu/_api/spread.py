"""Keeps some samples from all along data that can be read only once, to measure a program on."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch.fx import GraphModule

from torch_ethosu._api.samples import Sample
from torch_ethosu.passes.fx import methods, nodes, state

#: The most samples that are kept of independent ones. Between half and all of that number remain.
_MOST_SAMPLES = 16
#: A stream is kept whole up to these limits. Beyond them, runs of consecutive calls are kept.
_MOST_CALLS, _MOST_BYTES = 1024, 64 << 20
_RUNS = 8
#: A compile runs a large model on fewer samples: on as many as make this many activations.
_ACTIVATIONS, _FEWEST_SAMPLES = 8 << 20, 4
#: For a model with state, on the first calls, until they have read this many weights.
_WEIGHTS_READ = 1 << 30


class Spread:
    """Evenly spaced samples, or for a stateful model runs of them, in their order.

    Whenever too many are kept, every other one is dropped, and the spacing doubles.
    """

    def __init__(self, keeps_state: Callable[[Sample], bool]) -> None:
        self.samples: list[Sample] = []
        self._keeps_state = keeps_state

    def _layout(self, first: Sample) -> tuple[int, int]:
        """Returns the length of a run, and the most runs to keep."""
        if not self._keeps_state(first):
            return 1, _MOST_SAMPLES
        size = sum(x.nbytes for x in first if isinstance(x, torch.Tensor))
        calls = max(min(_MOST_CALLS, _MOST_BYTES // max(size, 1)), _MOST_SAMPLES)
        return calls // _RUNS, _RUNS

    def watch(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Yields the samples, and keeps some. ``samples`` is filled when they are exhausted."""
        runs: dict[int, list[Sample]] = {}
        length = most = spacing = 1
        for index, sample in enumerate(samples):
            if not index:
                length, most = self._layout(sample)
            if (number := index // length) % spacing == 0:
                runs.setdefault(number, []).append(sample)
            if len(runs) > most:
                spacing *= 2
                runs = {number: run for number, run in runs.items() if number % spacing == 0}
            yield sample
        self.samples[:] = [sample for run in runs.values() for sample in run]
        if self.samples and self.samples[-1] is not sample and length == 1:
            self.samples.append(sample)  # sorted data has its extreme at the end


class MethodSpread:
    """For several methods: with state the first calls, and without it a ``Spread`` of each method.

    A call with state means little without those before it. The first ones include each method.
    """

    def __init__(self, names: Iterable[str], keeps_state: bool) -> None:
        self.samples: list[Sample] = []
        self._names, self._keeps_state = set(names), keeps_state

    def watch(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Yields the samples, and keeps some. ``samples`` is filled when they are exhausted."""
        missing, size = set(self._names), 0
        counts, spacings = Counter[str | None](), dict[str | None, int]()
        kept: dict[str | None, list[Sample]] = defaultdict(list)
        for sample in samples:
            name = methods.method_of(sample)
            if self._keeps_state:
                size += sum(x.nbytes for x in sample if isinstance(x, torch.Tensor))
                if missing or (len(self.samples) < _MOST_CALLS and size <= _MOST_BYTES):
                    self.samples.append(sample)
                missing -= {name}
            elif counts[name] % spacings.setdefault(name, 1) == 0:
                kept[name].append(sample)
                if len(kept[name]) > _MOST_SAMPLES:
                    kept[name], spacings[name] = kept[name][::2], 2 * spacings[name]
            counts[name] += 1
            yield sample
        self.samples += [sample for each in kept.values() for sample in each]


def first_calls(samples: Sequence[Sample], count: int) -> Sequence[Sample]:
    """Returns so many of the first samples, or as many more as it takes to call each method."""
    firsts = {methods.method_of(each): index for index, each in reversed([*enumerate(samples)])}
    count = max([count, *(index + _FEWEST_SAMPLES for index in firsts.values())])
    return samples if count >= len(samples) else samples[:count]


def liveliest(samples: Sequence[Sample]) -> Sample | None:
    """Returns the sample whose floats vary most, as a fault can hide in a silent one."""

    def variation(sample: Sample) -> float:
        reals = (x for x in sample if isinstance(x, torch.Tensor) and x.is_floating_point())
        return sum(float((x - x.mean()).abs().nan_to_num(0, 0, 0).sum()) for x in reals)

    return max(reversed(samples), key=variation, default=None)


def affordable(samples: Sequence[Sample], module: GraphModule) -> Sequence[Sample]:
    """Returns a few of the samples if the model is large, and else the same object."""
    quantized = module.graph.find_nodes(op="call_function", target=nodes.QUANTIZE)
    examples = (nodes.example(node.all_input_nodes[0]) for node in quantized)
    size = sum(x.numel() for x in examples if x is not None)
    count = max(_ACTIVATIONS // max(size, 1), _FEWEST_SAMPLES)
    if methods.names_in(module.graph):
        return first_calls(samples, count)
    if state.written_attributes(module):  # its calls depend on the earlier ones
        stored = map(nodes.attribute, module.graph.find_nodes(op="get_attr"))
        weights = sum(x.numel() for x in stored if isinstance(x, torch.Tensor))
        count = max(_WEIGHTS_READ // max(weights, 1), 2 * _FEWEST_SAMPLES)
        return samples if count >= len(samples) else samples[:count]
    if count >= len(samples):
        return samples
    return [samples[index * (len(samples) - 1) // (count - 1)] for index in range(count)]
