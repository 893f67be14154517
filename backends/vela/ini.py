"""Finds, reads and checks a vela.ini."""

from __future__ import annotations

import configparser
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path

#: The file that comes with Vela, and ours. A program stores these names, and no local path.
BUNDLED_INI, CHIPS_INI = "Arm/vela.ini", "torch_ethosu/chips.ini"
_MEMORIES = ("Sram", "Dram", "OnChipFlash", "OffChipFlash")
_PORTS = ("Axi0", "Axi1")
AREAS = ("const_mem_area", "arena_mem_area", "cache_mem_area")
CHOICES = {"axi0_port": _MEMORIES, "axi1_port": _MEMORIES, **dict.fromkeys(AREAS, _PORTS)}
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
_SPELLINGS = {key.lower(): key for key in (*CHOICES, *_NUMBERS)}


def _velas_own(name: str) -> Path | None:
    package = importlib.util.find_spec("ethosu")
    folders = package.submodule_search_locations if package else None
    paths = (Path(folder, "config_files", name) for folder in folders or ())
    return next((path for path in paths if path.is_file()), None)


def _find_ini(name: str) -> Path:
    """Returns the file of this name that comes with us or with Vela, or else the user's own."""
    if name == CHIPS_INI:
        return Path(__file__).with_name("chips.ini")
    path = _velas_own(name) or Path(name).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"the Vela configuration file {name!r} does not exist")
    return path


def name_for_vela(name: str) -> str:
    """Returns the name by which Vela's command line finds the same file."""
    if name == CHIPS_INI:
        return os.fspath(_find_ini(name))
    # Vela looks for FOLDER/FILE only among its own files.
    is_mistaken = len(Path(name).parts) == 2 and not name.startswith(("/", ".", "~"))
    return os.path.join(os.curdir, name) if is_mistaken and not _velas_own(name) else name


def _match_ignoring_case(wanted: str, names: Sequence[str]) -> str | None:
    """Returns ``wanted`` if it is among the names, or else the first that differs only in case."""
    if wanted in names:
        return wanted
    return next((name for name in names if name.lower() == wanted.lower()), None)


class Ini:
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

    def names(self, kind: str) -> list[str]:
        """Returns the names of the sections of a kind, such as ``Memory_Mode``."""
        titles = (title.partition(".") for title in self.sections)
        return [rest for first, _, rest in titles if first.lower() == kind.lower()]

    def find(self, kind: str, name: str | None, defaults: Sequence[str]) -> str:
        """Returns the name of a section of this kind, as the file spells it.

        Without a name, it is the first of the defaults that the file has, or else its only one.
        """
        names, what = self.names(kind), kind.lower().replace("_", " ")
        for wanted in [name.strip()] if name else defaults:
            if found := _match_ignoring_case(wanted, names):
                return found
        if not name and len(names) == 1:
            return names[0]
        problem = f"unknown {what} {name!r}" if name else f"name a {what}"
        raise ValueError(f"{problem}; {self.name} has {', '.join(names) or 'none'}")

    def check_architecture(self, expected: dict[str, int], target_name: str) -> None:
        """Raises ValueError if an ``[architecture]`` section describes another NPU.

        Vela's command line would let that section override the target.
        """
        title = _match_ignoring_case("architecture", list(self.sections))
        for key, text in self.sections[title].items() if title else ():
            if key not in expected:
                raise ValueError(
                    f"{self.name}: in [{title}], {key!r} is not a setting that Vela knows"
                )
            if text.strip("\"'") != str(expected[key]):
                raise ValueError(
                    f"{self.name}: [{title}] has {key}={text}, but the target {target_name} has "
                    f"{key}={expected[key]}. Name the file's NPU as the target"
                )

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
        if key in CHOICES:
            for choice in CHOICES[key]:
                if choice.lower() == text.lower():
                    return key, choice
            raise ValueError(f"{where} {key} is {text!r}, not one of {', '.join(CHOICES[key])}")
        try:
            number = float(text)
        except ValueError:
            number = -1
        if not 0 <= number < float("inf"):
            raise ValueError(f"{where} {key} is {text!r}, which is not a number from 0 up")
        return key, str(int(number)) if number.is_integer() else repr(number)
