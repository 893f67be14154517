"""We declare what we import, say so when a dependency lacks something, and hide its noise."""

import ast
import importlib.metadata
import logging
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from test_layers import MODULES, PRODUCT, imports_in, is_private

import torch_ethosu
from torch_ethosu._support import compat, progress, versions
from torch_ethosu._support.warnings import without_import_noise

tomllib = pytest.importorskip("tomllib", reason="Python 3.10 cannot read pyproject.toml")
PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
REQUIRED = [Requirement(each) for each in PROJECT["dependencies"]]
NAMES_THE_VERSIONS = r"torch 2\.\d+.*, executorch 1\.\d.*, torchao 0\.\d+.*{}.*'torch>=2\.13"


def test_we_declare_what_we_import_and_import_what_we_declare():
    providers = importlib.metadata.packages_distributions()

    def imported(modules):
        tops = {x.partition(".")[0] for name in modules for x in imports_in(MODULES[name], name)}
        tops -= {*sys.stdlib_module_names, "torch_ethosu"}
        return {canonicalize_name(providers.get(top, [top])[0]) for top in tops}

    required = {each.name for each in REQUIRED}
    extras = {
        name: {Requirement(each).name for each in listed}
        for name, listed in PROJECT["optional-dependencies"].items()
    }
    for_users = set().union(*(extras[name] for name in extras.keys() - {"benchmark", "dev"}))
    assert required <= imported(PRODUCT) <= required | for_users
    assert imported(MODULES) <= required | for_users | extras["benchmark"]


def test_each_dependency_has_a_lower_bound_and_is_installed_within_its_range():
    for each in REQUIRED:
        assert {spec.operator for spec in each.specifier} & {">=", "=="}, each
        assert importlib.metadata.version(each.name) in each.specifier, each
    assert set(versions.SUPPORTED) <= set(PROJECT["dependencies"])


def test_every_private_name_is_checked():
    def names_in(function):
        found = [node.attr for node in ast.walk(function) if isinstance(node, ast.Attribute)]
        found += [part for name in imports_in(function, "") for part in name.split(".")]
        return set(filter(is_private, found))

    functions = {x.name: x for x in MODULES["_support.compat"].body if type(x) is ast.FunctionDef}
    checked = names_in(functions["check_private_apis"])
    checked |= names_in(functions["data_dependent_errors"])  # which it calls
    for name, function in functions.items():
        if "naming_versions()" not in map(ast.unparse, function.decorator_list):
            assert names_in(function) <= checked, f"add what {name} uses to check_private_apis"


@pytest.mark.parametrize(
    "path",
    [
        "torch._functionalize_replace",
        "torch.export.ExportedProgram._update",
        "executorch.exir.tracer._default_decomposition_table",
        "torchao.quantization.pt2e.quantizer.QuantizationAnnotation._annotated",
    ],
)
def test_a_private_api_that_has_gone_names_the_versions(path, monkeypatch):
    compat.check_private_apis()
    monkeypatch.delattr(path)
    with pytest.raises(ImportError, match=NAMES_THE_VERSIONS.format(path.rpartition(".")[2])):
        compat.check_private_apis()


def test_a_private_attribute_that_has_gone_is_not_assigned():
    with pytest.raises(ImportError, match=NAMES_THE_VERSIONS.format("_example_inputs")):
        compat.set_example_inputs(types.SimpleNamespace(), None)


def test_import_noise_is_hidden_only_meanwhile(monkeypatch):
    logged = []
    for name in ("torchao", "mine"):
        monkeypatch.setattr(logging.getLogger(name), "callHandlers", logged.append)
    with without_import_noise():
        logging.getLogger("torchao").warning("hidden")
        logging.getLogger("torchao").error("an error")
        logging.getLogger("mine").warning("mine")
    logging.getLogger("torchao").warning("afterwards")
    assert [record.msg for record in logged] == ["an error", "mine", "afterwards"]


class Warns(torch.nn.Linear):
    def forward(self, x):
        warnings.warn("mine", DeprecationWarning, stacklevel=1)
        return super().forward(x)


def test_compile_shows_the_users_warnings_and_no_others():
    x = torch.randn(16, 4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch_ethosu.compile(Warns(4, 4).eval(), x[:1], calibration=x, plain_calibration=True)
    assert {str(each.message) for each in caught} == {"mine"}


def test_rich_draws_our_progress_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress.showing():
        assert list(progress.track(range(3), "Counting [bold]")) == [0, 1, 2]
    assert "Counting [bold]" in capsys.readouterr().err


def printed_by(code):
    """Runs code in a new process that shows every warning, and returns all that it printed."""
    command = [sys.executable, "-W", "default", "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.slow
def test_a_new_process_compiles_in_silence_and_keeps_its_logging():
    code = """
import logging, torch, torch_ethosu
model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval()
x = torch.rand(16, 3, 8, 8)
compiled = torch_ethosu.compile(model, x[:1], calibration=x)
compiled.report(), compiled(x[:1]), torch_ethosu.runtime.register()
assert (logging.root.handlers, logging.root.level, logging.root.manager.disable) == ([], 30, 0)
logging.getLogger("torchao").warning("mine")
"""
    assert printed_by(code) == "mine\n"


@pytest.mark.slow
def test_a_forked_process_can_calibrate():
    # On a CUDA build of PyTorch, each child's first backward pass starts threads that race.
    code = """
import multiprocessing, torch, torch_ethosu
from torch_ethosu import EthosUQuantizer
torch.set_num_threads(1)
model, x = torch.nn.Linear(128, 128).eval(), torch.randn(16, 128)
torch.export.export(model, (x[:1],)).run_decompositions()
for _ in range(8):
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=lambda: torch_ethosu.quantize(model, x[:1], calibration=x))
    child.start(), child.join()
    assert child.exitcode == 0
print("done")
"""
    assert "done" in printed_by(code).splitlines()


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "from torch_ethosu import EthosUCompileSpec",
        "from torch_ethosu import EthosUPartitioner",
        "from torch_ethosu import EthosUQuantizer",
        "import torch_ethosu.rules",
        "import torch_ethosu.testing",
        "import torch_ethosu.runtime; torch_ethosu.runtime.register()",
    ],
)
def test_each_first_import_is_silent(code):
    assert printed_by(code) == ""
