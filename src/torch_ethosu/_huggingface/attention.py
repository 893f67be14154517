"""Attention with a cache of fixed size, which plugs into Hugging Face's ``AttentionInterface``."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn

from torch_ethosu._huggingface.call import current_call
from torch_ethosu._huggingface.layers import Affine, Smoothing
from torch_ethosu._huggingface.loading import float_copy, import_transformers

_IMPLEMENTATION = "torch_ethosu"
#: The attribute of a Hugging Face attention module that holds ours.
ATTRIBUTE = "core"


class Cache(nn.Module):
    """One layer's keys or values."""

    stored: Tensor

    def __init__(self, shape: tuple[int, ...], axis: int) -> None:
        super().__init__()
        self.axis = axis
        self.register_buffer("stored", torch.zeros(shape))

    def forward(self, rows: Tensor, positions: Tensor | None = None) -> Tensor:
        """Writes rows at these positions, or else all rows, and returns the whole cache."""
        call = current_call()
        if positions is None:
            return call.shared.setdefault(self, rows) if call.is_trial else self.stored.copy_(rows)
        write = self.stored.index_copy if call.is_trial else self.stored.index_copy_
        return write(self.axis, positions, rows)

    def read(self) -> Tensor:
        return current_call().shared.get(self, self.stored)


def _merged(x: Tensor) -> Tensor:
    """Turns [1, heads, rows, depth] into [1, rows, heads * depth]."""
    return x.transpose(1, 2).flatten(2)


def _split(x: Tensor, heads: int) -> Tensor:
    """Turns [1, rows, heads * depth] into [1, heads, rows, depth]."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def _visible(window: int | None) -> Tensor:
    """Returns which rows of the cache each token attends to. Rows of earlier texts lie later."""
    call = current_call()
    assert call.positions is not None
    window = window if window and window < call.context_length else None
    if (key := ("mask", window)) not in call.shared:
        columns, rows = torch.arange(call.context_length), call.positions[:, None]
        causal = columns <= rows
        call.shared[key] = causal & (columns + window > rows) if window else causal
    return call.shared[key]


class Attention(nn.Module):
    """Attention on smoothed queries, keys and values.

    With a ``length`` it has a cache. Values are stored transposed, as the NPU's matrix product
    wants the summed axis last in both operands.
    """

    def __init__(self, heads: int, depths: tuple[int, int], length: int, cap: float | None = None):
        super().__init__()
        #: The heads of the keys and values, and the limit of Gemma 2's scores.
        self.heads, self.depths, self.cap = heads, depths, cap
        self.queries, self.keys, self.values = Smoothing(), Smoothing(), Smoothing()
        #: Undoes the smoothing of the values.
        self.result = Affine()
        if length:
            self.key_cache = Cache((1, heads, length, depths[0]), axis=2)
            self.value_cache = Cache((1, heads, depths[1], length), axis=3)

    def _smoothed(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return _split(self.keys(keys), self.heads), _split(self.values(values), self.heads).mT

    def _operands(
        self, key: Tensor, value: Tensor, window: int | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Returns all keys, all values transposed, and the mask."""
        keys, values = self._smoothed(_merged(key), _merged(value))
        if (positions := current_call().positions) is None:
            return keys, values, None
        keys, values = self.key_cache(keys, positions), self.value_cache(values, positions)
        return keys, values, _visible(window)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, scaling: float, window: int | None
    ) -> Tensor:
        """Takes [1, heads, rows, depth], and returns [1, rows, heads, depth]."""
        keys, values, visible = self._operands(key, value, window)
        _, heads, rows, depth = query.shape
        # The heads that share a key become more rows, so that the cache is not copied.
        queries = _split(self.queries(_merged(query) * scaling), heads)
        scores = queries.reshape(1, self.heads, -1, depth) @ keys.mT
        if self.cap:
            scores = (scores / self.cap).tanh() * self.cap
        if visible is not None:
            by_head = torch.where(visible, scores.reshape(1, heads, rows, -1), -math.inf)
            scores = by_head.reshape(scores.shape)
        mixed = (scores.softmax(-1) @ values.mT).reshape(1, heads, rows, -1)
        return self.result(_merged(mixed)).unflatten(2, (heads, -1))


class CrossAttention(Attention):
    """Attention to an encoder's output, whose keys and values are stored once."""

    def store(self, keys: Tensor, values: Tensor) -> None:
        """Fills the cache from [1, length, heads * depth]."""
        keys, values = self._smoothed(keys, values)
        self.key_cache(keys)
        self.value_cache(values)

    def _operands(self, *_: Any) -> tuple[Tensor, Tensor, None]:
        return self.key_cache.read(), self.value_cache.read(), None


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Runs the module's ``Attention``, which the first call makes from the shapes that it sees."""
    if not hasattr(module, ATTRIBUTE):
        depths, length = (key.shape[3], value.shape[3]), current_call().context_length
        module.add_module(ATTRIBUTE, Attention(key.shape[1], depths, length, softcap).eval())
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    return getattr(module, ATTRIBUTE)(query, key, value, scaling, sliding_window), None


def copy_with_our_attention(model: Any) -> Any:
    """Returns a float copy of the model whose attention layers call ``Attention``."""
    import_transformers().AttentionInterface.register(_IMPLEMENTATION, _attend)
    return float_copy(model, _IMPLEMENTATION)
