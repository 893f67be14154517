"""Places a graph's buffers and each command stream's scratch in one arena.

A command stream expects its inputs and outputs at fixed offsets in its scratch. A buffer that is
*pinned* lies at such an offset, and needs no copy. Any buffer may lie inside a scratch while that
stream is not running.

State may instead have a *home*: a place at the start of the arena that nothing else is given.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from .c_types import element_size
from .graph import Buffer, Copy, Graph, NpuCall, State, Step

#: A cache line. The arena's size and each scratch's offset are multiples of it.
LINE = 32
#: The arena starts with the word that names its last user.
HEADER = LINE
_TENSOR_ALIGNMENT = 16
_BYTES_WORTH_A_COPY = 64  # pinning may cost this much of the arena
_SEARCH_EFFORT = 1_000_000  # comparisons of two buffers, roughly

_Pin = tuple[int, int]  # the index of an NPU call, and that of one of its reads and writes
_Group = list[tuple[Buffer, int]]  # buffers at fixed offsets from one another
_Lifetimes = dict[Buffer, list[tuple[int, int]]]  # first and last ticks


@dataclass(frozen=True)
class Plan:
    #: The graph's steps, with copies for the inputs and outputs of NPU calls that are not pinned.
    steps: list[Step]
    offsets: dict[Buffer, int]
    arena_size: int


def align(size: int, alignment: int) -> int:
    return size + -size % alignment


def homes_of(states: Iterable[State]) -> dict[Hashable, int]:
    """Returns a home for each state, by its key."""
    homes, end = {}, HEADER
    for key, size in {state.key: state.before.size for state in states}.items():
        homes[key], end = end, align(end + size, _TENSOR_ALIGNMENT)
    return homes


def plan_memory(graph: Graph, fixed: Mapping[Buffer, int], first: int) -> Plan:
    """Pins as many bytes as it can without making the arena larger.

    The ``fixed`` buffers have their offsets already. All others lie from the offset ``first`` on.
    """
    plan = _best_plan(graph, fixed.keys())
    shift = align(first, LINE) - HEADER
    offsets = {buffer: offset + shift for buffer, offset in plan.offsets.items()}
    return Plan(plan.steps, offsets | dict(fixed), plan.arena_size + shift)


def _best_plan(graph: Graph, fixed: Collection[Buffer]) -> Plan:
    pinned: dict[Buffer, _Pin] = {}
    best = _plan(graph, pinned, fixed)
    assert best is not None
    smallest, candidates = best.arena_size, _candidates(graph, fixed)
    # A large program's candidates are tried several at a time.
    trials = max(8, _SEARCH_EFFORT // max(len(best.offsets), 1) ** 2)
    at_once = len(candidates) // trials + 1
    for start in range(0, len(candidates), at_once):
        trial = dict(reversed(candidates[start : start + at_once])) | pinned
        plan = _plan(graph, trial, fixed) if trial != pinned else None
        if plan and plan.arena_size <= smallest + _BYTES_WORTH_A_COPY:
            best, pinned, smallest = plan, trial, min(smallest, plan.arena_size)
    return best


def _ports(call: NpuCall) -> Iterator[tuple[Buffer, int | None]]:
    return zip((*call.reads, *call.writes), call.offsets, strict=True)


def _candidates(graph: Graph, fixed: Collection[Buffer]) -> list[tuple[Buffer, _Pin]]:
    """Returns where each buffer could be pinned, largest first."""
    lifetimes = _lifetimes(graph, graph.steps, fixed)
    calls = (step for step in graph.steps if isinstance(step, NpuCall))
    read_in_place = {buffer for call in calls for buffer in call.reads_in_place}
    found = [
        (buffer, (index, position))
        for index, step in enumerate(graph.steps)
        if isinstance(step, NpuCall)
        for position, (buffer, offset) in enumerate(_ports(step))
        if buffer in lifetimes
        and offset is not None
        and offset % (_TENSOR_ALIGNMENT if buffer in read_in_place else element_size(buffer.dtype))
        == 0
        and not _coexist(lifetimes[buffer], lifetimes[step.scratch])
    ]
    return sorted(found, key=lambda candidate: -candidate[0].size)


def _plan(graph: Graph, pinned: dict[Buffer, _Pin], fixed: Collection[Buffer]) -> Plan | None:
    """Returns None if a pinned buffer would be overwritten."""
    steps: list[Step] = []
    groups: list[_Group] = []
    for index, step in enumerate(graph.steps):
        if not isinstance(step, NpuCall):
            steps.append(step)
            continue
        ports = [
            (
                x
                if offset is None or pinned.get(x) == (index, position)
                else Buffer(x.dtype, x.size),
                offset,
            )
            for position, (x, offset) in enumerate(_ports(step))
        ]
        count, buffers = len(step.reads), [buffer for buffer, _ in ports]
        call = replace(step, reads=buffers[:count], writes=buffers[count:])
        steps += [Copy(*x) for x in zip(step.reads, call.reads, strict=True) if x[0] is not x[1]]
        steps.append(call)
        steps += [Copy(*x) for x in zip(call.writes, step.writes, strict=True) if x[0] is not x[1]]
        groups.append([(step.scratch, 0), *((x, at) for x, at in ports if at is not None)])

    lifetimes = _lifetimes(graph, steps, fixed)
    for group in groups:
        # A stream may give two outputs, or two inputs that it ignores, one offset. Copies cope.
        for (a, at), (b, bt) in itertools.combinations(group, 2):
            overlap = at < bt + b.size and bt < at + a.size
            if overlap and (a in pinned or b in pinned) and _coexist(lifetimes[a], lifetimes[b]):
                return None
    grouped = {buffer for group in groups for buffer, _ in group}
    free = [[(buffer, 0)] for buffer in lifetimes if buffer not in grouped]

    def largest_first(some: list[_Group]) -> list[_Group]:
        return sorted(some, key=lambda group: -group[0][0].size)

    orders = largest_first(groups) + largest_first(free), largest_first(groups + free)
    plans = (_first_fit(steps, order, lifetimes) for order in orders)
    return min(plans, key=lambda plan: plan.arena_size)


def _lifetimes(graph: Graph, steps: Sequence[Step], fixed: Collection[Buffer]) -> _Lifetimes:
    """A step has three ticks: it reads, works, and has written. State has two lifetimes."""
    steps = [*steps, *(Copy(state.after, state.before) for state in graph.states)]
    before = [state.before for state in graph.states]
    lifetimes: _Lifetimes = defaultdict(list)

    def extend(buffer: Buffer, tick: int) -> None:
        if buffer.data is None and buffer not in fixed:
            first, _ = lifetimes[buffer].pop() if lifetimes[buffer] else (tick, tick)
            lifetimes[buffer].append((first, tick))

    for buffer in (*(buffer for _, buffer in graph.inputs), *before):
        extend(buffer, -1)
    for index, step in enumerate(steps):
        working = 3 * index + 1
        # Only a copy and an NPU call may write over what they read.
        gap = int(isinstance(step, Copy | NpuCall))
        for buffer in step.reads:
            extend(buffer, working - gap)
        for buffer in step.writes:
            if buffer not in fixed:
                lifetimes[buffer].append((working + gap, working + 1))
        if isinstance(step, NpuCall):
            for buffer in (step.scratch, *step.reads_in_place):
                extend(buffer, working)
    for buffer in (*(buffer for _, buffer in graph.outputs), *before):
        extend(buffer, 3 * len(steps))
    return dict(lifetimes)


def _coexist(a: list[tuple[int, int]], b: list[tuple[int, int]]) -> bool:
    for first, last in a:
        for other_first, other_last in b:
            if first <= other_last and other_first <= last:
                return True
    return False


def _first_fit(steps: list[Step], groups: Sequence[_Group], lifetimes: _Lifetimes) -> Plan:
    """Gives each group in turn the lowest offset at which it overwrites nothing."""
    offsets: dict[Buffer, int] = {}
    for group in groups:
        taken = sorted(  # open intervals in which the group may not start
            (other_offset - offset - buffer.size, other_offset + other.size - offset)
            for buffer, offset in group
            for other, other_offset in offsets.items()
            if _coexist(lifetimes[buffer], lifetimes[other])
        )
        start = HEADER
        for low, high in taken:
            if low < start < high:
                start = align(high, LINE if len(group) > 1 else _TENSOR_ALIGNMENT)
        offsets.update((buffer, start + offset) for buffer, offset in group)
    end = max((offset + buffer.size for buffer, offset in offsets.items()), default=HEADER)
    return Plan(steps, offsets, align(end, LINE))
