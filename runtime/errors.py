"""What can go wrong when a program runs."""

from __future__ import annotations


class EmulatorUnavailable(RuntimeError):
    """The native library or its ExecuTorch adapter cannot be built or loaded."""


class SimulatorError(RuntimeError):
    """QEMU or the FVP is missing, did not start, hung or left no result, or has no firmware."""


class ExecutionError(RuntimeError):
    """The runtime refused a payload, or its command stream failed.

    Attributes:
        cause: A short stable name, such as ``"truncated payload"`` or ``"out of bounds"``.
        detail: What exactly was wrong.
    """

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(cause, detail)
        self.cause = cause
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"

    @classmethod
    def parse(cls, message: str) -> ExecutionError:
        """From the ``cause: detail`` text in which the C++ runtime reports a failure."""
        cause, _, detail = message.partition(": ")
        return cls(cause, detail)
