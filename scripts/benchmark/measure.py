"""Compiles one model by one route, and measures the program and the time that it took."""

from __future__ import annotations

import copy
import csv
import importlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ethosu.vela import vela
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import torch_ethosu
from torch_ethosu import runtime
from torch_ethosu._api.model import build_of
from torch_ethosu._support.compat import delegate_info
from torch_ethosu._support.sqnr import sqnr_db, tensors_in
from torch_ethosu.runtime.commands import Commands
from torch_ethosu.runtime.pte import read_pte
from torch_ethosu.scripts.benchmark.models import Workload, load, pretrained, tiny

Record = dict[str, Any]
#: The arguments of a compile spec: ``target``, and perhaps those that name a system.
System = dict[str, Any]
ROUTES = ("ours", "one-call", "incumbent", "tflite")
#: What no delegate can take: conversions, int64 casts, and the copy of new state into a buffer.
_BOUNDARY_OPERATORS = ("quantize", "_to_dim_order", "aten::copy_")


def _figures(cycles: int, sram: int, commands: bytes, weights: bytes) -> Record:
    return {
        "cycles": cycles,
        "commands": len(Commands(commands).work()),
        "sram": sram,
        "flash": len(commands) + len(weights),
    }


def _from_vela_files(folder: Path) -> Record:
    (row,) = csv.DictReader(next(folder.glob("*_summary_*.csv")).read_text().splitlines())
    with np.load(next(folder.glob("*.npz"))) as raw:
        sram, blocks = (
            int(raw["scratch_shape"][0]),
            (raw["cmd_data"].tobytes(), raw["weight_data"].tobytes()),
        )
    return _figures(int(float(row["cycles_total"])), sram, *blocks)


def _lower(api: Callable[[str], Any], work: Workload, system: System, checks: bool) -> Any:
    """Quantizes and lowers a model with the classes that ``api`` returns by name.

    The incumbent needs ``checks`` off, which are export's guards and the edge IR's validation.
    """
    spec = api("EthosUCompileSpec")(**system)
    quantizer = api("EthosUQuantizer")(spec).set_global(api("get_symmetric_quantization_config")())
    graph = prepare_pt2e(
        torch.export.export(work.module, work.example).module(check_guards=checks), quantizer
    )
    state = [(buffer, buffer.clone()) for buffer in work.module.buffers()]
    for call in work.calibration:
        graph(*copy.deepcopy(call))
    for buffer, initial in state:
        buffer.copy_(initial)
    return to_edge_transform_and_lower(
        torch.export.export(convert_pt2e(graph), work.example),
        partitioner=[api("EthosUPartitioner")(spec)],
        compile_config=EdgeCompileConfig(_check_ir_validity=checks),
    )


def _incumbent(name: str) -> Any:
    part = "ethosu" if name in ("EthosUCompileSpec", "EthosUPartitioner") else "quantizer"
    return getattr(importlib.import_module(f"executorch.backends.arm.{part}"), name)


def _record_vela_runs() -> list[Record]:
    """Returns a list that receives the figures of each later Vela run, which the incumbent drops.

    It patches Vela for the rest of the process. Each measurement has a process of its own.
    """
    delegates: list[Record] = []
    main = vela.main

    def recording(arguments: list[str]) -> int:
        status = main(arguments)
        folder = next(a.partition("=")[2] for a in arguments if a.startswith("--output-dir="))
        delegates.append(_from_vela_files(Path(folder)))
        return status

    vela.main = recording
    return delegates


def cpu_seconds() -> float:
    """Returns the CPU time so far, with that of Vela's processes."""
    return sum(os.times()[:4])


def warm_up(routes: list[str]) -> None:
    """Does the imports and PyTorch's first export, so that no route is timed with them."""
    importlib.import_module("executorch.kernels.quantized")
    for name in ("EthosUPartitioner", "EthosUQuantizer"):
        getattr(torch_ethosu, name)
        if "incumbent" in routes:
            _incumbent(name)
    torch.export.export(torch.nn.Linear(2, 2), (torch.zeros(1, 2),)).run_decompositions()


def _tflite(model: str, system: System) -> Record:
    file = Path(os.environ[tiny.FOLDER_VARIABLE], "tflite", tiny.TFLITE_FILES[model])
    with tempfile.TemporaryDirectory() as folder:
        flags = torch_ethosu.EthosUCompileSpec(**system).compiler_flags
        vela.main([*flags, "--output-format=raw", f"--output-dir={folder}", str(file)])
        return _from_vela_files(Path(folder))


def _totals(delegates: list[Record]) -> Record:
    sums = {key: sum(each[key] for each in delegates) for key in ("cycles", "commands", "flash")}
    return sums | {"sram": max((each["sram"] for each in delegates), default=0)}


def _of_stream(stream: Any) -> Record:
    return _figures(stream.cycles, stream.scratch, stream.commands, stream.weights)


def _compile_in_one_call(work: Workload, system: System, is_plain: bool) -> tuple[bytes, Record]:
    """Returns the program that ``torch_ethosu.compile`` makes, and its figures."""
    start, spec = cpu_seconds(), torch_ethosu.EthosUCompileSpec(**system)
    compiled = torch_ethosu.compile(
        work.module, work.example, spec, calibration=work.calibration, plain_calibration=is_plain
    )
    record = {"seconds": cpu_seconds() - start}
    delegates = [_of_stream(each.stream) for each in build_of(compiled).delegates]
    return compiled.pte, record | _totals(delegates)


def _compile_with_three_objects(
    work: Workload, system: System, is_ours: bool
) -> tuple[bytes, Record]:
    """Returns the program that our or the incumbent's three-object flow makes, and its figures."""
    delegates = [] if is_ours else _record_vela_runs()
    start = cpu_seconds()
    edge = _lower(torch_ethosu.__getattr__ if is_ours else _incumbent, work, system, checks=is_ours)
    record = {"seconds": cpu_seconds() - start}
    if is_ours:
        modules = get_lowered_backend_modules(edge.exported_program().graph_module)
        delegates = [_of_stream(delegate_info(module).stream) for module in modules]
    return edge.to_executorch().buffer, record | _totals(delegates)


@torch.no_grad()
def measure(model: str, target: str, route: str, system: System | None = None) -> Record:
    """Compiles a model by one of ``ROUTES``, runs it on the emulator, and returns its figures.

    The route ``plain`` is ``one-call`` with plain calibration.
    """
    system = {"target": target, **(system or {})}
    if route == "tflite":
        return _tflite(model, system)
    work = load(model)
    reference = copy.deepcopy(work.module)
    want = [tensors_in(reference(*call)) for call in work.evaluation]
    if route in ("one-call", "plain"):
        pte, record = _compile_in_one_call(work, system, is_plain=route == "plain")
    else:
        pte, record = _compile_with_three_objects(work, system, is_ours=route == "ours")
    method = read_pte(pte).method()
    record["cpu_operators"] = sum(
        not any(word in op for word in _BOUNDARY_OPERATORS) for op in method.cpu_operators
    )
    try:
        program = runtime.load(pte)
        got = [program(*call) for call in work.evaluation]
    except (RuntimeError, ValueError) as error:
        return record | {"error": f"it does not run: {error}"}
    if task := pretrained.MEASURES.get(model):
        record["agreement"] = task(*(torch.stack([call[0] for call in x]) for x in (want, got)))
    pairs = zip(zip(*want, strict=True), zip(*got, strict=True), strict=True)
    return record | {"sqnr_db": min(sqnr_db(torch.stack(a), torch.stack(b)) for a, b in pairs)}
