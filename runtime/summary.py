"""What a firmware engineer needs to know about a ``.pte``, whichever Arm backend made it."""

from __future__ import annotations

import itertools
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

from .pte import BACKEND_ID, Delegate, Method, Pte, TensorSpec, read_pte

#: The names, in ``CpuStep.operator``, of the copies that a delegate makes around each NPU job.
COPY_IN, COPY_OUT = "copy to scratch", "copy from scratch"
_BLOCK_HEADER = struct.Struct("<16sI12x")


@dataclass(frozen=True)
class Port:
    """An input or output tensor. Where it has a scale, ``real = (q - zero_point) * scale``."""

    dtype: str
    shape: list[int]
    dim_order: list[int]
    #: Its own type if it is quantized, or for a float tensor the one that the CPU converts it to.
    quantized_dtype: str | None = None
    scale: float | None = None
    zero_point: int | None = None
    #: A report knows those of the inputs. A file holds none.
    name: str | None = None

    @property
    def holds_codes(self) -> bool:
        """Whether the tensor holds quantized values, and not real ones."""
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
class CpuStep:
    """Work for the CPU: an operator, or a delegate's copy of one input or output."""

    operator: str
    #: The bytes that it writes.
    size: int


@dataclass(frozen=True)
class Summary:
    """One method of a program. The fields are the keys of ``inspect --json``."""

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
    cpu_steps: list[CpuStep]
    #: The kernels that the firmware must register.
    operators: list[str]
    #: The oldest release whose Ethos-U delegate runs the program, and what rules out those before.
    oldest_executorch: str | None
    oldest_executorch_reason: str | None


def _ports(pte: Pte, method: Method, side: str, ids: tuple[int, ...]) -> list[Port]:
    ports = []
    for index, value_id in enumerate(ids):
        if not isinstance(spec := method.values[value_id], TensorSpec):
            continue
        tensor = spec.dtype, list(spec.shape), list(spec.dim_order)
        keys = (f"{side}{index}_{key}" for key in ("scale", "zp"))
        scale, zero_point = (pte.constant(method.name, key) for key in keys)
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


def _cpu_steps(method: Method) -> list[CpuStep]:
    steps = []
    for step in method.steps:
        if isinstance(step.target, str):
            is_view = step.target.startswith("executorch_prim::et_view")
            written = [] if is_view else method.operands(step)[1]
            if step.target == "aten::index_put_":  # which writes only the values that it is given
                written = method.tensor_ids(step.args[2:3])
            steps.append(CpuStep(step.target, sum(method.tensor(i).nbytes for i in written)))
        elif step.target.backend == BACKEND_ID:
            payload = step.target.payload
            steps += [CpuStep(COPY_IN, tensor.nbytes) for tensor in payload.inputs]
            steps += [CpuStep(COPY_OUT, tensor.nbytes) for tensor in payload.outputs]
    return steps


def _uses_cop2(payload: bytes) -> bool:
    """Returns whether a payload that has been checked holds its commands in a COP2 container."""
    offset = 0
    while offset + _BLOCK_HEADER.size <= len(payload):
        name, size = _BLOCK_HEADER.unpack_from(payload, offset)
        offset += _BLOCK_HEADER.size
        if name.startswith(b"cmd_data"):
            return payload.startswith(b"COP2", offset)
        offset += size + -size % 16
    return False


def _oldest_executorch(method: Method) -> tuple[str | None, str | None]:
    """Returns the oldest release that runs the Ethos-U delegates, and the feature that needs it."""
    needs = []
    for step in method.steps:
        if isinstance(step.target, Delegate) and step.target.backend == BACKEND_ID:
            needs.append(("1.0", "the payload's format"))
            inputs = (method.values[i] for i in step.args[: len(step.target.payload.inputs)])
            if any(isinstance(x, TensorSpec) and x.dtype == "uint8" for x in inputs):
                needs.append(("1.3", "a delegate's uint8 input"))
            if _uses_cop2(step.target.data):
                needs.append(("1.2", "the COP2 container"))
    return max(needs) if needs else (None, None)


def summarize(source: str | os.PathLike[str] | bytes, name: str = "forward") -> Summary:
    """Describes one method of a ``.pte``, given as a path or as bytes."""
    return _summary(read_pte(source), name)


def summarize_methods(source: str | os.PathLike[str] | bytes) -> dict[str, Summary]:
    """Describes each method of a ``.pte`` that is not a constant."""
    pte = read_pte(source)
    return {name: _summary(pte, name) for name in pte.callable_methods}


def combined(summaries: Sequence[Summary]) -> Summary:
    """Describes what firmware needs for methods that take turns in the same arenas and scratch.

    The result has all their steps, and no name, inputs or outputs.
    """
    arenas = itertools.zip_longest(*(each.planned_arenas for each in summaries), fillvalue=0)
    fast = [each.fast_scratch for each in summaries]
    newest = max(summaries, key=lambda each: each.oldest_executorch or "")
    return replace(
        newest,
        method="",
        targets=list(dict.fromkeys(name for each in summaries for name in each.targets)),
        inputs=[],
        outputs=[],
        steps=[step for each in summaries for step in each.steps],
        planned_arenas=list(map(max, arenas)),
        scratch=max(each.scratch for each in summaries),
        fast_scratch=None if None in fast else max(size or 0 for size in fast),
        cpu_steps=[],
        operators=sorted({name for each in summaries for name in each.operators}),
    )


def _summary(pte: Pte, name: str) -> Summary:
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
        _cpu_steps(method),
        sorted(set(method.cpu_operators)),
        *_oldest_executorch(method),
    )
