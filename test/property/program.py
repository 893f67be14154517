"""A random model as lines of Python, so that a failure can be read, shrunk and pasted."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn


def varied(module):
    """Moves a norm off its initial ones and zeros, which would hide a forgotten gain or offset."""
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            positive = name.endswith(("weight", "var"))
            tensor.uniform_(0.5, 1.5) if positive else tensor.normal_(0, 0.3)
    return module


SCOPE = {"torch": torch, "nn": nn, "F": nn.functional, "varied": varied}


def evaluated(source, *seed):
    """The same object for the same seed, whatever else the program holds."""
    torch.manual_seed(zlib.crc32(repr(seed).encode()))
    return eval(source, dict(SCOPE))


def attach(module, name, part):
    if isinstance(part, nn.Module):
        setattr(module, name, part.eval())
    else:
        module.register_buffer(name, part)


@dataclass(frozen=True)
class Program:
    """Sources by name. In ``lines``, ``m`` is the module that holds the parts."""

    seed: int
    inputs: dict[str, str]
    parts: dict[str, str]
    lines: dict[str, str]
    outputs: tuple[str, ...]

    def forward_source(self):
        body = [f"{name} = {source}" for name, source in self.lines.items()]
        body.append(f"return {', '.join(self.outputs)},")
        return "\n    ".join([f"def forward(m, {', '.join(self.inputs)}):", *body])

    def module(self):
        scope = dict(SCOPE)
        exec(self.forward_source(), scope)
        module = type("Random", (nn.Module,), {"forward": scope["forward"]})()
        for name, source in self.parts.items():
            attach(module, name, evaluated(source, self.seed, name))
        return module.eval()

    def calls(self, count=2):
        return [
            tuple(evaluated(source, self.seed, name, call) for name, source in self.inputs.items())
            for call in range(count)
        ]

    def run(self, module, inputs, disturb=lambda tensor, source: None):
        """Every value of one call. ``disturb`` may change each in place as soon as it is made."""
        values = {name: tensor.clone() for name, tensor in zip(self.inputs, inputs, strict=True)}
        for tensor in values.values():
            disturb(tensor, "")
        for name, source in self.lines.items():
            values[name] = eval(source, {**SCOPE, **values, "m": module})
            disturb(values[name], source)
        return values

    def pruned(self):
        """Without what no output needs. A line that writes in place is always needed."""
        needed, lines = set(self.outputs), {}
        for name, source in reversed(self.lines.items()):
            if name in needed or "_(" in source:
                lines = {name: source, **lines}
                needed |= set(re.findall(r"\w+", source))
        inputs, parts = (
            {name: source for name, source in each.items() if name in needed}
            for each in (self.inputs, self.parts)
        )
        return replace(self, inputs=inputs, parts=parts, lines=lines)

    def smaller(self) -> Iterator[Program]:
        """Cut off after a line, or with a line's result as a new input."""
        names = list(self.lines)
        for count, name in enumerate(names, 1):
            if self.outputs != (name,):
                lines = {each: self.lines[each] for each in names[:count]}
                yield replace(self, lines=lines, outputs=(name,)).pruned()
        with torch.no_grad():
            values = self.run(self.module(), self.calls(1)[0])
        for name in reversed(names[:-1]):
            if (x := values[name]).is_floating_point():
                source = f"torch.randn({list(x.shape)}) * {x.std(correction=0) + 0.01:.2}"
                lines = {each: self.lines[each] for each in names if each != name}
                inputs = {**self.inputs, name: f"{source} + {x.mean():.2}"}
                yield replace(self, inputs=inputs, lines=lines).pruned()

    def __str__(self):
        parts = [f"m.{name} = {source}" for name, source in self.parts.items()]
        inputs = [f"{name} = {source}" for name, source in self.inputs.items()]
        return "\n".join([*parts, *inputs, self.forward_source()])
