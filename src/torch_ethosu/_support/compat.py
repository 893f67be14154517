"""Every private API of PyTorch, ExecuTorch and torchao that we use, behind a name of our own.

No other module imports a private module of theirs or reads a private attribute, which
``test/test_layers.py`` enforces. An upgrade of one of the three starts by reading this file.
ExecuTorch and torchao are slow to import, so the functions that need them import them.

A name that has gone must stop the compile, and many callers take any exception to mean that a step
does not apply. So ``check_private_apis`` looks up every name beforehand. A function whose names
exist only on a finished program has ``@naming_versions()`` instead.
"""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch_ethosu._support.versions import naming_versions

with naming_versions():
    import torch
    import torch.ao.quantization.fx._decomposed  # defines the quantized_decomposed operators
    from torch import Tensor
    from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table
    from torch._export.verifier import SpecViolationError, TrainingIRVerifier
    from torch._guards import detect_fake_mode
    from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
    from torch._subclasses import FakeTensor, FakeTensorMode
    from torch.export import ExportedProgram, ExportGraphSignature
    from torch.fx import GraphModule, Node, graph_module
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._python_dispatch import _disable_current_modes as without_dispatch_modes
    from torch.utils._pytree import TreeSpec, tree_leaves, tree_map, tree_map_only, tree_structure

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "HigherOrderOperator",
    "OpOverload",
    "OpOverloadPacket",
    "SpecViolationError",
    "TorchDispatchMode",
    "TrainingIRVerifier",
    "TreeSpec",
    "detect_fake_mode",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_structure",
    "without_dispatch_modes",
]


@naming_versions()
def check_private_apis() -> None:
    """Loads ExecuTorch and torchao, and raises ``VersionError`` if a name that we use has gone."""
    from executorch.exir._serialize._serialize import serialize_for_executorch
    from executorch.exir.backend.backend_details import PreprocessResult
    from executorch.exir.dialects._ops import ops
    from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge
    from executorch.exir.program._program import _generate_edge_program
    from executorch.exir.tracer import _default_decomposition_table
    from torchao.quantization.pt2e import MinMaxObserver
    from torchao.quantization.pt2e.quantizer import QuantizationAnnotation

    data_dependent_errors()
    op, graph = torch.ops.aten.add.Tensor, torch.fx.Graph()
    with torch.inference_mode(False):
        tensor = torch.empty(0, device="cpu")
    converter = FakeTensorMode().fake_tensor_converter
    _ = (
        (op._schema, op._opname, op._overloadname, op._can_decompose),
        (tensor.untyped_storage()._cdata, tensor._version, torch._lazy_clone),
        (converter.tensor_memo, converter.meta_converter.describer.lookup_tensor),
        (torch._C._AutoDispatchBelowADInplaceOrView, torch._C._PreserveDispatchKeyGuard),
        torch._C._dispatch_tls_set_dispatch_key_included,
        (torch._C._functorch._vmap_increment_nesting, torch._C._functorch._add_batch_dim),
        (torch._C._functorch._vmap_decrement_nesting, torch._C._functorch._remove_batch_dim),
        torch._functionalize_enable_reapply_views,  # type: ignore[attr-defined]
        (torch._to_functional_tensor, torch._from_functional_tensor, torch._sync),
        (torch._functionalize_replace, torch._functionalize_commit_update),
        (graph.placeholder("x")._erased, graph._graph_namespace._used_names),
        (graph_module._loader.eval_cache, torch.nn.Module()._forward_pre_hooks),
        (ExportedProgram._update, PreprocessResult._delegate_info_meta),
        (ops.edge.aten.add.Tensor._op, ops.edge.aten.add._parent_overload_packet),
        (aten_to_edge, _default_decomposition_table),
        (_generate_edge_program, serialize_for_executorch),
        (MinMaxObserver._calculate_qparams, MinMaxObserver.with_args().p),
        QuantizationAnnotation._annotated,
    )


def _overwrite(owner: object, **attributes: object) -> None:
    """Sets attributes that must exist. Assigning to one that has gone would do nothing."""
    for name, value in attributes.items():
        getattr(owner, name)
        setattr(owner, name, value)


# PyTorch: operators


def schema_of(op: Any) -> torch.FunctionSchema:
    """Returns the schema of an operator overload, in the ATen dialect or the edge one."""
    return op._schema


def name_of(op: OpOverload) -> str:
    """Returns ``add`` for ``aten.add.Tensor``."""
    return op._opname


def overload_name_of(op: OpOverload) -> str:
    """Returns ``Tensor`` for ``aten.add.Tensor``."""
    return op._overloadname


