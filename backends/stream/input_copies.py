"""Removes the copy that Vela makes of an input before it multiplies by it.

Vela transposes a MATMUL's second operand. It cancels that against our own transpose by having the
operand's producer write the result, and an input has no producer. So a cache is copied in every
step, which on the U85 takes several times as long as the product. No TOSA avoids that.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from torch_ethosu.backends.stream.compiled import Compiled
from torch_ethosu.backends.vela.run import Port
from torch_ethosu.passes.ir import Value, ops
from torch_ethosu.runtime.editable import (
    ALIGNMENT,
    BRICK,
    BRICKS,
    CHAINED,
    SCRATCH,
    Action,
    EditableStream,
    Span,
)
from torch_ethosu.runtime.payload import Npu
from torch_ethosu.runtime.relocation import InputsInPlace

_SUM, _MATMUL = 3, 1  # the parameters of the U85's POOL that copies, and of its CONV
_TYPE_AND_SCALE = 0x107  # the bits of OFM_PRECISION that a plain copy may have beside BRICKS


def _reads(actions: list[Action], start: int, end: int) -> Iterator[tuple[Action, str]]:
    """Yields each action and register that reads these bytes before they are next written."""
    for action in actions:
        for name, span in action.spans.items():
            if span.overlaps(SCRATCH, start, end):
                if span.writes:
                    return
                if not name.endswith("BASE2") or action[name]:  # Vela's value for no second tile
                    yield action, name


def _read_as_nhwc(product: Action, copy: Action, port: Port) -> None:
    """Points a U85's product at the source of the copy that it reads."""
    offset = product["IFM2_BASE0"] - copy["OFM_BASE0"]
    if copy["OFM_PRECISION"] & BRICKS:
        row, offset = divmod(offset, copy["OFM_STRIDE_Y"])
        brick, offset = divmod(offset, copy["OFM_STRIDE_C"])
        column, channel = offset // (BRICK * port.element_size), brick * BRICK
        offset = row * copy["IFM_STRIDE_Y"] + column * copy["IFM_STRIDE_X"]
        offset += channel * port.element_size
    product["IFM2_BASE0"] = port.offset + offset
    product["IFM2_PRECISION"] &= ~BRICKS
    for axis in "XYC":
        product[f"IFM2_STRIDE_{axis}"] = copy[f"IFM_STRIDE_{axis}"]
    product.spans["IFM2_BASE0"] = Span(SCRATCH, False, port.offset, port.offset + port.nbytes)


def _drop(stream: EditableStream, action: Action) -> None:
    index = stream.actions.index(action)
    del stream.actions[index]
    kernels = (x for x in stream.actions[index:] if x.registers and not x.is_a("DMA_START"))
    for count, kernel in enumerate(() if action.is_a("DMA_START") else kernels):
        if not count:
            kernel.written = [*action.written, *kernel.written]
        kernel["BLOCKDEP"] = 0  # Vela worked it out for the kernel that goes
        if not kernel["OFM_PRECISION"] & CHAINED:
            break


def _without_copy(stream: EditableStream, port: Port, free: int) -> Port | None:
    """Drops the only action that reads an input, if it is a copy. Returns the input's new place.

    Vela reuses the old place as soon as the copy is made, so the input may move to ``free``.
    """
    reads = list(_reads(stream.actions, port.offset, port.offset + port.nbytes))
    if len(reads) != 1:
        return None
    copy, source = reads[0]
    target = next((span for span in copy.spans.values() if span.writes), None)
    if not target or target.region != SCRATCH or copy[source] != port.offset:
        return None
    later = stream.actions[stream.actions.index(copy) + 1 :]
    readers, moved = list(_reads(later, target.start, target.end)), port._replace(offset=free)
    if copy.is_a("DMA_START") and copy["DMA0_LEN"] == target.end - target.start:
        moved = port if target.start == port.offset else moved
        for action, name in readers:
            action.move(name, moved.offset - target.start)
    elif (
        (stream.family, copy.is_a("POOL"), copy.parameter) == ("u85", True, _SUM)
        and not copy["OFM_PRECISION"] & ~(_TYPE_AND_SCALE | BRICKS)
        and all(
            (x.is_a("CONV"), x.parameter, name) == (True, _MATMUL, "IFM2_BASE0")
            for x, name in readers
        )
    ):
        for action, _ in readers:
            _read_as_nhwc(action, copy, moved)
    else:
        return None
    _drop(stream, copy)
    return moved


def _copied_input(v: Value | None) -> Value | None:
    """Returns the input that a value transposes only for Vela to transpose it back, if any."""
    if v is None or v.op is not ops.TRANSPOSE or not v.attrs.get("pinned"):
        return None
    source = v.inputs[0]
    while source.op is ops.RESHAPE:
        source = source.inputs[0]
    return source if source.op is ops.INPUT else None


def without_input_copies(compiled: Compiled, inputs: Collection[int]) -> Compiled:
    """Returns a program whose products read the inputs at these positions directly.

    The result is the argument itself if no copy can go. The cycles stay Vela's, with the copies.
    """
    old = compiled.stream
    if not (old and compiled.config):
        return compiled
    copied = {_copied_input(compiled.value_of(layer)) for layer in old.layers}
    wanted = [i for i in inputs if compiled.graph.inputs[i] in copied]
    npu = Npu.from_name(compiled.config.target.name)
    if not wanted or not (stream := EditableStream.of(old.commands, npu)):
        return compiled
    ports, free, dropped = list(old.inputs), old.scratch, 0
    for position in wanted:
        free += -free % ALIGNMENT
        if port := _without_copy(stream, ports[position], free):
            ports[position], free = port, free + port.nbytes
            dropped += 1
    if not dropped:
        return compiled
    compacted = InputsInPlace(stream, ports, old.outputs, wanted=())
    compacted.apply(0, ())
    placed = [x._replace(offset=compacted.offsets[i]) for i, x in enumerate([*ports, *old.outputs])]
    new = replace(
        old,
        commands=stream.encode(),
        scratch=compacted.scratch_size,
        inputs=placed[: len(ports)],
        outputs=placed[len(ports) :],
        operations=old.operations - dropped,
        kernels=(),
    )
    return replace(compiled, stream=new)
