"""The interface of ``executorch.backends.arm``, for scripts that were written for it.

All that the core does not need is here. ``torch_ethosu`` gives these names too, and so do the Arm
backend's module paths below it, such as ``torch_ethosu.tosa.compile_spec``. Names load on first
use.

May import: arm.bases, backends, backends.delegate, quantizer.
"""

from __future__ import annotations

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

_MODULES = {
    "bases.compile_spec": "ArmCompileSpec VelaExternalBlockPlacements",
    "bases.no_effect": "NoEffectWarning",
    "bases.pipeline_config": "ArmPassPipelineConfig LeakyReLULoweringConfig QuantizeInfConfig "
    "SDPASafeSoftmaxGuardPolicy SoftmaxDecompositionConfig",
    "bases.specification": "TosaSpecification",
    "classes": "EthosUBackend NodeFinder TOSABackend TOSAPartitioner TOSAQuantizationConfig "
    "QuantizationSpec TOSAQuantizer TosaCompileSpec create_partitioner create_quantizer "
    "is_annotated is_output_annotated mark_node_as_annotated",
}
__all__ = sorted(name for names in _MODULES.values() for name in names.split())

_REASONS = {
    "VGF is not a target": "VGFQuantizationConfig VgfBackend VgfCompileSpec VgfPartitioner "
    "VgfQuantizer get_vgf_snorm_quantization_config",
    "no Ethos-U has the MXFP types": "MXFPOpConfig to_mxfp",
    "there are no export recipes: use torch_ethosu.compile": "ArmRecipeProvider ArmRecipeType",
}
#: The Arm backend's public names that have no counterpart, each with the reason. They can be
#: imported, so that a script for several targets still runs for an Ethos-U.
LEFT_OUT = {name: reason for reason, names in _REASONS.items() for name in names.split()}

#: The Arm backend's packages, each with those of its modules that scripts import from.
_PATHS = {
    "ao_ext": "mxfp",
    "common": "arm_compile_spec pipeline_config",
    "ethosu": "backend compile_spec partitioner",
    "quantizer": "arm_quantizer arm_quantizer_utils quantization_config",
    "recipes": "arm_recipe_provider arm_recipe_types",
    "tosa": "backend compile_spec partitioner specification",
    "util": "_factory",
    "vgf": "backend compile_spec partitioner",
}


@functools.cache
def _left_out(name: str) -> type:
    """Returns a class that gives the reason when it is called, or asked for a member."""
    message = f"torch_ethosu has no {name}: {LEFT_OUT[name]}"

    class Refusing(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(message)

        def __getattr__(cls, member: str) -> NoReturn:
            raise AttributeError(message)

    return Refusing(name, (), {"__doc__": message})


def __getattr__(name: str) -> Any:
    if name in LEFT_OUT:
        return _left_out(name)
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "LEFT_OUT"]


def public_name(module: str, name: str) -> Any:
    """Returns a public class or function of ``torch_ethosu``, as an attribute of ``module``."""
    package = sys.modules["torch_ethosu"]
    if name in (*package.__all__, *__all__, *LEFT_OUT):
        return getattr(package, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class ModulePaths:
    """An import finder that makes the modules of ``_PATHS``. Each has every public name."""

    @classmethod
    def find_spec(cls, name: str, *_: Any) -> ModuleSpec | None:
        top, package, module = [*name.split(".", 2), "", ""][:3]
        if top != "torch_ethosu" or package not in _PATHS:
            return None
        if module and module not in _PATHS[package].split():
            return None
        return ModuleSpec(name, cls, is_package=not module)  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        names = {*sys.modules["torch_ethosu"].__all__, *__all__} - {"compile"}  # a builtin's name
        lookup = functools.partial(public_name, module.__name__)
        vars(module).update(__all__=sorted(names), __getattr__=lookup)
