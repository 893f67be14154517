"""The CPU operators that a library can have, each as a rule that writes its C.

Only operators with one exactly defined result belong here, so that every device gives the host's
bytes. A rule takes a ``KernelBuilder`` and the arguments of the operator's out variant.
"""

from . import elementwise, indexing, movement, quantize, reductions
from .registry import RULES

__all__ = ["RULES", "elementwise", "indexing", "movement", "quantize", "reductions"]
