"""What a firmware engineer needs to know about a ``.pte``, whichever Arm backend made it."""

from __future__ import annotations

import os
from dataclasses import dataclass

from .pte import BACKEND_ID, Delegate, Method, Pte, TensorSpec, read_pte


@dataclass(frozen=True)
class Port:
    """An input or output tensor. Where it has a scale, ``real = (code - zero_point) * scale``."""

    dtype: str
    shape: list[int]
    dim_order: list[int]
    #: The type of the codes: its own, or for a float tensor the one that the CPU converts it to.
    quantized_dtype: str | None = None
    scale: float | None = None
    zero_point: int | None = None
    #: A report knows those of the inputs. A file holds none.
    name: str | None = None

    @property
    def holds_codes(self) -> bool:
        return self.dtype == self.quantized_dtype


@dataclass(frozen=True)
class Step:
    """A call of a CPU operator or of a delegate. Only an Ethos-U's has sizes, in bytes."""

    runs_on: str  # "cpu", a target such as "ethos-u55-128", or another backend's id
    operator: str | None = None
    commands: int | None = None
    weights: int | None = None
    scratch: int | None = None
    fast_scratch: int | None = None


@dataclass(frozen=True)
class Summary:
    method: str
    file_size: int
    targets: list[str]
    inputs: list[Port]
    outputs: list[Port]
    steps: list[Step]
    #: What the firmware provides: ExecuTorch's planned memory, and the most that a delegate needs.
    planned_arenas: list[int]
    scratch: int
    fast_scratch: int | None  # None if the compiler did not record it


def _constant(pte: Pte, name: str) -> object:
    outputs = pte.methods[name].outputs if name in pte.methods else ()
    return outputs[0] if outputs else None


def _ports(pte: Pte, method: Method, side: str, ids: tuple[int, ...]) -> list[Port]:
    ports = []
    for index, value_id in enumerate(ids):
        if not isinstance(spec := method.values[value_id], TensorSpec):
            continue
        tensor = spec.dtype, list(spec.shape), list(spec.dim_order)
        scale, zero_point = (_constant(pte, f"{side}{index}_{key}") for key in ("scale", "zp"))
        if found := method.quantization(value_id):
            ports.append(Port(*tensor, found.dtype, found.scale, found.zero_point))
        elif isinstance(scale, float) and isinstance(zero_point, int) and "int" in spec.dtype:
            ports.append(Port(*tensor, spec.dtype, scale, zero_point))
        else:
            ports.append(Port(*tensor))
    return ports


def _step(target: str | Delegate) -> Step:
    if isinstance(target, str):
        return Step("cpu", target)
    if target.backend != BACKEND_ID:
        return Step(target.backend)
    payload = target.payload
    sizes = payload.command_data_size, payload.weights_size, payload.scratch_size
    return Step(str(payload.npu), None, *sizes, target.fast_scratch_size)


def summarize(source: str | os.PathLike[str] | bytes, name: str = "forward") -> Summary:
    pte = read_pte(source)
    method = pte.method(name)
    steps = [_step(step.target) for step in method.steps]
    streams = [step for step in steps if step.scratch is not None]
    recorded = all(step.fast_scratch is not None for step in streams)
    return Summary(
        name,
        len(pte.data),
        list(dict.fromkeys(step.runs_on for step in streams)),
        _ports(pte, method, "input", method.input_ids),
        _ports(pte, method, "output", method.output_ids),
        steps,
        list(method.planned_arena_sizes),
        max((step.scratch or 0 for step in streams), default=0),
        max((step.fast_scratch or 0 for step in streams), default=0) if recorded else None,
    )
