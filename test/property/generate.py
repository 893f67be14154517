"""Grows a program while running it, so that each step can suit itself to real shapes."""

from __future__ import annotations

import random

import torch

from property.program import SCOPE, Program, attach, evaluated
from property.steps import STEPS

_MOST_ELEMENTS = 20_000


class Unfit(Exception):
    """This step does not suit the values that there are. Another is drawn."""


class Grower(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.number, self.module = seed, torch.nn.Module()
        self.inputs, self.parts, self.lines, self.values = {}, {}, {}, {}

    def chance(self, probability):
        return self.random() < probability

    def one_of(self, *options):
        return self.choice(options)

    def require(self, condition):
        if not condition:
            raise Unfit

    def shape(self, x):
        return list(self.values[x].shape)

    def axis(self, x):
        rank = len(self.shape(x))
        return self.randrange(-rank, rank)

    def depth(self):
        return self.one_of(1, 2, 3, 4, 6, 8, 8, 12, 16, 16, 17, 24, 32)

    def new_shape(self, rank):
        sides = [self.randint(1, self.one_of(6, 12, 12, 20 if rank < 5 else 4)) for _ in range(3)]
        if rank < 3:
            return [sides[0], self.depth() * self.one_of(1, 3)][-rank:]
        return [self.one_of(1, 1, 1, 2, 3), self.depth(), *sides[: rank - 2]]

    def input(self, source):
        name = f"x{len(self.inputs)}"
        self.inputs[name], self.values[name] = source, evaluated(source, self.number, name, 0)
        return name

    def float_input(self, shape):
        source = self.one_of("torch.randn({})", "torch.rand({})", "(torch.randn({}) * 3 + 1)")
        last = len(shape) == 4 and self.chance(0.15)
        return self.input(source.format(shape) + ".to(memory_format=torch.channels_last)" * last)

    def part(self, source):
        name = f"p{len(self.parts)}"
        self.parts[name] = source
        attach(self.module, name, evaluated(source, self.number, name))
        return f"m.{name}"

    def operand(self, *ranks):
        """Mostly the latest real tensor, and at times an earlier one, which makes a fork."""
        names = [name for name, x in self.values.items() if x.is_floating_point()]
        if not names:
            return self.float_input(self.new_shape(self.choice(ranks or (1, 2, 3, 3, 4, 4, 4, 5))))
        name = names[-1] if self.chance(0.75) else self.choice(names)
        self.require(len(self.shape(name)) in (ranks or range(1, 7)))
        return name

    def broadcasting(self, shape):
        keep = self.one_of(1, 1, 0.5, 0)
        shape = [size if self.chance(keep) else 1 for size in shape]
        return shape[self.randrange(len(shape)) :] if self.chance(0.2) else shape

    def partner(self, x, shape=None):
        """An earlier tensor, an input or a constant, of this shape or one that broadcasts to x."""
        alike = [
            name
            for name, y in self.values.items()
            if y.is_floating_point() and list(y.shape) == (shape or self.shape(x))
        ]
        if alike and self.chance(0.6 if len(alike) > 1 else 0.2):
            return self.choice(alike)
        shape = shape or self.broadcasting(self.shape(x))
        return self.float_input(shape) if self.chance(0.6) else self.part(f"torch.randn({shape})")

    def line(self, source):
        try:
            x = eval(source, {**SCOPE, **self.values, "m": self.module})
        except (RuntimeError, ValueError, IndexError, AssertionError):
            raise Unfit from None
        self.require(
            0 < x.numel() <= _MOST_ELEMENTS and x.dim() <= 6 and x.abs().max() < 1e4
            if x.dtype is not torch.bool
            else True
        )
        self.require(x.numel() < 3 or x.min() != x.max())  # a constant would hide what led to it
        name = f"t{len(self.lines)}"
        self.lines[name], self.values[name] = source, x
        return name

    def grow(self):
        while True:
            tables = (self.inputs, self.parts, self.lines, self.values)
            sizes = [len(table) for table in tables]
            try:
                return self.line(self.choice(STEPS)(self))
            except Unfit:
                for table, size in zip(tables, sizes, strict=True):
                    while len(table) > size:
                        name, _ = table.popitem()
                        if table is self.parts:
                            delattr(self.module, name)


@torch.no_grad()
def random_program(seed, most_steps=4):
    """What nothing reads is an output, and now and then something that is read as well."""
    g = Grower(seed)
    for _ in range(g.randint(2, most_steps)):
        g.grow()
    read = " ".join(g.lines.values())
    words = set("".join(c if c.isalnum() else " " for c in read).split())
    outputs = tuple(name for name in g.lines if name not in words or g.chance(0.1))
    return Program(seed, g.inputs, g.parts, g.lines, outputs).pruned()
