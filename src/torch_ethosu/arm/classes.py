"""The Arm backend's classes and functions that stand on ours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import Node
from torchao.quantization.pt2e import quantizer as torchao_quantizer

from torch_ethosu.arm.bases.no_effect import warn_of_no_effect
from torch_ethosu.arm.bases.specification import TosaSpecification
from torch_ethosu.backends.compile_spec import EthosUCompileSpec
from torch_ethosu.backends.delegate.backend import TorchEthosUBackend
from torch_ethosu.backends.delegate.partitioner import EthosUPartitioner
from torch_ethosu.quantizer import annotate, selection
from torch_ethosu.quantizer.config import QuantizationConfig
from torch_ethosu.quantizer.quantizer import EthosUQuantizer

# One backend and one partitioner serve every target.
EthosUBackend = TOSABackend = TorchEthosUBackend
TOSAPartitioner = EthosUPartitioner
QuantizationSpec = torchao_quantizer.QuantizationSpec
NodeFinder = selection.NodeFinder
is_annotated, mark_node_as_annotated = annotate.is_annotated, annotate.mark_as_annotated


class TosaCompileSpec(EthosUCompileSpec):
    """A compile spec whose target is TOSA itself, such as ``TOSA-1.0+INT`` or ``TOSA-1.0+FP``."""

    def __init__(self, tosa_spec: TosaSpecification | str) -> None:
        parsed = TosaSpecification.create_from_string(str(tosa_spec))
        if parsed.version.minor:
            raise NotImplementedError(f"{parsed} is not a target: only TOSA 1.0 is written")
        super().__init__("+".join(["TOSA-1.0", *parsed.profiles]))
        self._tosa_spec = parsed
        if parsed.is_U55_subset:
            warn_of_no_effect("+u55", "for the TOSA that a U55 takes, dump an NPU target's files")


class TOSAQuantizationConfig(QuantizationConfig):
    """A config that ``set_io`` reads as the Arm backend does."""

    describes_io_nodes = True


class TOSAQuantizer(EthosUQuantizer):
    """The quantizer, made from a compile spec or from a ``TosaSpecification``."""

    def __init__(
        self,
        compile_spec_or_tosa_spec: EthosUCompileSpec | TosaSpecification,
        use_composable_quantizer: bool = True,
    ) -> None:
        spec = compile_spec_or_tosa_spec
        if isinstance(spec, TosaSpecification):
            spec = TosaCompileSpec(spec)
        super().__init__(_checked(spec), use_composable_quantizer)


def _checked(spec: Any) -> EthosUCompileSpec:
    if not isinstance(spec, EthosUCompileSpec):
        kind = f"{type(spec).__module__}.{type(spec).__name__}"
        raise TypeError(f"expected a compile spec of torch_ethosu, not a {kind}")
    return spec


def create_partitioner(
    compile_spec: EthosUCompileSpec, additional_checks: Sequence[Any] | None = None
) -> EthosUPartitioner:
    """Returns the partitioner for a compile spec."""
    return EthosUPartitioner(compile_spec, additional_checks)


def create_quantizer(compile_spec: EthosUCompileSpec) -> EthosUQuantizer:
    """Returns the quantizer for a compile spec. It has no config yet."""
    kind = TOSAQuantizer if isinstance(compile_spec, TosaCompileSpec) else EthosUQuantizer
    return kind(_checked(compile_spec))


def is_output_annotated(node: Node) -> bool:
    """Returns whether a quantizer has given the node's result a spec."""
    return is_annotated(node) and node.meta[annotate.ANNOTATION].output_qspec is not None
