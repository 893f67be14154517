"""The backend that ExecuTorch calls to compile each partition."""

from __future__ import annotations

import contextlib
import itertools
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import final

import numpy as np
import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch.export import ExportedProgram

from torch_ethosu._support import compat
from torch_ethosu._support.files import write_atomically
from torch_ethosu.backends import tosa
from torch_ethosu.backends.compiler.evaluator import Evaluator, evaluators
from torch_ethosu.backends.compiler.pipeline import compile_graph
from torch_ethosu.backends.compiler.plain_tosa import float_evaluator
from torch_ethosu.backends.compiler.self_check import difference
from torch_ethosu.backends.delegate import outline, real_inputs
from torch_ethosu.backends.settings import DUMP_KEY, FAST_SCRATCH_KEY, PRINT_KEY, Settings
from torch_ethosu.backends.stream.compiled import Compiled
from torch_ethosu.backends.stream.input_copies import without_input_copies
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.backends.vela.verbose import print_velas_output
from torch_ethosu.passes.fx import nodes, state
from torch_ethosu.passes.fx.programs import constants_of
from torch_ethosu.passes.ir import Graph, to_text
from torch_ethosu.passes.ir.target import Profile, Target
from torch_ethosu.passes.legalize.float_verify import check_float_legalized
from torch_ethosu.passes.legalize.importer import Imported, import_nodes
from torch_ethosu.passes.legalize.verify import check_legalized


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


def _dump(folder: Path, files: dict[str, bytes | str]) -> None:
    """Writes files, by their suffixes, under a name that no other graph has taken."""
    folder.mkdir(parents=True, exist_ok=True)
    suffix, first = next(iter(files.items()))
    content = first.encode() if isinstance(first, str) else first
    names = (folder / f"delegate{index}{suffix}" for index in itertools.count())
    path = next(name for name in names if not name.exists() or name.read_bytes() == content)
    for suffix, data in files.items():
        write_atomically(path.with_suffix(suffix), data)


def _artifacts(
    graph: Graph, serialized: bytes, config: VelaConfig | None
) -> dict[str, bytes | str]:
    """Returns a graph's TOSA, IR and Vela flags, by their suffixes."""
    files: dict[str, bytes | str] = {".tosa": serialized, ".ir": to_text(graph) + "\n"}
    return files | ({".flags": shlex.join(config.command_line()) + "\n"} if config else {})


def _dump_failure(folder: Path, graphs: list[Graph], settings: Settings, error: Exception) -> None:
    """Writes the last graph that a failed compile had, the legalized one, and the error."""
    files: dict[str, bytes | str] = {".ir": to_text(graphs[-1]) + "\n"}
    with contextlib.suppress(Exception):  # before optimization, not every operator is TOSA's
        files = _artifacts(graphs[-1], tosa.serialize(graphs[-1]), settings.vela)
    files |= {".legalized": to_text(graphs[0]) + "\n", ".error": f"{error}\n"}
    with contextlib.suppress(OSError):  # which must not hide the error
        _dump(folder, files)


def _update_for_runtime(specs: list[CompileSpec], compiled: Compiled) -> None:
    """Removes what only the compile needs from a delegate's specs, and adds its fast scratch.

    Each partition has its own list, which ExecuTorch stores after ``preprocess`` returns.
    """
    specs[:] = [spec for spec in specs if spec.key not in (DUMP_KEY, PRINT_KEY, FAST_SCRATCH_KEY)]
    if compiled.stream:
        specs.append(CompileSpec(FAST_SCRATCH_KEY, str(compiled.stream.fast_scratch).encode()))


def _import_partition(program: ExportedProgram, target: Target) -> Imported:
    """Returns the IR of a partition, which holds either its own nodes or one outlined call."""
    graph = program.graph
    if calls := outline.outlined_calls(graph):
        return outline.import_outlined(calls[0], target)
    constants = constants_of(program)
    inputs = [node for node in graph.find_nodes(op="placeholder") if constants(node) is None]
    return import_nodes(list(graph.nodes), inputs, nodes.results_of(graph), constants, target)


def _fills_its_range(x: np.ndarray) -> bool:
    """Returns whether quantized values vary enough that a wrong scale would show in the results."""
    return x.itemsize < 4 and int(x.max()) - int(x.min()) > 256**x.itemsize // 4


def _compile(imported: Imported, settings: Settings, graphs: list[Graph]) -> Compiled:
    """Checks the legalized graph and compiles it. ``graphs`` collects the versions on the way."""
    checks = []
    if settings.self_check and settings.target.profile is Profile.FP:
        checks = [float_evaluator(imported.graph)]
        check_float_legalized(imported, checks[0])
    elif settings.self_check:
        masks = [i for i, x in enumerate(imported.inputs) if nodes.dtype_of(x) is torch.bool]
        checks = evaluators(imported.graph, real_inputs.of(imported.inputs), masks)
        for evaluate in checks:
            check_legalized(imported, evaluate)
            if any(map(_fills_its_range, evaluate.inputs)):
                break
    compiled = compile_graph(imported.graph, settings, checks, graphs.append)
    return _reading_state_directly(compiled, imported, settings, checks)


def _reading_state_directly(
    compiled: Compiled, imported: Imported, settings: Settings, checks: Sequence[Evaluator]
) -> Compiled:
    """Returns the program without Vela's copies of caches, if that fits and is right."""
    caches = [
        i for i, x in enumerate(imported.inputs) if state.is_in_place(x) or state.is_shared(x.name)
    ]
    edited = without_input_copies(compiled, caches)
    has_limit = settings.sram_limit or settings.sram_budget or settings.optimize == "size"
    if edited is compiled or (has_limit and edited.sram > compiled.sram):
        return compiled
    graph = compiled.graph
    is_wrong = any(difference(graph, edited.payload, x.inputs, x(graph.outputs)) for x in checks)
    return compiled if is_wrong else edited


@final
class TorchEthosUBackend(BackendDetails):
    """Compiles a partition to its payload."""

    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> ExportedProgram:
        return edge_program  # we only read it

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        settings = Settings.decode(compile_specs)
        folders = [Path(os.fsdecode(bytes(x.value))) for x in compile_specs if x.key == DUMP_KEY]
        imported = _import_partition(edge_program, settings.target)
        graphs = [imported.graph]
        try:
            compiled = _compile(imported, settings, graphs)
        except Exception as error:
            for folder in folders:
                _dump_failure(folder, graphs, settings, error)
            raise
        for folder in folders:
            _dump(folder, _artifacts(compiled.graph, compiled.tosa, compiled.config))
        for spec in compile_specs:
            if spec.key == PRINT_KEY and compiled.config:
                print_velas_output(compiled.tosa, compiled.config, spec.value.decode().split())
        _update_for_runtime(compile_specs, compiled)
        return compat.preprocess_result(compiled.payload, compiled)
