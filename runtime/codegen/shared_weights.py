"""Has the methods of a library read one encoding of the weights that they have in common.

The order of an encoded weight stream follows the block and the microblock that Vela picks for the
output's shape, and Vela cuts a layer's channels into slices to suit its buffers. So a layer for one
token and the same layer for many have different bytes.

A block may be larger than the output. So the layer with fewer positions takes the other's slices,
blocks and weights, and keeps its own feature maps, biases and scales. It reads the weights from
where they are stored, without a DMA.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable, Iterator, Sequence

from ..commands import code_of
from ..editable import (
    ALIGNMENT,
    BRICK,
    BRICKS,
    CHAINED,
    Action,
    EditableStream,
    streams_of,
)
from ..payload import Npu
from .layers import (
    Layer,
    Slice,
    can_start_at,
    channel_offset,
    from_channel,
    hash_weights,
    layers_of,
    read_from,
    rearrangement,
    scale_records,
    with_all_spans,
)

#: A layer that had its weights in a buffer may read them this many times from where they are.
_MOST_PASSES = 4
_BLOCK = ("OFM_BLK_HEIGHT_M1", "OFM_BLK_WIDTH_M1", "OFM_BLK_DEPTH_M1", "ACC_FORMAT")
_BUFFERS_OF_U55 = ("IFM_IB_END", "AB_START")
_PART_KERNEL_FIRST = 1 << 2  # in KERNEL_STRIDE
_ACCUMULATOR_WIDTH = 3  # in ACC_FORMAT
_SPARSE = 1 << 4  # in WEIGHT_FORMAT
#: By a U85's MACs, the microblock in which it can convolve only 16-bit inputs.
_DEEP_MICROBLOCK = {128: 0, 256: 1}
_USES_TABLE = 1 << 4  # in the U55's ACTIVATION


def _kind(action: Action, family: str) -> Hashable:
    """Returns what two convolutions must agree in for one's block to suit the other."""
    inputs = action["IFM_DEPTH_M1"] + 1 if action.is_a("CONV") else 1
    return (
        action.code,
        inputs * (action["KERNEL_HEIGHT_M1"] + 1),
        *(action[name] for name in ("KERNEL_WIDTH_M1", "IFM_UPSCALE")),
        action["KERNEL_STRIDE"] & ~_PART_KERNEL_FIRST,
        family != "u85" and action["ACTIVATION"] & _USES_TABLE,  # which takes part of the buffers
    )


def _widths(action: Action) -> tuple[int, int]:
    """Returns the codes for the size of a convolution's input elements and accumulators."""
    return action["IFM_PRECISION"] >> 2 & 3, action["ACC_FORMAT"] & _ACCUMULATOR_WIDTH


def _has_room_for(donor: Action, own: Action, npu: Npu) -> bool:
    """Returns whether a block suits another convolution's types, and the order of weights stays."""
    if _widths(donor) == _widths(own):
        return True
    if npu.family != "u85" or not all(map(operator.ge, _widths(donor), _widths(own))):
        return False
    is_only_for_16_bits = donor["ACC_FORMAT"] >> 8 & 7 == _DEEP_MICROBLOCK.get(npu.macs)
    is_sparse = donor["WEIGHT_FORMAT"] & _SPARSE
    is_depth_first = donor.is_a("CONV") and not donor["KERNEL_STRIDE"] & _PART_KERNEL_FIRST
    return is_depth_first and not (is_sparse or is_only_for_16_bits)


def _can_take_rows(donor: Action, own: Action) -> bool:
    """Returns whether a convolution has the donor's kernel, or can read its channels as its rows.

    Attention's output projection has a kernel row for each head, unless it has just one token.
    """
    if own["KERNEL_HEIGHT_M1"] == donor["KERNEL_HEIGHT_M1"]:
        return True
    is_flat = not any(
        own[name] for name in ("KERNEL_HEIGHT_M1", "KERNEL_WIDTH_M1", "OFM_HEIGHT_M1")
    )
    span = own.spans.get("IFM_BASE0")  # which is missing if it reads only padding
    is_plain = span is not None and not own["IFM_UPSCALE"] and own.is_a("CONV")
    splits_a_brick = own["IFM_PRECISION"] & BRICKS and (donor["IFM_DEPTH_M1"] + 1) % BRICK
    return is_flat and is_plain and not splits_a_brick


