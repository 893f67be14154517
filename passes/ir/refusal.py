"""Why an operator cannot run on the NPU: a code for programs, and a sentence for the user."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Reason(enum.Enum):
    """The kind of a refusal. Advice is chosen by this code, and never by the text."""

    #: The user asked for the operator to stay on the CPU.
    KEPT_ON_CPU = "kept_on_cpu"
    #: One of the partitioner's additional checks or switches rejects it.
    REJECTED_BY_CHECK = "rejected_by_check"
    #: Its tensors are not quantized, or not by our quantizer.
    NOT_QUANTIZED = "not_quantized"
    #: It is connected by a float tensor or a shared constant to an operator that is refused.
    REFUSED_NEIGHBOUR = "refused_neighbour"
    #: There is no rule for the operator.
    NO_RULE = "no_rule"
    #: The Ethos-U85 could run it, and this NPU cannot.
    NEEDS_U85 = "needs_u85"
    #: One of its shapes is not known at compile time.
    DYNAMIC_SHAPE = "dynamic_shape"
    #: The NPU has no such data type, or not for this operator.
    DATA_TYPE = "data_type"
    #: The operator has a rule, but not for these arguments or values.
    ARGUMENTS = "arguments"
    #: A size exceeds a limit of the NPU, or of the way in which the operator is lowered.
    SIZE_LIMIT = "size_limit"
    #: Vela is known to miscompile what the operator would need.
    VELA_DEFECT = "vela_defect"
    #: A delegate that held only this operator would have nothing to compute.
    NO_WORK = "no_work"
    #: The NPU could run it, but at more cost than the CPU has here.
    CHEAPER_ON_CPU = "cheaper_on_cpu"


class Refusal(NamedTuple):
    """A reason code, and the sentence that the user reads. The sentence calls the operator "it"."""

    code: Reason
    text: str

    def __str__(self) -> str:
        return self.text


class Unsupported(Exception):
    """The NPU cannot run this operator."""

    def __init__(self, code: Reason, text: str) -> None:
        super().__init__(code, text)
        self.refusal = Refusal(code, text)

    def __str__(self) -> str:
        return self.refusal.text


def because_of_a_bug(step: str, error: Exception) -> Refusal:
    """Returns the refusal of an operator whose rule or decomposition raised what it should not."""
    cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    text = f"its {step} fails on these arguments ({cause}), which is a bug in torch_ethosu"
    return Refusal(Reason.ARGUMENTS, text)
