"""From a Hugging Face causal language model to a program that generates text."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from torch_ethosu._api.model import CompiledModel
from torch_ethosu._huggingface import loading
from torch_ethosu._huggingface.decoder import Decoder, MethodCall, Reference, calls_for, decode_call
from torch_ethosu._huggingface.extremes import extreme_tokens
from torch_ethosu._huggingface.job import Job, Program
from torch_ethosu._huggingface.prompts import Prompts, Text, eos_tokens
from torch_ethosu._huggingface.smoothing import Trial
from torch_ethosu.backends.compile_spec import EthosUCompileSpec


class LanguageModel(Program):
    """Made by :func:`torch_ethosu.compile_language_model`. It generates text on the emulator.

    Attributes:
        compiled: the ``CompiledModel``, with the methods ``prefill`` and ``decode``.
        prefix: the tokens that the cache starts with. A prompt's first position is their number.
        context_length: the most tokens of prefix, prompt and answer together.
        prefill_length: the number of tokens that ``prefill`` takes.
        tokenizer: the model's tokenizer, or None.
    """

    def __init__(
        self,
        compiled: CompiledModel,
        wide_layers: Sequence[str],
        prompts: Prompts,
        lengths: tuple[int, int],
        eos: set[int],
    ) -> None:
        super().__init__(compiled, wide_layers)
        self.prefix, self.tokenizer = tuple(prompts.prefix), prompts.tokenizer
        self.context_length, self.prefill_length = lengths
        self._prompts, self._eos = prompts, eos
        #: Counts the texts that were started, which all use the one cache.
        self._texts = 0

    def _start(self, prompt: Text) -> list[int]:
        """Returns the tokens of a new text."""
        tokens, room = self._prompts.tokens(prompt), self.context_length - len(self.prefix)
        if not tokens:
            raise ValueError("the prompt is empty")
        if len(tokens) > room:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, and a context of {self.context_length} "
                f"has room for {room} after the prefix"
            )
        self._texts += 1
        return tokens

    def logits(self, text: Text) -> Tensor:
        """Returns the logits [tokens, vocabulary] after each token of a text, from ``decode``."""
        tokens = enumerate(self._start(text), len(self.prefix))
        return torch.cat([self._call(decode_call(token, at)) for at, token in tokens])

    def stream(
        self,
        prompt: Text,
        max_new_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        seed: int = 0,
    ) -> Iterator[int]:
        """Yields each new token as it is chosen. The arguments are those of ``generate``."""
        for name, count in (("max_new_tokens", max_new_tokens), ("top_k", top_k)):
            if count is not None:
                loading.check_count(name, count)
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature is {temperature!r}, and must be 0 or more")
        tokens, random = self._start(prompt), torch.Generator().manual_seed(seed)
        text, first = self._texts, len(self.prefix) + len(tokens)
        last = min(self.context_length, first + (max_new_tokens or self.context_length) - 1)

        def choose(logits: Tensor) -> int:
            if not temperature:
                return int(logits.argmax())
            best, indices = logits.flatten().topk(min(top_k or logits.numel(), logits.numel()))
            weights = ((best - best[0]).double() / temperature).exp()
            return int(indices[torch.multinomial(weights, 1, generator=random)])

        def generated() -> Iterator[int]:
            calls = list(calls_for(tokens, len(self.prefix), self.prefill_length))
            for position in range(first, last + 1):
                if text != self._texts:
                    raise RuntimeError("another text has been started, and has taken the cache")
                token = choose([self._call(call) for call in calls][-1])
                if token in self._eos:
                    return
                yield token
                calls = [decode_call(token, position)]

        return generated()

    def generate(
        self,
        prompt: Text,
        max_new_tokens: int | None = None,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        seed: int = 0,
    ) -> Any:
        """Returns what follows the prompt: text for text, and a list of token ids for token ids.

        It stops before an end-of-text token, or when the context is full.

        Args:
            prompt: what follows the prefix. With a system prompt, text is the user's message.
            max_new_tokens: the most tokens to generate.
            temperature: 0 takes the likeliest token. Above that, tokens are drawn at random.
            top_k: draw only among this many of the likeliest tokens.
            seed: for the draws.
        """
        new = list(
            self.stream(prompt, max_new_tokens, temperature=temperature, top_k=top_k, seed=seed)
        )
        return (
            self.tokenizer.decode(new, skip_special_tokens=True) if isinstance(prompt, str) else new
        )


def _calibration_calls(
    decoder: Decoder, texts: list[list[int]], trials: list[Trial], prefill_length: int
) -> list[MethodCall]:
    """Returns calls that reach each tensor's extremes in both methods, and every position."""
    calls, start = list[MethodCall](), len(decoder.prefix)
    chosen = extreme_tokens(decoder, trials)
    chosen[-1].append(len(texts[-1]) - 1)
    for tokens, rows in zip(texts, chosen, strict=True):
        if rows:
            calls += calls_for(tokens[: max(rows[-1] + 1, prefill_length)], start, prefill_length)
            calls += [decode_call(tokens[row], start + row) for row in rows]
    return calls


