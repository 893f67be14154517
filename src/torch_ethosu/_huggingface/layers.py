"""The modules that replace a model's linear layers, token embedding and rotary embedding."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_ethosu._huggingface.call import current_call
from torch_ethosu._huggingface.loading import import_transformers

_LARGEST_WEIGHT = 127
ROW_SCALE = 1 / _LARGEST_WEIGHT


def _frozen(x: Tensor) -> nn.Parameter:
    return nn.Parameter(x.detach(), requires_grad=False)


class Affine(nn.Module):
    """``x * gain + offset`` along the last axis. It is the identity until ``set`` is called."""

    gain: Tensor | None
    offset: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("gain", None)
        self.register_buffer("offset", None)

    def set(self, gain: Tensor, offset: Tensor | None = None) -> None:
        self.gain, self.offset = gain, offset

    def forward(self, x: Tensor) -> Tensor:
        x = x if self.gain is None else x * self.gain
        return x if self.offset is None else x + self.offset


class Smoothing(Affine):
    """Evens out the channels of a tensor that is about to be rounded to 8 bits."""


class Projection(nn.Module):
    """A linear layer with a smoothed input. Layers that read one tensor smooth it once."""

    def __init__(self, weight: Tensor, bias: Tensor | None, is_head: bool) -> None:
        super().__init__()
        self.weight, self.bias = _frozen(weight), None if bias is None else _frozen(bias)
        self.is_head = is_head
        #: Of the layers that read one tensor, only the first has it.
        self.smoothing: Smoothing | None = Smoothing()
        #: The key under which that layer shares the smoothed tensor.
        self.input_key: int | None = None

    def absorb(self, scales: Tensor, shifts: Tensor) -> None:
        """Makes the layer give its old result from ``(x - shifts) / scales``."""
        shifted = self.weight @ shifts
        self.bias = _frozen(shifted if self.bias is None else self.bias + shifted)
        self.weight = _frozen(self.weight * scales)

    def forward(self, x: Tensor) -> Tensor:
        call = current_call()
        if self.is_head and not call.is_trial and x.shape[-2] > 1:
            x = x[..., -1:, :]
        if self.smoothing is not None:
            call.shared[self.input_key] = self.smoothing(x)
        return F.linear(call.shared[self.input_key], self.weight, self.bias)


class Rows(nn.Module):
    """A table of values from -1 to 1, which is stored in 8 bits with a scale of ``ROW_SCALE``."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.table = _frozen(table)

    def forward(self, indices: Tensor) -> Tensor:
        return F.embedding(indices, self.table)


class TokenEmbedding(nn.Module):
    """An embedding with a scale for each row: a few large rows would cost the others their bits."""

    scales: Tensor

    def __init__(self, original: nn.Embedding) -> None:
        super().__init__()
        # Calling it takes in what a subclass adds, such as Gemma's factor.
        table = original(torch.arange(original.num_embeddings)[None])[0]
        scales = table.abs().amax(1, keepdim=True)
        self.register_buffer("scales", scales.clamp_min(1e-3 * scales.max() + 1e-30))
        self.rows = Rows(table.div_(self.scales))
        #: Undoes the smoothing of a head whose weights it shares.
        self.columns = Affine()

    def tie(self, head: Projection) -> bool:
        """Rounds a smoothed head's weights, and makes the same integers the table.

        Returns False, and changes nothing, unless the embeddings are a multiple of the head's
        weights from before smoothing.
        """
        assert head.smoothing is not None and head.smoothing.gain is not None
        gain, weight, table = head.smoothing.gain, head.weight, self.rows.table
        if weight.shape != table.shape:
            return False
        row = int(self.scales.argmax())
        factor = (table[row] * self.scales[row]).norm() / (weight[row] * gain).norm()
        errors = torch.mul(weight, gain * factor).div_(self.scales).sub_(table).abs_()
        if not errors.max() < ROW_SCALE / 100:
            return False
        largest = weight.abs().amax(1, keepdim=True).clamp_min(1e-30)
        rounded = torch.div(weight, largest * ROW_SCALE).round_().mul_(ROW_SCALE)
        head.weight, self.rows.table = _frozen(rounded * largest), _frozen(rounded)
        self.scales = largest
        self.columns.set(gain * factor)
        return True

    @property
    def weight(self) -> Tensor:
        """Some models ask it for its type or its device."""
        return self.rows.table

    def forward(self, tokens: Tensor) -> Tensor:
        return self.columns(self.rows(tokens) * F.embedding(tokens, self.scales))


class RotaryTable(nn.Module):
    """Looks up the sines and cosines of each position. Their angles would need over 16 bits."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.original = original
        #: The names of the tables for each kind of layer, which the first call makes.
        self.names: dict[str, list[str]] = {}

    def _tabulate(self, kind: str, x: Tensor, *args: Any, **kwargs: Any) -> None:
        positions = torch.arange(current_call().context_length)[None]
        early = self.original(x, positions[:, :2], *args, **kwargs)
        tables = self.original(x, positions, *args, **kwargs)
        if not isinstance(tables, tuple) or any(table.dim() != 3 for table in tables):
            raise NotImplementedError("its rotary embedding is not a pair of sines and cosines")
        if not all(torch.allclose(a, b[:, :2]) for a, b in zip(early, tables, strict=True)):
            raise NotImplementedError(
                "its rotary embedding changes with the length of the text. Use a context_length "
                "within the one that it was first trained for"
            )
        self.names[kind] = [f"table_{len(self.names)}_{index}" for index in range(len(tables))]
        for name, table in zip(self.names[kind], tables, strict=True):
            self.register_buffer(name, table[0].detach().clone())

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if (kind := repr((args, kwargs))) not in self.names:
            self._tabulate(kind, x, *args, **kwargs)
        return tuple(F.embedding(position_ids, getattr(self, name)) for name in self.names[kind])


def replace_layers(model: Any) -> None:
    """Replaces the model's linear layers, its token embedding and its rotary embeddings."""
    transposed_linear = import_transformers().pytorch_utils.Conv1D
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()

    def replacement(module: Any) -> nn.Module | None:
        if type(module) is nn.Linear:
            return Projection(module.weight, module.bias, module is head)
        if type(module) is transposed_linear:
            return Projection(module.weight.T.contiguous(), module.bias, module is head)
        if module is embedding and isinstance(module, nn.Embedding):
            return TokenEmbedding(module)
        return RotaryTable(module) if type(module).__name__.endswith("RotaryEmbedding") else None

    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if (new := replacement(child)) is not None:
                setattr(parent, name, new)


def projections(model: nn.Module) -> list[Projection]:
    return [module for module in model.modules() if isinstance(module, Projection)]


def tie_embedding(model: nn.Module) -> bool:
    """Has the token embedding read the smoothed head's weights, and returns whether it can."""
    heads = [x for x in projections(model) if x.is_head]
    embeddings = [x for x in model.modules() if isinstance(x, TokenEmbedding)]
    return len(heads) == len(embeddings) == 1 and embeddings[0].tie(heads[0])
