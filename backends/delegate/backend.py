"""The backend that ExecuTorch calls for each partition."""

from __future__ import annotations

import itertools
import os
import shlex
from pathlib import Path
from typing import Any, final

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch.export import ExportedProgram

from torch_ethosu._support import compat
from torch_ethosu._support.files import write_atomically
from torch_ethosu.backends.compiler.pipeline import Compiled, compile_graph
from torch_ethosu.backends.delegate.outline import import_region
from torch_ethosu.backends.settings import DUMP_KEY, FAST_SCRATCH_KEY, Settings
from torch_ethosu.passes.fx.programs import constants_of
from torch_ethosu.passes.ir import Graph, to_text
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.legalize.importer import import_nodes


class _BackendId(str):
    """Is written to the ``.pte`` as its text, and finds our class when ExecuTorch looks it up.

    ExecuTorch finds a backend by its class's name. A second class called ``EthosUBackend`` would
    take the partitions of ``executorch.backends.arm``, or lose ours to it.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BackendId) or other == TorchEthosUBackend.__name__

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(TorchEthosUBackend.__name__)


def backend_id(settings: Settings) -> str:
    return _BackendId("EthosUBackend" if settings.target.is_npu else "TOSABackend")


def delegates_in(program: ExportedProgram) -> list[Compiled]:
    """Returns what this backend compiled for a lowered program. Other backends' are left out."""
    attached = map(compat.delegate_info, get_lowered_backend_modules(program.graph_module))
    return [info for info in attached if isinstance(info, Compiled)]


def dump(compiled: Compiled, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    names = (folder / f"delegate{index}.tosa" for index in itertools.count())
    path = next(name for name in names if not name.exists() or name.read_bytes() == compiled.tosa)
    write_atomically(path, compiled.tosa)
    write_atomically(path.with_suffix(".ir"), to_text(compiled.graph) + "\n")
    if compiled.config:
        write_atomically(
            path.with_suffix(".flags"), shlex.join(compiled.config.command_line()) + "\n"
        )


def finish(compiled: Compiled, specs: list[CompileSpec]) -> PreprocessResult:
    """Each partition has its own list of specs, which ExecuTorch stores after we return."""
    for spec in specs:
        if spec.key == DUMP_KEY:
            dump(compiled, Path(os.fsdecode(bytes(spec.value))))
    specs[:] = [spec for spec in specs if spec.key not in (DUMP_KEY, FAST_SCRATCH_KEY)]
    if compiled.stream:
        specs.append(CompileSpec(FAST_SCRATCH_KEY, str(compiled.stream.fast_scratch).encode()))
    return PreprocessResult(compiled.payload, _delegate_info_meta=compiled)


def _import_program(program: ExportedProgram, target: Target) -> Graph:
    graph, constants = program.graph, constants_of(program)
    inputs = [node for node in graph.find_nodes(op="placeholder") if constants(node) is None]
    outputs = graph.output_node().args[0]
    return import_nodes(list(graph.nodes), inputs, outputs, constants, target).graph


@final
class TorchEthosUBackend(BackendDetails):
    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, *_: Any
    ) -> ExportedProgram:
        return edge_program  # we only read it

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        settings = Settings.decode(compile_specs)
        graph = import_region(edge_program.graph, settings.target)
        graph = graph or _import_program(edge_program, settings.target)
        return finish(compile_graph(graph, settings), compile_specs)
