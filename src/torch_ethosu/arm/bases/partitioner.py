"""The attributes of the Arm backend's partitioners that scripts read."""

from __future__ import annotations

from typing import Any

from torch_ethosu.arm.bases.specification import TosaSpecification


class PartitionerAttributes:
    """A base of ``EthosUPartitioner``. These are read-only, so that a change is never lost."""

    compile_spec: Any
    _additional_checks: tuple[Any, ...]

    @property
    def additional_checks(self) -> tuple[Any, ...]:
        return self._additional_checks

    @property
    def tosa_spec(self) -> TosaSpecification:
        return self.compile_spec.tosa_spec

    @property
    def intermediate_path(self) -> str | None:
        return self.compile_spec.path_for_intermediates

    @property
    def delegate_mutable_buffers(self) -> bool:
        return self.compile_spec.delegate_mutable_buffers
