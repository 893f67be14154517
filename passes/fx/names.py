"""Renames the attributes of an exported program that FX cannot write into Python source."""

from __future__ import annotations

import keyword
import re
import unicodedata
from collections.abc import Iterable

from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule

from torch_ethosu._support import compat
from torch_ethosu.passes.fx.programs import editable

# An exported module has these attributes, besides those of its class.
_RESERVED = ("meta", "range_constraints", "validate_inputs")


def is_python_name(name: str) -> bool:
    """Returns whether the name can stand in source as a variable, and means itself there."""
    is_normal = unicodedata.normalize("NFKC", name) == name
    return name.isidentifier() and is_normal and not keyword.iskeyword(name)


def _is_usable(name: str, is_top_level: bool) -> bool:
    if is_top_level and (hasattr(GraphModule, name) or name in _RESERVED):
        return False
    if name.isidentifier():
        return is_python_name(name)
    # FX puts any other name between double quotes, and escapes nothing.
    return name.isprintable() and not re.search(r'["\\]', name)


def _new_paths(paths: Iterable[str]) -> dict[str, str]:
    """Returns a usable path for each dotted path that is not. No two become one."""
    split = [path.split(".") for path in paths]
    taken = {name for names in split for name in names}
    renamed: dict[str, str] = {}
    for names in split:
        for depth, name in enumerate(names):
            if name not in renamed and not _is_usable(name, depth == 0):
                new = re.sub(r"[^0-9A-Za-z_]", "_", name) + "_"
                while new in taken:
                    new += "_"
                taken.add(renamed.setdefault(name, new))
    return {
        ".".join(names): ".".join(renamed.get(name, name) for name in names)
        for names in split
        if any(name in renamed for name in names)
    }


def with_python_names(program: ExportedProgram) -> ExportedProgram:
    """Returns the program, or a copy in which a weight such as ``class.bias`` is ``class_.bias``.

    Nodes still name their modules as the user did, for selections and for the report.
    """
    new = _new_paths([*program.state_dict, *program.constants])
    if not new:
        return program
    program = editable(program)
    signature = program.graph_signature
    writes = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    for spec in [*signature.input_specs, *(s for s in signature.output_specs if s.kind in writes)]:
        spec.target = new.get(spec.target, spec.target)
    return compat.updated_program(
        program,
        program.graph_module,
        signature,
        state_dict={new.get(name, name): x for name, x in program.state_dict.items()},
        constants={new.get(name, name): x for name, x in program.constants.items()},
    )
