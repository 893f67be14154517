"""What a report holds. The fields are the keys of its JSON: a new one needs a default."""

from __future__ import annotations

import dataclasses
import json
import os
import types
import typing
from collections.abc import Callable
from dataclasses import MISSING, asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

from torch_ethosu._support.files import write_atomically
from torch_ethosu.runtime.summary import CpuStep, Port

FORMAT_VERSION = 1
#: An output with less than either is poor.
POOR_DB, POOR_AGREEMENT = 20.0, 0.9


@dataclass(frozen=True)
class System:
    """The system around the NPU, as Vela was told of it."""

    system_config: str
    memory_mode: str
    clock_hz: float
    #: Such as ``Sram``, ``Dram`` or ``OffChipFlash``.
    scratch_memory: str
    weights_memory: str
    #: Whether Vela's estimate assumes a bus twice as wide as the NPU's. See docs/chips.md.
    overstates_bandwidth: bool = False


@dataclass(frozen=True)
class Memory:
    """Sizes in bytes. ``sram_peak`` is whichever kind of scratch the memory mode puts in SRAM."""

    sram_peak: int
    scratch: int
    fast_scratch: int
    planned_arenas: list[int]
    commands: int
    weights: int
    file_size: int
    #: The part of the planned arenas that lasts from call to call.
    state: int = 0
    #: An estimate for ExecuTorch's core, the delegate, the driver and the measured kernels.
    code: int = 0

    @property
    def flash(self) -> int:
        return self.commands + self.weights


@dataclass(frozen=True)
class Part:
    """One of the things that a ``Total`` adds up, such as the scratch."""

    name: str
    size: int


@dataclass(frozen=True)
class Total:
    """The bytes that a program needs of one memory: ``SRAM``, ``DRAM`` or ``Flash``."""

    memory: str
    size: int
    parts: list[Part]
    #: Both are None without a chip, or if the size of its memory is not known.
    capacity: int | None
    fits: bool | None
    #: The CPU kernels whose code is left out, as its size is not known.
    uncounted: list[str]


@dataclass(frozen=True)
class ModuleCost:
    """The NPU's work for one operator, at one line of a module. The model's own name is ''."""

    module: str
    operators: list[str]
    source: str
    cycles: int
    milliseconds: float
    sram_peak: int
    #: ``"MACs"``, ``"flash"``, ``"SRAM"`` or ``"DRAM"``: whichever is busy for longest.
    bound: str = ""
    #: The cycles that it would take if nothing but that were waited for.
    bound_cycles: int = 0
    #: What would make it faster.
    advice: str = ""
    #: The estimated cycles that ``fast_matmul=True`` would save.
    fast_matmul_saving: int = 0


@dataclass(frozen=True)
class Fallback:
    """An operator that runs on the CPU, with the reason and what to try."""

    operator: str
    module: str
    source: str
    count: int
    reason: str
    advice: str
    #: The kind of reason, as docs/partitioning.md lists them. Empty in older reports.
    code: str = ""


@dataclass(frozen=True)
class OutputAccuracy:
    """Real outputs have an SQNR and a cosine; integers and bools, the share that is exact."""

    sqnr_db: float | None
    cosine: float | None
    agreement: float | None

    @property
    def is_poor(self) -> bool:
        if self.sqnr_db is not None:
            return self.sqnr_db < POOR_DB
        return self.agreement is not None and self.agreement < POOR_AGREEMENT


@dataclass(frozen=True)
class LayerAccuracy:
    """One quantized tensor's accuracy.

    ``sqnr_db`` counts all error so far. ``noise_share`` is its part of the worst output's noise.
    """

    operator: str
    module: str
    source: str
    bits: int
    sqnr_db: float
    noise_share: float


@dataclass(frozen=True)
class Accuracy:
    data: str  # "evaluation", "held-out calibration", "calibration" or "example"
    samples: int
    outputs: list[OutputAccuracy]
    layers: list[LayerAccuracy] | None
    #: What the user's metric gave, if there is one and that is a finite number.
    metric: float | None = None


@dataclass(frozen=True)
class QuantizationStep:
    """One step beyond plain calibration. It is not ``applied`` if it did not help."""

    name: str
    applied: bool
    #: What it changed, such as "12 tensors".
    extent: str
    #: The worst output's, in a simulation on the held-out samples. None for a step of a search.
    sqnr_db_before: float | None
    sqnr_db: float | None


