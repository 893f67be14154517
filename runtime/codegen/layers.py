"""Finds the convolutions with constant weights in a command stream, and their slices.

Vela may cut a layer's output channels into slices, each a command with its own encoded weights.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..commands import code_of
from ..editable import (
    BRICK,
    BRICKS,
    CHAINED,
    CONSTANTS,
    FEATURE_MAPS,
    TABLES,
    Action,
    EditableStream,
    Span,
    streams_of,
)

_SCALE_RECORD = 10  # bytes
_REARRANGED = 0x1F << 9  # in the U85's OFM_PRECISION
_KEPT_ACCUMULATORS = 7 << 4  # in its ACC_FORMAT
_SAME_FOR_ALL_CHANNELS = 0b1100  # in a broadcast register: along the depth, or a scalar


@dataclass(eq=False)
class Slice:
    """One convolution command, which computes some of a layer's output channels."""

    #: The convolution, and on the U85 the elementwise operations that are chained to it.
    chain: list[Action]
    #: The same convolution, but with its weights and scales read from the constants.
    direct: Action
    #: The DMAs that fetch those for it.
    fetches: set[Action]
    hashes: tuple[int, ...] = ()  # of each channel's weights

    @property
    def depth(self) -> int:
        return self.direct["OFM_DEPTH_M1"] + 1

    @property
    def positions(self) -> tuple[int, int]:
        return self.direct["OFM_HEIGHT_M1"] + 1, self.direct["OFM_WIDTH_M1"] + 1


@dataclass(eq=False)
class Layer:
    """Consecutive slices that differ only in their channels."""

    stream: EditableStream
    slices: list[Slice]
    #: The actions that are to compute it instead, if any.
    replacement: list[Action] = field(default_factory=list)

    @property
    def depth(self) -> int:
        return sum(each.depth for each in self.slices)


def _parameter_registers(family: str) -> list[str]:
    return [f"{name}_BASE" for names in streams_of(family) for name in names]


def read_from(action: Action, name: str, start: int, length: int) -> None:
    """Points a stream of weights or scales at some of the constants."""
    action[f"{name.rstrip('123')}_REGION"] = CONSTANTS
    action[f"{name}_BASE"], action[f"{name}_LENGTH"] = start, length
    action.spans[f"{name}_BASE"] = Span(CONSTANTS, False, start, start + length)


def _as_slice(action: Action, family: str, writers: Sequence[Action]) -> Slice | None:
    """Returns None unless the action convolves with constant weights, and in one go."""
    if not action.is_a("CONV", "DEPTHWISE") or "WEIGHT_BASE" not in action.spans:
        return None
    if family == "u85" and action["ACC_FORMAT"] & _KEPT_ACCUMULATORS:
        return None
    found = Slice([action], action.copy(), set())
    for name in filter(action.spans.__contains__, _parameter_registers(family)):
        region, _, start, end = action.spans[name]
        length = end - start
        if region != CONSTANTS:
            dma = next((x for x in reversed(writers) if _writes_to(x, region, start, end)), None)
            source = dma.spans.get("DMA0_SRC") if dma else None
            if not (dma and source and source.region == CONSTANTS):
                return None
            target = dma.spans["DMA0_DST"]
            is_plain = source.end - source.start == target.end - target.start == dma["DMA0_LEN"]
            if not (is_plain and target.start <= start and end <= target.end):
                return None
            start += source.start - target.start
            found.fetches.add(dma)
        read_from(found.direct, name.removesuffix("_BASE"), start, length)
    return found


def _writes_to(action: Action, region: int, start: int, end: int) -> bool:
    return any(span.writes and span.overlaps(region, start, end) for span in action.spans.values())


def channel_offset(action: Action, stem: str, channel: int) -> int:
    """Returns the bytes from a feature map's first channel to another, which starts any brick."""
    precision = action[f"{stem}_PRECISION"]
    if precision & BRICKS:
        return channel // BRICK * action[f"{stem}_STRIDE_C"]
    return channel << (precision >> (1 if stem == "OFM" else 2) & 3)


def rearrangement(chain: Sequence[Action], family: str) -> int:
    """Returns how the U85 transposes or reverses the result of a chain."""
    return chain[-1]["OFM_PRECISION"] & _REARRANGED if family == "u85" else 0


def _maps_with_channels(action: Action) -> Iterator[tuple[str, str]]:
    """Yields each feature map in memory that has the output's channels, and its register."""
    for stem in FEATURE_MAPS:
        if stem == "OFM":
            has_channels = True
        elif action.is_a("ELEMENTWISE"):
            has_channels = not action[f"{stem}_BROADCAST"] & _SAME_FOR_ALL_CHANNELS
        else:
            has_channels = stem == "IFM" and action.is_a("DEPTHWISE")
        for name in (f"{stem}_BASE0", f"{stem}_BASE2"):
            if has_channels and name in action.spans:
                yield stem, name


