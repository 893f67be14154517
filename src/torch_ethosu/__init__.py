"""An ExecuTorch backend for Arm Ethos-U55, U65 and U85 NPUs.

Names load on first use, so that the command line and the runtime start without importing torch.
The names in ``torch_ethosu.arm``, for scripts that were written for ExecuTorch's Arm backend, can
be imported from here too.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from torch_ethosu import arm

if TYPE_CHECKING:
    from torch_ethosu._api.compile import compile, quantize
    from torch_ethosu._api.model import CompiledModel
    from torch_ethosu._huggingface.language_model import LanguageModel, compile_language_model
    from torch_ethosu._huggingface.whisper import Transcriber, compile_whisper
    from torch_ethosu._report.data import Report
    from torch_ethosu._support.errors import AccuracyError, FlashLimitError, SelfCheckError
    from torch_ethosu._support.warnings import AccuracyWarning, FallbackWarning
    from torch_ethosu.backends.compile_spec import EthosUCompileSpec
    from torch_ethosu.backends.compiler.sram_search import SramLimitError
    from torch_ethosu.backends.delegate.partitioner import EthosUPartitioner
    from torch_ethosu.backends.delegate.quantize_io import (
        IOQuantization,
        TensorQuantization,
        quantize_io,
    )
    from torch_ethosu.backends.vela.run import VelaError
    from torch_ethosu.quantizer.batch_norm_repair import shield_batch_norms
    from torch_ethosu.quantizer.config import (
        QuantizationConfig,
        get_symmetric_a8w4_quantization_config,
        get_symmetric_a16w8_quantization_config,
        get_symmetric_quantization_config,
        get_uint8_io_quantization_config,
    )
    from torch_ethosu.quantizer.quantizer import EthosUQuantizer
    from torch_ethosu.runtime.codegen import UnsupportedProgram, save_library

_MODULES = {
    "_api.compile": "compile quantize",
    "_api.model": "CompiledModel",
    "_huggingface.language_model": "LanguageModel compile_language_model",
    "_huggingface.whisper": "Transcriber compile_whisper",
    "_report.data": "Report",
    "backends.delegate.quantize_io": "IOQuantization TensorQuantization quantize_io",
    "backends.compile_spec": "EthosUCompileSpec",
    "backends.compiler.sram_search": "SramLimitError",
    "backends.delegate.partitioner": "EthosUPartitioner",
    "_support.warnings": "AccuracyWarning FallbackWarning",
    "_support.errors": "AccuracyError FlashLimitError SelfCheckError",
    "backends.vela.run": "VelaError",
    "quantizer.config": "QuantizationConfig get_symmetric_a8w4_quantization_config "
    "get_symmetric_a16w8_quantization_config get_symmetric_quantization_config "
    "get_uint8_io_quantization_config",
    "quantizer.batch_norm_repair": "shield_batch_norms",
    "quantizer.quantizer": "EthosUQuantizer",
    "runtime.codegen": "UnsupportedProgram save_library",
}
_SUBMODULES = ("rules", "runtime", "testing")

__all__ = [
    "AccuracyError",
    "AccuracyWarning",
    "CompiledModel",
    "EthosUCompileSpec",
    "EthosUPartitioner",
    "EthosUQuantizer",
    "FallbackWarning",
    "FlashLimitError",
    "IOQuantization",
    "LanguageModel",
    "QuantizationConfig",
    "Report",
    "SelfCheckError",
    "SramLimitError",
    "TensorQuantization",
    "Transcriber",
    "UnsupportedProgram",
    "VelaError",
    "compile",
    "compile_language_model",
    "compile_whisper",
    "get_symmetric_a8w4_quantization_config",
    "get_symmetric_a16w8_quantization_config",
    "get_symmetric_quantization_config",
    "get_uint8_io_quantization_config",
    "quantize",
    "quantize_io",
    "save_library",
    "shield_batch_norms",
]

sys.meta_path.append(arm.ModulePaths)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _MODULES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    if name in arm.__all__ or name in arm.LEFT_OUT:
        return getattr(arm, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES, *arm.__all__]
