"""The caller's float model: exported once, copied, and called with flat inputs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import GraphModule
from torch.fx.graph import CodeGen

from torch_ethosu._api.eager import EagerModel
from torch_ethosu._api.eager_checks import checked_eagerly
from torch_ethosu._api.export_check import check_export
from torch_ethosu._api.exporting import as_call, export_methods, stored_in
from torch_ethosu._api.samples import Listed, Sample, Signature
from torch_ethosu._support import compat
from torch_ethosu._support.compat import tree_leaves
from torch_ethosu._support.copies import copies_of
from torch_ethosu._support.lock import TORCH_STATE
from torch_ethosu._support.sqnr import tensors_in
from torch_ethosu.backends.delegate.cpu_fallbacks import check_representable
from torch_ethosu.passes.canonicalize.aliases import destinations_of, is_in_place
from torch_ethosu.passes.canonicalize.buffers import repair_assignments
from torch_ethosu.passes.canonicalize.verify import KNOWN_CALLS
from torch_ethosu.passes.fx import devices
from torch_ethosu.passes.fx.agreement import Calls, FrozenGraph, Results
from torch_ethosu.passes.fx.names import with_python_names
from torch_ethosu.passes.fx.nodes import QUANTIZE, owner_of
from torch_ethosu.passes.fx.recurrence import KEEP_LOOPS

#: The number of real samples on which export and canonicalization are checked.
_CHECKED_CALLS = 3


class Exported:
    """One exported method, with its signature and the flat arguments of its example."""

    def __init__(self, exported: ExportedProgram, parameters: Sequence[str] = ()) -> None:
        exported = devices.on_cpu(exported, keep_graph=True)
        check_representable(exported.graph)
        self.exported = exported = with_python_names(exported)
        self.signature = replace(Signature.of(exported), declared=parameters)
        self.example = tree_leaves(exported.example_inputs) if exported.example_inputs else None

    @property
    def is_quantized(self) -> bool:
        return bool(self.exported.graph.find_nodes(op="call_function", target=QUANTIZE))

    def module_with(self, tensors: Mapping[str, torch.Tensor]) -> GraphModule:
        """Returns a new module that holds these tensors, and takes and returns flat sequences."""
        with TORCH_STATE:
            module = self.exported.module(check_guards=False)
        for name, tensor in tensors.items():
            try:
                owner, field = owner_of(module, name)
                old = getattr(owner, field)
            except AttributeError:
                continue  # export left it out
            is_parameter = isinstance(old, torch.nn.Parameter)
            setattr(owner, field, torch.nn.Parameter(tensor, False) if is_parameter else tensor)
        repair_assignments(module)
        compat.drop_input_checks(module)
        module.graph.set_codegen(CodeGen())
        module.recompile()
        return module

    def as_reference(
        self, module: Callable[..., Any], guarded: Callable[[], Any]
    ) -> Callable[[Sequence[Any]], list[torch.Tensor]]:
        """Returns a function from a sample to the outputs of ``module``, run inside ``guarded``.

        As in the program, any inputs that it writes come first.
        """
        # A batch norm writes its running statistics without raising their version.
        graph, stored = self.exported.graph, self.exported.graph_signature.input_specs
        writes = {x for node in filter(is_in_place, graph.nodes) for x in destinations_of(node)}
        inputs = zip(graph.find_nodes(op="placeholder"), stored, strict=True)
        declared = [x in writes for x, spec in inputs if spec.kind is InputKind.USER_INPUT]

        @torch.no_grad()
        def call(sample: Sequence[Any]) -> list[torch.Tensor]:
            arguments = [x.clone() if isinstance(x, torch.Tensor) else x for x in sample]
            versions = {x: compat.version_of(x) for x in arguments if isinstance(x, torch.Tensor)}
            with guarded():
                results = module(*arguments)
            written = [
                x
                for x, is_declared in zip(arguments, declared, strict=True)
                if is_declared
                or (isinstance(x, torch.Tensor) and compat.version_of(x) != versions[x])
            ]
            return tensors_in((written, results))

        return call


class Source(Exported):
    """The exported model, with its own copy of the weights: the caller may go on training."""

    def __init__(self, model: torch.nn.Module | ExportedProgram, example_inputs: Any) -> None:
        #: The caller's own module, unless only an exported program was given or it fails to run.
        self._eager: EagerModel | None = None
        #: What the report should say of this.
        self.caveats: list[str] = []
        if isinstance(model, ExportedProgram):
            super().__init__(model)
        else:
            exports, self._eager = export_methods(model, {None: example_inputs})
            super().__init__(*exports[None])
        if self._eager is None and example_inputs is not None:
            self.example = self.signature.flatten(*as_call(example_inputs))
        self._tensors = copies_of(stored_in(self.exported))
        self._known_calls: tuple[Calls, Results | None] | None = None
        self._graph: FrozenGraph | None = None
        self._unused_module: GraphModule | None = None

    @property
    def example_calls(self) -> Listed:
        return Listed([] if self.example is None else [self.example])

    def samples(self, data: Any) -> Iterator[Sample]:
        return self.signature.samples(data)

    def count(self, data: Any) -> int | None:
        return self.signature.count(data)

    def module(self) -> GraphModule:
        """Returns a new module in the initial state, which takes and returns flat sequences."""
        module, self._unused_module = self._unused_module or self._new_module(), None
        module.meta[KEEP_LOOPS] = True
        if self._known_calls:
            module.meta[KNOWN_CALLS] = self._known_calls
        return module

    def _new_module(self) -> GraphModule:
        return self.module_with(copies_of(self._tensors))

    def _frozen_graph(self) -> FrozenGraph:
        if self._graph is None:
            self._unused_module = self._new_module()  # slow to make, so the next caller gets it
            self._graph = FrozenGraph(self._unused_module)
            self._graph.copy_tensors()
        return self._graph

    def checked(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Checks the exported graph against the module on the first samples, and returns them all.

        Raises:
            ValueError: the two differ, as when the module keeps state where export cannot see it.
        """
        rest = iter(samples)
        first = list(itertools.islice(rest, _CHECKED_CALLS))
        calls = list(itertools.islice(itertools.cycle(first), _CHECKED_CALLS))
        results = None
        if self._eager and calls:
            check = functools.partial(check_export, graph=self._frozen_graph(), samples=calls)
            self._eager, results = checked_eagerly(self._eager, check, calls, self.caveats)
        self._known_calls = (calls, results or None) if calls else None
        return itertools.chain(first, rest)

    def reference(self) -> Callable[[Sequence[Any]], list[torch.Tensor]]:
        """Returns the caller's module in its initial state, as a function of a sample."""
        if self._eager:
            return self.as_reference(eager := self._eager.new_reference(), eager.guarded)
        return self.as_reference(self._new_module(), lambda: TORCH_STATE)

    def keeps_state(self, sample: Sequence[Any]) -> bool:
        """Returns whether a call on this sample writes one of the model's buffers."""
        return bool(self._frozen_graph().written_by(sample))
