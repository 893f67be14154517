"""Turns the failure of a CPU kernel in a finished program into an error that names its line."""

from __future__ import annotations

from torch_ethosu._support import compat
from torch_ethosu.backends.delegate.build import Build
from torch_ethosu.passes.fx.nodes import origin_of
from torch_ethosu.runtime import ExecutionError

# The `cause` of every error that is not a delegate's.
_EXECUTORCH = "ExecuTorch error"


def _blamed(built: Build, message: str) -> list[str]:
    """Returns where the kernel that a message names is called, or else every CPU operator."""
    programs = map(built.program.exported_program, built.methods or ["forward"])
    calls = [node for program in programs for node in program.graph.nodes]
    named = [
        origin_of(node)
        for node in calls
        if isinstance(node.target, compat.OpOverload)
        and f"{compat.schema_of(node.target).name}." in message
    ]
    return list(dict.fromkeys(map(str, named or [origin for origin, _ in built.fallbacks])))


def raise_if_a_kernel_failed(built: Build, error: ExecutionError) -> None:
    """Raises if the program failed in ExecuTorch's own code, and so outside its delegates."""
    if built.cpu_operators and error.cause == _EXECUTORCH:
        listing = "".join(f"\n  {line}" for line in _blamed(built, str(error)))
        raise NotImplementedError(
            f"ExecuTorch's CPU kernels cannot run the program ({error}). The call is among:"
            f"{listing}\nChange its types or shapes, or write it with other operators"
        ) from error
