"""Runs a program on real values, also where its inputs and outputs are quantized."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from torch_ethosu import runtime
from torch_ethosu.passes.fx.methods import method_of
from torch_ethosu.runtime.summary import Port, summarize

_INPUT_BYTES_PER_START = 256 << 20


def _quantized(index: int, port: Port, x: Any) -> Any:
    """Quantizes a float tensor for an input that takes quantized values."""
    if not (port.holds_codes and isinstance(x, torch.Tensor) and x.is_floating_point()):
        return x
    if x.isnan().any():
        raise ValueError(f"input {index} holds NaN, which the program cannot quantize")
    dtype = getattr(torch, port.dtype)
    values = (x * (1.0 / (port.scale or 1.0))).round() + (port.zero_point or 0)  # as the CPU does
    return values.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _dequantized(port: Port, x: torch.Tensor) -> torch.Tensor:
    """Dequantizes an output if it holds quantized values."""
    return (x.float() - (port.zero_point or 0)) * (port.scale or 1.0) if port.holds_codes else x


class RealProgram:
    """A loaded program that takes and returns real values, whatever its own types are."""

    def __init__(
        self,
        pte: bytes,
        on: str = "emulator",
        method: str = "forward",
        loaded: runtime.Program | None = None,
        **options: Any,
    ) -> None:
        self.summary = summarize(pte, method)
        self.program = loaded or runtime.load(pte, on, method=method, **options)
        self._on_simulator = on != "emulator"

    def raw_inputs(self, arguments: Sequence[Any]) -> list[Any]:
        """Returns real or quantized arguments in the program's own types."""
        ports, inputs = iter(self.summary.inputs), []
        for index, argument in enumerate(arguments):
            port = next(ports, None) if hasattr(argument, "shape") else None
            if isinstance(argument, str):  # which ExecuTorch stores as None
                argument = None
            inputs.append(_quantized(index, port, argument) if port else argument)
        return inputs

    def run_each(
        self, samples: Iterable[Sequence[Any]], real: bool = True
    ) -> Iterator[tuple[Any, list[torch.Tensor]]]:
        """Yields each sample with its outputs, real or in the program's own types.

        QEMU or an FVP gets many samples in one start.
        """
        size = sum(spec.nbytes for spec in self.program.inputs)
        at_once = _INPUT_BYTES_PER_START // max(size, 1) + 1 if self._on_simulator else 1
        remaining = iter(samples)
        while some := list(itertools.islice(remaining, at_once)):
            results = self.program.run_all(map(self.raw_inputs, some))
            for sample, outputs in zip(some, results, strict=True):
                yield sample, self._real(outputs) if real else outputs

    def __call__(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        return self._real(self.program(*self.raw_inputs(arguments)))

    def _real(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return list(map(_dequantized, self.summary.outputs, outputs))


class RealMethods:
    """All methods of a program, as ``RealProgram`` runs one. A sample says which it calls."""

    def __init__(self, pte: bytes, on: str = "emulator", **options: Any) -> None:
        loaded = runtime.load_methods(pte, on, **options)
        self.methods = {name: RealProgram(pte, on, name, each) for name, each in loaded.items()}

    def __call__(self, sample: Sequence[Any]) -> list[torch.Tensor]:
        return self.methods[method_of(sample) or "forward"](sample)

    def reset(self) -> None:
        """Puts the state back to its initial values."""
        for method in self.methods.values():
            method.program.reset()
