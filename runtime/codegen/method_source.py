"""Writes the C for one method whose memory is planned."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Hashable, Iterator, Mapping, Sequence

from ..pte import TensorSpec
from ..summary import Port
from .arrays import Arrays
from .c_types import C_TYPES, literal
from .graph import Buffer, Copy, Graph, Kernel, NpuCall
from .memory import Plan
from .self_test import Call
from .template import fill


def block(lines: Sequence[str]) -> str:
    return textwrap.indent("\n".join(lines), "  ")


class MethodSource:
    """The parts of the templates that depend on one method. The library's name is left open.

    Args:
        label: What the method's C names have in them. It is empty for a library's only method.
        first_stream: The number of the method's first NPU call, among those of all methods.
        state_offsets: Where each state lies in the caller's state buffer, by its key.
    """

    def __init__(
        self,
        label: str,
        graph: Graph,
        plan: Plan,
        arrays: Arrays,
        first_stream: int,
        state_offsets: Mapping[Hashable, int],
    ) -> None:
        self._graph, self._plan, self._arrays = graph, plan, arrays
        self._suffix, self._field = (f"_{label}", f"{label}_") if label else ("", "")
        self.function, self.macros = f"@name@_run{self._suffix}", f"@NAME@{self._suffix.upper()}"
        kernels = [step for step in plan.steps if isinstance(step, Kernel)]
        self.helpers = [text for each in kernels for text in each.helpers]
        self.steps = list(self._step_lines(first_stream, state_offsets))

    def macro_definitions(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> str:
        """The ports give the scales and zero points, and the names that the model has for them."""

        def each(side: str, count: int) -> str:
            names = (f"{self._field}{side}{index}" for index in range(count))
            return "".join(f" X({name}, @NAME@_{name.upper()})" for name in names)

        tensors = zip(self._tensors(), (*inputs, *outputs), strict=True)
        return fill(
            "method.h",
            PREFIX=self.macros,
            input_count=len(inputs),
            output_count=len(outputs),
            each_input=each("input", len(inputs)),
            each_output=each("output", len(outputs)),
            tensors="\n".join(_describe(name, spec, port) for (name, _, spec, _), port in tensors),
        )

    def fields(self) -> list[str]:
        """Returns the declarations of the instance's pointers to the inputs and outputs."""
        return [f"{pointer} {name};" for name, pointer, _, _ in self._tensors()]

    def field_values(self) -> list[str]:
        return [
            f"self->{name} = ({pointer})(void*)({self._address(buffer)});"
            for name, pointer, _, buffer in self._tensors()
        ]

    def functions(self) -> str:
        return fill("method.c", suffix=self._suffix, steps=block(self.steps))

    def self_test_lines(self, call: Call) -> Iterator[str]:
        """Yields one call of the self-test. Its outputs are compared in the last round."""
        for index, data in enumerate(call.inputs):
            if data:
                name = f"{self._field}input{index}"
                array = self._arrays.for_self_test("test_input", data)
                size = f"@NAME@_{name.upper()}_SIZE"
                yield f"repeat_into(self->{name}, {size}, {array}, {len(data)});"
        yield f"if ((status = {self.function}(self)) != @NAME@_OK) return status;"
        for index, data in enumerate(call.outputs):
            if data:
                name = f"{self._field}output{index}"
                array = self._arrays.for_self_test("test_output", data)
                yield f"if (left == 1 && memcmp(self->{name}, {array}, {len(data)}) != 0) same = 0;"

    def _tensors(self) -> Iterator[tuple[str, str, TensorSpec, Buffer]]:
        """Yields the name and the C type of each input's and output's field, and its tensor."""
        for side, tensors in (("input", self._graph.inputs), ("output", self._graph.outputs)):
            for index, (spec, buffer) in enumerate(tensors):
                pointer = f"{'const ' * (side == 'output')}{C_TYPES[buffer.dtype]}*"
                yield f"{self._field}{side}{index}", pointer, spec, buffer

    def _address(self, buffer: Buffer) -> str:
        if buffer.data is not None:
            return self._arrays.for_cpu("constant", buffer.dtype, buffer.data)
        return f"self->arena + {self._plan.offsets[buffer]}"

    def _step_lines(self, stream: int, state_offsets: Mapping[Hashable, int]) -> Iterator[str]:
        states = [(state, state_offsets[state.key]) for state in self._graph.states]
        if states:
            yield "if (self->state != NULL) {"
            for state, offset in states:
                before = state.before
                yield f"  memcpy({self._address(before)}, self->state + {offset}, {before.size});"
            yield "}"
        for step in self._plan.steps:
            if isinstance(step, NpuCall):
                yield "{"
                yield f"  const int status = call_npu(self, &streams[{stream}]);"
                yield "  if (status != @NAME@_OK) return status;"
                yield "}"
                stream += 1
            elif isinstance(step, Copy):
                to, of = self._address(step.destination), self._address(step.source)
                if to != of and step.source.size:
                    yield f"memmove({to}, {of}, {step.source.size});"
            else:
                yield from self._kernel_lines(step)
        for state, offset in states:
            home = self._plan.offsets[state.before]
            source = f"{self._address(state.after)}, {state.after.size}"
            if self._plan.offsets[state.after] != home:
                yield f"memmove(state_at(self, {home}, {offset}), {source});"
            elif state.after is not state.before:
                yield f"if (self->state != NULL) memcpy(self->state + {offset}, {source});"

    def _kernel_lines(self, kernel: Kernel) -> Iterator[str]:
        yield f"{{ /* {kernel.operator} */"
        for buffer, name in kernel.pointers.items():
            qualifier = "" if buffer in (*kernel.writes, *kernel.updates) else "const "
            pointer = f"{qualifier}{C_TYPES[buffer.dtype]}*"
            address = self._address(buffer)
            cast = address if buffer.data is not None else f"({pointer})(void*)({address})"
            yield f"  {pointer} const {name} = {cast};"
        yield from (f"  {line}" for line in kernel.lines)
        yield "}"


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
