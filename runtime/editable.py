"""A command stream as a list of actions that can be edited, moved and dropped one by one.

Registers keep their values, and Vela leaves out the writes that change nothing. So each action
here has all its registers, and ``encode`` works out the writes again.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .commands import WORK, Commands, code_of, encode_code
from .errors import ExecutionError
from .payload import Npu

CONSTANTS, SCRATCH, TABLES = 0, 1, 8  # regions
ALIGNMENT = 16
BRICK = 16  # channels that are adjacent in the layout NHCWB16
FEATURE_MAPS = ("IFM", "IFM2", "OFM")
_INTERNAL, _INDEXED = 1 << 8, 1 << 11  # in a DMA's region
BRICKS = 1 << 6  # in a feature map's precision
CHAINED, _NOT_IN_MEMORY = 2 << 14, 3 << 14  # in the U85's precision
_SIZES = ("IFM_DEPTH_M1", "OFM_DEPTH_M1", "OFM_WIDTH_M1", "OFM_HEIGHT_M1")
_encode = functools.lru_cache(1 << 16)(encode_code)


class Span(NamedTuple):
    """From the first to the last byte that an action reaches through one address register."""

    region: int
    writes: bool
    start: int
    end: int

    def overlaps(self, region: int, start: int, end: int) -> bool:
        return self.region == region and self.start < end and start < self.end


@dataclass(eq=False)
class Action:
    """A kernel, a DMA, a wait or the stop. Only the first two have registers."""

    code: int
    parameter: int = 0
    registers: dict[int, int] = field(default_factory=dict)
    #: The registers that are written even if they keep their value, as the U85's chains need.
    written: Sequence[int] = ()
    #: By the name of each address register that the action uses.
    spans: dict[str, Span] = field(default_factory=dict)

    def __getitem__(self, name: str) -> int:
        return self.registers.get(code_of(name), 0)

    def __setitem__(self, name: str, value: int) -> None:
        self.registers[code_of(name)] = value

    def is_a(self, *names: str) -> bool:
        return self.code in map(code_of, names)

    def copy(self) -> Action:
        return replace(self, registers=dict(self.registers), spans=dict(self.spans))

    def move(self, name: str, distance: int) -> None:
        """Adds a number of bytes to an address register that the action uses."""
        span = self.spans[name]
        self[name] += distance
        self.spans[name] = span._replace(start=span.start + distance, end=span.end + distance)


def streams_of(family: str) -> tuple[list[str], list[str]]:
    """Returns how the names of the registers of an NPU's weight streams and scale streams begin."""
    if family == "u85":
        return ["WEIGHT", "WEIGHT1", "WEIGHT2", "WEIGHT3"], ["SCALE"]
    return ["WEIGHT", "WEIGHT1"], ["SCALE", "SCALE1"]


def _address_registers(action: Action, family: str) -> Iterator[tuple[str, int, bool]]:
    """Yields each register that the action may use: its name, its region and whether it writes."""
    if action.is_a("DMA_START"):
        is_indexed = (action["DMA0_SRC_REGION"] | action["DMA0_DST_REGION"]) & _INDEXED
        for name in ("DMA0_SRC", "DMA0_DST", *["DMA0_IDX"] * bool(is_indexed)):
            region = action[f"{name}_REGION"]
            yield name, TABLES if region & _INTERNAL else region & 7, name == "DMA0_DST"
        return
    for name in FEATURE_MAPS:
        if family == "u85" and action[f"{name}_PRECISION"] & _NOT_IN_MEMORY:
            continue
        for tile in (0, 2) if action[f"{name}_BASE2"] != action[f"{name}_BASE0"] else (0,):
            yield f"{name}_BASE{tile}", action[f"{name}_REGION"] & 7, name == "OFM"
    for names in streams_of(family):
        for name in names:
            if action[f"{name}_LENGTH"]:
                yield f"{name}_BASE", action[f"{names[0]}_REGION"] & 7, False


