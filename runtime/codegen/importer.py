"""Turns a method of a ``.pte`` into a graph, or says why it cannot be a library.

ExecuTorch leaves views out of a method's instructions, and gives each the address of its base. So
the importer follows what each address holds, step by step.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from .. import pte
from ..errors import ExecutionError
from ..pte import BACKEND_ID, Delegate, Method, Pte, TensorSpec, ValueList
from .builder import KernelBuilder
from .c_types import C_TYPES, element_size, is_float
from .graph import Buffer, Copy, Graph, Kernel, NpuCall, State, Step, UnsupportedProgram
from .operators import RULES
from .views import View

_VIEW = "executorch_prim::et_view.default"
_SHARED = 2  # the planned arena that holds the state of all methods
_LARGEST_TENSOR = 1 << 30  # bytes, so that every index fits int32


def import_methods(program: Pte, names: Sequence[str]) -> dict[str, Graph]:
    """Returns the graphs of some methods, by their names.

    Raises UnsupportedProgram, or ExecutionError if a delegate does not fit its tensors.
    """
    methods = [program.method(name) for name in names]
    if causes := _obstacles(methods):
        raise UnsupportedProgram(f"no library can be generated, as {'; and '.join(causes)}")
    shared = _shared_state(program)
    return {method.name: _Importer(method, shared).graph() for method in methods}


def _shared_state(program: Pte) -> dict[Hashable, bytes]:
    """Returns the initial value of each buffer that the methods share, by its address."""
    found: dict[Hashable, bytes] = {}
    for name in program.callable_methods if program.shares_state else ():
        for x in program.methods[name].values:
            if isinstance(x, TensorSpec) and x.address and x.address[0] == _SHARED and x.nbytes:
                if x.data is not None:  # which only one method need have
                    found[x.address] = bytes(x.data)
                elif x.address not in found:
                    found[x.address] = bytes(min(x.nbytes, _LARGEST_TENSOR))
    return found


def _obstacles(methods: Sequence[Method]) -> list[str]:
    tensors = [x for method in methods for x in method.values if isinstance(x, TensorSpec)]
    delegates = [delegate for method in methods for delegate in method.delegates]
    operators = [name for method in methods for name in method.cpu_operators]
    ours = [delegate for delegate in delegates if delegate.backend == BACKEND_ID]
    npus = sorted({str(delegate.payload.npu) for delegate in ours})
    lacking = {
        "operator": [name for name in operators if name not in (*RULES, _VIEW)],
        "backend": [each.backend for each in delegates if each.backend != BACKEND_ID],
        "dtype": [tensor.dtype for tensor in tensors if tensor.dtype not in C_TYPES],
    }
    causes = [
        f"it has no C for the {kind}{'s' if len(set(names)) > 1 else ''} "
        f"{', '.join(dict.fromkeys(names))}"
        for kind, names in lacking.items()
        if names
    ]
    found = {
        "the program has control flow on the CPU": any(each.has_control_flow for each in methods),
        "the program has dynamic shapes": any(tensor.dynamic for tensor in tensors),
        "the program's constants are in another file": any(tensor.external for tensor in tensors),
        "a tensor is larger than 1 GiB": any(each.nbytes > _LARGEST_TENSOR for each in tensors),
        f"the program is for several NPUs: {', '.join(npus)}": len(npus) > 1,
    }
    return causes + [cause for cause, applies in found.items() if applies]


class _Importer:
    def __init__(self, method: Method, shared: Mapping[Hashable, bytes]) -> None:
        self._method, self._shared = method, shared
        self._steps: list[Step] = []
        self._contents: dict[Hashable, Buffer] = {}  # what each storage holds by now
        self._bases: dict[int, Hashable] = {}  # the storage of each view that has an instruction
        self._initial: dict[Hashable, tuple[Buffer, bytes]] = {}  # of each mutable buffer
        self._constants: dict[tuple[str, bytes], Buffer] = {}
        self._written = {
            method.storage(each) for step in method.steps for each in method.operands(step)[1]
        }

    def graph(self) -> Graph:
        method = self._method
        inputs = [(method.tensor(i), self._write(i)) for i in method.tensor_ids(method.input_ids)]
        for value_id, value in enumerate(method.values):
            if isinstance(value, TensorSpec) and method.storage(value_id) in self._shared:
                self._read(value_id)  # it is state, even if this method only writes it
        for step in method.steps:
            if isinstance(step.target, Delegate):
                self._call_npu(step.target, step.args)
            elif step.target == _VIEW and step.args:
                self._bases[step.args[-1]] = self._storage(step.args[0])
                self._contents[self._bases[step.args[-1]]] = self._read(step.args[0])
            else:
                self._call_kernel(step.target, step)
        results = {i: self._read(i) for i in method.tensor_ids(method.output_ids)}
        overwritten = [before for before, _ in self._initial.values()]

        def kept(buffer: Buffer) -> Buffer:
            """Returns a buffer in the arena that the copies into state leave alone."""
            if buffer.data is None and buffer not in overwritten:
                return buffer
            self._steps.append(Copy(buffer, copy := Buffer(buffer.dtype, buffer.size)))
            return copy

        outputs = [
            (method.tensor(i), kept(results[i])) for i in method.tensor_ids(method.output_ids)
        ]
        finals = {
            storage: before if self._contents[storage] is before else kept(self._contents[storage])
            for storage, (before, _) in self._initial.items()
        }
        needed = [*(buffer for _, buffer in outputs), *finals.values()]
        successors = _updates_in_place(self._steps, needed)
        states = []
        for storage, (before, initial) in self._initial.items():
            key, versions = storage if storage in self._shared else (method.name, storage), [before]
            while versions[-1] in successors:
                versions.append(successors[versions[-1]])
            in_place = tuple(versions[1:]) if versions[-1] is finals[storage] else ()
            states.append(State(key, before, finals[storage], initial, in_place))
        return Graph(inputs, outputs, states, self._steps)

    def _storage(self, value_id: int) -> Hashable:
        return self._bases.get(value_id, self._method.storage(value_id))

    def _constant(self, dtype: str, data: bytes) -> Buffer:
        return self._constants.setdefault((dtype, data), Buffer(dtype, len(data), data))

    def _read(self, value_id: int) -> Buffer:
        tensor, storage = self._method.tensor(value_id), self._storage(value_id)
        if storage not in self._contents:
            self._contents[storage] = self._before_the_call(tensor, storage)
        buffer = self._contents[storage]
        if (buffer.dtype, buffer.size) != (tensor.dtype, tensor.nbytes):
            raise UnsupportedProgram("the program reads a tensor as another dtype or size")
        return buffer

    def _before_the_call(self, tensor: TensorSpec, storage: Hashable) -> Buffer:
        """Returns the buffer of a tensor that is read before it is written: a constant or state."""
        if (tensor.address is None and tensor.data is not None) or tensor.nbytes == 0:
            return self._constant(tensor.dtype, bytes(tensor.data or b""))
        sharing = [
            each
            for each in self._method.values
            if isinstance(each, TensorSpec)
            and each.address
            and each.nbytes
            and _overlap(each, tensor)
        ]
        spans = {(each.address, each.nbytes) for each in sharing}
        if spans != {(tensor.address, tensor.nbytes)}:
            raise UnsupportedProgram("the program reads memory that no step has written as a whole")
        if storage in self._shared:
            if len(self._shared[storage]) != tensor.nbytes:
                raise UnsupportedProgram(
                    "the program's methods disagree on the size of their state"
                )
            self._initial[storage] = Buffer(tensor.dtype, tensor.nbytes), self._shared[storage]
            return self._initial[storage][0]
        # A view has no data of its own. Without any, ExecuTorch's runners start from zeros.
        stored = (bytes(each.data) for each in sharing if each.data is not None)
        initial = next(stored, bytes(tensor.nbytes))
        if storage not in self._written:
            return self._constant(tensor.dtype, initial)
        self._initial[storage] = Buffer(tensor.dtype, tensor.nbytes), initial
        return self._initial[storage][0]

    def _write(self, value_id: int) -> Buffer:
        tensor = self._method.tensor(value_id)
        buffer = self._contents[self._storage(value_id)] = Buffer(tensor.dtype, tensor.nbytes)
        return buffer

    def _call_npu(self, delegate: Delegate, ids: Sequence[int]) -> None:
        payload = delegate.payload
        ports = [*payload.inputs, *payload.outputs]
        if len(ids) != len(ports):
            detail = "the stream has another number of inputs and outputs"
            raise ExecutionError("wrong tensor count", detail)
        for index, (tensor, port) in enumerate(
            zip(map(self._method.tensor, ids), ports, strict=True)
        ):
            if is_float(tensor.dtype) or element_size(tensor.dtype) != port.element_size:
                detail = f"a tensor is {tensor.dtype}, but the stream takes {port.dtype}"
                raise ExecutionError("wrong tensor type", detail)
            if tensor.nbytes != port.nbytes:
                side = "input" if index < len(payload.inputs) else "output"
                detail = f"a tensor has {tensor.nbytes} bytes, but the stream takes {port.nbytes}"
                raise ExecutionError(f"wrong {side} size", detail)
        reads = [self._read(each) for each in ids[: len(payload.inputs)]]
        writes = [self._write(each) for each in ids[len(payload.inputs) :]]
        scratch, offsets = Buffer("uint8", payload.scratch_size), [port.offset for port in ports]
        self._steps.append(NpuCall(delegate, reads, writes, scratch, [*offsets]))

    def _call_kernel(self, operator: str, step: pte.Step) -> None:
        method, written = self._method, self._method.operands(step)[1]
        try:
            # The out arguments come last. An in-place operator has none, and is given one.
            ids = list(step.args[:-1])
            if operator.endswith("_"):
                ids.append(ids[0])
            first_out = len(ids) - (
                1 if isinstance(method.values[ids[-1]], ValueList) else len(written)
            )
            arguments = [self._argument(each) for each in ids[:first_out]]
            outputs = {i: Buffer(method.tensor(i).dtype, method.tensor(i).nbytes) for i in written}
            arguments += [self._argument(each, outputs) for each in ids[first_out:]]
            builder = KernelBuilder(operator, list(outputs.values()))
            if any(buffer.size for buffer in outputs.values()):
                RULES[operator](builder, *arguments)
        except UnsupportedProgram as error:
            raise UnsupportedProgram(
                f"no library can be generated, as it has no C for the operator {operator} {error}"
            ) from None
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            raise UnsupportedProgram(
                f"no library can be generated, as the arguments of {operator} are invalid: {error}"
            ) from error
        for value_id, buffer in outputs.items():
            self._contents[self._storage(value_id)] = builder.aliases.get(buffer, buffer)
        self._steps += [Copy(source, output) for output, source in builder.copies.items()]
        if (kernel := builder.finish()).lines:
            self._steps.append(kernel)

    def _argument(self, value_id: int, outputs: dict[int, Buffer] | None = None) -> Any:
        value = None if value_id < 0 else self._method.values[value_id]
        if isinstance(value, TensorSpec):
            return View.of(self._read(value_id) if outputs is None else outputs[value_id], value)
        if isinstance(value, ValueList):
            if any(
                each >= 0 and isinstance(self._method.values[each], ValueList) for each in value.ids
            ):
                raise ValueError("the program is damaged: a list of values holds a list")
            return [self._argument(each, outputs) for each in value.ids]
        return value


def _updates_in_place(steps: Sequence[Step], needed: Sequence[Buffer]) -> dict[Buffer, Buffer]:
    """Maps each buffer whose last use is an update to the result of that update.

    ``needed`` are the buffers that are read after the last step.
    """
    updated = {x for step in steps if isinstance(step, Kernel) for x in step.updates}
    last_reader = {buffer: step for step in steps for buffer in step.reads}
    return {
        buffer: step.destination
        for buffer, step in last_reader.items()
        if isinstance(step, Copy) and step.destination in updated and buffer not in needed
    }


def _overlap(a: TensorSpec, b: TensorSpec) -> bool:
    if a.address is None or b.address is None or a.address[0] != b.address[0]:
        return False
    return a.address[1] < b.address[1] + b.nbytes and b.address[1] < a.address[1] + a.nbytes