def _room(model: Any, context_length: int, prefix: Sequence[int]) -> int:
    """Returns how many tokens fit after the prefix, or raises if the context cannot work."""
    most = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if most and context_length > most:
        raise ValueError(f"context_length is {context_length}, and the model has {most} positions")
    if context_length < len(prefix) + 2:
        raise ValueError(
            f"context_length is {context_length}, which leaves no room after a prefix of "
            f"{len(prefix)} tokens"
        )
    return context_length - len(prefix)


def compile_language_model(
    model: Any,
    context_length: int,
    calibration: str | Iterable[Text],
    target: str | EthosUCompileSpec = "ethos-u85-256",
    *,
    tokenizer: Any = None,
    prefix: Text | None = None,
    system_prompt: str | None = None,
    prefill_length: int = 8,
    activation_bits: Literal[8, 16] = 8,
    plain_calibration: bool = False,
    tie_embeddings: bool | None = None,
    progress: bool = False,
    **options: Any,
) -> LanguageModel:
    """Compiles a Hugging Face causal language model to a program with ``prefill`` and ``decode``.

    Args:
        model: a ``transformers`` model, its name on the hub, or its folder. It is not changed.
        context_length: the rows of the KV cache: the most tokens of prefix, prompt and answer.
        calibration: typical text, some hundred tokens or more: a string, or an iterable of strings
            or of lists of token ids.
        target: the name of an NPU or a chip, or a compile spec.
        tokenizer: one of ``transformers``, or its name. By default the model's own.
        prefix: what every text starts with. It is computed in float, now. By default the model's
            first token. A string follows that token, and a list of token ids replaces it.
        system_prompt: makes the program a chat, whose start is the prefix.
        prefill_length: the number of tokens that one call of ``prefill`` takes.
        activation_bits: 16 gives that many to the cache and to the input of every layer.
        plain_calibration: int8 as ``compile`` gives it, with no smoothing or widening.
        tie_embeddings: whether a head that is tied to the token embedding reads that table, which
            a library then stores once. By default it does on a U85 whose weights are in SRAM.
            With weights in DRAM, it about doubles the head's cycles.
        progress: show progress bars on a terminal.
        options: ``keep_on_cpu``, ``output_dtype``, ``cortex_m_kernels``, and the arguments of
            ``EthosUCompileSpec``, as for ``compile``.

    Raises:
        NotImplementedError: the architecture is not supported. Every model is checked in float.
    """
    loading.check_count("context_length", context_length)
    loading.check_count("prefill_length", prefill_length)
    job = Job(target, activation_bits, plain_calibration, tie_embeddings, progress, options)
    with job.working("Loading"):
        model = loading.load_model(model, "AutoModelForCausalLM")
        loading.check_causal(model)
        tokenizer = loading.load_companion(tokenizer, model, "AutoTokenizer")
        prompts = Prompts(model, tokenizer, prefix, system_prompt)
        room = _room(model, context_length, prompts.prefix)
        texts, prefill_length = prompts.calibration(calibration, room), min(prefill_length, room)
    with job.working("Measuring the float model"):
        decoder = Decoder(model, context_length, prompts.prefix)
        reference = Reference(model, prompts.prefix, texts[-1])
        reference.check(decoder)
        trials: list[Trial] = [
            functools.partial(decoder.run, text, len(prompts.prefix), is_trial=True)
            for text in texts
        ]
        job.prepare(decoder, trials, decoder.reset)
        reference.check(decoder)
        calls = _calibration_calls(decoder, texts, trials, prefill_length)
        eos = eos_tokens(model)
    del model, reference  # a model that was loaded here need not stay in memory
    compiled = job.compile(decoder, calls)
    return LanguageModel(compiled, job.wide_layers, prompts, (context_length, prefill_length), eos)
