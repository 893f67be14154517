"""Compiles one model by one route, and measures the program and the time that it took."""

from __future__ import annotations

import copy
import csv
import importlib
import os
import struct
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
from torch_ethosu._support.sqnr import sqnr_db, tensors_in
from torch_ethosu.runtime.pte import read_pte
from torch_ethosu.scripts.benchmark.models import Workload, load, tiny

Record = dict[str, Any]
ROUTES = ("ours", "one-call", "incumbent", "tflite")
#: What no delegate can absorb: conversions, int64 casts, and the copy of new state into a buffer.
_BORDER_WORK = ("quantize", "_to_dim_order", "aten::copy_")
_FIRST_COMMAND = 8  # words of a COP1 header
_WORK = {0x02, 0x03, 0x05, 0x06, 0x07, 0x10}  # kernels, and DMA


def count_commands(stream: bytes) -> int:
    """Those that start work, as opposed to setting a register or waiting."""
    words, count = iter(struct.unpack(f"<{len(stream) // 4}I", stream)[_FIRST_COMMAND:]), 0
    for word in words:
        if word & 0x4000:
            next(words)
        else:
            count += word & 0x3FF in _WORK
    return count


def _figures(cycles: int, sram: int, commands: bytes, weights: bytes) -> Record:
    return {
        "cycles": cycles,
        "commands": count_commands(commands),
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


def _three_objects(api: Callable[[str], Any], work: Workload, target: str, checks: bool) -> Any:
    """The incumbent needs export's guards and the IR checks off."""
    spec = api("EthosUCompileSpec")(target)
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


def _listen_to_vela(delegates: list[Record]) -> None:
    """The incumbent keeps none of Vela's figures. Each measurement has a process of its own."""
    main = vela.main

    def listening(arguments: list[str]) -> int:
        status = main(arguments)
        folder = next(a.partition("=")[2] for a in arguments if a.startswith("--output-dir="))
        delegates.append(_from_vela_files(Path(folder)))
        return status

    vela.main = listening


def _cpu_seconds() -> float:
    return sum(os.times()[:4])


def warm_up(routes: list[str]) -> None:
    """Imports, and PyTorch's first export, are paid once and by no route."""
    importlib.import_module("executorch.kernels.quantized")
    for name in ("EthosUPartitioner", "EthosUQuantizer"):
        getattr(torch_ethosu, name)
        if "incumbent" in routes:
            _incumbent(name)
    torch.export.export(torch.nn.Linear(2, 2), (torch.zeros(1, 2),)).run_decompositions()


def _tflite(model: str, target: str) -> Record:
    file = Path(os.environ[tiny.FOLDER_VARIABLE], "tflite", tiny.TFLITE_FILES[model])
    with tempfile.TemporaryDirectory() as folder:
        flags = torch_ethosu.EthosUCompileSpec(target).compiler_flags
        vela.main([*flags, "--output-format=raw", f"--output-dir={folder}", str(file)])
        return _from_vela_files(Path(folder))


@torch.no_grad()
def measure(model: str, target: str, route: str) -> Record:
    if route == "tflite":
        return _tflite(model, target)
    work, delegates = load(model), list[Record]()
    reference = copy.deepcopy(work.module)
    want = [tensors_in(reference(*call)) for call in work.evaluation]
    if route == "incumbent":
        _listen_to_vela(delegates)
    start = _cpu_seconds()
    if route == "one-call":
        pte = torch_ethosu.compile(
            work.module, work.example, target, calibration=work.calibration
        ).pte
        record = {"seconds": _cpu_seconds() - start}
    else:
        api = _incumbent if route == "incumbent" else torch_ethosu.__getattr__
        edge = _three_objects(api, work, target, checks=route == "ours")
        record = {"seconds": _cpu_seconds() - start}
        for module in (
            get_lowered_backend_modules(edge.exported_program().graph_module)
            if route == "ours"
            else ()
        ):
            stream = module.meta["_delegate_info_meta"].stream
            delegates.append(
                _figures(stream.cycles, stream.scratch, stream.commands, stream.weights)
            )
        for key in ("cycles", "commands", "sram", "flash"):
            record[key] = (max if key == "sram" else sum)([0, *(each[key] for each in delegates)])
        pte = edge.to_executorch().buffer
    method = read_pte(pte).method()
    record["cpu_operators"] = sum(
        not any(word in op for word in _BORDER_WORK) for op in method.cpu_operators
    )
    try:
        program = runtime.load(pte)
        got = [program(*call) for call in work.evaluation]
    except (RuntimeError, ValueError) as error:
        return record | {"error": f"it does not run: {error}"}
    pairs = zip(zip(*want, strict=True), zip(*got, strict=True), strict=True)
    return record | {"sqnr_db": min(sqnr_db(torch.stack(a), torch.stack(b)) for a, b in pairs)}
