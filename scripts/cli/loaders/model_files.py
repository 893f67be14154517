"""Loads the MODEL of a command line, and exports it."""

from __future__ import annotations

import contextlib
import importlib.util
import operator
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch.export import ExportedProgram

from torch_ethosu._api.method_sources import MethodSources
from torch_ethosu._api.source import Source
from torch_ethosu._support import progress as _progress
from torch_ethosu.scripts.cli.loaders import data_files, pickles
from torch_ethosu.scripts.cli.loaders.model_names import EXAMPLES, ModelName

_MODELS = (torch.nn.Module, ExportedProgram)


@dataclass(frozen=True)
class Loaded:
    """The model, exported, and the calibration data that its file gave."""

    source: Source | MethodSources
    calibration: Any = None


@contextlib.contextmanager
def _as_a_script(path: Path) -> Iterator[None]:
    """Lets the block import a file's neighbours, and hides our arguments from it."""
    arguments, folder = sys.argv, str(path.resolve().parent)
    sys.argv = [str(path)]
    sys.path.insert(0, folder)
    try:
        yield
    except SystemExit as stop:
        raise RuntimeError(
            f"{path} exited ({stop.code}) while it was loaded: put what it does as a script under "
            "if __name__ == '__main__'"
        ) from None
    finally:
        sys.argv = arguments
        if folder in sys.path:
            sys.path.remove(folder)


def _import(path: Path) -> ModuleType:
    name = "_torch_ethosu_model"  # its own name could hide a library
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    if spec is None:
        raise ValueError(f"cannot import {path}")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    # From its source: cached bytecode goes stale when a file is edited twice within a second.
    exec(compile(path.read_bytes(), path.resolve(), "exec", dont_inherit=True), vars(module))
    return module


def _from_python(name: ModelName, path: Path, module: ModuleType) -> tuple[Any, ...]:
    """Returns the model, example inputs and calibration data that a Python file defines."""
    try:
        made = operator.attrgetter(name.factory or "ModelUnderTest")(module)
    except AttributeError:
        own = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise ValueError(
            f"{path} defines no {name.factory or 'ModelUnderTest'}. Name a function that returns "
            f"(model, example_inputs), as in {path.name}:NAME; it has {', '.join(own) or 'none'}"
        ) from None
    if callable(made) and not isinstance(made, _MODELS):
        made = made()
    return made[:3] if isinstance(made, tuple) else (made, getattr(module, "ModelInputs", None))


def _from_executorch(name: str) -> tuple[Any, ...]:
    from executorch.examples.models import MODEL_NAME_TO_MODEL
    from executorch.examples.models.model_factory import EagerModelFactory

    if name not in MODEL_NAME_TO_MODEL:
        models = (path for path in EXAMPLES.glob("*.py") if b"\ndef load(" in path.read_bytes())
        ours = ", ".join(sorted(path.stem for path in models))
        raise ValueError(
            f"there is no file or example called {name}. The examples are {ours}, and those of "
            "executorch.examples.models"
        )
    return EagerModelFactory.create_model(*MODEL_NAME_TO_MODEL[name])[:2]


def _given_example(arguments: Namespace, module: ModuleType | None) -> Any:
    if arguments.input_shape:
        random = torch.Generator().manual_seed(0)
        return tuple(torch.randn(shape, generator=random) for shape in arguments.input_shape)
    if not (given := arguments.example_input):
        return None
    if hasattr(module, given):
        return getattr(module, given)
    return data_files.read_example(Path(given), arguments)


def _in_eval_mode(model: Any) -> Any:
    with contextlib.suppress(NotImplementedError):  # as it is for a converted module
        if isinstance(model, torch.nn.Module):
            model.eval()
    return model


def _with_methods(given: Mapping[str, Any], arguments: Namespace) -> Loaded:
    """Exports the methods in a dict of ``compile``'s model, methods and calibration."""
    if unknown := set(given) - {"model", "methods", "calibration"}:
        raise ValueError(f"the model's dict takes model, methods and calibration, not {unknown}")
    if arguments.input_shape or arguments.example_input:
        raise ValueError("each method has its own example inputs, which the model's file gives")
    with _progress.stage("Exporting"):
        source = MethodSources(_in_eval_mode(given["model"]), given["methods"])
    return Loaded(source, given.get("calibration"))


def load(name: ModelName, arguments: Namespace) -> Loaded:
    """Loads the model that the command line names, and exports it."""
    if arguments.so_library:
        torch.ops.load_library(arguments.so_library)
    path, module = name.path, None
    # Until it is exported, as a forward method may import too.
    with _as_a_script(path) if path else contextlib.nullcontext():
        with _progress.stage("Loading the model"):
            if path is None:
                found = _from_executorch(name.stem)
            elif path.suffix.lower() == ".py":
                found = _from_python(name, path, module := _import(path))
            elif path.suffix.lower() == ".pt2" or pickles.is_exported_program(path):
                found = (pickles.load_exported(path, arguments.allow_pickle),)
            else:
                found = (pickles.load(path, arguments.allow_pickle),)
        model, example, calibration = (*found, None, None, None)[:3]
        if isinstance(model, Mapping) and {"model", "methods"} <= set(model):
            return _with_methods(model, arguments)
        if isinstance(model, Mapping):
            raise ValueError(
                f"{path} holds weights, but no model. Write a function that builds the model, "
                "loads them and returns (model, example_inputs), and give FILE.py:FUNCTION"
            )
        if not isinstance(model, _MODELS):
            raise TypeError(f"{path} gives a {type(model).__name__} in place of a torch.nn.Module")
        given = _given_example(arguments, module)
        example = example if given is None else given
        if isinstance(model, ExportedProgram):
            return Loaded(Source(model, example), calibration)
        if example is None:
            raise ValueError(f"{path} has no example inputs: add --input-shape or --example-input")
        with _progress.stage("Exporting"):
            return Loaded(Source(_in_eval_mode(model), example), calibration)
