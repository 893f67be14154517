"""The settings that the backend compiles a delegate with, and their encoding as compile specs."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir.target import Target

#: The key of the compile spec that holds our settings, as JSON, and the version of that JSON.
SETTINGS_KEY, SETTINGS_VERSION = "torch_ethosu", 1
#: The key of the dump folder. The backend removes it, so that no local path is stored.
DUMP_KEY = "torch_ethosu_dump"
#: The key of the flags that make Vela print. The backend removes it too.
PRINT_KEY = "torch_ethosu_print"
#: The key under which the backend tells the runtime the size of the fast scratch.
FAST_SCRATCH_KEY = "fast_scratch_size"


@dataclass(frozen=True)
class Settings:
    """Everything that the backend needs. It is stored with each delegate in the ``.pte``."""

    target: Target
    vela: VelaConfig | None  # None for plain TOSA
    optimize: str = "speed"
    sram_limit: int | None = None
    weight_bits: int = 8
    self_check: bool = True
    fast_matmul: bool = False
    #: The SRAM that a chip has for the NPU. Unlike ``sram_limit``, exceeding it is no error.
    sram_budget: int | None = None
    flash_limit: int | None = None
    max_scratch_size: int | None = None

    def encode(self) -> bytes:
        """Returns the settings as JSON."""
        fields: dict[str, Any] = {"version": SETTINGS_VERSION, **asdict(self)}
        # Keys that were added within this version are written only where they are set.
        for key in ("fast_matmul", "sram_budget", "flash_limit", "max_scratch_size"):
            if not fields[key]:
                del fields[key]
        if self.vela and not self.vela.memory_mode_ini:
            del fields["vela"]["memory_mode_ini"]
        return json.dumps(fields, separators=(",", ":")).encode()

    @staticmethod
    def decode(specs: Sequence[Any]) -> Settings:
        """Returns the settings that a delegate's compile specs hold."""
        found = [spec.value for spec in specs if spec.key == SETTINGS_KEY]
        if not found:
            raise ValueError("these compile specs were not made by torch_ethosu.EthosUCompileSpec")
        fields = json.loads(found[0])
        if (version := fields.pop("version", None)) != SETTINGS_VERSION:
            raise ValueError(
                f"the compile spec has format version {version!r}, and this release of "
                f"torch_ethosu reads version {SETTINGS_VERSION}: use the release that wrote it"
            )
        target = Target(**fields["target"])
        vela = VelaConfig(**fields["vela"] | {"target": target}) if fields["vela"] else None
        return Settings(**fields | {"target": target, "vela": vela})
