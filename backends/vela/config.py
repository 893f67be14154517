"""Reads and checks Vela's ini file and flags, and turns them into the arguments of its core."""

from __future__ import annotations

import argparse
import configparser
import importlib.util
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from torch_ethosu.passes.ir.target import Target

BUNDLED_INI = "Arm/vela.ini"
_DEFAULTS = {
    "u55": ("Ethos_U55_High_End_Embedded", "Shared_Sram"),
    "u65": ("Ethos_U65_High_End", "Dedicated_Sram_384KB"),
    "u85": ("Ethos_U85_SYS_DRAM_Mid", "Sram_Only"),
}
_FEATURES = {
    "chaining": "Grouping",
    "fwd": "FWD",
    "cascading": "Cascading",
    "buffering": "WeightBuffering",
    "ifm-reuse": "ReuseIFM",
}
# Accepted so that existing flag lists carry over. None of them changes the command stream.
_WITHOUT_EFFECT = (
    "--verbose-",
    "--show-",
    "--timing",
    "--enable-debug-db",
    "--debug-force-regor",
    "--output-format=raw",
    "--output-dir=",
)
_MEMORIES = ("Sram", "Dram", "OnChipFlash", "OffChipFlash")
_PORTS = ("Axi0", "Axi1")
_AREAS = ("const_mem_area", "arena_mem_area", "cache_mem_area")
_CHOICES = {"axi0_port": _MEMORIES, "axi1_port": _MEMORIES, **dict.fromkeys(_AREAS, _PORTS)}
_PER_MEMORY = (
    "clock_scale",
    "ports_used",
    "burst_length",
    "read_latency",
    "write_latency",
    "max_reads",
    "max_writes",
)
_NUMBERS = ("core_clock", "arena_cache_size", *(f"{m}_{k}" for m in _MEMORIES for k in _PER_MEMORY))
_SPELLINGS = {key.lower(): key for key in (*_CHOICES, *_NUMBERS)}


class _Flags(argparse.ArgumentParser):
    """Parses the flags of Vela's command line that change the command stream."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("--optimise", type=str.capitalize, choices=["Performance", "Size"])
        self.add_argument("--arena-cache-size", type=int)
        self.add_argument("--tensor-allocator", choices=["HillClimb", "Greedy", "LinearAlloc"])
        self.add_argument("--cpu-tensor-alignment", type=int, choices=[16 << n for n in range(9)])
        self.add_argument("--cop-format", choices=["COP1", "COP2"])
        for feature in _FEATURES:
            self.add_argument(f"--disable-{feature}", action="store_true", default=None)

    def error(self, message: str) -> NoReturn:
        known = ", ".join(flag for action in self._actions for flag in action.option_strings)
        raise ValueError(f"extra_flags: {message}. The Vela flags that can be set are {known}")


def _parse_flags(flags: Sequence[str]) -> dict[str, str | int | bool]:
    words = [word for flag in flags for word in flag.split()]
    parsed = _Flags().parse_args([w for w in words if not w.startswith(_WITHOUT_EFFECT)])
    return {key.replace("_", "-"): v for key, v in vars(parsed).items() if v is not None}


def _find_ini(name: str) -> Path:
    """Returns the file of this name that comes with Vela, or else the user's own."""
    package = importlib.util.find_spec("ethosu")
    folders = package.submodule_search_locations if package else None
    bundled = [Path(folder, "config_files", name) for folder in folders or ()]
    for path in (*bundled, Path(name).expanduser()):
        if path.is_file():
            return path
    raise FileNotFoundError(f"the Vela configuration file {name!r} does not exist")


def _match_ignoring_case(wanted: str, names: Sequence[str]) -> str | None:
    """Returns ``wanted`` if it is among the names, or else the first that differs only in case."""
    if wanted in names:
        return wanted
    return next((name for name in names if name.lower() == wanted.lower()), None)


