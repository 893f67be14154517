"""Builds a program so that it fits its chip's SRAM, where that can be done."""

from __future__ import annotations

from dataclasses import replace

from torch.fx import GraphModule

from torch_ethosu._report.fit import sram_left_for_scratch
from torch_ethosu.backends.compile_spec import chip_of, settings_of, with_settings, without_output
from torch_ethosu.backends.delegate.build import Build, Options, build, build_quietly
from torch_ethosu.runtime.summary import combined, summarize_methods


def build_for_chip(module: GraphModule, options: Options) -> Build:
    """Builds the program, and again with less scratch if the rest of it leaves too little SRAM.

    Each delegate is first allowed the chip's whole SRAM, as ExecuTorch plans its own memory only
    after the delegates are compiled.
    """
    chip, config = chip_of(options.spec), settings_of(options.spec).vela
    if not (chip and chip.sram and config):
        return build(module, options)
    # Only the last build may dump its files and print.
    quiet = without_output(options.spec)
    built = build(module, replace(options, spec=quiet))
    summary = combined(list(summarize_methods(built.pte).values()))
    left = sram_left_for_scratch(summary, config, chip.sram)
    if 0 < left < max((each.sram for each in built.delegates), default=0) <= chip.sram[0]:
        spec = with_settings(options.spec, sram_budget=left)
        return build_quietly(module, replace(options, spec=spec))
    return build_quietly(module, options) if quiet != options.spec else built
