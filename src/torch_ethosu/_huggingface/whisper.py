"""From Whisper to a program that transcribes speech."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torch_ethosu._api.model import CompiledModel
from torch_ethosu._huggingface import loading
from torch_ethosu._huggingface.attention import (
    ATTRIBUTE,
    Cache,
    CrossAttention,
    copy_with_our_attention,
)
from torch_ethosu._huggingface.call import Call, during
from torch_ethosu._huggingface.decoder import MethodCall, check_logits, decode_call
from torch_ethosu._huggingface.job import Job, Program
from torch_ethosu._huggingface.layers import replace_layers
from torch_ethosu._huggingface.prompts import eos_tokens
from torch_ethosu._huggingface.smoothing import Trial
from torch_ethosu.backends.compile_spec import EthosUCompileSpec

#: The encoder has a position for every two frames of features, and a frame every 10 ms.
_POSITIONS_PER_SECOND, _FRAMES_PER_POSITION = 50, 2


def _shortened(model: Any, positions: int) -> Any:
    """Gives a copy of Whisper an encoder with only its first positions, and returns it."""
    encoder = model.model.encoder
    encoder.embed_positions = nn.Embedding.from_pretrained(
        encoder.embed_positions.weight[:positions].clone()
    )
    encoder.config.max_source_positions = encoder.max_source_positions = positions
    return model


class Whisper(nn.Module):
    """Runs a copy of Whisper. ``encode`` fills the caches that ``decode`` attends to."""

    def __init__(self, original: Any, context_length: int, positions: int) -> None:
        super().__init__()
        self.context_length = context_length
        self.model = _shortened(copy_with_our_attention(original), positions)
        replace_layers(self.model)
        for attention in self._cross_attentions():
            depths = (attention.head_dim, attention.head_dim)
            attention.add_module(ATTRIBUTE, CrossAttention(attention.num_heads, depths, positions))
            # Only ``encode`` runs these two layers.
            attention.key_proj, attention.value_proj = attention.k_proj, attention.v_proj
            attention.k_proj = attention.v_proj = nn.Identity()
        self.eval()

    def _cross_attentions(self) -> list[Any]:
        return [layer.encoder_attn for layer in self.model.model.decoder.layers]

    def _encode(self, features: Tensor, call: Call) -> None:
        with during(call):
            hidden = self.model.model.encoder(features, return_dict=True).last_hidden_state
            for each in self._cross_attentions():
                getattr(each, ATTRIBUTE).store(each.key_proj(hidden), each.value_proj(hidden))

    def _logits(self, tokens: Tensor, call: Call) -> Tensor:
        assert call.positions is not None
        with during(call):
            hidden = self.model.model.decoder(
                input_ids=tokens,
                position_ids=call.positions[None],
                encoder_hidden_states=torch.zeros(1, 1, self.model.config.d_model),  # is not read
                use_cache=False,
                return_dict=True,
            ).last_hidden_state
            return self.model.proj_out(hidden)

    def encode(self, features: Tensor) -> None:
        self._encode(features, Call())

    def decode(self, token: Tensor, position: Tensor) -> Tensor:
        return self._logits(token, Call(position, self.context_length))[:, -1]

    def trial(self, features: Tensor, tokens: Sequence[int]) -> Tensor:
        """Returns the logits after each token of a transcript, and leaves the caches alone."""
        self._encode(features, encoding := Call(is_trial=True))
        decoding = Call(torch.arange(len(tokens)), self.context_length, True, encoding.shared)
        return self._logits(torch.tensor([tokens]), decoding)

    def reset(self) -> None:
        for module in self.modules():
            if isinstance(module, Cache):
                module.stored.zero_()


@dataclass(frozen=True)
class _Search:
    """Whisper's greedy search, without timestamps."""

    prompt: list[int]
    eos: set[int]
    suppressed: list[int]
    suppressed_at_first: list[int]
    context_length: int

    @staticmethod
    def of(model: Any, language: str, task: str, context_length: int) -> _Search:
        config = model.generation_config

        def setting(name: str) -> Any:
            return getattr(config, name, None)

        prompt = [model.config.decoder_start_token_id]
        if setting("lang_to_id") and setting("task_to_id"):
            if f"<|{language}|>" not in config.lang_to_id:
                known = " ".join(sorted(name.strip("<|>") for name in config.lang_to_id))
                raise ValueError(f"language is {language!r}, and must be one of {known}")
            if task not in config.task_to_id:
                raise ValueError(f"task is {task!r}, and must be {' or '.join(config.task_to_id)}")
            prompt += [config.lang_to_id[f"<|{language}|>"], config.task_to_id[task]]
        elif (language, task) != ("en", "transcribe"):
            raise ValueError("this model names no languages or tasks: it only transcribes English")
        tokens = range(model.config.vocab_size)
        suppressed = [x for x in setting("suppress_tokens") or () if x in tokens]
        if (no_timestamps := setting("no_timestamps_token_id")) is not None:
            prompt.append(no_timestamps)
            suppressed += tokens[no_timestamps + 1 :]
        if not len(prompt) < context_length <= model.config.max_target_positions:
            raise ValueError(
                f"context_length is {context_length}, and must be from {len(prompt) + 1} to "
                f"{model.config.max_target_positions}"
            )
        at_first = [x for x in setting("begin_suppress_tokens") or () if x in tokens]
        return _Search(prompt, eos_tokens(model), suppressed, at_first, context_length)

    def run(self, call: Callable[[MethodCall], Any], features: Tensor) -> list[int]:
        """Returns the transcript's tokens, given a function that calls a method."""
        call(("encode", (features,)))
        tokens = list(self.prompt)
        for position in range(self.context_length):
            logits = call(decode_call(tokens[position], position))[0].clone()
            if position + 1 < len(self.prompt):
                continue
            logits[self.suppressed] = -torch.inf
            if len(tokens) == len(self.prompt):
                logits[self.suppressed_at_first] = -torch.inf
            if (token := int(logits.argmax())) in self.eos:
                break
            tokens.append(token)
        return tokens[len(self.prompt) :]


