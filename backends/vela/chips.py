"""The chips that can be named as a target, as data. chips.ini has their clocks and memory speeds.

Each figure was read from the source beside it, and none was measured. None stands for a figure
that no source gave.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.ini import BUNDLED_INI, CHIPS_INI
from torch_ethosu.passes.ir.target import NPUS, Target

_KIB, _MIB = 2**10, 2**20


@dataclass(frozen=True)
class Chip:
    """A chip with an Ethos-U. Sizes are in bytes."""

    name: str
    title: str
    family: str
    macs: int | None
    system_config: str
    #: The banks, which are not contiguous. The NPU's scratch goes into the first.
    sram: tuple[int, ...] | None
    #: The memory that holds the program, and its size.
    flash_kind: str
    flash: int | None
    source: str
    memory_mode: str = "Shared_Sram"
    dram: int | None = None
    ini: str = CHIPS_INI
    #: Whether it comes with any NPU of the family, as a simulated system does.
    configurable: bool = False
    note: str = ""

    @property
    def npus(self) -> list[Target]:
        """The NPUs that it may have."""
        any_size = self.configurable or self.macs is None
        return [n for n in NPUS if n.family == self.family and (any_size or n.macs == self.macs)]


_ARM = "Vela's Arm/vela.ini; the link maps and runner scripts of pytorch/executorch"
_ALIF_KIT = "alifsemi/alif_ml-embedded-evaluation-kit"
_ALIF = f"{_ALIF_KIT}; openmv/openmv, tools/vela.ini"
_ALIF_SRAM = (4 * _MIB, 2560 * _KIB)
_SYNAPTICS = "synaptics-astra-mcu/sr-model-compiler"
_NO_WRITE_LATENCY = "Write latencies are not known, so Vela uses its default of 1 cycle."

CHIPS = (
    Chip(
        "corstone-300",
        "Arm Corstone-300",
        *("u55", 128, "Ethos_U55_High_End_Embedded"),
        sram=(2 * _MIB,),
        flash_kind="DDR",
        flash=256 * _MIB,
        source=_ARM,
        ini=BUNDLED_INI,
        configurable=True,
    ),
    Chip(
        "corstone-320",
        "Arm Corstone-320",
        *("u85", 256, "Ethos_U85_SYS_DRAM_Mid"),
        sram=(4 * _MIB,),
        flash_kind="DDR",
        flash=256 * _MIB,
        source=_ARM,
        memory_mode="Dedicated_Sram_384KB",
        dram=256 * _MIB,
        ini=BUNDLED_INI,
        configurable=True,
    ),
    Chip(
        "alif-ensemble-hp",
        "Alif Ensemble, HP core",
        *("u55", 256, "Alif_Ensemble_HP_MRAM"),
        sram=_ALIF_SRAM,
        flash_kind="MRAM",
        flash=None,
        source=_ALIF,
        note="Its 1 MiB of DTCM is not counted.",
    ),
    Chip(
        "alif-ensemble-hp-ospi",
        "Alif Ensemble, HP core with OSPI flash",
        *("u55", 256, "Alif_Ensemble_HP_OSPI"),
        sram=_ALIF_SRAM,
        flash_kind="OSPI flash",
        flash=None,
        source=_ALIF,
        note="Its 1 MiB of DTCM is not counted.",
    ),
    Chip(
        "alif-ensemble-he",
        "Alif Ensemble, HE core",
        *("u55", 128, "Alif_Ensemble_HE_MRAM"),
        sram=_ALIF_SRAM,
        flash_kind="MRAM",
        flash=None,
        source=_ALIF,
        note="Its 256 KiB of DTCM is not counted.",
    ),
    Chip(
        "alif-ensemble-u85",
        "Alif Ensemble with the Ethos-U85",
        *("u85", 256, "Alif_Ensemble_U85_MRAM"),
        sram=None,
        flash_kind="MRAM",
        flash=None,
        source=_ALIF_KIT,
        note=_NO_WRITE_LATENCY,
    ),
    Chip(
        "himax-we2",
        "Himax WiseEye2",
        *("u55", 64, "Himax_WE2"),
        sram=None,
        flash_kind="external flash",
        flash=None,
        source="HimaxWiseEyePlus/YOLOv8_on_WE2, vela/himax_vela.ini",
    ),
    Chip(
        "infineon-psoc-e84",
        "Infineon PSOC Edge E84",
        *("u55", None, "Infineon_PSOC_Edge_E84"),
        sram=None,
        flash_kind="quad-SPI flash",
        flash=None,
        source="shinjuyeop/Infineon_FastReflex_E84, a third party's excerpt",
        note=_NO_WRITE_LATENCY,
    ),
    Chip(
        "nuvoton-m55m1",
        "Nuvoton M55M1",
        *("u55", 256, "Ethos_U55_Nuvoton_M55M1"),
        sram=(1344 * _KIB,),
        flash_kind="internal flash",
        flash=2 * _MIB,
        source="OpenNuvoton/NuML_Toolkit, vela/default_vela.ini; zephyrproject-rtos/zephyr",
        note="It runs at up to 220 MHz. Nuvoton's figures are for 200 MHz.",
    ),
    Chip(
        "nxp-imx93",
        "NXP i.MX 93",
        *("u65", 256, "Ethos_U65_NXP_iMX93"),
        sram=(384 * _KIB,),
        flash_kind="DRAM",
        flash=None,
        source="nxp-imx/ethos-u-vela, ethosu/config_files/Arm/vela.ini",
        memory_mode="Dedicated_Sram_384KB",
        note="The SRAM is the part that serves as the NPU's cache.",
    ),
    Chip(
        "renesas-ra8p1",
        "Renesas RA8P1",
        *("u55", 256, "Renesas_RA8P1"),
        sram=(1664 * _KIB,),
        flash_kind="MRAM",
        flash=1 * _MIB,
        source="renesas/ruhmi-mcu-tflm, scripts/mcu_compile_tflm.py; zephyrproject-rtos/zephyr",
    ),
    Chip(
        "synaptics-sr100",
        "Synaptics SR100",
        *("u55", 128, "Synaptics_SR100"),
        sram=(1536 * _KIB, 1536 * _KIB),
        flash_kind="100 MHz flash",
        flash=None,
        source=f"{_SYNAPTICS}, sr100_system_config.ini",
        note="The second bank of SRAM is slower.",
    ),
    Chip(
        "synaptics-srw1500",
        "Synaptics SRW1500",
        *("u55", None, "Synaptics_SRW1500"),
        sram=(300 * _KIB,),
        flash_kind="100 MHz flash",
        flash=None,
        source=f"{_SYNAPTICS}, srw1500_system_config.ini",
    ),
)


class System(NamedTuple):
    """What a target's name and the Vela options come to. Plain TOSA has no Vela config."""

    target: Target
    chip: Chip | None
    vela: VelaConfig | None


