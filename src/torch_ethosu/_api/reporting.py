"""Puts a finished program's figures together as a report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch_ethosu._report import costs, fit
from torch_ethosu._report.data import Accuracy, Report, System
from torch_ethosu.backends.compile_spec import EthosUCompileSpec, chip_of, settings_of
from torch_ethosu.backends.compiler.weight_decoder import cycles_given_for_flash
from torch_ethosu.backends.delegate.build import Build
from torch_ethosu.runtime.summary import Summary


def notes_on(built: Build) -> list[str]:
    """Returns the warnings about a program's operators."""
    notes = list(dict.fromkeys(f"{origin}: {text}" for origin, text in built.notes))
    for origin in dict.fromkeys(built.unloadable):
        notes.append(f"the program cannot be loaded: ExecuTorch has no CPU kernel for {origin}")
    for origin in dict.fromkeys(built.host_only):
        notes.append(f"it runs on the host only: there is no Cortex-M kernel for {origin}")
    return notes


def method_report(
    spec: EthosUCompileSpec,
    built: Build,
    summary: Summary,
    input_names: Sequence[str] = (),
    accuracy: Accuracy | None = None,
) -> Report:
    """Returns a method's speed, memory and fallbacks, without what concerns the whole program."""
    settings, system = settings_of(spec), None
    if config := settings.vela:
        system = System(
            config.system_config,
            config.memory_mode,
            config.clock_hz,
            config.memory_of("arena"),
            config.memory_of("const"),
            config.overstates_bandwidth,
        )
    named = zip(summary.inputs, input_names, strict=True)
    return Report(
        target=spec.target,
        system=system,
        inputs=[replace(port, name=name) for port, name in named],
        outputs=summary.outputs,
        delegates=len(built.delegates),
        cycles=built.cycles,
        milliseconds=1000 * built.cycles / system.clock_hz if system else 0.0,
        memory=fit.memory_of(summary, config, built.state_size),
        modules=costs.by_module(built.delegates, system.clock_hz, settings.fast_matmul)
        if system and not built.methods
        else [],
        fallbacks=costs.fallbacks(built.fallbacks),
        accuracy=accuracy,
        widening=None,
        warnings=[],
        cpu_steps=summary.cpu_steps,
        decoder_cycles=sum(cycles_given_for_flash(x, config) for x in built.delegates if config),
    )


def with_totals(report: Report, spec: EthosUCompileSpec, pte: bytes, summary: Summary) -> Report:
    """Adds what the whole program needs of each memory, and whether it fits its chip."""
    config, chip = settings_of(spec).vela, chip_of(spec)
    totals = fit.totals(summary, report.memory, config, chip) if config else []
    return replace(
        report,
        warnings=[*report.warnings, *(fit.warnings_for(totals, chip) if chip else ())],
        chip=chip.name if chip else None,
        fits=fit.verdict(totals),
        totals=totals,
        library_totals=fit.library_totals(pte, config, chip) if config else [],
    )
