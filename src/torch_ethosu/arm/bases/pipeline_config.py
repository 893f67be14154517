"""The argument of ``set_pass_pipeline_config``. It chooses among lowerings that we do not have."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any


class SoftmaxDecompositionConfig(Enum):
    MASKED = 1
    STABLE = 2


class LeakyReLULoweringConfig(Enum):
    TABLE = 1
    DECOMPOSE = 2


class SDPASafeSoftmaxGuardPolicy(Enum):
    PRESERVE = 1
    REMOVE = 2
    AUTO = 3
    REMOVE_WHEN_PROVEN = 3  # its name in ExecuTorch 1.5


@dataclass
class QuantizeInfConfig:
    """The finite values that the Arm backend puts in place of infinities."""

    neg_inf: float = -256.0
    pos_inf: float = 255.0


@dataclass
class ArmPassPipelineConfig:
    """Choices for the Arm backend's passes."""

    softmax: SoftmaxDecompositionConfig = SoftmaxDecompositionConfig.MASKED
    leaky_relu: LeakyReLULoweringConfig = LeakyReLULoweringConfig.DECOMPOSE
    quantize_inf: QuantizeInfConfig = field(default_factory=QuantizeInfConfig)
    sdpa_safe_softmax_guard: SDPASafeSoftmaxGuardPolicy = SDPASafeSoftmaxGuardPolicy.PRESERVE

    def is_default(self) -> bool:
        """Returns whether nothing differs from a config that was made without arguments."""
        return self == type(self)()

    def to_dict(self) -> dict[str, Any]:
        """Returns the config as plain values, with each choice by its name."""
        return {key: getattr(value, "name", value) for key, value in asdict(self).items()}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> ArmPassPipelineConfig:
        """Returns the config that ``to_dict`` gave. A missing key keeps its default."""
        chosen = {
            key: type(default)[data[key]]
            for key, default in vars(cls()).items()
            if isinstance(default, Enum) and data.get(key)
        }
        infinities = QuantizeInfConfig(**data.get("quantize_inf") or {})
        return cls(**chosen, quantize_inf=infinities)  # type: ignore[arg-type]

    def serialize(self) -> bytes:
        """Returns the config as JSON."""
        return json.dumps(self.to_dict()).encode()