def below_autograd() -> AbstractContextManager[Any]:
    """Returns a context in which a dispatch mode sees composite operators, not their pieces."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def is_composite(op: OpOverload) -> bool:
    """Returns whether an operator is defined only by calls of others."""
    return op._can_decompose()


@functools.cache
def core_decompositions() -> dict[Any, Callable[..., Any]]:
    """Returns PyTorch's decompositions into core ATen, but for those of composite operators.

    Listing those too would take longer than quantizing a small model.
    """
    return _core_aten_decompositions_post_autograd()


def any_decomposition(op: OpOverload) -> Callable[..., Any] | None:
    """Returns PyTorch's decomposition of an operator, also one that export does not use.

    Those lead to ``prims`` operators, for which this returns their definition in ATen.
    """
    if op is torch.ops.prims.convert_element_type.default:
        return lambda x, dtype: x.to(dtype)
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    return decomposition_table.get(op)


def data_dependent_errors() -> tuple[type[Exception], ...]:
    """Returns the errors with which export stops when it needs a tensor's values."""
    from torch._subclasses import fake_tensor
    from torch.fx.experimental import symbolic_shapes

    return (
        fake_tensor.DataDependentOutputException,
        fake_tensor.DynamicOutputShapeException,
        symbolic_shapes.GuardOnDataDependentSymNode,
        symbolic_shapes.PendingUnbackedSymbolNotFound,
    )


# PyTorch: tensors


def storage_id(tensor: Tensor) -> int:
    """Returns a number that two tensors share if they share storage. Fake tensors have one too."""
    return tensor.untyped_storage()._cdata


def version_of(tensor: Tensor) -> int:
    """Returns a counter that goes up with each in-place write to the tensor."""
    return tensor._version


def clone_on_write(tensor: Tensor) -> Tensor | None:
    """Returns a copy that shares memory until either is written, or None if its storage cannot."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # shared memory, or a mapped file
        return None


def vmapped(function: Callable[..., Any], operands: Iterable[Any], count: int) -> Any:
    """Does what ``torch.vmap(function)(*operands)`` does, in a tenth of its time for small tensors.

    The function returns a tensor, or a sequence of them.
    """
    functorch = torch._C._functorch
    level = functorch._vmap_increment_nesting(count, "error")
    try:
        result = function(*[functorch._add_batch_dim(x, 0, level) for x in operands])
        if isinstance(result, Tensor):
            return functorch._remove_batch_dim(result, level, count, 0)
        return [functorch._remove_batch_dim(x, level, count, 0) for x in result]
    finally:
        functorch._vmap_decrement_nesting()


def real_tensors(fakes: Iterable[FakeTensor]) -> dict[int, Tensor]:
    """Maps the ``id`` of fake tensors to the real ones that their fake mode made them from."""
    converters = {id(fake.fake_mode): fake.fake_mode.fake_tensor_converter for fake in fakes}
    found = {}
    for converter in converters.values():
        for real, number in list(converter.meta_converter.describer.lookup_tensor.items()):
            fake = converter.tensor_memo.get(number)
            if fake is not None and not isinstance(real, FakeTensor):
                found[id(fake)] = real
    return found


# PyTorch: functionalization


@contextlib.contextmanager
def functionalizing(enabled: bool = True) -> Iterator[None]:
    """Makes this thread's operators functional, above any dispatch mode. Views stay views."""
    reapplied = torch._functionalize_enable_reapply_views(True)  # type: ignore[attr-defined]
    key = torch._C.DispatchKey.Functionalize
    try:
        with torch._C._PreserveDispatchKeyGuard():
            torch._C._dispatch_tls_set_dispatch_key_included(key, enabled)
            yield
    finally:
        torch._functionalize_enable_reapply_views(reapplied)  # type: ignore[attr-defined]


def to_functional(tensor: Tensor) -> Tensor:
    """Returns a wrapper on which writes in place, also through views, compute new tensors."""
    return torch._to_functional_tensor(tensor)


def from_functional(functional: Tensor) -> Tensor:
    """Returns what a functional tensor holds, after applying the writes to its aliases."""
    torch._sync(functional)
    return torch._from_functional_tensor(functional)


def write_functional(functional: Tensor, value: Tensor) -> None:
    """Makes a functional tensor hold a value, as ``copy_`` does but with no operator."""
    torch._functionalize_replace(functional, value)
    torch._functionalize_commit_update(functional)


# PyTorch: FX and export


def is_erased(node: Node) -> bool:
    """Returns whether the node has been removed from its graph."""
    return node._erased


def names_ever_used(graph: torch.fx.Graph) -> set[str]:
    """Returns the names of a graph's nodes, and of those that have been erased from it."""
    return set(graph._graph_namespace._used_names)


def generated_sources() -> list[str]:
    """Returns the Python source of every graph that FX compiled in this process, oldest first."""
    return list(graph_module._loader.eval_cache.values())


def drop_input_checks(module: GraphModule) -> None:
    """Removes the hooks with which an exported module checks how its inputs are nested."""
    module._forward_pre_hooks.clear()


@naming_versions()
def set_example_inputs(program: ExportedProgram, inputs: Any) -> None:
    """Gives an exported program other example inputs, or with None makes it forget them."""
    _overwrite(program, _example_inputs=inputs)


