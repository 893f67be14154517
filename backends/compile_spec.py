"""The compile spec: which NPU and memory system to compile for, and with which options."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal, SupportsIndex

import torch_ethosu._support.dependencies

from executorch.exir.backend.compile_spec_schema import CompileSpec

from torch_ethosu.arm.bases.compile_spec import ArmCompileSpec
from torch_ethosu.arm.bases.no_effect import warn_of_no_effect
from torch_ethosu.backends.settings import DUMP_KEY, PRINT_KEY, SETTINGS_KEY, Settings
from torch_ethosu.backends.vela.chips import Chip, load_system
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.flags import Flags, checked_words, parse_flags
from torch_ethosu.backends.vela.ini import BUNDLED_INI
from torch_ethosu.passes.ir.target import Profile


class _FlagList(list[str]):
    """A list that refuses a flag where it is added. Values are checked when the spec is used."""

    def append(self, flag: str) -> None:
        self.extend([flag])

    def insert(self, index: SupportsIndex, flag: str) -> None:
        checked_words([flag])
        super().insert(index, flag)

    def extend(self, flags: Iterable[str]) -> None:
        added = [flags] if isinstance(flags, str) else list(flags)
        checked_words(added)
        super().extend(added)


def _check_bytes(name: str, limit: object) -> None:
    if limit is not None and not (isinstance(limit, int) and 0 < limit < 2**32):
        raise ValueError(f"{name} is {limit!r}, and must be a number of bytes below 4 GiB")


def _with_flags(config: VelaConfig, flags: Flags) -> VelaConfig:
    """Returns the config that an edited command line of ``config`` describes."""
    before = parse_flags(config.command_line()).system
    changed = {
        name: values[-1]
        for name, given in flags.system.items()
        if (values := [value for value in given if value not in before[name]])
    }
    if "accelerator-config" in changed:
        raise ValueError("compiler_flags cannot change the NPU: make a compile spec for it")
    if changed:
        system_config = changed.get("system-config", config.system_config)
        memory_mode = changed.get("memory-mode", config.memory_mode)
        ini = changed.get("config", config.ini)
        config = VelaConfig.load(config.target, system_config, memory_mode, (), ini)
    return dataclasses.replace(config, options=flags.options)


class EthosUCompileSpec(ArmCompileSpec):
    """The NPU and the system around it.

    Args:
        target: an NPU, such as ``ethos-u55-128`` or ``u85-256``; a chip, such as ``himax-we2``,
            which also sets the system; or ``TOSA-1.0+INT`` or ``TOSA-1.0+FP``, for which the
            delegates hold TOSA. ``torch-ethosu targets`` lists them.
        system_config, memory_mode: sections of ``config_ini``. Each NPU family has a default, and
            a file's only section needs no name.
        extra_flags: Vela's own flags, such as ``--disable-cascading``.
        config_ini: a vendor's ``vela.ini``, or one that comes with Vela.
        max_scratch_size: bytes of scratch that the firmware has for a delegate, in SRAM or DRAM.
            If the usual program needs more, a slower one is made, or the compile fails.
        optimize: ``"size"`` takes the least SRAM, and ``"speed"`` the fewest cycles.
        sram_limit: bytes. The fastest program that fits is made, or the compile fails.
        flash_limit: bytes of weights and commands. ``compile`` and ``quantize`` make the most
            accurate program that fits, or fail. The partitioner can only check it.
        weight_bits: below 8, weights are rounded further, so that they compress into less flash.
        self_check: check the result of each stage of the compiler, and stop if one is wrong.
        fast_matmul: on a U55 or U65, run products of two activations, as in attention, on the MAC
            array. It has met no hardware: see docs/fast-matmul.md. Other targets ignore it.
    """

    def __init__(
        self,
        target: str,
        system_config: str | None = None,
        memory_mode: str | None = None,
        extra_flags: Sequence[str] | None = None,
        config_ini: str | os.PathLike[str] | None = BUNDLED_INI,
        external_block_placements: Any = None,
        max_scratch_size: int | None = None,
        *,
        optimize: Literal["speed", "size"] = "speed",
        sram_limit: int | None = None,
        flash_limit: int | None = None,
        weight_bits: int = 8,
        self_check: bool = True,
        fast_matmul: bool = False,
    ) -> None:
        if optimize not in ("speed", "size"):
            raise ValueError(f"optimize is {optimize!r}, and must be 'speed' or 'size'")
        _check_bytes("sram_limit", sram_limit)
        _check_bytes("flash_limit", flash_limit)
        if weight_bits not in range(2, 9):
            raise ValueError(f"weight_bits is {weight_bits!r}, and must be from 2 to 8")
        if fast_matmul not in (True, False):
            raise ValueError(f"fast_matmul is {fast_matmul!r}, and must be True or False")
        fast_matmul = bool(fast_matmul)
        flags = checked_words(extra_flags or ())
        npu, self._chip, vela = load_system(target, system_config, memory_mode, flags, config_ini)
        super().__init__(npu.name if npu.is_npu else target, external_block_placements)
        if flash_limit is not None and vela is None:
            raise ValueError("flash_limit needs an NPU as the target: Vela compresses the weights")
        if weight_bits != 8 and npu.profile is Profile.FP:
            raise ValueError(f"weight_bits needs quantized weights, and {npu.name} has float ones")
        budget = self._chip.sram[0] if self._chip and self._chip.sram else None
        self._settings = Settings(
            npu,
            vela,
            optimize,
            sram_limit,
            weight_bits,
            bool(self_check),
            fast_matmul,
            budget,
            flash_limit,
        )
        self._dump_folder: str | None = None
        self._take_flags(parse_flags(flags))
        self._flags = _FlagList([*vela.command_line(), *self._printing] if vela else [])
        #: ``_flags`` as it was when it was last read. The user may edit that list at any time.
        self._flags_read = list(self._flags)
        self.max_scratch_size = max_scratch_size

    def _take_flags(self, flags: Flags) -> None:
        """Keeps the flags that make Vela print, and warns of those that change nothing."""
        self._printing = flags.printing
        for name, reason in flags.without_effect.items():
            warn_of_no_effect(f"--{name}", reason)
        if self._settings.vela is None and (flags.options or flags.printing or flags.system):
            warn_of_no_effect("a flag for Vela", f"Vela does not run for {self.target}")

    def _current_settings(self) -> Settings:
        """Returns the settings, after applying any edit of ``compiler_flags``."""
        if self._flags != self._flags_read:
            flags, vela = parse_flags(self._flags), self._settings.vela
            if vela:
                self._settings = dataclasses.replace(self._settings, vela=_with_flags(vela, flags))
            self._take_flags(flags)
            self._flags_read = list(self._flags)
        return self._settings

    @property
    def target(self) -> str:
        """The full name of the NPU or of plain TOSA, such as ``ethos-u55-128``."""
        return self._settings.target.name

    @property
    def compiler_flags(self) -> list[str]:
        """The same settings as flags of Vela's command line. Editing the list changes them."""
        return self._flags

    @compiler_flags.setter
    def compiler_flags(self, flags: Iterable[str]) -> None:
        self._flags = _FlagList(checked_words(flags))

    @property
    def max_scratch_size(self) -> int | None:
        """The most bytes of scratch that a delegate may need."""
        return self._settings.max_scratch_size

    @max_scratch_size.setter
    def max_scratch_size(self, size: int | None) -> None:
        if isinstance(size, bool):
            raise ValueError(f"max_scratch_size is {size}, and must be a number of bytes")
        _check_bytes("max_scratch_size", size)
        if size is not None and self._settings.vela is None:
            warn_of_no_effect("max_scratch_size", f"no memory is planned for {self.target}")
        self._settings = dataclasses.replace(self._settings, max_scratch_size=size)

    @property
    def fast_matmul(self) -> bool:
        """Whether products may run as convolutions: it was asked for, on a U55 or U65."""
        settings = settings_of(self)
        return settings.fast_matmul and not settings.target.has_native_matmul

    @property
    def self_check(self) -> bool:
        """Whether each stage of a compile is checked."""
        return settings_of(self).self_check

    def dump_intermediate_artifacts_to(
        self, output_path: str | os.PathLike[str] | None
    ) -> EthosUCompileSpec:
        """Sets a folder that receives three files for each delegate, and returns this spec.

        NAME.tosa is Vela's input, NAME.flags its command line, and NAME.ir the graph as text.
        """
        self._dump_folder = None if output_path is None else os.path.abspath(output_path)
        return self

    def __copy__(self) -> EthosUCompileSpec:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _flags=_FlagList(self._flags))
        return twin

    def __eq__(self, other: object) -> bool:
        """Returns whether both specs give the same program, files and printed text."""
        if not isinstance(other, EthosUCompileSpec):
            return NotImplemented
        ours, theirs = (
            (spec._current_settings(), spec._chip, spec._dump_folder, spec._printing)
            for spec in (self, other)
        )
        return ours == theirs

    def __hash__(self) -> int:
        return hash(self.target)  # the only setting that cannot be changed

    def __repr__(self) -> str:
        return f"{type(self).__name__}({' '.join(self.compiler_flags) or self.target})"


