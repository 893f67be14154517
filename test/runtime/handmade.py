"""Payloads and programs written by hand, so that the runtime is tested apart from the compiler.

The only command is a copy, which all three NPU families encode alike.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence

U55, U65, U85 = 0x00001807, 0x10003008, 0x20000118
SCRATCH, FAST = 1, 2

Place = tuple[int, int]  # region, offset
Row = tuple[int, int, int]  # elements, element size, offset


def copy(source: Place, destination: Place, size: int) -> list[int]:
    regions = [0x130 | source[0] << 16, 0x131 | destination[0] << 16]
    return [*regions, 0x4030, source[1], 0x4031, destination[1], 0x4032, size, 0x10, 0x11]


def cop1(commands: Sequence[int], config: int = U55) -> bytes:
    version = 0x20007000 if config >> 28 == 2 else 0x10066001
    words = [0x00100001, config, version, 5, 5, 5, 2 | len(commands) + 1 << 16]
    return b"COP1" + struct.pack(
        f"<{len(words) + len(commands) + 1}I", *words, *commands, 0xFFFF0000
    )


def payload(
    commands: Sequence[int] | None = None,
    inputs: Sequence[Row] = ((48, 1, 0),),
    outputs: Sequence[Row] = ((48, 1, 192),),
    scratch_size: int = 384,
    config: int = U55,
) -> bytes:
    """By default, copies the first half of scratch, with the input, to the half with the output."""

    def table(rows: Sequence[Row]) -> bytes:
        packed = (struct.pack("<9i", 1, 1, 1, 1, 1, *row, SCRATCH) for row in rows)
        return struct.pack("<i", len(rows)) + b"".join(packed)

    if commands is None:
        commands = copy((SCRATCH, 0), (SCRATCH, 192), 192)
    blocks = {
        b"vela_bin_stream": b"",
        b"cmd_data": cop1(commands, config),
        b"weight_data": bytes(range(64)),
        b"scratch_size": struct.pack("<I", scratch_size),
        b"inputs": table(inputs),
        b"outputs": table(outputs),
        b"vela_end_stream": b"",
    }
    return b"".join(
        struct.pack("<16sI12x", name, len(data)) + data + bytes(-len(data) % 16)
        for name, data in blocks.items()
    )


def via_fast_scratch(offset: int, config: int = U65) -> bytes:
    commands = copy((SCRATCH, 0), (FAST, offset), 48) + copy((FAST, offset), (SCRATCH, 192), 48)
    return payload(commands, config=config)


def pte(
    data: bytes,
    dtype: str = "CHAR",
    shape: Sequence[int] = (48,),
    dim_orders: Sequence[Sequence[int]] | None = None,
    specs: Mapping[str, bytes] | None = None,
    planned: bool = True,
) -> bytes:
    """One delegate call, from one tensor to another of the same type and shape."""
    from executorch.exir import schema
    from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
    from executorch.exir.backend.compile_spec_schema import CompileSpec
    from executorch.exir.scalar_type import ScalarType

    size = 4 * math.prod(shape)
    tensors = [
        schema.Tensor(
            scalar_type=ScalarType[dtype],
            storage_offset=0,
            sizes=list(shape),
            dim_order=list(order),
            requires_grad=False,
            layout=0,
            data_buffer_idx=0,
            allocation_info=schema.AllocationDetails(1, index * size, 0) if planned else None,
            shape_dynamism=schema.TensorShapeDynamism.STATIC,
        )
        for index, order in enumerate(dim_orders or [range(len(shape))] * 2)
    ]
    delegate = schema.BackendDelegate(
        "EthosUBackend",
        schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0),
        [CompileSpec(key, value) for key, value in (specs or {}).items()],
    )
    plan = schema.ExecutionPlan(
        name="forward",
        container_meta_type=schema.ContainerMetadata("", ""),
        values=[schema.EValue(tensor) for tensor in tensors],
        inputs=[0],
        outputs=[1],
        chains=[schema.Chain([], [], [schema.Instruction(schema.DelegateCall(0, [0, 1]))], None)],
        operators=[],
        delegates=[delegate],
        non_const_buffer_sizes=[0, 2 * size],
    )
    program = schema.Program(
        version=0,
        execution_plan=[plan],
        constant_buffer=[],
        backend_delegate_data=[schema.BackendDelegateInlineData(data)],
        segments=[],
        constant_segment=schema.SubsegmentOffsets(0, []),
    )
    program.constant_buffer.append(schema.Buffer(b""))  # number 0 is reserved
    return bytes(serialize_pte_binary(PTEFile(program)))