def _features(clip: Any, extractor: Any, positions: int) -> Tensor:
    """Returns the log-mel features [1, bins, frames] of a clip that is padded with silence."""
    try:
        samples = torch.as_tensor(clip).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"a clip must be an array of samples, not {type(clip).__name__}") from error
    if samples.dtype is torch.int16:
        samples = samples / 32768
    if samples.dim() != 1 or not samples.is_floating_point() or not samples.isfinite().all():
        raise ValueError(
            "a clip must be one channel of int16 samples or of finite float ones, "
            f"not {samples.dtype} of {list(samples.shape)}"
        )
    rate, most = extractor.sampling_rate, positions * _FRAMES_PER_POSITION * extractor.hop_length
    if not 0 < len(samples) <= most:
        raise ValueError(
            f"the clip has {len(samples) / rate:.2f} seconds at {rate} Hz, and must have more "
            f"than 0 and at most {most / rate:g}"
        )
    found = extractor(
        samples.float().numpy(), sampling_rate=rate, max_length=most, return_tensors="pt"
    )
    return found["input_features"].contiguous()


class Transcriber(Program):
    """Made by :func:`torch_ethosu.compile_whisper`. It transcribes speech on the emulator.

    Attributes:
        compiled: the ``CompiledModel``, with the methods ``encode`` and ``decode``.
        prompt: the tokens that ``decode`` must be given first, after each ``encode``.
        tokenizer: the model's tokenizer, or None.
    """

    def __init__(
        self,
        compiled: CompiledModel,
        wide_layers: Sequence[str],
        search: _Search,
        features: Callable[[Any], Tensor],
        tokenizer: Any,
    ) -> None:
        super().__init__(compiled, wide_layers)
        self.prompt, self.tokenizer = tuple(search.prompt), tokenizer
        self._search, self._features = search, features

    def features(self, clip: Any) -> Tensor:
        """Returns the input of ``encode`` for a clip of 16 kHz samples."""
        return self._features(clip)

    def tokens(self, clip: Any) -> list[int]:
        """Returns the token ids of a clip's transcript. It ends early if the context is full."""
        return self._search.run(self._call, self.features(clip))

    def transcribe(self, clip: Any) -> str:
        """Returns the text of a clip: one channel at 16 kHz, as int16 or as floats from -1 to 1."""
        if self.tokenizer is None:
            raise ValueError("text needs a tokenizer: compile with processor=, or use tokens()")
        return self.tokenizer.decode(self.tokens(clip), skip_special_tokens=True).strip()


