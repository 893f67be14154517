"""The backend that ExecuTorch calls to compile each partition."""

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
from torch_ethosu.backends.compiler.pipeline import compile_graph
from torch_ethosu.backends.delegate import outline
from torch_ethosu.backends.settings import DUMP_KEY, FAST_SCRATCH_KEY, Settings
from torch_ethosu.backends.stream.compiled import Compiled
from torch_ethosu.passes.fx import nodes
from torch_ethosu.passes.fx.programs import constants_of
from torch_ethosu.passes.ir import Graph, to_text
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.passes.legalize.importer import import_nodes


def backend_id(settings: Settings) -> str:
    """Returns the id that the runtime knows, as an alias through which ExecuTorch finds our class.

    A class that was itself called ``EthosUBackend`` would take the partitions of
    ``executorch.backends.arm``, or lose ours to it.
    """
    stored_name = "EthosUBackend" if settings.target.is_npu else "TOSABackend"
    return compat.backend_alias(stored_name, TorchEthosUBackend.__name__)


def delegates_in(program: ExportedProgram) -> list[Compiled]:
    """Returns what this backend compiled for a lowered program. Other backends' are left out."""
    attached = map(compat.delegate_info, get_lowered_backend_modules(program.graph_module))
    return [info for info in attached if isinstance(info, Compiled)]


def _dump(compiled: Compiled, folder: Path) -> None:
    """Writes a delegate's TOSA, IR and Vela flags, under a name that no other graph has taken."""
    folder.mkdir(parents=True, exist_ok=True)
    names = (folder / f"delegate{index}.tosa" for index in itertools.count())
    path = next(name for name in names if not name.exists() or name.read_bytes() == compiled.tosa)
    write_atomically(path, compiled.tosa)
    write_atomically(path.with_suffix(".ir"), to_text(compiled.graph) + "\n")
    if compiled.config:
        flags = shlex.join(compiled.config.command_line())
        write_atomically(path.with_suffix(".flags"), flags + "\n")


def _update_for_runtime(specs: list[CompileSpec], compiled: Compiled) -> None:
    """Removes the dump folder from a delegate's specs, and adds the size of its fast scratch.

    Each partition has its own list, which ExecuTorch stores after ``preprocess`` returns.
    """
    specs[:] = [spec for spec in specs if spec.key not in (DUMP_KEY, FAST_SCRATCH_KEY)]
    if compiled.stream:
        specs.append(CompileSpec(FAST_SCRATCH_KEY, str(compiled.stream.fast_scratch).encode()))


def _import_partition(program: ExportedProgram, target: Target) -> Graph:
    """Returns the IR of a partition, which holds either its own nodes or one outlined call."""
    graph = program.graph
    if calls := outline.outlined_calls(graph):
        return outline.import_outlined(calls[0], target)
    constants = constants_of(program)
    inputs = [node for node in graph.find_nodes(op="placeholder") if constants(node) is None]
    return import_nodes(list(graph.nodes), inputs, nodes.results_of(graph), constants, target).graph


@final
class TorchEthosUBackend(BackendDetails):
    """Compiles a partition to its payload."""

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
        compiled = compile_graph(_import_partition(edge_program, settings.target), settings)
        for spec in compile_specs:
            if spec.key == DUMP_KEY:
                _dump(compiled, Path(os.fsdecode(bytes(spec.value))))
        _update_for_runtime(compile_specs, compiled)
        return compat.preprocess_result(compiled.payload, compiled)
