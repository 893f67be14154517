"""Writes a program as a C11 or C++11 header. The only user text in it is a sanitized name."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping

from torch_ethosu._report import words
from torch_ethosu.runtime.summary import Port, Summary, combined

_PER_LINE = 20
_BYTES = [f"0x{byte:02x}," for byte in range(256)]


def identifier(name: str) -> str:
    cleaned = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    return cleaned if cleaned[:1].isalpha() else f"model_{cleaned}".rstrip("_")


def _port(prefix: str, port: Port) -> Iterator[str]:
    bits = re.search(r"\d+", port.dtype)
    yield f"\n/* {words.port(port)} */"
    yield f"#define {prefix}_ELEMENTS {math.prod(port.shape)}u"
    yield f"#define {prefix}_SIZE {math.prod(port.shape) * (int(bits[0]) // 8 if bits else 1)}u"
    if port.scale is not None:
        yield f"#define {prefix}_SCALE {port.scale:.9e}f"
        yield f"#define {prefix}_ZERO_POINT ({port.zero_point})"


def _ports(prefix: str, summary: Summary) -> Iterator[str]:
    yield "\n/* Where there is a scale: real = (quantized - zero point) * scale. */"
    yield f"#define {prefix}_INPUT_COUNT {len(summary.inputs)}u"
    yield f"#define {prefix}_OUTPUT_COUNT {len(summary.outputs)}u"
    for side, ports in (("INPUT", summary.inputs), ("OUTPUT", summary.outputs)):
        for index, port in enumerate(ports):
            yield from _port(f"{prefix}_{side}{index}", port)


def render(name: str, pte: bytes, methods: Mapping[str, Summary]) -> str:
    """Returns the header. Its sizes of memory are enough for each of the methods."""
    macros = {method: f"_{method.upper()}" * (list(methods) != ["forward"]) for method in methods}
    if len(set(macros.values())) < len(macros):
        raise ValueError(f"--header needs names that differ in more than case: {[*methods]}")
    summary = combined(list(methods.values()))
    array = f"{identifier(name)}_pte"
    prefix = identifier(name).upper()
    lines = [
        f"/* Made by torch-ethosu for {', '.join(summary.targets) or 'the CPU'}. Sizes are bytes.",
        " * It defines the program, so include it in one source file. */",
        f"#ifndef {prefix}_PTE_H_\n#define {prefix}_PTE_H_",
        "\n#ifndef __cplusplus\n#include <stdalign.h>\n#endif",
        "\n/* For the temp allocator, with room to align it. */",
        f"#define {prefix}_SCRATCH_SIZE {summary.scratch + 16}u",
        "/* In its place if the data cache is on, so that scratch has whole cache lines. */",
        f"#define {prefix}_CACHED_SCRATCH_SIZE {summary.scratch + 64}u",
        "/* For ethosu_fast_scratch, in dedicated SRAM. */",
        f"#define {prefix}_FAST_SCRATCH_SIZE {summary.fast_scratch or 0}u",
        "/* ExecuTorch's planned memory: inputs, outputs, state and the CPU's tensors. */",
        f"#define {prefix}_PLANNED_ARENA_COUNT {len(summary.planned_arenas)}u",
        *(
            f"#define {prefix}_PLANNED_ARENA{index}_SIZE {size}u"
            for index, size in enumerate(summary.planned_arenas)
        ),
    ]
    for method, each in methods.items():
        lines += _ports(prefix + macros[method], each)
    rows = (pte[start : start + _PER_LINE] for start in range(0, len(pte), _PER_LINE))
    lines += [
        '\n/* To place it where the NPU can read: __attribute__((section("name"))). */',
        f"#ifndef {prefix}_PTE_ATTRIBUTES\n#define {prefix}_PTE_ATTRIBUTES\n#endif",
        f"#define {prefix}_PTE_SIZE {len(pte)}u",
        f"alignas(16) static const unsigned char {array}[] {prefix}_PTE_ATTRIBUTES = {{",
        *("".join(map(_BYTES.__getitem__, row)) for row in rows),
        "};\n\n#endif\n",
    ]
    return "\n".join(lines)
