"""Takes a float model through torchao's prepare, calibrate and convert steps."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from torch_ethosu.passes.canonicalize.batch_size import FIXED_BATCH_SIZE
from torch_ethosu.passes.fx import state
from torch_ethosu.quantizer.batch_norm_repair import shield_batch_norms
from torch_ethosu.quantizer.quantizer import EthosUQuantizer


def _copy_buffers(module: GraphModule) -> None:
    """Gives an exported module its own buffers, so that calibration leaves the caller's alone."""
    buffers = {name: x.detach() for name, x in module.named_buffers(remove_duplicate=False)}
    for name, buffer in copy.deepcopy(buffers).items():  # one copy keeps their shared storage
        path, _, field = name.rpartition(".")
        setattr(module.get_submodule(path), field, buffer)


def quantize(
    module: GraphModule,
    quantizer: EthosUQuantizer,
    calibration: Iterable[Sequence[Any]],
    fold_quantize: bool = True,
) -> GraphModule:
    """Returns the quantized form of ``exported.module()``, which is modified and cannot be reused.

    State that calibration writes is reset to its initial value before the conversion.
    """
    _copy_buffers(module)
    shield_batch_norms(module)
    module.meta[FIXED_BATCH_SIZE] = True
    prepared = prepare_pt2e(module, quantizer)
    buffers = [prepared.get_buffer(name) for name in state.written_attributes(prepared)]
    initial = [buffer.clone() for buffer in buffers]
    with torch.no_grad():
        for inputs in calibration:
            prepared(*copy.deepcopy(inputs))
        for buffer, value in zip(buffers, initial, strict=True):
            buffer.copy_(value)
    return convert_pt2e(prepared, fold_quantize=fold_quantize)
