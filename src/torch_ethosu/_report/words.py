"""The phrases and tables that the terminal and the page have in common."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PurePath

from torch_ethosu._report.data import (
    ModuleCost,
    OutputAccuracy,
    Quantization,
    Report,
    System,
    Total,
    Widening,
)
from torch_ethosu._support.plural import count
from torch_ethosu.runtime.summary import CpuStep, Port


def printable(text: str) -> str:
    """Escapes control characters, so that a user's name cannot move the cursor or start a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size(nbytes: int) -> str:
    if nbytes < 1024:
        return f"{nbytes} B"
    return f"{nbytes / 2**10:.1f} KiB" if nbytes < 2**20 else f"{nbytes / 2**20:.2f} MiB"


def duration(milliseconds: float) -> str:
    return f"{milliseconds * 1000:.1f} us" if milliseconds < 0.1 else f"{milliseconds:,.2f} ms"


def module_name(module: str) -> str:
    return module or "(model)"


def short_source(source: str) -> str:
    return PurePath(source).name


def operator_name(operator: str) -> str:
    """Returns ``conv2d`` for ``aten.conv2d.default``."""
    parts = operator.split(".")
    return parts[1] if len(parts) == 3 and parts[0] == "aten" else operator


def layer_name(module: str, operator: str) -> str:
    return f"{module} ({operator_name(operator)})" if module else operator_name(operator)


def port(each: Port) -> str:
    """Describes an input or output by its type, shape, layout and quantization."""
    text = f"{each.dtype}{each.shape}"
    if each.name:
        text = f"{each.name}: {text}"
    if each.dim_order != sorted(each.dim_order):
        last = each.dim_order == [0, 2, 3, 1]
        text += ", channels last" if last else f", dim order {each.dim_order}"
    if each.scale is not None:
        text += "," if each.holds_codes else f", on the NPU {each.quantized_dtype} with"
        text += f" scale {each.scale:.9g}, zero point {each.zero_point}"
    return text


def ports(inputs: Sequence[Port], outputs: Sequence[Port]) -> list[tuple[str, str]]:
    sides = (("Input", inputs), ("Output", outputs))
    return [(f"{side} {i}", port(each)) for side, all_ in sides for i, each in enumerate(all_)]


def accuracy(output: OutputAccuracy) -> str:
    if output.sqnr_db is None:
        return f"{output.agreement:.1%} of its values are exact"
    return f"SQNR {output.sqnr_db:.1f} dB, cosine {output.cosine:.5f}"


def quantization(done: Quantization) -> list[str]:
    """Describes, one line each, what was done beyond plain calibration and what it gained."""
    lines, simulated = [], [step for step in done.steps if step.sqnr_db_before is not None]
    for step in (step for step in done.steps if step.applied):
        lines.append(f"{step.name}, {step.extent}")
        if step.sqnr_db is not None and step.sqnr_db_before is not None:
            lines[-1] += f": {step.sqnr_db - step.sqnr_db_before:+.1f} dB"
    if dropped := [step.name for step in done.steps if not step.applied]:
        lines.append(f"tried without gain: {', '.join(dropped)}")
    if kept := [step for step in simulated if step.applied]:
        samples = count(done.held_out_samples, "held-out sample")
        gain = f"from plain calibration's {kept[0].sqnr_db_before:.1f} dB to {kept[-1].sqnr_db:.1f}"
        return [f"{gain}, simulated on {samples}", *lines]
    reason = f", as {done.skipped}" if done.skipped else ""
    return [f"plain calibration{reason}", *lines]


def widening(done: Widening, cycles: int) -> str:
    """Describes what ``min_sqnr`` did."""
    if done.cycles_all_16_bit is None:
        return f"{done.min_sqnr:g} dB is met as it is, with {done.sqnr_db:.1f} dB"
    return (
        f"{len(done.layers)} of {count(done.candidates, 'layer')} raised to 16 bits: from "
        f"{done.sqnr_db_before:.1f} to {done.sqnr_db:.1f} dB, and from {done.cycles_before:,} to "
        f"{cycles:,} cycles (with all of them, {done.cycles_all_16_bit:,})"
    )


def total(each: Total) -> str:
    """Describes what a program needs of one memory."""
    text = (
        size(each.size) if each.capacity is None else f"{size(each.size)} of {size(each.capacity)}"
    )
    if each.parts:
        text += f" ({', '.join(f'{part.name} {size(part.size)}' for part in each.parts)})"
    return f"{text}, and {count(len(each.uncounted), 'more kernel')}" if each.uncounted else text


def verdict(report: Report) -> str:
    """Says whether a program fits its chip."""
    if report.fits is not None:
        return f"yes, on {report.chip}" if report.fits else f"no, not on {report.chip}"
    unknown = " and ".join(each.memory for each in report.totals if each.fits is None)
    return f"not known: there is no figure for the {unknown} of {report.chip}"


def cpu_steps(steps: Sequence[CpuStep]) -> list[tuple[str, str, str]]:
    """Returns a row for each kind of CPU step: its name, its calls and the bytes written."""
    sizes: dict[str, list[int]] = {}
    for step in steps:
        sizes.setdefault(step.operator, []).append(step.size)
    return [(name, f"{len(found):,}", size(sum(found))) for name, found in sizes.items()]


