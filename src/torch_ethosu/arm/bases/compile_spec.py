"""The members of the Arm backend's compile specs that do not change what we compile."""

from __future__ import annotations

import abc
import enum
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from torch_ethosu.arm.bases.no_effect import warn_of_no_effect
from torch_ethosu.arm.bases.pipeline_config import ArmPassPipelineConfig
from torch_ethosu.arm.bases.specification import TosaSpecification

_Spec = TypeVar("_Spec", bound="ArmCompileSpec")
#: The attributes that can be set and have no effect, each with the name to warn of and the reason.
_WITHOUT_EFFECT = {
    "tosa_debug_mode": (
        "dump_debug_info",
        "the report, and the .ir file of dump_intermediate_artifacts_to, always give each "
        "operator's source",
    ),
    "delegate_mutable_buffers": (
        "set_delegate_mutable_buffers",
        "state stays in the program's own buffers, so the firmware needs no persistent region",
    ),
    "preserve_io_quantization": (
        "preserve_io_quantization",
        "an integer delegate always takes and gives quantized values",
    ),
    "tosa_dev_mode": ("tosa_dev_mode", "only the released TOSA 1.0 is written"),
}


@dataclass(frozen=True)
class VelaExternalBlockPlacements:
    """Names of files for the commands and the weights. A compile spec refuses any but None."""

    cmd_data: str | None = None
    weight_data: str | None = None

    def to_block_placements(self) -> dict[str, str]:
        """Returns the names that are set, by their blocks."""
        return {block: name for block, name in asdict(self).items() if name is not None}


def _tosa_spec_of(target: str) -> TosaSpecification:
    """Returns the TOSA that an NPU takes, or that a TOSA target's name says."""
    if target.startswith("ethos-"):
        last = "cf" if target.startswith("ethos-u85") else "u55"
        return TosaSpecification("1.0", ["INT", "int16", "int4", last])
    version, *extras = target.strip().lower()[len("tosa-") :].split("+")
    return TosaSpecification(version, [x.upper() if x in ("int", "fp") else x for x in extras])


class ArmCompileSpec(abc.ABC):
    """The base of ``EthosUCompileSpec``. ``target`` is an NPU's full name, or TOSA's as given."""

    class DebugMode(enum.Enum):
        JSON = 1
        TOSA = 2

    _dump_folder: str | None
    tosa_debug_mode: DebugMode | None = None
    delegate_mutable_buffers: bool = False
    preserve_io_quantization: bool = False
    tosa_dev_mode: bool | None = None
    external_block_placements = VelaExternalBlockPlacements()

    def __init__(self, target: str, external_block_placements: Any = None) -> None:
        self._tosa_spec = _tosa_spec_of(target)
        if external_block_placements is not None:
            self.external_block_placements = external_block_placements

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _WITHOUT_EFFECT and value:
            warn_of_no_effect(*_WITHOUT_EFFECT[name])
        if name == "external_block_placements" and any(
            getattr(value, block, None) for block in ("cmd_data", "weight_data")
        ):
            raise NotImplementedError(
                "external_block_placements is not supported: blocks stay in the .pte"
            )
        super().__setattr__(name, value)

    @property
    def tosa_spec(self) -> TosaSpecification:
        """The TOSA profile and extensions that the target takes."""
        return self._tosa_spec

    @abc.abstractmethod
    def dump_intermediate_artifacts_to(self, output_path: Any) -> Any: ...

    @property
    def path_for_intermediates(self) -> str | None:
        """The folder of ``dump_intermediate_artifacts_to``, as an absolute path."""
        return self._dump_folder

    @path_for_intermediates.setter
    def path_for_intermediates(self, path: Any) -> None:
        self.dump_intermediate_artifacts_to(path)

    def set_pass_pipeline_config(self, config: ArmPassPipelineConfig) -> None:
        """Warns that it has no effect."""
        warn_of_no_effect(
            "set_pass_pipeline_config",
            "softmax, leaky ReLU, masks and attention each have one lowering, and masks may hold "
            "-inf",
        )

    def dump_debug_info(self: _Spec, debug_mode: DebugMode | None) -> _Spec:
        """Warns that a mode has no effect, and returns this spec."""
        self.tosa_debug_mode = debug_mode
        return self

    def set_delegate_mutable_buffers(self: _Spec, enabled: bool = True) -> _Spec:
        """Warns that enabling it has no effect, and returns this spec."""
        self.delegate_mutable_buffers = enabled
        return self
