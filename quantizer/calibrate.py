"""The steps from a float model to a converted one, for the tester and the one-call flow."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from torch_ethosu.quantizer.quantizer import EthosUQuantizer

_BATCH_NORMS = (
    torch.ops.aten.batch_norm.default,
    torch.ops.aten._native_batch_norm_legit_no_training.default,
)


def _shield_batch_norms(module: GraphModule) -> None:
    """torchao folds a batch norm even into a layer whose result or weights have another reader.

    That changes what the model computes. An alias hides them all, and our quantizer folds the rest.
    """
    for node in list(module.graph.nodes):
        if node.target in _BATCH_NORMS:
            with module.graph.inserting_before(node):
                alias = module.graph.call_function(torch.ops.aten.alias.default, (node.args[0],))
            alias.meta = dict(node.all_input_nodes[0].meta)
            node.update_arg(0, alias)
    module.recompile()


def _own_buffers(module: GraphModule) -> None:
    """An exported module shares its buffers with the caller's, and calibration writes them."""
    for owner in module.modules():
        for name, buffer in list(owner.named_buffers(recurse=False)):
            setattr(owner, name, buffer.detach().clone())


def quantize(
    module: GraphModule,
    quantizer: EthosUQuantizer,
    calibration: Iterable[Sequence[Any]],
    fold_quantize: bool = True,
) -> GraphModule:
    """Prepares, calibrates, rewinds and converts ``exported.module()``, which it uses up."""
    _own_buffers(module)
    _shield_batch_norms(module)
    prepared = prepare_pt2e(module, quantizer)
    writes = prepared.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    targets = (write.args[0] for write in writes)
    state = [prepared.get_buffer(node.target) for node in targets if node.op == "get_attr"]
    initial = [buffer.clone() for buffer in state]
    with torch.no_grad():
        for inputs in calibration:
            prepared(*copy.deepcopy(inputs))
        for buffer, value in zip(state, initial, strict=True):
            buffer.copy_(value)
    return convert_pt2e(prepared, fold_quantize=fold_quantize)


@contextlib.contextmanager
def without_torch_warnings() -> Iterator[None]:
    """Those about torch's own code, or about what we have seen to."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        warnings.filterwarnings("ignore", "Mutation on a buffer")  # it keeps its initial value
        yield
