"""The operators, each with its type rule, its evaluator and its layout class.

They are TOSA 1.0's, with constant operands such as zero points and tables held as attributes.
TAKE and SCAN are ours: the optimizer replaces them before a graph is serialized.
"""

from torch_ethosu.passes.ir.ops.control import *  # noqa: F403
from torch_ethosu.passes.ir.ops.elementwise import *  # noqa: F403
from torch_ethosu.passes.ir.ops.movement import *  # noqa: F403
from torch_ethosu.passes.ir.ops.windows import *  # noqa: F403