def _speed(report: Report, system: System) -> str:
    time = f"{duration(report.milliseconds)} at {system.clock_hz / 1e6:g} MHz"
    caveat = ", for a bus twice as wide as the NPU's" if system.overstates_bandwidth else ""
    return f"{report.cycles:,} NPU cycles, {time} (Vela's estimate{caveat})"


def _system_rows(report: Report, system: System) -> list[tuple[str, str]]:
    """Returns the rows about speed and memory, for a program that runs on an NPU."""
    memory = report.memory
    rows = [("Speed", f"{name}: {_speed(each, system)}") for name, each in report.methods.items()]
    rows = rows or [("Speed", _speed(report, system))]
    if report.chip:
        rows.append(("Fits", verdict(report)))
    rows += [(each.memory, total(each)) for each in report.totals]
    if not report.totals:  # an earlier release wrote the report
        sram = f"{size(memory.sram_peak)} at the NPU's peak"
        if memory.sram_peak != memory.scratch:
            sram += f", and {size(memory.scratch)} of scratch in {system.scratch_memory}"
        rows.append(("SRAM", f"{sram}, and {size(sum(memory.planned_arenas))} of planned memory"))
    parts = f"weights {size(memory.weights)}, commands {size(memory.commands)}"
    program = f"{size(memory.file_size)} ({parts}), read from {system.weights_memory}"
    rows.append(("Program", program))
    if report.library_totals:
        needs = (
            f"{each.memory} {size(each.size)}{' (does not fit)' if each.fits is False else ''}"
            for each in report.library_totals
        )
        rows.append(("C library", f"{', '.join(needs)}, in place of ExecuTorch"))
    return rows


def bound(cost: ModuleCost) -> str:
    """Returns what bounds a module, and the share of its cycles for which that is busy."""
    return f"{cost.bound} {cost.bound_cycles / max(cost.cycles, 1):.0%}" if cost.bound else ""


def recommendation(report: Report) -> list[tuple[str, str]]:
    """Returns the row that names an option for more speed, or no row."""
    if (share := report.decoder_cycles / max(report.cycles, 1)) >= 0.01:
        cost = f"{share:.0%} more cycles than estimated go to decoding compressed weights"
        return [("Faster", f"{cost}; Vela's --optimise=Performance saves them, for more flash")]
    saved = sum(each.fast_matmul_saving for each in report.modules)
    if not 0 < saved < report.cycles:
        return []
    left = report.cycles - saved
    gain = f"about {int(float(f'{left:.2g}')):,} cycles, {report.cycles / left:.2f}x as fast"
    return [("Faster", f"fast_matmul=True (--fast-matmul) would take {gain}")]


def _runs_as(report: Report) -> str:
    on_cpu = sum(each.count for each in report.fallbacks)
    return f"{count(report.delegates, 'delegate')}, {count(on_cpu, 'operator')} on the CPU"


def method_overview(report: Report) -> list[tuple[str, str]]:
    """Returns the first rows for one of several methods."""
    memory, rows = report.memory, [("Runs as", _runs_as(report))]
    if report.system:
        rows.append(("Speed", _speed(report, report.system)))
        sizes = f"weights {size(memory.weights)}, commands {size(memory.commands)}"
        rows += [("Needs", f"{sizes}, scratch {size(memory.scratch)}"), *recommendation(report)]
    return rows + _ports_and_accuracy(report)


def _ports_and_accuracy(report: Report) -> list[tuple[str, str]]:
    rows = ports(report.inputs, report.outputs)
    if measured := report.accuracy:
        data = count(measured.samples, f"{measured.data} sample")
        for index, output in enumerate(measured.outputs):
            rows.append(("Accuracy", f"output {index}: {accuracy(output)}, on {data}"))
        if measured.metric is not None:
            floor = report.quantization and report.quantization.min_metric
            wanted = "" if floor is None else f" (at least {floor:g})"
            rows.append(("Metric", f"{measured.metric:.6g}{wanted}, on {data}"))
    return rows


def overview(report: Report) -> list[tuple[str, str]]:
    """Returns the first rows of a report, as labels and texts."""
    memory, system, runs = report.memory, report.system, _runs_as(report)
    if system:
        target = f"{report.target}, {system.system_config}, {system.memory_mode}"
        rows = [("Target", target), ("Runs as", runs), *_system_rows(report, system)]
        rows += recommendation(report)
    else:
        planned = size(sum(memory.planned_arenas))
        program = f"{size(memory.file_size)}, with {planned} of planned memory"
        rows = [("Target", report.target), ("Runs as", runs), ("Program", program)]
    rows += _ports_and_accuracy(report)
    if report.quantization:
        first, *rest = quantization(report.quantization)
        rows += [("Quantized", first), *(("", line) for line in rest)]
    if report.widening:
        rows.append(("min_sqnr", widening(report.widening, report.cycles)))
    return rows


def columns(rows: Sequence[Sequence[str]], alignment: str, indent: str = "") -> list[str]:
    """Returns the rows as aligned lines. ``alignment`` has a ``<`` or ``>`` for each column."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{{:{side}{width}}}" for side, width in zip(alignment, widths, strict=False)]
    return [indent + "  ".join(formats).format(*row).rstrip() for row in cells]
