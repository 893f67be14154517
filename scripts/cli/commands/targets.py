"""``torch-ethosu targets``. It imports neither torch nor ExecuTorch."""

from __future__ import annotations

import json
from argparse import Namespace
from typing import Any

from torch_ethosu._report import words
from torch_ethosu.backends.vela.chips import CHIPS, Chip, load_system
from torch_ethosu.passes.ir.target import FLOAT_TOSA, NPUS, PLAIN_TOSA

FORMAT_VERSION = 1


def _describe(chip: Chip) -> dict[str, Any]:
    """Returns the chip's entry in the JSON. None stands for a figure that is not known."""
    config = load_system(f"{chip.name}:{chip.npus[0].name}").vela
    assert config is not None
    return {
        "name": chip.name,
        "title": chip.title,
        "family": chip.family,
        "macs": chip.macs,
        "clock_hz": config.clock_hz,
        "memory_mode": chip.memory_mode,
        "sram_banks": chip.sram,
        "dram": chip.dram,
        "flash_kind": chip.flash_kind,
        "flash": chip.flash,
        "system_config": config.system,
        "source": chip.source,
        "note": chip.note,
    }


def _text(chips: list[dict[str, Any]]) -> str:
    rows = [("chip", "NPU", "MHz", "memory mode", "SRAM", "program in")]
    for chip in chips:
        flash = words.size(chip["flash"]) if chip["flash"] else "?"
        rows.append(
            (
                chip["name"],
                f"{chip['family']}-{chip['macs'] or '?'}",
                f"{chip['clock_hz'] / 1e6:g}",
                chip["memory_mode"],
                " + ".join(map(words.size, chip["sram_banks"] or ())) or "?",
                f"{chip['flash_kind']}, {flash}",
            )
        )
    sources = [(chip["name"], f"{chip['source']}. {chip['note']}") for chip in chips]
    return "\n".join(
        [
            *words.columns(rows, "<<><<<"),
            "",
            "? is not known. Where the NPU's size is not, add it, as in CHIP:u55-128.",
            "",
            "Sources (GitHub repositories) and notes",
            *words.columns(sources, "<<", "  "),
            "",
            "NPUs alone, in Arm's example systems",
            f"  {' '.join(npu.name.removeprefix('ethos-') for npu in NPUS)}",
            "",
            f"For other tools: {PLAIN_TOSA} {FLOAT_TOSA}",
        ]
    )


def main(arguments: Namespace) -> None:
    chips = [_describe(chip) for chip in CHIPS]
    if arguments.json:
        npus = [npu.name for npu in NPUS]
        content = {"format_version": FORMAT_VERSION, "chips": chips, "npus": npus}
        print(json.dumps(content, indent=1))
    else:
        print(_text(chips))