def compile_whisper(
    model: Any,
    context_length: int,
    calibration: Iterable[Any],
    target: str | EthosUCompileSpec = "ethos-u85-256",
    *,
    processor: Any = None,
    seconds: int | None = None,
    language: str = "en",
    task: Literal["transcribe", "translate"] = "transcribe",
    activation_bits: Literal[8, 16] = 8,
    plain_calibration: bool = False,
    tie_embeddings: bool | None = None,
    progress: bool = False,
    **options: Any,
) -> Transcriber:
    """Compiles Whisper to a program with ``encode`` and ``decode``.

    Args:
        model: a ``WhisperForConditionalGeneration``, its name on the hub, or its folder.
        context_length: the most tokens of a transcript, with the four that start it.
        calibration: a few clips of typical speech, each as ``Transcriber.transcribe`` takes it.
        processor: a ``WhisperProcessor``, or its name. By default the model's own.
        seconds: the longest clip. By default the model's own window, which is 30. A shorter one
            takes far less time and memory, but is not what Whisper was trained on.
        language: the code of the spoken language.

    The other arguments are those of ``compile_language_model``.
    """
    transformers = loading.import_transformers()
    loading.check_count("context_length", context_length)
    job = Job(target, activation_bits, plain_calibration, tie_embeddings, progress, options)
    with job.working("Loading"):
        model = loading.load_model(model, "AutoModelForSpeechSeq2Seq")
        if not isinstance(model, transformers.WhisperForConditionalGeneration):
            raise loading.refusal(model, "compile_whisper takes WhisperForConditionalGeneration")
        search = _Search.of(model, language, task, context_length)
        positions = most = model.config.max_source_positions
        if seconds is not None:
            loading.check_count("seconds", seconds)
            if (positions := seconds * _POSITIONS_PER_SECOND) > most:
                window = most / _POSITIONS_PER_SECOND
                raise ValueError(f"seconds is {seconds}, and the model's window is {window:g}")
        processor = loading.load_companion(processor, model, "WhisperProcessor")
        extractor = getattr(processor, "feature_extractor", None)
        extractor = extractor or transformers.WhisperFeatureExtractor(model.config.num_mel_bins)
        features_of = functools.partial(_features, extractor=extractor, positions=positions)
        if not (clips := [features_of(clip) for clip in calibration]):
            raise ValueError("the calibration data is empty")

    with job.working("Measuring the float model"):
        whisper = Whisper(model, context_length, positions)

        def call(method_call: MethodCall) -> Any:
            return getattr(whisper, method_call[0])(*method_call[1])

        texts = [(search.prompt + search.run(call, x))[:context_length] for x in clips]
        calls: list[list[MethodCall]] = [
            [("encode", (x,)), *(decode_call(token, at) for at, token in enumerate(text))]
            for x, text in zip(clips, texts, strict=True)
        ]
        trials: list[Trial] = [
            functools.partial(whisper.trial, *pair) for pair in zip(clips, texts, strict=True)
        ]
        job.prepare(whisper, trials)
        reference = _shortened(loading.float_copy(model, "eager"), positions)
        want = reference(clips[0], decoder_input_ids=torch.tensor(texts[:1]), use_cache=False)
        check_logits(model, torch.cat(list(map(call, calls[0]))[1:]), want.logits[0])
        whisper.reset()
    compiled = job.compile(whisper, [each for clip in calls for each in clip])
    tokenizer = getattr(processor, "tokenizer", None)
    return Transcriber(compiled, job.wide_layers, search, features_of, tokenizer)