def find_target(name: str) -> tuple[Target, Chip | None]:
    """Returns the NPU and the chip that ``u55-128``, ``himax-we2`` or ``CHIP:NPU`` names."""
    first, colon, npu_name = str(name).strip().lower().replace("_", "-").partition(":")
    chip = next((chip for chip in CHIPS if chip.name == first), None)
    if chip is None:
        try:
            return Target.named(name), None
        except ValueError as error:
            names = ", ".join(chip.name for chip in CHIPS)
            raise ValueError(f"{error}; and the chips {names}") from None
    choices = ", ".join(f"{chip.name}:{npu.family}-{npu.macs}" for npu in chip.npus)
    if colon:
        if (npu := Target.named(npu_name)) not in chip.npus:
            raise ValueError(f"{chip.name} has no {npu.name}; the choices are {choices}")
        return npu, chip
    if chip.macs is None:
        raise ValueError(
            f"the size of the NPU in {chip.name} is not known here, and a program runs on one "
            f"size only. Take it from the data sheet, and name one of {choices}"
        )
    return Target(chip.family, chip.macs), chip


def load_system(
    name: str,
    system_config: str | None = None,
    memory_mode: str | None = None,
    flags: Sequence[str] = (),
    ini: str | os.PathLike[str] | None = None,
) -> System:
    """Resolves a target's name and loads its Vela config.

    With a chip, ``ini`` replaces the clock, memory speeds and memory mode, and the NPU and the
    sizes stay the chip's.
    """
    target, chip = find_target(name)
    if not target.is_npu:
        return System(target, None, None)
    if chip and (not ini or os.fspath(ini) == BUNDLED_INI):
        if chip.ini == CHIPS_INI and system_config not in (None, chip.system_config):
            raise ValueError(
                f"{chip.name} sets the system config. For {system_config!r}, give the file that "
                f"has it, or name the NPU {target.name} as the target"
            )
        system_config = system_config or chip.system_config
        memory_mode, ini = memory_mode or chip.memory_mode, chip.ini
    return System(target, chip, VelaConfig.load(target, system_config, memory_mode, flags, ini))