def _take_rows(donor: Action, own: Action) -> None:
    if own["KERNEL_HEIGHT_M1"] != donor["KERNEL_HEIGHT_M1"]:
        own["IFM_STRIDE_Y"] = channel_offset(own, "IFM", donor["IFM_DEPTH_M1"] + 1)
        own["IFM_DEPTH_M1"] = donor["IFM_DEPTH_M1"]
        for name in ("KERNEL_HEIGHT_M1", "IFM_HEIGHT0_M1", "IFM_HEIGHT1_M1"):
            own[name] = donor["KERNEL_HEIGHT_M1"]


def _suits(donor: Slice, layer: Layer) -> bool:
    """Returns whether a layer can run with another's block, and without many more reads."""
    own, family = layer.slices[0], layer.stream.family
    height, width, depth = (donor.direct[name] + 1 for name in _BLOCK[:3])
    if not _has_room_for(donor.direct, own.direct, layer.stream.npu):
        return False
    if not _can_take_rows(donor.direct, own.direct):
        return False
    if rearrangement(own.chain, family) not in (0, rearrangement(donor.chain, family)):
        return False
    if rearrangement(own.chain, family) and (
        donor.depth != layer.depth
        or own.chain[-1]["OFM_PRECISION"] & ~donor.chain[-1]["OFM_PRECISION"] & BRICKS
    ):
        return False
    if depth % BRICK and depth < donor.depth and depth != own.direct["OFM_BLK_DEPTH_M1"] + 1:
        return False
    if family != "u85" and donor.positions[0] == 1 < own.positions[0]:
        return False  # the U55 has smaller accumulators for an output of one row

    def passes(block_height: int, block_width: int) -> int:
        return math.ceil(own.positions[0] / block_height) * math.ceil(
            own.positions[1] / block_width
        )

    before = 1 if own.fetches else passes(*(own.direct[name] + 1 for name in _BLOCK[:2]))
    return passes(height, width) <= _MOST_PASSES * before


def _cover(layer: Layer, donors: dict[Hashable, list[Slice]]) -> list[Slice] | None:
    """Returns slices of other layers that have this one's weights, in the order of its channels."""
    hashes = tuple(x for each in layer.slices for x in each.hashes)
    kind, found, done = _kind(layer.slices[0].direct, layer.stream.family), [], 0
    while done < len(hashes):
        matches = (
            each
            for each in donors.get((kind, hashes[done]), ())
            if each.hashes == hashes[done : done + each.depth] and _suits(each, layer)
        )
        donor = max(matches, key=lambda each: each.depth, default=None)
        if donor is None or not can_start_at(layer.slices[0].chain, done):
            return None
        found.append(donor)
        done += donor.depth
    return found


