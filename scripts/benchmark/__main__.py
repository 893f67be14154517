"""python -m torch_ethosu.scripts.benchmark [MODEL ...]"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from torch_ethosu._support.files import write_atomically
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.scripts.benchmark import measure, present
from torch_ethosu.scripts.benchmark.models import REGISTRY, pretrained, tiny


def _silence() -> None:
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _isolated(model: str, target: str, route: str, system: measure.System) -> measure.Record:
    """Measures in a child process, so that a crash is a result and routes share no caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _silence) as child:
        try:
            return child.submit(measure.measure, model, target, route, system).result()
        except Exception as error:
            return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"}


def _has_tflite_file(model: str) -> bool:
    if model not in tiny.TFLITE_FILES:
        return False
    return Path(os.environ[tiny.FOLDER_VARIABLE], "tflite", tiny.TFLITE_FILES[model]).is_file()


def _options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog=__doc__, description="Cycles are Vela's estimates.")
    parser.add_argument(
        "models",
        nargs="*",
        help=f"of {', '.join(REGISTRY)}; by default all but {', '.join(pretrained.ON_REQUEST)}",
    )
    parser.add_argument(
        "--target", action="append", help="ethos-u55-128 and ethos-u85-256 by default"
    )
    parser.add_argument("--config-ini", help="a vendor's vela.ini, in place of Vela's own")
    parser.add_argument("--system-config", help="a section of it")
    parser.add_argument("--memory-mode", help="another")
    parser.add_argument("--route", action="append", choices=measure.ROUTES, help="all by default")
    parser.add_argument(
        "--mlperf-tiny", metavar="FOLDER", help="with weights/*.npz, and perhaps tflite/"
    )
    parser.add_argument("--json", type=Path, help="results are merged into this file")
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    options = parser.parse_args(arguments)
    if options.mlperf_tiny:
        os.environ[tiny.FOLDER_VARIABLE] = options.mlperf_tiny
    available = [
        name
        for name in REGISTRY
        if tiny.FOLDER_VARIABLE in os.environ or name not in tiny.TFLITE_FILES
    ]
    if unknown := [name for name in options.models if name not in available]:
        parser.error(
            f"no model {unknown[0]}: there are {', '.join(available)}, and more with --mlperf-tiny"
        )
    try:
        options.target = [
            Target.named(name).name for name in options.target or ("u55-128", "u85-256")
        ]
    except ValueError as error:
        parser.error(str(error))
    options.models = options.models or [n for n in available if n not in pretrained.ON_REQUEST]
    options.route = options.route or list(measure.ROUTES)
    return options


def main(arguments: list[str] | None = None) -> None:
    options = _options(arguments)
    torch.set_num_threads(1)
    measure.warm_up(options.route)
    results: present.Results = (
        json.loads(options.json.read_text()) if options.json and options.json.exists() else {}
    )
    names = ("config_ini", "system_config", "memory_mode")
    system = {name: value for name in names if (value := getattr(options, name))}
    for target in options.target:
        title = ", ".join([target, *(Path(value).name for value in system.values())])
        for model in options.models:
            for route in options.route:
                if route == "tflite" and not _has_tflite_file(model):
                    continue
                record = _isolated(model, target, route, system)
                results.setdefault(title, {}).setdefault(model, {})[route] = record
                print(title, model, route, record, file=sys.stderr, flush=True)
                if options.json:
                    write_atomically(options.json, json.dumps(results, indent=1) + "\n")
    print(present.as_markdown(results))
    if options.chart:
        write_atomically(options.chart, present.as_chart(results))


if __name__ == "__main__":
    main()
