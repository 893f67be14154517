"""Runs a program on real values, also where its inputs and outputs are quantized."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torch_ethosu import runtime
from torch_ethosu.runtime.summary import Port
from torch_ethosu.runtime.summary import summarize


def _encoded(port: Port, x: Any) -> Any:
    if not (port.holds_codes and isinstance(x, torch.Tensor) and x.is_floating_point()):
        return x
    dtype = getattr(torch, port.dtype)
    codes = (x * (1.0 / (port.scale or 1.0))).round() + (port.zero_point or 0)  # as the CPU does
    return codes.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _decoded(port: Port, x: torch.Tensor) -> torch.Tensor:
    return (x.float() - (port.zero_point or 0)) * (port.scale or 1.0) if port.holds_codes else x


class RealProgram:
    def __init__(self, pte: bytes, on: str = "emulator", method: str = "forward", **options: Any):
        self.summary = summarize(pte, method)
        self.program = runtime.load(pte, on, method=method, **options)

    def codes(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        """The outputs as the program gives them. Inputs may be real values or codes."""
        ports = iter(self.summary.inputs)
        return self.program(
            *(
                _encoded(port, x) if hasattr(x, "shape") and (port := next(ports, None)) else x
                for x in arguments
            )
        )

    def __call__(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        return list(map(_decoded, self.summary.outputs, self.codes(arguments)))

    def outputs(self, samples: Iterable[Sequence[Any]]) -> list[list[torch.Tensor]]:
        """For one call after another, from the initial state."""
        self.program.reset()
        return [self(sample) for sample in samples]