def _with_weights_of(
    layer: Layer, donors: Sequence[Slice], constants: bytearray
) -> Iterator[Action]:
    """Yields the actions that compute a layer in these slices, and stores their scales."""
    family, first, done = layer.stream.family, layer.slices[0], 0
    weight_streams, scale_streams = streams_of(family)
    records = [x for each in layer.slices for x in scale_records(each, family, constants)]
    cores = sum(f"{name}_BASE" in first.direct.spans for name in scale_streams)
    if len(donors) < len(layer.slices):  # Vela's next waits count on the kernels that go
        yield Action(code_of("KERNEL_WAIT"))
    whole = with_all_spans(layer)
    for donor in donors:
        chain = [from_channel(member, done) for member in whole]
        for member in chain:
            member["OFM_DEPTH_M1"], member["BLOCKDEP"] = donor.depth - 1, 0
            for name in (*_BLOCK, *(_BUFFERS_OF_U55 if family != "u85" else ())):
                member[name] = donor.direct[name]
            member["ACC_FORMAT"] &= ~_ACCUMULATOR_WIDTH
            member["ACC_FORMAT"] |= first.direct["ACC_FORMAT"] & _ACCUMULATOR_WIDTH
        action = chain[0]
        _take_rows(donor.direct, action)
        if done and len(chain) == 1:
            action.written = ()
        action["KERNEL_STRIDE"] = donor.direct["KERNEL_STRIDE"]
        if family == "u85":
            action["WEIGHT_FORMAT"] = donor.direct["WEIGHT_FORMAT"]
        if action.is_a("DEPTHWISE"):
            action["IFM_DEPTH_M1"] = donor.depth - 1
        for name in weight_streams:
            action.spans.pop(f"{name}_BASE", None)
            if span := donor.direct.spans.get(f"{name}_BASE"):
                read_from(action, name, span.start, span.end - span.start)
            elif action[f"{name}_LENGTH"]:
                action[f"{name}_LENGTH"] = 0
        own = records[done : done + donor.depth]
        are_the_same = own == scale_records(donor, family, constants)
        for core, name in enumerate(scale_streams[:cores]):
            if are_the_same and (span := donor.direct.spans.get(f"{name}_BASE")):
                read_from(action, name, span.start, span.end - span.start)
            else:
                data = b"".join(own[core::cores])
                data += bytes(-len(data) % ALIGNMENT)
                read_from(action, name, len(constants), len(data))
                constants += data
        for member in chain[1:]:  # which must not bring the old values back
            for name in ("KERNEL_STRIDE", "WEIGHT_REGION", "SCALE_REGION", "WEIGHT_FORMAT"):
                member[name] = action[name]
            for name in (*weight_streams, *scale_streams):
                if code_of(f"{name}_LENGTH") in action.registers:
                    member[f"{name}_LENGTH"] = action[f"{name}_LENGTH"]
        yield from chain
        done += donor.depth


def _replace(stream: EditableStream, layers: Sequence[Layer]) -> None:
    """Puts each replacement where its layer ended, and drops the DMAs that have lost their use."""
    edits: dict[Action, list[Action]] = {}
    for layer in (layer for layer in layers if layer.replacement):
        for each in layer.slices:
            edits |= {action: [] for action in (*each.chain, *each.fetches)}
        edits[layer.slices[-1].chain[-1]] = layer.replacement
    for layer in (layer for layer in layers if not layer.replacement):
        for dma in (dma for each in layer.slices for dma in each.fetches):
            edits.pop(dma, None)
    actions, follows_replacement, has_dma = [], False, False
    for action in stream.actions:
        is_kernel = bool(action.registers) and not action.is_a("DMA_START")
        if action in edits:
            actions += edits[action]
            follows_replacement |= is_kernel
        elif has_dma or not action.is_a("DMA_WAIT"):
            if is_kernel and follows_replacement:
                action["BLOCKDEP"] = 0  # Vela worked it out from the old blocks
                follows_replacement = stream.family == "u85" and bool(
                    action["OFM_PRECISION"] & CHAINED
                )
            elif action.is_a("DMA_START", "DMA_WAIT"):
                has_dma = action.is_a("DMA_START") or action.parameter > 0
            actions.append(action)
    stream.actions = actions


def share_weights(methods: Sequence[Sequence[EditableStream]], constants: bytearray) -> None:
    """Edits the streams of several methods, whose region 0 is ``constants``, and extends that."""
    layers = {stream: layers_of(stream) for streams in methods for stream in streams}
    for stream, own in layers.items():
        if own:
            hash_weights(stream, own, constants)

    def work(streams: Sequence[EditableStream]) -> float:
        slices = [each for x in streams for layer in layers[x] for each in layer.slices]
        channels = sum(each.depth for each in slices)
        return sum(math.prod(each.positions) * each.depth for each in slices) / max(channels, 1)

    donors: dict[Hashable, list[Slice]] = {}
    for streams in sorted(methods, key=work, reverse=True):
        own = [layer for stream in streams for layer in layers[stream]]
        for layer in own:
            if cover := _cover(layer, donors):
                layer.replacement = list(_with_weights_of(layer, cover, constants))
        for layer in (layer for layer in own if not layer.replacement):
            for each in layer.slices:
                key = _kind(each.direct, layer.stream.family), each.hashes[0]
                donors.setdefault(key, []).append(each)
    for stream, own in layers.items():
        _replace(stream, own)