def updated_program(
    program: ExportedProgram, module: GraphModule, signature: ExportGraphSignature, **tables: Any
) -> ExportedProgram:
    """Returns the program with another graph, signature, ``state_dict`` and ``constants``."""
    return program._update(module, signature, **tables)


# ExecuTorch


def unwrap_edge_operator(op: Any) -> Any:
    """Returns the ATen overload or packet behind an edge operator. Anything else is unchanged."""
    if isinstance(op, OpOverload | OpOverloadPacket):
        return op
    if isinstance(overload := getattr(op, "_op", None), OpOverload | OpOverloadPacket):
        return overload
    return getattr(op, "_parent_overload_packet", op)


def edge_operator(op: OpOverload) -> Any:
    """Returns an ATen operator's counterpart in the edge dialect."""
    from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge

    return aten_to_edge(op)


def out_variant_of(op: Any) -> torch.FunctionSchema | None:
    """Returns the schema that ExecuTorch calls for an ATen or edge operator, if there is one."""
    from executorch.exir.passes.replace_aten_with_edge_pass import aten_to_edge

    try:
        return schema_of((aten_to_edge(op) if isinstance(op, OpOverload) else op).to_out_variant())
    except (RuntimeError, AttributeError):
        return None


@functools.cache
def executorch_decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """Returns the decompositions that ExecuTorch applies on the way to the edge dialect."""
    from executorch.exir.tracer import _default_decomposition_table

    return dict(_default_decomposition_table().materialize())


def methods_being_lowered() -> dict[str, ExportedProgram]:
    """Returns the programs of the ``to_edge_transform_and_lower`` call in progress, if several.

    ExecuTorch shows a partitioner one method at a time, and does not say which belong together.
    """
    for frame, _ in traceback.walk_stack(None):
        is_executorch = frame.f_globals.get("__name__", "").startswith("executorch.")
        if is_executorch and frame.f_code.co_name == "to_edge_transform_and_lower":
            programs = frame.f_locals.get("programs")
            return programs if isinstance(programs, dict) and len(programs) > 1 else {}
    return {}


def to_edge_without_decomposing(programs: dict[str, ExportedProgram], constant_methods: Any) -> Any:
    """Returns the ``EdgeProgramManager`` of methods that hold only core ATen operators."""
    from executorch.exir import EdgeCompileConfig, EdgeProgramManager
    from executorch.exir.program._program import _generate_edge_program

    config = EdgeCompileConfig()
    edge = {name: _generate_edge_program(config, each) for name, each in programs.items()}
    return EdgeProgramManager(edge, constant_methods, config)


@naming_versions()
def serialize_again(manager: Any, config: Any) -> None:
    """Updates an ``ExecutorchProgramManager``'s bytes, after its emitted program was edited."""
    from executorch.exir._serialize._serialize import serialize_for_executorch

    program, tensors = serialize_for_executorch(
        manager._emitter_output, config, manager._data_serializer, manager._named_data
    )
    _overwrite(manager, _pte_data=program, _tensor_data=tensors, _buffer=None)


def preprocess_result(payload: bytes, info: object) -> Any:
    """Returns a backend's ``PreprocessResult``, with ``info`` attached for ``delegate_info``."""
    from executorch.exir.backend.backend_details import PreprocessResult

    return PreprocessResult(payload, _delegate_info_meta=info)


def delegate_info(lowered_module: Any) -> Any:
    """Returns what a backend attached to its lowered module, or None."""
    return (lowered_module.meta or {}).get("_delegate_info_meta")


def backend_alias(stored_name: str, class_name: str) -> str:
    """Returns a backend id that is stored as one name and that finds the class of another.

    ExecuTorch finds a backend by comparing the id with the name of each backend class.
    """
    return _BackendAlias(stored_name, class_name)


class _BackendAlias(str):
    class_name: str

    def __new__(cls, stored_name: str, class_name: str = "") -> _BackendAlias:
        alias = super().__new__(cls, stored_name)
        alias.class_name = class_name
        return alias

    def __eq__(self, other: object) -> bool:
        return getattr(other, "class_name", other) == self.class_name

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.class_name)


# torchao


def unwrap_constructor(constructor: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the observer class behind calls of ``with_args``, and the arguments that they set."""
    keywords: dict[str, Any] = {}
    while hasattr(constructor, "p"):
        keywords = constructor.p.keywords | keywords
        constructor = constructor.p.func
    return constructor, keywords


def qparams_for_range(observer: Any, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the scale and zero point that an observer would give to this range."""
    return observer._calculate_qparams(low, high)


def new_annotation(input_specs: dict[Node, Any], output_spec: Any) -> Any:
    """Returns a finished ``QuantizationAnnotation``, whose node shares no observer implicitly."""
    from torchao.quantization.pt2e.quantizer import QuantizationAnnotation

    return QuantizationAnnotation(input_specs, output_spec, False, _annotated=True)


def is_finished(annotation: Any) -> bool:
    """Returns whether a quantizer has marked this ``QuantizationAnnotation`` as its own."""
    return annotation._annotated
