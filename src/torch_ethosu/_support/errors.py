"""The errors that more than one layer raises."""

from __future__ import annotations

from typing import Any, Literal

Stage = Literal["canonicalize", "legalize", "optimize", "vela", "tosa"]

#: What a message says of a fault that is not the user's.
OUR_FAULT = "This is a bug in torch_ethosu, and not in the model"


class SelfCheckError(RuntimeError):
    """A stage of the compiler reported success, and its result computes something else.

    Attributes:
        stage: ``"canonicalize"``, ``"legalize"``, ``"optimize"``, ``"vela"`` or ``"tosa"``.
    """

    def __init__(self, *args: object, stage: Stage = "vela") -> None:
        super().__init__(*args)
        self.stage = stage


class AccuracyError(RuntimeError):
    """``min_sqnr`` or ``min_metric`` cannot be met.

    Attributes:
        best_sqnr: what the worst output of the closest program reached, in dB.
        best_metric: its metric, if there was a floor for that.
        compiled: that program, as a ``CompiledModel``. It is None after pickling.
        pte: that program's bytes, which do survive pickling.
    """

    def __init__(self, message: str, best_sqnr: float, best_metric: float | None = None) -> None:
        super().__init__(message, best_sqnr)
        self.best_sqnr, self.best_metric = best_sqnr, best_metric
        self.compiled: Any = None
        self.pte: bytes | None = None

    def __str__(self) -> str:
        return self.args[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, vars(self) | {"compiled": None}


class FlashLimitError(ValueError):
    """No program fits ``flash_limit``. ``least`` is the smallest limit that would do."""

    def __init__(self, message: str, least: int) -> None:
        super().__init__(message, least)
        self.least = least

    def __str__(self) -> str:
        return self.args[0]

    @staticmethod
    def of(limit: int, least: int, condition: str) -> FlashLimitError:
        """Returns the error for a program that needs ``least`` bytes under some condition."""
        text = f"the program does not fit the flash_limit of {limit:,} bytes: its weights and "
        return FlashLimitError(f"{text}commands need {least:,} bytes {condition}", least)