def _spans(action: Action, family: str, accesses: Sequence[Span]) -> dict[str, Span] | None:
    """Returns the accesses by their registers, or None if one of them has no register.

    A leftover in a register counts if it points into an access. Moving it does no harm.
    """
    spans, explained = {}, {each for each in accesses if each.region == TABLES}
    for name, region, writes in _address_registers(action, family):
        address, stem = action[name], name.partition("_")[0]
        starts = set()  # of the last brick, which is an access of its own unless it is full
        if stem in FEATURE_MAPS and action[f"{stem}_PRECISION"] & BRICKS:
            bricks = ((action[size] + 1) // BRICK for size in _SIZES if (action[size] + 1) % BRICK)
            starts = {address + count * action[f"{stem}_STRIDE_C"] for count in bricks}
        alike = [each for each in accesses if (each.region, each.writes) == (region, writes)]
        if stem.startswith(("WEIGHT", "SCALE")):
            own = [
                x
                for x in alike
                if (x.start, x.end - x.start) == (address, action[f"{stem}_LENGTH"])
            ]
        else:
            own = [each for each in alike if each.start <= address < each.end]
        if own and code_of(name) in action.registers:
            own += [each for each in alike if each.start in starts]
            ends = min(each.start for each in own), max(each.end for each in own)
            spans[name] = Span(region, writes, *ends)
            explained.update(own)
    return spans if explained.issuperset(accesses) else None


@functools.cache
def _is_for_dmas(code: int) -> bool:
    return code >> 4 in (code_of("DMA0_SRC_REGION") >> 4, code_of("DMA0_SRC") >> 4)


@functools.cache
def _address_names() -> Mapping[int, set[str]]:
    names = [f"{name}_BASE{tile}" for name in FEATURE_MAPS for tile in (0, 2)]
    names += [f"{x}_BASE" for npu in ("u55", "u85") for each in streams_of(npu) for x in each]
    found = defaultdict(set)
    for name in (*names, "DMA0_SRC", "DMA0_DST", "DMA0_IDX"):
        found[code_of(name)].add(name)
    return dict(found)


@dataclass(eq=False)
class EditableStream:
    npu: Npu
    actions: list[Action]
    _original: Commands

    @property
    def family(self) -> str:
        return self.npu.family

    @classmethod
    def of(cls, data: bytes, npu: Npu) -> EditableStream | None:
        """Returns None for a stream with branches, or whose use of memory is not understood."""
        try:
            commands = Commands(data)
            rows = commands.accesses().tolist()
        except ExecutionError:
            return None
        if commands.offsets("BRANCH") or not commands.offsets("STOP"):
            return None
        accesses = defaultdict(list)
        for offset, region, writes, start, end in rows:
            accesses[offset].append(Span(region, bool(writes), start, end))
        work, actions = set(commands.offsets(*WORK)), []
        registers: tuple[dict[int, int], ...] = {}, {}
        written: list[list[int]] = [[], []]
        for offset, code, value in commands.listed():
            if offset in work:
                kind = code == code_of("DMA_START")
                action = Action(code, value, dict(registers[kind]), written[kind])
                if (spans := _spans(action, npu.family, accesses[offset])) is None:
                    return None
                action.spans, written[kind] = spans, []
                actions.append(action)
            elif code < code_of("IFM_REGION") & ~0xFF:  # below the first register
                actions.append(Action(code, value))
            else:
                registers[_is_for_dmas(code)][code] = value
                written[_is_for_dmas(code)].append(code)
        return cls(npu, actions, commands)

    def spans(self, region: int) -> Iterator[tuple[Action, str, Span]]:
        """Yields each use of a region, in order, with its action and the name of its register."""
        for action in self.actions:
            for name, span in list(action.spans.items()):
                if span.region == region:
                    yield action, name, span

    def container(self, actions: Sequence[Action]) -> Commands:
        """Returns these actions as commands for this stream's NPU."""
        current: dict[int, int] = {}
        addresses, parts = _address_names(), []
        for action in actions:
            changed = sorted(
                code
                for code, _ in action.registers.items() - current.items()
                if code not in addresses or not addresses[code].isdisjoint(action.spans)
            )
            for code in dict.fromkeys([*action.written, *changed]):
                current[code] = action.registers[code]
                parts.append(_encode(code, current[code]))
            parts.append(_encode(action.code, action.parameter))
        return Commands(self._original.with_body(b"".join(parts)))

    def encode(self) -> bytes:
        """Returns the commands, with any wait that the edits have made necessary."""
        commands = self.container(self.actions)
        waits = commands.missing_waits()
        return commands.replaced({at: wait + commands.action(at) for at, wait in waits.items()})
