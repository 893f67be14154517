"""Keeps a bounded part of the calibration data, for the algorithms that go over it again."""

from __future__ import annotations

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.methods import Call, method_of
from torch_ethosu.passes.legalize.registry import rule_of

_MIN_CALLS, _MAX_CALLS, _MAX_CALLS_WITH_STATE = 16, 128, 512
_SEGMENT_LENGTH = 64
_MAX_SEGMENT_ELEMENTS = 2**27  # a segment's activations are all kept for its backward pass
#: With fewer different samples, too few are left to fit on or to check on.
MIN_SAMPLES = 6
# A quarter of the calls is held out, in runs of up to this length: neighbours are often alike.
_MAX_HELD_RUN = 4
# With several methods: the fewest segments to keep of a kind, and the bytes of state in more.
_MIN_SEGMENTS, _MAX_STATE_BYTES = 6, 64 << 20


@dataclass
class Segment:
    """Consecutive calls, and the state before the first. Without state, it is one call."""

    state: dict[Any, Tensor]
    samples: list[Sequence[Any]] = field(default_factory=list)
    #: For each call, whether it is kept aside to check on.
    held: list[bool] = field(default_factory=list)


def _limits(graph: Graph, stateful: bool) -> tuple[int, int]:
    """Returns how many calls to keep, and how many in a segment.

    One pass over them should take about a second, and longer for a model with many weights, which
    also takes longer to compile. The time is estimated from sizes, so that results repeat.
    """
    seconds = weights = elements = 0.0
    for node in graph.nodes:
        shape = getattr(nodes.example(node), "shape", None)
        if node.op != "call_function" or shape is None or not all(type(n) is int for n in shape):
            continue
        elements += math.prod(shape)
        seconds += 2e-5 + 2e-9 * math.prod(shape)
        rule = rule_of(node.target)
        for position, axis in (rule.weights(node) if rule else {}).items():
            source = nodes.arguments(node)[position]
            while source.op == "call_module":  # an observer
                source = source.args[0]
            if source.op == "get_attr" and (weight := nodes.attribute(source)).numel():
                weights += weight.numel()
                seconds += weight.numel() * (3e-10 + 4e-11 * math.prod(shape) / weight.shape[axis])
    most = _MAX_CALLS_WITH_STATE if stateful else _MAX_CALLS
    calls = int(min(max((1.5 + 1e-7 * weights) / max(seconds, 1e-9), _MIN_CALLS), most))
    longest = max(int(_MAX_SEGMENT_ELEMENTS / max(elements, 1)), 1)
    return calls, min(_SEGMENT_LENGTH, calls, longest) if stateful else 1


def _digest(sample: Sequence[Any]) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for x in sample:
        if isinstance(x, Tensor):
            digest.update(x.detach().contiguous().flatten().view(torch.uint8).numpy().tobytes())
    return digest.digest()