@dataclass(frozen=True)
class Quantization:
    """What was done beyond plain calibration."""

    steps: list[QuantizationStep]
    held_out_samples: int
    #: Why no step was tried, unless plain calibration was asked for.
    skipped: str
    min_metric: float | None = None


@dataclass(frozen=True)
class Widening:
    """What ``min_sqnr`` did. The figures are those of the worst output, on held-out samples."""

    min_sqnr: float
    sqnr_db_before: float
    sqnr_db: float
    cycles_before: int
    #: None if the program was good enough as it was.
    cycles_all_16_bit: int | None
    layers: list[str]
    candidates: int


@dataclass(frozen=True)
class Report:
    """A program's figures; ``str()`` gives them as text. Cycles are Vela's estimates."""

    target: str
    system: System | None  # None for plain TOSA
    inputs: list[Port]
    outputs: list[Port]
    delegates: int
    cycles: int
    milliseconds: float
    memory: Memory
    modules: list[ModuleCost]
    fallbacks: list[Fallback]
    accuracy: Accuracy | None
    widening: Widening | None
    warnings: list[str]
    chip: str | None = None
    #: None without a chip, or if nothing is too large but the size of a memory is not known.
    fits: bool | None = None
    #: What the program needs under ExecuTorch, which is what ``fits`` is about.
    totals: list[Total] = dataclasses.field(default_factory=list)
    #: The same for the generated C library. Empty if the program can have none.
    library_totals: list[Total] = dataclasses.field(default_factory=list)
    #: All the CPU's work in order: the fallbacks, and the conversions and copies around the NPU.
    cpu_steps: list[CpuStep] = dataclasses.field(default_factory=list)
    #: None for a model that came quantized.
    quantization: Quantization | None = None
    #: If the methods were named, a report for each. This one is then about the whole program: it
    #: has no inputs, outputs, or modules, and its cycles are for one call of each method.
    methods: dict[str, Report] = dataclasses.field(default_factory=dict)
    #: Where the compiler turned the U85's fast weight decoder off to save flash, the cycles that
    #: layers wait for the standard one. Vela leaves them out of ``cycles``.
    decoder_cycles: int = 0

    def to_json(self) -> str:
        content = {"format_version": FORMAT_VERSION, **asdict(self)}
        return json.dumps(content, indent=1, allow_nan=False) + "\n"

    @staticmethod
    def from_json(text: str | bytes) -> Report:
        content = json.loads(text)
        version = content.get("format_version") if isinstance(content, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(
                f"the report's format_version is {version!r}, and this release reads "
                f"{FORMAT_VERSION}"
            )
        return _parsed(Report, content)

    def to_html(self) -> str:
        """Returns one HTML page, which loads nothing else and runs no script."""
        from torch_ethosu._report import page

        return page.render(self)

    def __str__(self) -> str:
        from torch_ethosu._report import text

        return text.render(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the report as ``.json``, ``.html`` or ``.txt``, by the path's suffix."""
        if (form := FORMS.get(Path(path).suffix.lower())) is None:
            raise ValueError(f"cannot save a report as {path}: name it .json, .html or .txt")
        write_atomically(path, form(self))


FORMS: dict[str, Callable[[Report], str]] = {
    ".html": Report.to_html,
    ".json": Report.to_json,
    ".txt": "{}\n".format,
}


def _parsed(kind: Any, value: Any) -> Any:
    """Builds a value of this type from JSON.

    Unknown keys are skipped, as a later release may add some. A field with a default may be
    missing, as an earlier release did not write it.
    """
    if isinstance(kind, types.UnionType):
        return None if value is None else _parsed(typing.get_args(kind)[0], value)
    if typing.get_origin(kind) is list and isinstance(value, list):
        return [_parsed(typing.get_args(kind)[0], item) for item in value]
    if typing.get_origin(kind) is dict and isinstance(value, dict):
        return {key: _parsed(typing.get_args(kind)[1], item) for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        required = [
            field.name
            for field in fields(kind)
            if field.default is MISSING and field.default_factory is MISSING
        ]
        if missing := [name for name in required if name not in value]:
            raise ValueError(f"the report's {kind.__name__} lacks {', '.join(missing)}")
        present = {name: hint for name, hint in hints.items() if name in value}
        return kind(**{name: _parsed(hint, value[name]) for name, hint in present.items()})
    if type(value) is kind or (kind, type(value)) == (float, int):
        return value
    raise ValueError(f"the report has {value!r:.40} in place of a {kind.__name__}")
