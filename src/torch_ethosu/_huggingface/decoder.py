"""A causal language model as a module with ``prefill`` and ``decode``, and the check of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_ethosu._huggingface.attention import Attention, Cache, copy_with_our_attention
from torch_ethosu._huggingface.call import Call, during
from torch_ethosu._huggingface.layers import replace_layers
from torch_ethosu._huggingface.loading import float_copy, refusal

#: A method's name and its arguments.
MethodCall = tuple[str, tuple[Tensor, ...]]

# Logits may differ by this share of the largest. Float rounding gives about a hundredth of it.
_TOLERANCE = 5e-4


def decode_call(token: int, position: int) -> MethodCall:
    return "decode", (torch.tensor([[token]]), torch.tensor([position]))


def calls_for(tokens: Sequence[int], start: int, prefill_length: int) -> Iterator[MethodCall]:
    """Yields the calls that put tokens into the cache, the first of them at position ``start``.

    The last ``prefill`` goes back over tokens that are there already, so nothing is padded. Fewer
    tokens than it takes go through ``decode``.
    """
    if len(tokens) < prefill_length:
        yield from (decode_call(token, start + at) for at, token in enumerate(tokens))
        return
    last = len(tokens) - prefill_length
    for at in (*range(0, last, prefill_length), last):
        positions = torch.arange(start + at, start + at + prefill_length)
        yield "prefill", (torch.tensor([tokens[at : at + prefill_length]]), positions)


def check_logits(model: Any, got: Tensor, want: Tensor) -> None:
    """Raises unless our float module has given the logits of the Hugging Face model."""
    if not want.isfinite().all():
        raise ValueError(f"{type(model).__name__} itself gives NaN or infinity on the calibration")
    error = float((got - want).abs().max() / want.abs().max().clamp_min(1e-30))
    if not error <= _TOLERANCE:
        raise refusal(
            model,
            f"with a KV cache, its logits differ from its own by {error:.2%} of the largest. It "
            "has something besides causal attention over the whole context or a sliding window, "
            "such as recurrent state, attention sinks, a position bias or another mask",
        )


class Decoder(nn.Module):
    """Runs a copy of a Hugging Face model on a cache whose first rows hold a fixed prefix.

    Both methods take tokens [1, n] and their positions [n], and return the logits
    [1, vocabulary] of the token that follows the last.
    """

    def __init__(self, original: Any, context_length: int, prefix: Sequence[int]) -> None:
        super().__init__()
        self.context_length, self.prefix = context_length, list(prefix)
        self.model = copy_with_our_attention(original)
        replace_layers(self.model)
        try:
            self.run([0], 0)  # which makes the caches and the tables
        except NotImplementedError as error:
            raise refusal(original, str(error)) from error
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError) as error:
            raise refusal(original, f"it fails with our layers in place: {error!r}") from error
        if not any(isinstance(module, Attention) for module in self.modules()):
            raise refusal(
                original, "it has no attention, or none that uses transformers' AttentionInterface"
            )
        self.eval().reset()

    def _logits(self, tokens: Tensor, positions: Tensor, is_trial: bool = False) -> Tensor:
        with during(Call(positions, self.context_length, is_trial)):
            return self.model(
                input_ids=tokens, position_ids=positions[None], use_cache=False, return_dict=True
            ).logits

    def prefill(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self._logits(tokens, positions)[:, -1]

    def decode(self, token: Tensor, position: Tensor) -> Tensor:
        return self._logits(token, position)[:, -1]

    def run(self, tokens: Sequence[int], start: int, is_trial: bool = False) -> Tensor:
        """Runs any number of tokens in one call, and returns the logits [1, rows, vocabulary]."""
        positions = torch.arange(start, start + len(tokens))
        return self._logits(torch.tensor([tokens]), positions, is_trial)

    def reset(self) -> None:
        """Leaves only the prefix in the cache."""
        for module in self.modules():
            if isinstance(module, Cache):
                module.stored.zero_()
        if self.prefix:
            self.run(self.prefix, 0)


class Reference:
    """The Hugging Face model's own logits at some places of a text that fills the context."""

    def __init__(self, original: Any, prefix: Sequence[int], tokens: Sequence[int]) -> None:
        self._original, self._tokens = original, tokens
        # The first token and the last two are decoded alone. Those between go in two halves.
        ends = {1, len(tokens) // 2, len(tokens) - 2, len(tokens) - 1, len(tokens)}
        self._ends = sorted(end for end in ends if end > 0)
        rows = [len(prefix) + end - 1 for end in self._ends]
        model = float_copy(original, "eager")
        model.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0][:, rows])
        text = torch.tensor([[*prefix, *tokens]])
        self._logits = model(input_ids=text, use_cache=False, return_dict=True).logits[0]

    def check(self, decoder: Decoder) -> None:
        """Raises unless the decoder gives these logits, when it gets the text in parts."""
        decoder.reset()
        got = [
            decoder.run(self._tokens[start:end], len(decoder.prefix) + start)[0, -1]
            for start, end in zip([0, *self._ends], self._ends, strict=False)
        ]
        decoder.reset()
        check_logits(self._original, torch.stack(got), self._logits)
