"""The error that any stage's check raises when it finds a fault in the compiler."""

from __future__ import annotations

from typing import Literal

Stage = Literal["canonicalize", "legalize", "optimize", "vela"]

#: What a message says of a fault that is not the user's.
OUR_FAULT = "This is a bug in torch_ethosu, and not in the model"


class SelfCheckError(RuntimeError):
    """A stage of the compiler reported success, and its result computes something else.

    Attributes:
        stage: ``"canonicalize"``, ``"legalize"``, ``"optimize"`` or ``"vela"``.
    """

    def __init__(self, *args: object, stage: Stage = "vela") -> None:
        super().__init__(*args)
        self.stage = stage
