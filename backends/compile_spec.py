"""The compile spec: which NPU and memory system to compile for, and with which options."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Literal

from executorch.exir.backend.compile_spec_schema import CompileSpec

from torch_ethosu.backends.settings import DUMP_KEY, SETTINGS_KEY, Settings
from torch_ethosu.backends.vela.chips import Chip, load_system
from torch_ethosu.backends.vela.ini import BUNDLED_INI
from torch_ethosu.passes.ir.target import Profile


class EthosUCompileSpec:
    """The NPU and the system around it.

    Args:
        target: an NPU, such as ``ethos-u55-128`` or ``u85-256``; a chip, such as ``himax-we2``,
            which also sets the system; or ``TOSA-1.0+INT`` or ``TOSA-1.0+FP``, for which the
            delegates hold TOSA. ``torch-ethosu targets`` lists them.
        system_config, memory_mode: sections of ``config_ini``. Each NPU family has a default, and
            a file's only section needs no name.
        extra_flags: Vela's own flags, such as ``--disable-cascading``.
        config_ini: a vendor's ``vela.ini``, or one that comes with Vela.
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
        *,
        optimize: Literal["speed", "size"] = "speed",
        sram_limit: int | None = None,
        flash_limit: int | None = None,
        weight_bits: int = 8,
        self_check: bool = True,
        fast_matmul: bool = False,
    ) -> None:
        blocks = ("cmd_data", "weight_data")
        if any(getattr(external_block_placements, block, None) for block in blocks):
            raise NotImplementedError(
                "external_block_placements is not supported: blocks stay in the .pte"
            )
        if optimize not in ("speed", "size"):
            raise ValueError(f"optimize is {optimize!r}, and must be 'speed' or 'size'")
        for name, limit in (("sram_limit", sram_limit), ("flash_limit", flash_limit)):
            if limit is not None and not (isinstance(limit, int) and 0 < limit < 2**32):
                raise ValueError(f"{name} is {limit!r}, and must be a number of bytes below 4 GiB")
        if weight_bits not in range(2, 9):
            raise ValueError(f"weight_bits is {weight_bits!r}, and must be from 2 to 8")
        if fast_matmul not in (True, False):
            raise ValueError(f"fast_matmul is {fast_matmul!r}, and must be True or False")
        fast_matmul = bool(fast_matmul)
        npu, self._chip, vela = load_system(
            target, system_config, memory_mode, extra_flags or (), config_ini
        )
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

    @property
    def target(self) -> str:
        """The full name of the NPU or of plain TOSA, such as ``ethos-u55-128``."""
        return self._settings.target.name

    @property
    def compiler_flags(self) -> list[str]:
        """The same settings as flags of Vela's command line."""
        return self._settings.vela.command_line() if self._settings.vela else []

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

    def __repr__(self) -> str:
        return f"EthosUCompileSpec({' '.join(self.compiler_flags) or self.target})"


# The functions below are for this package's other layers. They are not public API.


def settings_of(spec: EthosUCompileSpec) -> Settings:
    """Returns the validated settings that a compile spec holds."""
    return spec._settings


def chip_of(spec: EthosUCompileSpec) -> Chip | None:
    """Returns the chip that a compile spec's target named, if it named one."""
    return spec._chip


def dump_folder_of(spec: EthosUCompileSpec) -> str | None:
    """Returns the folder that was given to ``dump_intermediate_artifacts_to``."""
    return spec._dump_folder


def with_settings(spec: EthosUCompileSpec, **changes: Any) -> EthosUCompileSpec:
    """Returns a copy of a compile spec in which these fields of ``Settings`` are replaced."""
    changed = copy.copy(spec)
    changed._settings = dataclasses.replace(spec._settings, **changes)
    return changed


def delegate_specs_of(spec: EthosUCompileSpec) -> list[CompileSpec]:
    """Returns a new list of the key-value pairs that ExecuTorch passes to the backend."""
    specs = [
        CompileSpec("target", spec.target.encode()),
        CompileSpec(SETTINGS_KEY, spec._settings.encode()),
    ]
    if spec._dump_folder:
        specs.append(CompileSpec(DUMP_KEY, os.fsencode(spec._dump_folder)))
    return specs
