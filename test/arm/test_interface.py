"""Walks the installed Arm backend: each public name and argument is here or listed as left out."""

import enum
import importlib
import inspect
from pathlib import Path

import pytest

import torch_ethosu
from torch_ethosu import arm

THEIRS = "executorch.backends.arm"
PACKAGES = ["", ".ethosu", ".quantizer", ".tosa", ".vgf", ".recipes"]
#: Scripts import from these directly, although no package lists their names.
MODULES = [
    *(".common.arm_compile_spec", ".common.pipeline_config", ".ethosu.compile_spec"),
    *(".quantizer.arm_quantizer", ".quantizer.arm_quantizer_utils", ".util._factory"),
    *(".quantizer.quantization_config", ".tosa.compile_spec", ".tosa.partitioner"),
    *(".tosa.specification", ".tosa.backend"),
]
#: What only the Arm backend's own passes use. Unlike ``arm.LEFT_OUT``, these cannot be imported.
INTERNAL = {
    *("PatternCheck", "PatternQuantizer", "SharedQspecQuantizer", "has_float_output"),
    *("get_cond_while_submodules_ao", "parse_compile_spec", "arm_get_first_delegation_tag"),
    *("CustomOpSupported", "is_partitioned", "reject_partition", "TosaLoweringContext"),
    *("TosaSpecMapping", "Tosa_1_00", "Tosa_1_1", "get_context_shape_env", "get_context_spec"),
    *("tosa_spec_in_set", "TOSABackend.filter_tosa_compile_specs"),
    *("DecomposableLargeStrideMaxPool2dForU55Supported", "DecomposableResizeSupported"),
    "TOSAQuantizationConfig.quantize_grid_sampler_grid",
    "TOSAQuantizationConfig.SHARED_INPUT_ACT_QSPEC_PATTERNS",
    "TOSAQuantizationConfig.SHARED_OUTPUT_ACT_QSPEC_PATTERNS",
}
#: For these classes, the attributes that only an instance has are compared too.
INSTANCES = {
    "EthosUCompileSpec": lambda m: m.EthosUCompileSpec("ethos-u55-128"),
    "EthosUPartitioner": lambda m: m.EthosUPartitioner(m.EthosUCompileSpec("ethos-u55-128")),
    "EthosUQuantizer": lambda m: m.EthosUQuantizer(m.EthosUCompileSpec("ethos-u55-128")),
    "TOSAQuantizer": lambda m: m.quantizer.TOSAQuantizer(m.EthosUCompileSpec("ethos-u55-128")),
}
# The implementation that a quantizer forwards to.
INTERNAL |= {"EthosUQuantizer.quantizer", "TOSAQuantizer.quantizer"}


def public_items(path):
    module = importlib.import_module(THEIRS + path)
    for name in (name for name in dir(module) if not name.startswith("_")):
        item = getattr(module, name)
        home = getattr(item, "__module__", None) or ""
        is_own = home.startswith(THEIRS) if path in PACKAGES else home == module.__name__
        if is_own and callable(item):
            yield name, item


def missing_arguments(name, theirs, ours):
    """Yields each argument that we lack, have in another place, or require where they do not."""
    wanted, found = (inspect.signature(each).parameters for each in (theirs, ours))
    for position, (key, argument) in enumerate(wanted.items()):
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            continue
        is_placed = argument.kind is argument.KEYWORD_ONLY or key in list(found)[position:][:1]
        if key not in found or not is_placed:
            yield f"{name}({key})"
        elif found[key].default is argument.empty and argument.default is not argument.empty:
            yield f"{name}({key}=)"
    for key, argument in found.items():
        is_variadic = argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        if key not in wanted and argument.default is argument.empty and not is_variadic:
            yield f"{name}(without {key})"


def differences(name, theirs, ours):
    if not inspect.isclass(theirs):
        if callable(theirs):
            yield from missing_arguments(name, theirs, ours)
        return
    if issubclass(theirs, enum.Enum):
        yield from (f"{name}.{key}" for key in theirs.__members__.keys() - ours.__members__)
        return
    if not inspect.isabstract(theirs) and theirs.__init__ is not object.__init__:
        yield from missing_arguments(name, theirs.__init__, ours.__init__)
    members = dir(theirs)
    if name in INSTANCES:
        members = dir(INSTANCES[name](importlib.import_module(THEIRS)))
        present = dir(INSTANCES[name](torch_ethosu))
    else:
        present = dir(ours)
    for key in (key for key in members if not key.startswith("_")):
        if key not in present:
            yield f"{name}.{key}"
        elif hasattr(theirs, key) and hasattr(ours, key):
            yield from differences(f"{name}.{key}", getattr(theirs, key), getattr(ours, key))


def test_we_have_each_public_name_and_argument_or_list_it():
    missing, seen = set(), set()
    for path in PACKAGES + MODULES:
        ours = importlib.import_module("torch_ethosu" + path)
        for name, item in public_items(path):
            seen.add(name)
            if not hasattr(ours, name):
                missing.add(name)
            elif name not in arm.LEFT_OUT:
                missing.update(differences(name, item, getattr(ours, name)))
    assert sorted(missing - INTERNAL) == []
    assert {"EthosUCompileSpec", "TOSAQuantizer", "is_annotated", "VgfCompileSpec"} <= seen


def test_the_walk_finds_what_is_missing():
    class Theirs:
        def __init__(self, a, b=1, c=2): ...
        def gone(self): ...
        def kept(self, x=0): ...

    class Ours:
        def __init__(self, a, c=2, *, d): ...
        def kept(self, x): ...

    found = set(differences("C", Theirs, Ours))
    assert found == {"C(b)", "C(c)", "C(without d)", "C.gone", "C.kept(x=)"}


def test_a_name_that_is_left_out_says_why_and_is_in_the_manual():
    page = (Path(__file__).parents[2] / "docs" / "migration.md").read_text(encoding="utf-8")
    for name, reason in arm.LEFT_OUT.items():
        assert f"`{name}`" in page
        with pytest.raises(NotImplementedError, match=reason):
            getattr(torch_ethosu, name)("TOSA-1.0+INT")
    assert not set(arm.__all__) & set(torch_ethosu.__all__)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("torch_ethosu.tosa.mapping")