class _Ini:
    """A parsed vela.ini. It may have any line ends, byte-order mark, indentation or letter case."""

    def __init__(self, name: str) -> None:
        self.name = name
        data = _find_ini(name).read_bytes()
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        lines = [line.strip() for line in data.decode(encoding, "replace").splitlines()]
        parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
        try:
            parser.read_file(lines, source=name)
        except configparser.Error as error:
            raise ValueError(f"cannot read {name}: {' '.join(str(error).split())}") from None
        self.sections = {title.strip(): dict(parser[title]) for title in parser.sections()}

    def find(self, kind: str, name: str) -> str:
        """Returns the name of a section of this kind, as the file spells it."""
        titles = (title.partition(".") for title in self.sections)
        names = [rest for first, _, rest in titles if first.lower() == kind.lower()]
        if found := _match_ignoring_case(name.strip(), names):
            return found
        what = kind.lower().replace("_", " ")
        raise ValueError(f"unknown {what} {name!r}; {self.name} has {', '.join(names) or 'none'}")

    def settings(self, title: str, children: tuple[str, ...] = ()) -> dict[str, str]:
        """Returns the settings of a section, with those that it inherits, in Vela's spelling."""
        found = _match_ignoring_case(title, list(self.sections))
        if not found or found in children:
            problem = "inherits from itself" if found else "is inherited from, but is missing"
            raise ValueError(f"{self.name}: section [{title}] {problem}")
        own = dict(self.sections[found])
        parent = own.pop("inherit", "").strip("\"'")
        inherited = self.settings(parent, (*children, found)) if parent else {}
        return inherited | dict(self._checked(title, key, text) for key, text in own.items())

    def _checked(self, title: str, key: str, text: str) -> tuple[str, str]:
        """Returns a setting's key and value as Vela spells them, or raises ValueError."""
        where, text = f"{self.name}: in [{title}],", text.strip("\"'")
        if key not in _SPELLINGS:
            raise ValueError(f"{where} {key!r} is not a setting that Vela knows")
        key = _SPELLINGS[key]
        if key in _CHOICES:
            for choice in _CHOICES[key]:
                if choice.lower() == text.lower():
                    return key, choice
            raise ValueError(f"{where} {key} is {text!r}, not one of {', '.join(_CHOICES[key])}")
        try:
            number = float(text)
        except ValueError:
            number = -1
        if not 0 <= number < float("inf"):
            raise ValueError(f"{where} {key} is {text!r}, which is not a number from 0 up")
        return key, str(int(number)) if number.is_integer() else repr(number)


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

    @staticmethod
    def load(
        target: Target,
        system_config: str | None = None,
        memory_mode: str | None = None,
        flags: Sequence[str] = (),
        ini: str | os.PathLike[str] | None = None,
    ) -> VelaConfig:
        """Reads a system config and a memory mode from an ini file, and checks that they agree."""
        file = _Ini(os.fspath(ini or BUNDLED_INI))
        system_config = file.find("System_Config", system_config or _DEFAULTS[target.family][0])
        memory_mode = file.find("Memory_Mode", memory_mode or _DEFAULTS[target.family][1])
        system = file.settings(f"System_Config.{system_config}")
        memory = file.settings(f"Memory_Mode.{memory_mode}")
        for key in ("core_clock", *_CHOICES):
            if key not in system | memory:
                section = memory_mode if key in _AREAS else system_config
                raise ValueError(f"{file.name}: {section} does not set {key}")
        options = _parse_flags([flags] if isinstance(flags, str) else flags)
        config = VelaConfig(target, file.name, system_config, memory_mode, system, memory, options)
        if config.memory_of("arena") not in ("Sram", "Dram") or config.memory_of("cache") != "Sram":
            raise ValueError(
                f"memory mode {memory_mode} does not suit system config {system_config}: it puts "
                f"activations in {config.memory_of('arena')}, and their cache in "
                f"{config.memory_of('cache')}"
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

    def bytes_per_cycle(self, memory: str) -> float:
        """Returns the bandwidth that Vela assumes for a kind of memory, such as ``Sram``."""
        bus = 8 if self.system_config.startswith("Ethos_U55") else 16
        scale, ports = (self.system.get(f"{memory}_{k}", 1) for k in ("clock_scale", "ports_used"))
        return max(bus * float(scale) * float(ports), 1e-4)

    def latency(self, memory: str) -> int:
        """Returns the cycles that a kind of memory takes to start a read and then a write."""
        sides = (self.system.get(f"{memory}_{side}_latency", 1) for side in ("read", "write"))
        return int(sum(map(float, sides)))

    def with_options(self, options: dict[str, str | int | bool]) -> VelaConfig:
        """Returns a copy with these options added. Keys are Vela's flags, without the dashes."""
        return replace(self, options=self.options | options)

    def command_line(self) -> list[str]:
        """Returns the flags with which Vela's own command gives the same stream."""
        return [
            f"--accelerator-config={self.target.name}",
            f"--config={self.ini}",
            f"--system-config={self.system_config}",
            f"--memory-mode={self.memory_mode}",
            *(f"--{key}" if v is True else f"--{key}={v}" for key, v in self.options.items()),
        ]

    def core_arguments(self) -> tuple[str, str, str]:
        """Returns the architecture, system text and options text for ``ethosu.regor.compile``."""
        cores = self.target.cores
        system = _as_ini(
            {
                "architecture": {"macs": self.target.macs // cores, "cores": cores},
                "vela": {"system_config_name": self.system_config, "memory_mode_name": "mode"},
                # The name matters: Vela takes the bus width from it.
                f"System_Config.{self.system_config}": self.system,
                "Memory_Mode.mode": self.memory,
            }
        )
        get = self.options.get
        address_space = 1 << self.target.address_bits
        arena = get("arena-cache-size", self.memory.get("arena_cache_size", address_space))
        disabled = [name for flag, name in _FEATURES.items() if get(f"disable-{flag}")]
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


def _as_ini(sections: dict[str, dict]) -> str:
    return "".join(
        f"[{title}]\n" + "".join(f"{key}={value}\n" for key, value in settings.items())
        for title, settings in sections.items()
    )
