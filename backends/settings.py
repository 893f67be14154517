"""What the backend is told about a delegate, and how that is kept in its compile specs."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir.target import Target

#: The key of the compile spec that holds our settings, as JSON, and the version of that JSON.
SETTINGS_KEY, SETTINGS_VERSION = "torch_ethosu", 1
#: The backend takes this one out again, so that no local path is left in the ``.pte``.
DUMP_KEY = "torch_ethosu_dump"
FAST_SCRATCH_KEY = "fast_scratch_size"


@dataclass(frozen=True)
class Settings:
    """All that the backend needs. It travels with each delegate, and ends up in the ``.pte``."""

    target: Target
    vela: VelaConfig | None  # None for plain TOSA
    optimize: str = "speed"
    sram_limit: int | None = None
    weight_bits: int = 8
    self_check: bool = True

    def encode(self) -> bytes:
        return json.dumps(
            {"version": SETTINGS_VERSION, **asdict(self)}, separators=(",", ":")
        ).encode()

    @staticmethod
    def decode(specs: Sequence[Any]) -> Settings:
        found = [spec.value for spec in specs if spec.key == SETTINGS_KEY]
        if not found:
            raise ValueError("these compile specs were not made by torch_ethosu.EthosUCompileSpec")
        fields = json.loads(found[0])
        del fields["version"]
        target = Target(**fields["target"])
        vela = fields["vela"] and VelaConfig(**fields["vela"] | {"target": target})
        return Settings(**fields | {"target": target, "vela": vela})
