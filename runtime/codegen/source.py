"""Plans one arena for a library's methods, and writes the C that they have in common."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence

from ..summary import Port
from .arrays import Arrays
from .graph import Buffer, Graph, NpuCall, UnsupportedProgram
from .memory import HEADER, LINE, Plan, align, homes_of, plan_memory
from .method_source import MethodSource, block
from .self_test import SelfTest
from .streams import Stream, Streams
from .template import fill

_LARGEST_ARENA = 1 << 30
# Rough bytes of Cortex-M55 code at -Os: what every library has, and each further part.
_CODE_BASE, _CODE_PER_LINE, _CODE_PER_HELPER_LINE = 200, 20, 5


def _labels(names: Sequence[str]) -> list[str]:
    """Returns what each method's C names have in them: nothing, for ``forward`` or an only one."""
    if len(names) == 1:
        return [""]
    for name in names:
        is_taken = [other.upper() for other in names].count(name.upper()) > 1
        if is_taken or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UnsupportedProgram(
                f"no library can be generated, as the method {name!r} needs a name that is a C "
                "identifier, and that differs from the others in more than case"
            )
    return ["" if name == "forward" else name for name in names]


class LibrarySource:
    """The parts of the templates that depend on the program. The library's name is left open."""

    def __init__(self, graphs: Mapping[str, Graph], arrays: Arrays) -> None:
        self._arrays, self.streams = arrays, Streams()
        labels = _labels(list(graphs))
        self._states = {x.key: x for graph in graphs.values() for x in graph.states}
        sizes = [state.before.size for state in self._states.values()]
        self.state_size = sum(sizes)
        self._state_offsets = dict(
            zip(self._states, itertools.accumulate([0, *sizes]), strict=False)
        )

        # Otherwise state is best placed where its stream wants it, and the streams stay Vela's.
        in_place = len(graphs) > 1 or any(state.versions for state in self._states.values())
        graphs = {name: self.streams.add(graph, in_place) for name, graph in graphs.items()}
        homes = homes_of(self._states.values()) if in_place else {}
        plans = [self._plan(graph, homes) for graph in graphs.values()]
        self.arena_size = max(plan.arena_size for plan in plans)
        if self.arena_size > _LARGEST_ARENA:
            raise UnsupportedProgram("no library can be generated, as its arena would exceed 1 GiB")
        self._homes = homes or {key: plans[0].offsets[x.before] for key, x in self._states.items()}

        self._calls: list[Stream] = []
        self._methods: dict[str, MethodSource] = {}
        for (name, graph), label, plan in zip(graphs.items(), labels, plans, strict=True):
            self._methods[name] = MethodSource(
                label, graph, plan, arrays, len(self._calls), self._state_offsets
            )
            for call in (step for step in plan.steps if isinstance(step, NpuCall)):
                self.streams.place(call, plan.offsets, self.arena_size)
                self._calls.append(self.streams[call])
        self.streams.finish()
        fast_sizes = (stream.fast_scratch_size for stream in self._calls)
        self.fast_scratch_size = align(max(fast_sizes, default=0), LINE)
        self._table = list(map(self._table_row, self._calls))
        self._helpers = list(dict.fromkeys(x for m in self._methods.values() for x in m.helpers))
        self._reset = list(self._reset_lines())

    @property
    def estimated_code_size(self) -> int:
        lines = [
            *(line for method in self._methods.values() for line in method.steps),
            *self._reset,
        ]
        statements = sum(line.endswith((";", "{")) for line in lines)
        helper_lines = sum(text.count(";") for text in self._helpers)
        return _CODE_BASE + _CODE_PER_LINE * statements + _CODE_PER_HELPER_LINE * helper_lines

    def header(
        self, ports: Mapping[str, tuple[Sequence[Port], Sequence[Port]]], has_self_test: bool
    ) -> str:
        """``ports`` describes the inputs and the outputs of each method."""
        npu = self._calls[0].call.delegate.payload.npu if self._calls else None
        methods = self._methods.values()
        return fill(
            "model.h",
            target=npu or "the CPU alone",
            product=npu.config_word >> 28 if npu else 0,
            log2_macs=npu.config_word & 0xF if npu else 0,
            arena_size=self.arena_size,
            state_size=self.state_size,
            fast_scratch_size=self.fast_scratch_size,
            has_self_test=int(has_self_test),
            each_method="".join(f" X({x.function}, {x.macros})" for x in methods),
            methods="".join(x.macro_definitions(*ports[name]) for name, x in self._methods.items()),
            pointers=block([line for method in methods for line in method.fields()]),
            functions="\n".join(f"int {x.function}(@name@_instance* self);" for x in methods),
        )

    def source(self, self_test: SelfTest | None) -> str:
        methods = self._methods.values()
        return fill(
            "model.c",
            npu=fill("npu.c", streams=block(self._table)) if self._calls else "",
            helpers="".join(f"\n{text}" for text in self._helpers),
            methods="".join(method.functions() for method in methods),
            pointers=block([line for method in methods for line in method.field_values()]),
            reset=block(self._reset),
            self_test=self._self_test(self_test) if self_test else "",
        )

    def _plan(self, graph: Graph, homes: Mapping[Hashable, int]) -> Plan:
        fixed: dict[Buffer, int] = {
            buffer: homes[state.key]
            for state in (graph.states if homes else ())
            for buffer in (state.before, *state.versions)
        }
        ends = (home + self._states[key].before.size for key, home in homes.items())
        return plan_memory(graph, fixed, max(ends, default=HEADER))

    def _table_row(self, stream: Stream) -> str:
        fields = (
            self._arrays.for_npu("commands", stream.commands),
            self._arrays.for_npu("weights", stream.weights),
            *(len(stream.commands), len(stream.weights), *stream.region, stream.fast_scratch_size),
        )
        return f"{{{', '.join(map(str, fields))}}},"

    def _reset_lines(self) -> Iterator[str]:
        for key, state in self._states.items():
            to = f"state_at(self, {self._homes[key]}, {self._state_offsets[key]})"
            initial = state.initial
            if initial.count(initial[0]) == len(initial):
                yield f"memset({to}, {initial[0]}, {len(initial)});"
            else:
                array = self._arrays.for_cpu("initial_state", "uint8", initial)
                yield f"memcpy({to}, {array}, {len(initial)});"

    def _self_test(self, test: SelfTest) -> str:
        lines = [x for call in test.calls for x in self._methods[call.method].self_test_lines(call)]
        has_inputs = any(data for call in test.calls for data in call.inputs)
        return fill(
            "self_test.c",
            repeat=fill("repeat.c") if has_inputs else "",
            rounds=test.rounds,
            calls=block([f"  {line}" for line in lines]),
        )
