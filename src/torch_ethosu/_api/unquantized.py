"""What ``compile`` does in place of quantization, for TOSA's float profile."""

from __future__ import annotations

import torch
from torch.fx import GraphModule

from torch_ethosu._api.method_sources import MethodSources
from torch_ethosu._api.source import Source
from torch_ethosu.backends.delegate.build import Options
from torch_ethosu.backends.delegate.unquantized import canonicalize_module
from torch_ethosu.passes.fx.methods import merge


def check_arguments(options: Options, activation_bits: int, quantizer: object) -> None:
    """Raises for an argument of ``compile`` that asks for quantization."""
    given = {
        "activation_bits": activation_bits != 8,
        "quantizer": quantizer is not None,
        "input_dtype": options.input_dtype is not torch.float32,
        "output_dtype": options.output_dtype is not torch.float32,
    }
    if names := [name for name, is_given in given.items() if is_given]:
        raise ValueError(
            f"{options.spec.target} is not quantized: leave out {' and '.join(names)}, or "
            "compile for TOSA-1.0+INT"
        )


def canonical_module(source: Source | MethodSources, self_check: bool) -> GraphModule:
    """Returns the canonical float model, with all its methods in one graph."""
    if isinstance(source, Source):
        return canonicalize_module(source.module(), self_check)
    modules = source.modules().items()
    return merge({name: canonicalize_module(each, self_check) for name, each in modules})[0]
