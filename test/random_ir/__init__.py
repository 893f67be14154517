"""Seeded random graphs of every TOSA operator, with inputs for which TOSA defines the result."""

from __future__ import annotations

from collections.abc import Sequence

from random_ir import elementwise, movement, windows
from random_ir.builder import Builder, Case, Step
from random_ir.control import control_flow
from torch_ethosu.passes.ir.target import Target

STEPS: list[Step] = [*windows.STEPS, *elementwise.STEPS, *movement.STEPS, control_flow]

__all__ = ["STEPS", "Case", "random_case"]


def random_case(seed: int | Sequence[int], target: Target, most_steps: int = 6) -> Case:
    """A graph of operators that the target has. A step is one to four operators.

    The graph's scales suit the inputs that come with it. Other inputs may overflow.
    """
    builder = Builder(seed, target)
    kind = builder.rng.random()
    if kind < 0.1:  # large enough to be run in stripes, through rolling buffers
        builder.start_image()
        builder.grow(windows.CASCADING_STEPS, builder.integer(2, most_steps))
    elif kind < 0.2:  # what the U85 chains
        builder.grow(STEPS, 1)
        builder.grow(elementwise.STEPS, builder.integer(1, most_steps - 1))
    elif kind < 0.3:  # slices, joins and transposes, which Vela folds into their neighbours
        for steps in (movement.STEPS, STEPS, movement.STEPS):
            builder.grow(steps, 1)
    else:
        builder.grow(STEPS, builder.integer(1, most_steps))
    return builder.finish()
