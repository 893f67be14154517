"""Adds up what a program needs of each memory, and compares it with a chip's."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch_ethosu._report import words
from torch_ethosu._report.data import Memory, Part, Total
from torch_ethosu.backends.vela.chips import Chip
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.runtime.codegen import UnsupportedProgram, library_sizes
from torch_ethosu.runtime.summary import Summary

# Bytes of code for the Cortex-M55. docs/chips.md says how they were measured.
_EXECUTORCH_CORE, _DELEGATE_AND_DRIVER, _DRIVER = 13_200, 9_100, 2_550
#: Kernels that are linked together, and their bytes.
_KERNELS = {
    (
        "quantized_decomposed::quantize_per_tensor.out",
        "quantized_decomposed::dequantize_per_tensor.out",
    ): 5_500,
    ("aten::copy_",): 14_600,
    ("dim_order_ops::_to_dim_order_copy.out",): 14_500,
}
_PART_OF_THE_CORE = "executorch_prim::"
#: What to try, by the largest part of a total that does not fit.
_ADVICE = {
    "planned memory": "try int8 inputs and outputs, fewer operators on the CPU, or the C library",
    "scratch": "try smaller inputs or fewer channels in the layers that set the peak",
    "program": "try fewer weight_bits, or a memory mode that reads it from a larger memory",
}


def memory_of(summary: Summary, config: VelaConfig | None, state: int) -> Memory:
    """Returns a program's sizes. ``state`` is the bytes of the buffers that it writes."""
    streams = [step for step in summary.steps if step.scratch is not None]
    fast = summary.fast_scratch or 0
    kernels = sum(size for names, size in _KERNELS.items() if set(names) & set(summary.operators))
    return Memory(
        sram_peak=fast if config and config.has_dedicated_sram else summary.scratch,
        scratch=summary.scratch,
        fast_scratch=fast,
        planned_arenas=summary.planned_arenas,
        commands=sum(step.commands or 0 for step in streams),
        weights=sum(step.weights or 0 for step in streams),
        file_size=summary.file_size,
        state=state,
        code=_EXECUTORCH_CORE + _DELEGATE_AND_DRIVER + kernels if config else 0,
    )


def _left_in_first_bank(blocks: Sequence[int], banks: Sequence[int]) -> int:
    """Returns the most that can stay free in the first bank, or -1 if the blocks do not fit.

    Each block must lie within one bank.
    """

    def left(places: Sequence[int]) -> int:
        free = list(banks)
        for size, bank in zip(blocks, places, strict=True):
            free[bank] -= size
        return free[0] if min(free) >= 0 else -1

    return max(map(left, itertools.product(range(len(banks)), repeat=len(blocks))))


def _blocks_in_sram(config: VelaConfig, arenas: Sequence[int], program: int) -> list[int]:
    """Returns the sizes of those arenas, and of the program, that the memory mode puts in SRAM."""
    blocks = list(arenas) if config.memory_of("arena") == "Sram" else []
    return [*blocks, program] if config.memory_of("const") == "Sram" else blocks


def sram_left_for_scratch(summary: Summary, config: VelaConfig, banks: Sequence[int]) -> int:
    """Returns the most that the NPU can have of the first bank, or -1 if nothing is left."""
    blocks = _blocks_in_sram(config, summary.planned_arenas, summary.file_size)
    return _left_in_first_bank(blocks, banks)


@dataclass(frozen=True)
class _Needs:
    """The bytes that one way of running a program needs."""

    #: The block that holds the NPU's scratch, the other writable blocks, and their parts by name.
    scratch: int
    other_arenas: Sequence[int]
    writable_parts: dict[str, int]
    fast_scratch: int
    program: int
    code: int
    uncounted: Sequence[str] = ()


def _total(
    name: str, sizes: dict[str, int], capacity: int | None, uncounted: Sequence[str] = ()
) -> Total:
    size = sum(sizes.values())
    parts = [Part(*each) for each in sizes.items() if each[1]]
    fits = None if capacity is None else size <= capacity
    return Total(name, size, parts, capacity, fits, list(uncounted))


def _totals(needs: _Needs, config: VelaConfig, chip: Chip | None) -> list[Total]:
    """Returns the totals for SRAM, for DRAM if the memory mode uses it, and for flash."""
    ram: dict[str, dict[str, int]] = {"Sram": {}, "Dram": {}}
    ram[config.memory_of("arena")] |= needs.writable_parts
    if config.has_dedicated_sram:
        ram["Sram"]["fast scratch"] = needs.fast_scratch
    if config.memory_of("const") in ram:
        ram[config.memory_of("const")]["program"] = needs.program

    sram = _total("SRAM", ram["Sram"], sum(chip.sram) if chip and chip.sram else None)
    if chip and chip.sram:
        for_npu = needs.fast_scratch if config.has_dedicated_sram else needs.scratch
        others = _blocks_in_sram(config, needs.other_arenas, needs.program)
        sram = replace(sram, fits=for_npu <= _left_in_first_bank(others, chip.sram))
    dram = [_total("DRAM", ram["Dram"], chip.dram if chip else None)] if ram["Dram"] else []
    stored = {"program": needs.program, "code": needs.code}
    return [sram, *dram, _total("Flash", stored, chip.flash if chip else None, needs.uncounted)]


def totals(summary: Summary, memory: Memory, config: VelaConfig, chip: Chip | None) -> list[Total]:
    """Returns what a program needs of each memory under ExecuTorch."""
    measured = set(itertools.chain(*_KERNELS))
    uncounted = [
        name
        for name in summary.operators
        if name not in measured and not name.startswith(_PART_OF_THE_CORE)
    ]
    planned = sum(memory.planned_arenas) - memory.state
    needs = _Needs(
        memory.scratch,
        memory.planned_arenas,
        {"scratch": memory.scratch, "planned memory": planned, "state": memory.state},
        memory.fast_scratch,
        memory.file_size,
        memory.code,
        uncounted,
    )
    return _totals(needs, config, chip)


def library_totals(pte: bytes, config: VelaConfig, chip: Chip | None) -> list[Total]:
    """Returns what a program's C library needs of each memory, or nothing if it can have none."""
    try:
        sizes = library_sizes(pte)
    except UnsupportedProgram:
        return []
    parts = {"arena": sizes.arena - sizes.state, "state": sizes.state}
    code = sizes.code + _DRIVER
    needs = _Needs(sizes.arena, (), parts, sizes.fast_scratch, sizes.constants, code)
    return _totals(needs, config, chip)


def verdict(all_totals: Sequence[Total]) -> bool | None:
    """Returns whether everything fits, or None if nothing is too large but a size is unknown."""
    answers = {total.fits for total in all_totals}
    if False in answers:
        return False
    return True if answers == {True} else None


def warnings_for(all_totals: Sequence[Total], chip: Chip) -> list[str]:
    """Returns a warning, with what to try, for each memory that is too small."""
    found = []
    for total in all_totals:
        if total.fits is not False or total.capacity is None:
            continue
        problem = f"it needs {words.size(total.size)} of {words.size(total.capacity)}"
        if total.size <= total.capacity:
            problem = "its parts cannot be shared out among the banks"
        largest = max(total.parts, key=lambda part: part.size).name
        found.append(
            f"the program does not fit the {total.memory} of {chip.name}: {problem}. "
            f"The largest part is the {largest}: {_ADVICE.get(largest, 'make the model smaller')}"
        )
    return found
