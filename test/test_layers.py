"""Imports point one way, and what has a single home is used through it.

A layer is a folder whose ``__init__.py`` has a line such as ``May import: passes.ir, runtime.``
A folder without one belongs to the layer around it.
"""

import ast
import graphlib
import os
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "src" / "torch_ethosu"
#: They use the product as its users do, and may import any part of it.
APPLICATIONS = ("", "examples", "scripts", "scripts.cli")
DEPENDENCIES = ("torch", "executorch", "torchao")


def _modules():
    for folder, _, names in os.walk(PACKAGE, followlinks=True):
        for path in (Path(folder, name) for name in names if name.endswith(".py")):
            name = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
            yield name, ast.parse(path.read_text(encoding="utf-8"))


MODULES = dict(_modules())
PRODUCT = {
    name: tree
    for name, tree in MODULES.items()
    if not name.startswith(("examples.", "scripts.benchmark."))
}


def _layers():
    for name, tree in MODULES.items():
        found = re.search(r"May import:\s(.*?)\.(\s|$)", ast.get_docstring(tree) or "", re.DOTALL)
        if name.endswith(".__init__") and found:
            yield name.removesuffix(".__init__"), set(re.split(r",\s+", found[1])) - {"nothing"}


ALLOWED = {name: lower for name, lower in _layers() if name not in APPLICATIONS}


def layer_of(module):
    inside = (name for name in (*ALLOWED, *APPLICATIONS) if f"{module}.".startswith(f"{name}."))
    return max(inside, key=len, default="")


def imports_in(tree, module):
    """Yields the full name of everything that a module imports, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ["torch_ethosu", *module.split(".")][: -node.level] if node.level else []
            base += [node.module] if node.module else []
            yield from (".".join([*base, alias.name]) for alias in node.names)


def forbidden_imports(module, tree):
    layer = layer_of(module)
    if layer in APPLICATIONS:
        return []
    ours = (name for name in imports_in(tree, module) if name.startswith("torch_ethosu."))
    return [
        name
        for name in ours
        if layer_of(name.removeprefix("torch_ethosu.")) not in {layer, *ALLOWED[layer]}
    ]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_uses(module, tree):
    """Returns imports of the dependencies' private modules, and others' private attributes."""
    found = [
        name
        for name in imports_in(tree, module)
        if name.split(".")[0] in DEPENDENCIES and any(map(is_private, name.split(".")))
    ]
    own = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    own |= {"_replace", "_asdict", "_fields", "_actions", "_exit"}  # Python's own
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    own |= {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    for node in attributes:
        owner = ast.unparse(node.value)
        is_operator = owner.endswith(("aten", "dim_order_ops"))
        if is_private(node.attr) and node.attr not in own and not is_operator:
            found.append(f"{owner}.{node.attr}")
    return [name for name in found if not name.startswith("super().")]


def test_every_folder_says_what_belongs_in_it():
    for folder in {name.rpartition(".")[0] for name in MODULES} - {"", "examples"}:
        assert ast.get_docstring(MODULES[f"{folder}.__init__"]), folder
        holds_code = any(
            name.rpartition(".")[0] == folder and not name.endswith("__init__") for name in MODULES
        )
        assert layer_of(folder) or not holds_code, f"{folder} does not say what it may import"


def test_the_layers_have_no_cycle():
    assert set().union(*ALLOWED.values()) <= set(ALLOWED)
    order = list(graphlib.TopologicalSorter(ALLOWED).static_order())
    assert order.index("passes.ir") < order.index("backends.delegate") < order.index("_api")


def test_each_module_imports_only_what_its_layer_may():
    found = {name: forbidden_imports(name, tree) for name, tree in MODULES.items()}
    assert not {name: imports for name, imports in found.items() if imports}


def test_private_apis_are_used_only_through_compat():
    found = {name: private_uses(name, tree) for name, tree in PRODUCT.items()}
    assert found.pop("_support.compat")
    assert not {name: uses for name, uses in found.items() if uses}


def test_the_product_never_imports_the_incumbent():
    for name, tree in PRODUCT.items():
        assert not [x for x in imports_in(tree, name) if "executorch.backends.arm" in x], name


def test_only_one_module_recognises_writes_to_state():
    users = [name for name, tree in PRODUCT.items() if "aten.copy_." in ast.unparse(tree)]
    assert users == ["passes.fx.state"]


@pytest.mark.parametrize(
    ("check", "source"),
    [
        (forbidden_imports, "from torch_ethosu.backends.vela import run"),
        (forbidden_imports, "def late():\n    import torch_ethosu.quantizer.config"),
        (forbidden_imports, "from ..legalize import registry"),
        (forbidden_imports, "from torch_ethosu import compile"),
        (private_uses, "from torch.utils._pytree import tree_leaves"),
        (private_uses, "name = node.target._schema.name"),
    ],
)
def test_a_violation_is_found(check, source):
    assert check("passes.optimize.simplify", ast.parse(source))