def can_start_at(chain: Sequence[Action], channel: int) -> bool:
    precisions = (x[f"{stem}_PRECISION"] for x in chain for stem, _ in _maps_with_channels(x))
    return channel % BRICK == 0 or not any(precision & BRICKS for precision in precisions)


def from_channel(action: Action, channel: int) -> Action:
    """Returns a copy of a chain's member whose first channel is a later one. Its spans stay."""
    moved = action.copy()
    for stem, name in _maps_with_channels(action):
        moved[name] += channel_offset(action, stem, channel)
    return moved


def _continues(layer: Layer, new: Slice) -> bool:
    """Returns whether a slice computes the channels that follow those of a layer."""
    first, family = layer.slices[0].chain, layer.stream.family
    if (
        len(first) != len(new.chain)
        or rearrangement(first, family)
        or not can_start_at(first, layer.depth)
    ):
        return False
    own = [f"{x}_{part}" for y in streams_of(family) for x in y for part in ("BASE", "LENGTH")]
    own += [
        "WEIGHT_REGION",
        "SCALE_REGION",
        "OFM_DEPTH_M1",
        "BLOCKDEP",
        *["IFM_DEPTH_M1"] * first[0].is_a("DEPTHWISE"),
    ]
    for member, found in zip(first, new.chain, strict=True):
        expected = from_channel(member, layer.depth)
        free = {*map(code_of, own), *([code_of("IFM_DEPTH_M1")] * member.is_a("ELEMENTWISE"))}
        # Other registers may hold leftovers, which differ.
        addresses = map(code_of, member.spans.keys() & found.spans.keys())
        compared = {*found.written, *member.written, *addresses} - free
        if (member.code, member.parameter) != (found.code, found.parameter) or any(
            expected.registers.get(code) != found.registers.get(code) for code in compared
        ):
            return False
    return True


def layers_of(stream: EditableStream) -> list[Layer]:
    """Returns a stream's convolutions with constant weights."""
    layers: list[Layer] = []
    work = [action for action in stream.actions if action.registers]
    index, may_continue, earlier = 0, False, list[Action]()
    while index < len(work):
        chain = [work[index]]
        while stream.family == "u85" and chain[-1]["OFM_PRECISION"] & 3 << 14 == CHAINED:
            chain += work[index + len(chain) : index + len(chain) + 1] or [Action(0)]
        index += len(chain)
        new = _as_slice(chain[0], stream.family, earlier)
        earlier += chain
        if new and all(member.is_a("ELEMENTWISE") for member in chain[1:]):
            new.chain = chain
            if may_continue and _continues(layers[-1], new):
                layers[-1].slices.append(new)
            else:
                layers.append(Layer(stream, [new]))
            may_continue = True
        else:
            regions = [chain[0].spans.get(name) for name in ("DMA0_SRC", "DMA0_DST")]
            source, target = (span.region if span else None for span in regions)
            may_continue &= source == CONSTANTS and target not in (None, TABLES)
    return layers


def hash_weights(stream: EditableStream, layers: Sequence[Layer], constants: bytearray) -> None:
    """Fills in the hashes of these layers' slices."""
    slices = [each for layer in layers for each in layer.slices]
    commands = stream.container([each.direct for each in slices])
    hashes = iter(commands.weight_hashes(constants, sum(each.depth for each in slices)))
    for each in slices:
        each.hashes = tuple(itertools.islice(hashes, each.depth))


def scale_records(each: Slice, family: str, constants: bytearray) -> list[bytes]:
    """Returns each channel's bias and scale. The cores of a U65 take the channels in turn."""
    names = [name for name in streams_of(family)[1] if f"{name}_BASE" in each.direct.spans]
    starts = (
        each.direct[f"{names[i % len(names)]}_BASE"] + i // len(names) * _SCALE_RECORD
        for i in range(each.depth if names else 0)
    )
    return [bytes(constants[start : start + _SCALE_RECORD]) for start in starts]


def with_all_spans(layer: Layer) -> list[Action]:
    """Returns the first slice's chain, with spans that cover the feature maps of all slices."""
    first = layer.slices[0]
    chain = [member.copy() for member in (first.direct, *first.chain[1:])]
    for each in layer.slices[1:]:
        for member, other in zip(chain, each.chain, strict=True):
            for name, span in member.spans.items():
                if name.startswith(FEATURE_MAPS) and name in other.spans:
                    member.spans[name] = span._replace(end=max(span.end, other.spans[name].end))
    return chain