def _scenes(segments: Sequence[Segment]) -> list[list[int]] | None:
    """Groups images that have similar colours, or returns None if the samples are no images.

    Crops of one photo and frames of one video are so alike that a step which is fitted to one
    seems to work on the others. No group has more than a quarter of the samples.
    """
    rows = []
    for segment in segments:
        images = [x for x in segment.samples[0] if isinstance(x, Tensor) and x.dim() == 4]
        parts = [x.transpose(0, 1).flatten(1).float() for x in images if x.is_floating_point()]
        if not parts:
            return None
        rows.append(torch.cat([y for x in parts for y in (x.mean(1), x.std(1, correction=0))]))
    features = torch.stack(rows).nan_to_num(0, 0, 0)
    distances, count = torch.cdist(features, features).flatten(), len(rows)
    group_of = [[index] for index in range(count)]
    for pair in distances.argsort(stable=True)[: count * count // 4].tolist():
        a, b = (group_of[index] for index in divmod(pair, count))
        if a is not b and len(a) + len(b) <= max(count // 4, 2):
            a += b
            for index in b:
                group_of[index] = a
    return list({id(group): group for group in group_of}.values())


def _held_out(segments: Sequence[Segment], total: int, stateful: bool) -> set[int]:
    """Returns the numbers of the calls to keep aside, which are about a quarter."""
    if not stateful and (groups := _scenes(segments)):
        held: set[int] = set()
        # Large groups are typical of the data. Outliers stay in, as the ranges need them.
        for group in sorted(groups, key=len, reverse=True):
            if len(held) < max(total // 5, 2) and len(held) + len(group) <= max(total // 3, 2):
                held.update(group)
        if len(held) >= 2:
            return held
    if stateful and len(segments) >= _MIN_SEGMENTS and len(segments[0].samples) < _SEGMENT_LENGTH:
        # Each check runs every segment with a held-out call, and this model is large. The first
        # segment is shared, as both sides must see how the state starts.
        length = len(segments[0].samples)
        held = {index for index in range(total) if index // length % 4 == 3}
        return held | set(range(length - length // 4, length))
    run, period = min(max(total // 16, 1), _MAX_HELD_RUN), 4 if total >= 8 else 3
    return {index for index in range(total) if index // run % period == period - 1}


class SegmentSampler:
    """Picks segments that are spread evenly over data of unknown length."""

    def __init__(self, graph: Graph, stateful: bool) -> None:
        calls, self._length = _limits(graph, stateful)
        self._most, self._stateful = calls // self._length, stateful
        self._kept: list[Segment] = []
        self._seen, self._stride = 0, 1

    def add(self, sample: Sequence[Any], state: Callable[[], dict[Any, Tensor]]) -> None:
        """Takes the next call. ``state`` returns a copy of the buffers as they are before it."""
        index, offset = divmod(self._seen, self._length)
        self._seen += 1
        if index % self._stride:
            return
        if not offset:
            if len(self._kept) == 2 * self._most:
                self._kept, self._stride = self._kept[::2], 2 * self._stride
            self._kept.append(Segment(state()))
        self._kept[-1].samples.append(sample)

    def segments(self) -> list[Segment]:
        """Returns the segments with their held-out calls marked, or none if there are too few."""
        kept = self._kept
        if not self._stateful:  # a repeated sample would be checked on after it was fitted to
            kept = list({_digest(each.samples[0]): each for each in kept}.values())
        if len(kept) > self._most:
            kept = [kept[index * len(kept) // self._most] for index in range(self._most)]
        total = sum(len(each.samples) for each in kept)
        if total < MIN_SAMPLES:
            return []
        marks = map(_held_out(kept, total, self._stateful).__contains__, range(total))
        for each in kept:
            each.held = [next(marks) for _ in each.samples]
        return kept


class MethodSampler:
    """Picks segments from interleaved calls of several methods, so that each method is in some.

    A segment ends where a method comes back after another, as at the next prompt. Segments that
    call the same methods are of one kind, and each kind is thinned out evenly by itself.
    """

    def __init__(self, graphs: Mapping[str, Graph], state_bytes: int) -> None:
        self._stateful = state_bytes > 0
        self._limits = {name: _limits(graph, self._stateful) for name, graph in graphs.items()}
        self._most = max(_MAX_STATE_BYTES // max(state_bytes, 1), _MIN_SEGMENTS)
        self._open: Segment | None = None
        self._kept: dict[frozenset[Any], list[Segment]] = defaultdict(list)
        self._seen = Counter[frozenset[Any]]()
        self._strides: dict[frozenset[Any], int] = defaultdict(lambda: 1)

    def _share(self, segments: Sequence[Segment], limit: int) -> float:
        """Returns how much the segments use of the calls to keep (0), or of a segment's (1)."""
        calls = (sample for each in segments for sample in each.samples)
        return sum(1 / self._limits[str(method_of(call))][limit] for call in calls)

    def _is_full(self, segment: Segment, method: str) -> bool:
        """Returns whether a call of this method must start a new segment."""
        called = [method_of(call) for call in segment.samples]
        if method not in called:  # it may be the first to read what the others have written
            return not self._stateful
        is_long = self._share([segment], 0) >= 1 / _MIN_SEGMENTS or self._share([segment], 1) >= 1
        return is_long or method != called[-1]

    def _excess(self, segments: Sequence[Segment]) -> float:
        """Returns how many times more segments these are than can be kept."""
        excess = max(self._share(segments, 0), len(segments) / self._most)
        return min(excess, len(segments) / _MIN_SEGMENTS)

    def _close(self) -> None:
        if (segment := self._open) is None:
            return
        kind, self._open = frozenset(map(method_of, segment.samples)), None
        if self._seen[kind] % self._strides[kind] == 0:
            self._kept[kind].append(segment)
            if self._excess(self._kept[kind]) > 2:
                self._kept[kind], self._strides[kind] = (
                    self._kept[kind][::2],
                    2 * self._strides[kind],
                )
        self._seen[kind] += 1

    def add(self, call: Call, state: Callable[[], dict[Any, Tensor]]) -> None:
        """Takes the next call. ``state`` returns a copy of the buffers as they are before it."""
        if self._open and self._is_full(self._open, call.method):
            self._close()
        self._open = self._open or Segment(state())
        self._open.samples.append(call)

    def segments(self) -> list[Segment]:
        """Returns the segments with their held-out calls marked, or none if there are too few."""
        self._close()
        chosen = []
        for kept in self._kept.values():
            if not self._stateful:  # a repeated sample would be checked on after it was fitted to
                kept = list({_digest(each.samples[0]): each for each in kept}.values())
            count = int(len(kept) / max(self._excess(kept), 1))
            chosen += [kept[index * len(kept) // count] for index in range(count)]
        totals = Counter(method_of(call) for each in chosen for call in each.samples)
        marks = {
            method: map(_held_out((), total, stateful=True).__contains__, range(total))
            for method, total in totals.items()
        }
        for each in chosen:
            each.held = [next(marks[method_of(call)]) for call in each.samples]
        held = sum(sum(each.held) for each in chosen)
        return chosen if totals.total() >= MIN_SAMPLES and held >= 2 else []
