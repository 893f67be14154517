"""Checks a system config, a memory mode and Vela's flags, and makes the arguments of its core."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch_ethosu.backends.vela.flags import FEATURES, SYSTEM, parse_flags
from torch_ethosu.backends.vela.ini import (
    AREAS,
    BUNDLED_INI,
    CHIPS_INI,
    CHOICES,
    Ini,
    name_for_vela,
)
from torch_ethosu.passes.ir.target import Target

#: The system config and the memory mode for each NPU family.
_DEFAULTS = {
    "u55": ("Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "u65": ("Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "u85": ("Ethos_U85_SYS_DRAM_Mid", "Sram_Only"),
}


@dataclass(frozen=True)
class VelaConfig:
    """Everything that decides a TOSA graph's command stream, with the ini file's values copied."""

    target: Target
    ini: str
    system_config: str
    memory_mode: str
    system: dict[str, str]
    memory: dict[str, str]
    options: dict[str, str | int | bool]
    #: The file that has the memory mode, if ``ini`` has none.
    memory_mode_ini: str | None = None

    @staticmethod
    def load(
        target: Target,
        system_config: str | None = None,
        memory_mode: str | None = None,
        flags: Sequence[str] = (),
        ini: str | os.PathLike[str] | None = None,
    ) -> VelaConfig:
        """Reads a system config and a memory mode from an ini file, and checks that they agree."""
        file = Ini(os.fspath(ini or BUNDLED_INI))
        file.check_architecture(_architecture(target), target.name)
        modes = file if file.names("Memory_Mode") else Ini(CHIPS_INI)
        default_system, default_mode = _DEFAULTS[target.family]
        system_config = file.find("System_Config", system_config, [default_system])
        system = file.settings(f"System_Config.{system_config}")
        memory_mode = modes.find("Memory_Mode", memory_mode, _default_modes(default_mode, system))
        memory = modes.settings(f"Memory_Mode.{memory_mode}")
        for key in ("core_clock", *CHOICES):
            if key not in system | memory:
                section = memory_mode if key in AREAS else system_config
                raise ValueError(f"{file.name}: {section} does not set {key}")
        options, _, named, _ = parse_flags(flags)
        config = VelaConfig(target, file.name, system_config, memory_mode, system, memory, options)
        if modes is not file:
            config = replace(config, memory_mode_ini=modes.name)
        if config.memory_of("arena") not in ("Sram", "Dram") or config.memory_of("cache") != "Sram":
            raise ValueError(
                f"memory mode {memory_mode} does not suit system config {system_config}: it puts "
                f"activations in {config.memory_of('arena')}, and their cache in "
                f"{config.memory_of('cache')}"
            )
        # A flag list that was copied from a command line may repeat the system, but not change it.
        chosen = parse_flags(config.command_line()).system if named else {}
        for flag, values in named.items():
            if other := [value for value in values if value not in chosen[flag]]:
                raise ValueError(
                    f"extra_flags: --{flag}={other[0]} differs from the {chosen[flag][0]} that is "
                    f"chosen. Give it as {SYSTEM[flag]}"
                )
        return config

    def memory_of(self, area: str) -> str:
        """Returns the kind of memory that holds the area ``const``, ``arena`` or ``cache``."""
        port = self.memory[f"{area}_mem_area"]
        return self.system[f"{port.lower()}_port"]

    @property
    def has_dedicated_sram(self) -> bool:
        """Whether the SRAM is only a cache for an arena that is in another memory."""
        return self.memory["arena_mem_area"] != self.memory["cache_mem_area"]

    @property
    def clock_hz(self) -> float:
        return float(self.system["core_clock"])

    @property
    def bus_bytes(self) -> int:
        """The width of the bus that Vela assumes, which it takes from the system config's name."""
        return 8 if self.system_config.startswith("Ethos_U55") else 16

    def bytes_per_cycle(self, memory: str) -> float:
        """Returns the bandwidth that Vela assumes for a kind of memory, such as ``Sram``."""
        scale, ports = (self.system.get(f"{memory}_{k}", 1) for k in ("clock_scale", "ports_used"))
        return max(self.bus_bytes * float(scale) * float(ports), 1e-4)

    def latency(self, memory: str) -> int:
        """Returns the cycles that a kind of memory takes to start a read and then a write."""
        sides = (self.system.get(f"{memory}_{side}_latency", 1) for side in ("read", "write"))
        return int(sum(map(float, sides)))

    @property
    def overstates_bandwidth(self) -> bool:
        """Whether Vela assumes a 16-byte bus for a U55, which has an 8-byte one."""
        return self.target.family == "u55" and self.bus_bytes == 16

    def with_options(self, options: dict[str, str | int | bool]) -> VelaConfig:
        """Returns a copy with these options added. Keys are Vela's flags, without the dashes."""
        return replace(self, options=self.options | options)

    def command_line(self) -> list[str]:
        """Returns the flags with which Vela's own command gives the same stream."""
        return [
            f"--accelerator-config={self.target.name}",
            *(f"--config={name_for_vela(ini)}" for ini in (self.ini, self.memory_mode_ini) if ini),
            f"--system-config={self.system_config}",
            f"--memory-mode={self.memory_mode}",
            *(f"--{key}" if v is True else f"--{key}={v}" for key, v in self.options.items()),
        ]

    def ini_text(self) -> str:
        """Returns an ini file with only this system config and this memory mode."""
        return _as_ini(
            {
                f"System_Config.{self.system_config}": self.system,
                f"Memory_Mode.{self.memory_mode}": self.memory,
            }
        )

    def core_arguments(self) -> tuple[str, str, str]:
        """Returns the architecture, system text and options text for ``ethosu.regor.compile``."""
        system = _as_ini(
            {
                "architecture": _architecture(self.target),
                "vela": {"system_config_name": self.system_config, "memory_mode_name": "mode"},
                # The name matters: Vela takes the bus width from it.
                f"System_Config.{self.system_config}": self.system,
                "Memory_Mode.mode": self.memory,
            }
        )
        get = self.options.get
        address_space = 1 << self.target.address_bits
        arena = get("arena-cache-size", self.memory.get("arena_cache_size", address_space))
        disabled = [name for flag, name in FEATURES.items() if get(f"disable-{flag}")]
        compiler = {"output_format": "Raw", "cop_format": get("cop-format", "COP1")}
        scheduler = {
            "optimize": get("optimise", "Performance"),
            "arena_size_limit": arena,
            "disable_feature": "|".join(disabled),
            "cpu_tensor_alignment": get("cpu-tensor-alignment", 16),
            "tensor_allocator": get("tensor-allocator", "HillClimb"),
        }
        options = _as_ini({"compiler": compiler | {"enable_db": "true"}, "scheduler": scheduler})
        return f"Ethos{self.target.family.upper()}", system, options


def _default_modes(family_default: str, system: dict[str, str]) -> list[str]:
    """Returns the memory modes to look for in a file, the preferred one first."""
    if family_default.startswith("Dedicated") and system.get("axi1_port") != "Dram":
        return ["Shared_Sram"]  # the activations cannot be in flash
    # Files that were copied from an older Vela have Dedicated_Sram without the size.
    return [family_default, family_default.removesuffix("_384KB"), "Shared_Sram"]


def _architecture(target: Target) -> dict[str, int]:
    """Returns Vela's ``[architecture]`` section for an NPU."""
    return {"macs": target.macs // target.cores, "cores": target.cores}


def _as_ini(sections: dict[str, dict]) -> str:
    return "".join(
        f"[{title}]\n" + "".join(f"{key}={value}\n" for key, value in settings.items())
        for title, settings in sections.items()
    )
