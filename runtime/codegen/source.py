"""Writes the C for a graph whose memory is planned."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterator, Sequence

from ..payload import commands_and_weights
from ..pte import TensorSpec
from ..summary import Port
from .arrays import Arrays
from .c_types import C_TYPES, literal
from .fast_scratch import fast_scratch_size
from .graph import Buffer, Copy, Graph, Kernel, NpuCall, UnsupportedProgram
from .memory import LINE, align, plan_memory
from .self_test import SelfTest
from .template import fill

_LARGEST_ARENA = 1 << 30
# Rough bytes of Cortex-M55 code at -Os: what every library has, and each further part.
_CODE_BASE, _CODE_PER_LINE, _CODE_PER_HELPER_LINE = 200, 20, 5


def _block(lines: Sequence[str]) -> str:
    return textwrap.indent("\n".join(lines), "  ")


class MethodSource:
    """The parts of the templates that depend on one method. The library's name is left open."""

    def __init__(self, graph: Graph, arrays: Arrays) -> None:
        self._graph, self._arrays = graph, arrays
        self._plan = plan_memory(graph)
        self.arena_size = self._plan.arena_size
        if self.arena_size > _LARGEST_ARENA:
            raise UnsupportedProgram("no library can be generated, as its arena would exceed 1 GiB")
        self._calls = [step for step in self._plan.steps if isinstance(step, NpuCall)]
        fast_sizes = [fast_scratch_size(call.delegate) for call in self._calls]
        self.fast_scratch_size = align(max(fast_sizes, default=0), LINE)
        self.state_size = sum(state.before.size for state in graph.states)
        kernels = [step for step in self._plan.steps if isinstance(step, Kernel)]
        self._helpers = list(dict.fromkeys(text for each in kernels for text in each.helpers))
        self._streams = list(map(self._stream, self._calls, fast_sizes))
        self._steps = list(self._step_lines())
        self._reset = list(self._reset_lines())

    @property
    def estimated_code_size(self) -> int:
        statements = sum(line.endswith((";", "{")) for line in (*self._steps, *self._reset))
        helper_lines = sum(text.count(";") for text in self._helpers)
        return _CODE_BASE + _CODE_PER_LINE * statements + _CODE_PER_HELPER_LINE * helper_lines

    def header(self, inputs: Sequence[Port], outputs: Sequence[Port], has_self_test: bool) -> str:
        """The ports give the scales and zero points, and the names that the model has for them."""
        tensors = zip(self._tensors(), (*inputs, *outputs), strict=True)
        npu = self._calls[0].delegate.payload.npu if self._calls else None
        return fill(
            "model.h",
            target=npu or "the CPU alone",
            product=npu.config_word >> 28 if npu else 0,
            log2_macs=npu.config_word & 0xF if npu else 0,
            arena_size=self.arena_size,
            state_size=self.state_size,
            fast_scratch_size=self.fast_scratch_size,
            has_self_test=int(has_self_test),
            input_count=len(inputs),
            output_count=len(outputs),
            each_input="".join(f" X(input{i}, @NAME@_INPUT{i})" for i in range(len(inputs))),
            each_output="".join(f" X(output{i}, @NAME@_OUTPUT{i})" for i in range(len(outputs))),
            tensors="\n".join(_describe(name, spec, port) for (name, spec, _), port in tensors),
            pointers=_block([f"{_pointer(name, x)} {name};" for name, _, x in self._tensors()]),
        )

    def source(self, self_test: SelfTest | None) -> str:
        pointers = [
            f"self->{name} = ({_pointer(name, buffer)})(void*)(self->arena + {self._at(buffer)});"
            for name, _, buffer in self._tensors()
        ]
        return fill(
            "model.c",
            npu=fill("npu.c", streams=_block(self._streams)) if self._calls else "",
            helpers="".join(f"\n{text}" for text in self._helpers),
            steps=_block(self._steps),
            pointers=_block(pointers),
            reset=_block(self._reset),
            self_test=self._self_test(self_test) if self_test else "",
        )

    def _tensors(self) -> Iterator[tuple[str, TensorSpec, Buffer]]:
        for side, tensors in (("input", self._graph.inputs), ("output", self._graph.outputs)):
            for index, (spec, buffer) in enumerate(tensors):
                yield f"{side}{index}", spec, buffer

    def _at(self, buffer: Buffer) -> int:
        return self._plan.offsets[buffer]

    def _address(self, buffer: Buffer) -> str:
        if buffer.data is not None:
            return self._arrays.for_cpu("constant", buffer.dtype, buffer.data)
        return f"self->arena + {self._at(buffer)}"

    def _stream(self, call: NpuCall, fast_size: int) -> str:
        commands, weights = commands_and_weights(call.delegate.data)
        fields = (
            *(self._arrays.for_npu("commands", commands), self._arrays.for_npu("weights", weights)),
            *(len(commands), len(weights), self._at(call.scratch), call.scratch.size, fast_size),
        )
        return f"{{{', '.join(map(str, fields))}}},"

    def _state_offsets(self) -> Iterator[int]:
        """Yields where each state lies in the caller's state buffer."""
        offset = 0
        for state in self._graph.states:
            yield offset
            offset += state.before.size

    def _step_lines(self) -> Iterator[str]:
        states = list(zip(self._graph.states, self._state_offsets(), strict=True))
        if states:
            yield "if (self->state != NULL) {"
            for state, offset in states:
                before = state.before
                yield f"  memcpy({self._address(before)}, self->state + {offset}, {before.size});"
            yield "}"
        calls = iter(range(len(self._calls)))
        for step in self._plan.steps:
            if isinstance(step, NpuCall):
                yield "{"
                yield f"  const int status = call_npu(self, &streams[{next(calls)}]);"
                yield "  if (status != @NAME@_OK) return status;"
                yield "}"
            elif isinstance(step, Copy):
                to, of = self._address(step.destination), self._address(step.source)
                if to != of and step.source.size:
                    yield f"memmove({to}, {of}, {step.source.size});"
            else:
                yield from self._kernel_lines(step)
        for state, offset in states:
            home, source = (
                self._at(state.before),
                f"{self._address(state.after)}, {state.after.size}",
            )
            if self._at(state.after) == home:
                yield f"if (self->state != NULL) memcpy(self->state + {offset}, {source});"
            else:
                yield f"memmove(state_at(self, {home}, {offset}), {source});"

    def _kernel_lines(self, kernel: Kernel) -> Iterator[str]:
        yield f"{{ /* {kernel.operator} */"
        for buffer, name in kernel.pointers.items():
            qualifier = "" if buffer in kernel.writes else "const "
            pointer = f"{qualifier}{C_TYPES[buffer.dtype]}*"
            address = self._address(buffer)
            cast = address if buffer.data is not None else f"({pointer})(void*)({address})"
            yield f"  {pointer} const {name} = {cast};"
        yield from (f"  {line}" for line in kernel.lines)
        yield "}"

    def _reset_lines(self) -> Iterator[str]:
        for state, offset in zip(self._graph.states, self._state_offsets(), strict=True):
            to, initial = f"state_at(self, {self._at(state.before)}, {offset})", state.initial
            if initial.count(initial[0]) == len(initial):
                yield f"memset({to}, {initial[0]}, {len(initial)});"
            else:
                array = self._arrays.for_cpu("initial_state", "uint8", initial)
                yield f"memcpy({to}, {array}, {len(initial)});"

    def _self_test(self, test: SelfTest) -> str:
        fills, checks = [], []
        for index, data in enumerate(test.inputs):
            if data:
                array = self._arrays.for_self_test("test_input", data)
                size = f"@NAME@_INPUT{index}_SIZE"
                fills.append(f"  repeat_into(self->input{index}, {size}, {array}, {len(data)});")
        for index, data in enumerate(test.outputs):
            if data:
                array = self._arrays.for_self_test("test_output", data)
                checks.append(
                    f"same = same && memcmp(self->output{index}, {array}, {len(data)}) == 0;"
                )
        return fill(
            "self_test.c",
            repeat=fill("repeat.c") if fills else "",
            calls=test.calls,
            fills=_block(fills),
            checks=_block(checks),
        )


def _pointer(name: str, buffer: Buffer) -> str:
    return f"{'const ' * name.startswith('output')}{C_TYPES[buffer.dtype]}*"


def _describe(name: str, spec: TensorSpec, port: Port) -> str:
    def braces(numbers: Sequence[int]) -> str:
        return f"{{{', '.join(map(str, numbers)) or 0}}}"

    macros = {
        "RANK": len(spec.shape),
        "SHAPE": braces(spec.shape),
        "DIM_ORDER": braces(spec.dim_order),
        "ELEMENTS": f"{math.prod(spec.shape)}u",
        "SIZE": f"{spec.nbytes}u",
    }
    if port.scale is not None:
        macros |= {"SCALE": literal(port.scale, "float32"), "ZERO_POINT": f"({port.zero_point})"}
    lines = [f"#define @NAME@_{name.upper()}_{key} {value}\n" for key, value in macros.items()]
    # Only a plain identifier is safe inside a comment.
    own_name = f" ({port.name})" if re.fullmatch(r"\w+", port.name or "", re.ASCII) else ""
    return f"/* {name}{own_name}: {spec.dtype}{list(spec.shape)} */\n{''.join(lines)}"
