"""Writes the ``vela_bin_stream`` payload that every ExecuTorch Ethos-U runtime since 1.0 reads."""

from __future__ import annotations

import struct

from torch_ethosu.backends.vela.run import Port, Stream


def _ports(ports: list[Port]) -> bytes:
    rows = (struct.pack("<9i", *p.shape, p.element_size, p.offset, p.region) for p in ports)
    return struct.pack("<i", len(ports)) + b"".join(rows)


def pack(stream: Stream) -> bytes:
    """Returns the payload: named blocks, each with its length and padded to 16 bytes."""
    blocks = {
        b"vela_bin_stream": b"",
        b"cmd_data": stream.commands,
        b"weight_data": stream.weights or b"\0",  # never empty, as Vela's own command writes it
        b"scratch_size": struct.pack("<I", stream.scratch),
        b"inputs": _ports(stream.inputs),
        b"outputs": _ports(stream.outputs),
        b"vela_end_stream": b"",
    }
    return b"".join(
        struct.pack("<16sI12x", name, len(data)) + data + bytes(-len(data) % 16)
        for name, data in blocks.items()
    )
