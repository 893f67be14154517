"""The steps from a wrapped model to its program, which language models and Whisper share."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torch_ethosu._api.compile import compile
from torch_ethosu._api.model import CompiledModel
from torch_ethosu._huggingface.decoder import MethodCall
from torch_ethosu._huggingface.layers import tie_embedding
from torch_ethosu._huggingface.precision import needing_16_bits, quantizer_for
from torch_ethosu._huggingface.smoothing import Trial, smooth
from torch_ethosu._support import progress as _progress
from torch_ethosu._support.lock import TORCH_STATE
from torch_ethosu.backends.compile_spec import EthosUCompileSpec, settings_of
from torch_ethosu.backends.settings import Settings

#: The arguments of ``compile`` that are passed on. All others are the compile spec's.
_COMPILE_OPTIONS = ("keep_on_cpu", "input_dtype", "output_dtype", "cortex_m_kernels")


def _may_tie(settings: Settings, is_plain: bool, asked: bool | None) -> bool:
    """Returns whether tied embeddings are to be stored once, or raises if that is asked in vain."""
    if settings.vela and settings.target.has_native_matmul and not is_plain:
        # From DRAM, a MATMUL reads its table at half the rate at which weights stream.
        return settings.vela.memory_of("const") == "Sram" if asked is None else asked
    if asked:
        raise ValueError("tie_embeddings=True needs an Ethos-U85, and no plain_calibration")
    return False


class Job:
    """The options of one compile, which are checked at once, and what is chosen on the way."""

    def __init__(
        self,
        target: str | EthosUCompileSpec,
        activation_bits: int,
        is_plain: bool,
        tie_embeddings: bool | None,
        progress: bool,
        options: dict[str, Any],
    ) -> None:
        if activation_bits not in (8, 16):
            raise ValueError(f"activation_bits is {activation_bits!r}, and must be 8 or 16")
        self._options = {name: options.pop(name) for name in _COMPILE_OPTIONS if name in options}
        if not isinstance(target, EthosUCompileSpec):
            target = EthosUCompileSpec(target, **options)
        elif options:
            raise TypeError(f"the target is a compile spec, so give {', '.join(options)} to that")
        self._spec, self._bits = target, activation_bits
        self._is_plain, self._progress = is_plain, progress
        self._must_tie = bool(tie_embeddings)
        self._may_tie = _may_tie(settings_of(target), is_plain, tie_embeddings)
        #: The names, in the Hugging Face model, of the linear layers that were given 16-bit inputs.
        self.wide_layers: list[str] = []

    @contextlib.contextmanager
    def working(self, stage: str) -> Iterator[None]:
        """Runs float models in this context, and leaves the caller's PyTorch state as it was."""
        with (
            TORCH_STATE,
            _progress.showing(self._progress),
            _progress.stage(stage),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
        ):
            yield

    def prepare(
        self, module: nn.Module, trials: list[Trial], prefix: Callable[[], None] | None = None
    ) -> None:
        """Smooths the module, and chooses its types. ``prefix`` computes the cache's first rows."""
        if self._is_plain:
            self._options["activation_bits"] = self._bits
            return
        smooth(module, trials, prefix)
        if prefix:
            prefix()
        wide = set(needing_16_bits(module, trials)) if self._bits == 8 else set()
        self._options["quantizer"] = quantizer_for(module, self._spec, wide, self._bits)
        self.wide_layers = [
            name.removeprefix("model.") for name, layer in module.named_modules() if layer in wide
        ]

    def compile(self, module: nn.Module, calls: list[MethodCall]) -> CompiledModel:
        """Compiles the methods that these calibration calls name."""
        # This rounds weights, so it follows the checks against the Hugging Face model in float.
        is_tied = False
        if self._may_tie:
            with self.working("Tying the embedding to the head"):
                is_tied = tie_embedding(module)
        if self._must_tie and not is_tied:
            raise ValueError("tie_embeddings=True, but the model's head has weights of its own")
        examples: dict[str, Any] = {}
        for name, arguments in calls:
            examples.setdefault(name, arguments)
        return compile(
            module,
            target=self._spec,
            methods=dict(sorted(examples.items(), reverse=True)),
            calibration=calls,
            plain_calibration=True,
            progress=self._progress,
            **self._options,
        )


class Program:
    """A compiled model that has a ``decode`` method.

    Attributes:
        compiled: the ``CompiledModel``, for its report, its C library and its methods.
        wide_layers: the names of the linear layers that were chosen to read 16 bits.
    """

    def __init__(self, compiled: CompiledModel, wide_layers: Sequence[str]) -> None:
        self.compiled, self.wide_layers = compiled, tuple(wide_layers)

    @property
    def pte(self) -> bytes:
        """The bytes of the ExecuTorch program."""
        return self.compiled.pte

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the ``.pte``."""
        self.compiled.save(path)

    @functools.cached_property
    def tokens_per_second(self) -> float:
        """The rate of ``decode``, from Vela's estimate of its cycles. CPU work is not counted."""
        milliseconds = self.compiled.report(accuracy="none").methods["decode"].milliseconds
        if not milliseconds:
            raise ValueError("there is no estimate of the speed, as nothing runs on an NPU")
        return 1000 / milliseconds

    def _call(self, call: MethodCall) -> Tensor:
        name, arguments = call
        return self.compiled.methods[name](*arguments)
