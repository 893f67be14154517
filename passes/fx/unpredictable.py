"""Recognises the calls whose result their operands do not determine, such as random ones."""

from __future__ import annotations

import torch
from torch.fx import Node

from torch_ethosu._support.compat import OpOverload, name_of, schema_of
from torch_ethosu.passes.fx.nodes import aten, bind, operator_of

UNINITIALIZED = (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.empty_permuted.default),
    *(aten.empty_like.default, aten.new_empty.default, aten.new_empty_strided.default),
)
# An operator that may draw random numbers draws none if one of these arguments is false or zero.
_SWITCHES = ("train", "training", "dropout", "dropout_p")
_ORDERING = ("topk", "sort", "argsort", "kthvalue", "median", "nanmedian", "mode")
_SCATTERING = ("scatter", "index_put", "index_copy", "put", "max_unpool2d", "max_unpool3d")


def breaks_ties(node: Node) -> bool:
    """Returns whether a call may choose among equal elements, or among writes to one index.

    PyTorch does not specify the choice, and its kernels for the CPU and for a GPU differ.
    """
    op = operator_of(node)
    return isinstance(op, OpOverload) and name_of(op).rstrip("_") in (*_ORDERING, *_SCATTERING)


def is_random(node: Node) -> bool:
    """Returns whether a call draws random numbers, which dropout in eval mode does not."""
    op = operator_of(node)
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    names = (argument.name for argument in schema_of(op).arguments)
    given = dict(zip(names, bind(op, node.args, node.kwargs)[0], strict=False))
    switches = (*_SWITCHES, "p") if "train" in given else _SWITCHES
    return all(given.get(name) != 0 for name in switches)