# The functions below are for this package's other layers. They are not public API.


def settings_of(spec: EthosUCompileSpec) -> Settings:
    """Returns the validated settings that a compile spec holds."""
    return spec._current_settings()


def chip_of(spec: EthosUCompileSpec) -> Chip | None:
    """Returns the chip that a compile spec's target named, if it named one."""
    return spec._chip


def with_settings(spec: EthosUCompileSpec, **changes: Any) -> EthosUCompileSpec:
    """Returns a copy of a compile spec in which these fields of ``Settings`` are replaced."""
    settings, changed = settings_of(spec), copy.copy(spec)
    changed._settings = dataclasses.replace(settings, **changes)
    return changed


def without_output(spec: EthosUCompileSpec) -> EthosUCompileSpec:
    """Returns a copy of a compile spec with which the backend neither writes files nor prints."""
    quiet = with_settings(spec).dump_intermediate_artifacts_to(None)
    quiet._printing = ()
    return quiet


def delegate_specs_of(spec: EthosUCompileSpec) -> list[CompileSpec]:
    """Returns a new list of the key-value pairs that ExecuTorch passes to the backend."""
    specs = [
        CompileSpec("target", spec.target.encode()),
        CompileSpec(SETTINGS_KEY, settings_of(spec).encode()),
    ]
    if spec._dump_folder:
        specs.append(CompileSpec(DUMP_KEY, os.fsencode(spec._dump_folder)))
    if spec._printing:
        specs.append(CompileSpec(PRINT_KEY, " ".join(spec._printing).encode()))
    return specs
