"""Writes the C statements of one CPU operator: loops over views, casts and copies."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from .c_types import C_TYPES, Scalar, element_size, is_float, literal
from .graph import Buffer, Kernel
from .template import fill
from .views import View

_SHORTEST_MEMCPY = 16  # bytes; a loop is quicker for fewer


class KernelBuilder:
    """``k[view]`` is the C expression for a view's first element.

    Shapes are constants in the code, so a kernel has no bookkeeping at run time.
    """

    def __init__(self, operator: str, outputs: Sequence[Buffer]) -> None:
        #: Outputs that need no memory, each with the buffer that already has its bytes.
        self.aliases: dict[Buffer, Buffer] = {}
        #: Outputs that start as a copy, each with the buffer that it is a copy of.
        self.copies: dict[Buffer, Buffer] = {}
        self._kernel = Kernel(operator, {}, list(outputs), [], [])
        self._depth = 0
        self._numbers = itertools.count()

    def finish(self) -> Kernel:
        writes = [x for x in self._kernel.writes if x not in self.aliases and x not in self.copies]
        return replace(self._kernel, writes=writes, updates=list(self.copies))

    def __getitem__(self, view: View) -> str:
        if not view.fits():
            raise ValueError("an operand is smaller than its operator needs")
        pointers = self._kernel.pointers
        if view.buffer not in pointers:
            prefix = "out" if view.buffer in self._kernel.writes else "in"
            pointers[view.buffer] = (
                f"{prefix}{sum(x.startswith(prefix) for x in pointers.values())}"
            )
        parts = [name if factor == 1 else f"{name} * {factor}" for name, factor in view.terms]
        if view.offset or not parts:
            parts.append(str(view.offset))
        return f"{pointers[view.buffer]}[{' + '.join(parts)}]"

    def line(self, *lines: str) -> None:
        self._kernel.lines.extend("  " * self._depth + line for line in lines)

    def require(self, template: str, **values: object) -> None:
        """Adds the functions in a template to the library, once for each set of values."""
        self._kernel.helpers.append(fill(template, **values))

    def variable(self, dtype: str, value: str, prefix: str = "v") -> str:
        """Declares a variable, and returns its name."""
        name = f"{prefix}{next(self._numbers)}"
        self.line(f"{C_TYPES[dtype]} {name} = {value};")
        return name

    def workspace(self, dtype: str, count: int) -> View:
        """Returns memory in the arena that lasts as long as this operator runs."""
        self._kernel.writes.append(buffer := Buffer(dtype, count * element_size(dtype)))
        return View(buffer, (count,), (1,))

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextlib.contextmanager
    def count_to(self, count: int) -> Iterator[str]:
        """Opens a loop, and yields the name of its counter."""
        i = f"i{self._depth}"
        with self.block(f"for (int32_t {i} = 0; {i} < {count}; ++{i})"):
            yield i

    @contextlib.contextmanager
    def loop(self, *views: View, axes: int | None = None) -> Iterator[list[View]]:
        """Loops in row-major order over the first axes of the views, by default over all.

        Yields the views of what is left.
        """
        axes = views[0].rank if axes is None else axes
        outer = _merge_axes([view.permute(range(axes)) for view in views])
        inner = [view.permute(range(axes, view.rank)) for view in views]
        with contextlib.ExitStack() as loops:
            for axis, size in enumerate(outer[0].shape):
                i = loops.enter_context(self.count_to(size))
                inner = [x.shift(i, y.strides[axis]) for x, y in zip(inner, outer, strict=True)]
            yield inner

    def cast(self, expression: str, source: str, dtype: str) -> str:
        """Returns a postfix or parenthesized expression converted to another dtype."""
        if dtype == "bool" and source != "bool":
            return f"({expression} != 0)"
        if is_float(source) and not is_float(dtype):
            bits = 64 if dtype == "int64" else 32
            self.require("truncate.c", bits=bits, dtype=source, type=C_TYPES[source])
            expression, source = f"truncate_{source}_to_{bits}({expression})", f"int{bits}"
        return expression if source == dtype else f"({C_TYPES[dtype]}){expression}"

    def load(self, operand: View | Scalar, dtype: str) -> str:
        """Returns the expression for a view's first element, or a scalar, in a dtype."""
        if isinstance(operand, View):
            return self.cast(self[operand], operand.dtype, dtype)
        return literal(operand, dtype)

    def index(self, element: View, size: int, *, negative: bool = False) -> str:
        """Reads an index, returns from the call if it is out of range, and names its variable."""
        if element.dtype not in ("int32", "int64"):
            raise ValueError(f"an index is {element.dtype}")
        low = -size if negative else 0
        value = self[element]
        self.line(f"if ({value} < {low} || {value} >= {size}) return @NAME@_ERROR_INDEX;")
        name = self.variable("int32", self.load(element, "int32"), "j")
        if negative:
            self.line(f"if ({name} < 0) {name} += {size};")
        return name

    def copy(self, destination: View, source: View | Scalar) -> None:
        """Copies, casts and broadcasts a view or a scalar."""
        if destination.count == 0:
            return
        if not isinstance(source, View):
            with self.loop(*in_memory_order(destination)) as (element,):
                self.line(f"{self[element]} = {literal(source, element.dtype)};")
            return
        destination, source = in_memory_order(destination, source.expand(destination.shape))
        run = destination.shape[-1] * element_size(source.dtype) if destination.rank else 0
        same = source.dtype == destination.dtype
        if same and run >= _SHORTEST_MEMCPY and source.strides[-1] == destination.strides[-1] == 1:
            with self.loop(destination, source, axes=source.rank - 1) as (to, of):
                self.line(f"memcpy(&{self[to]}, &{self[of]}, {run});")
        else:
            with self.loop(destination, source) as (to, of):
                self.line(f"{self[to]} = {self.load(of, to.dtype)};")

    def assign(self, output: View, source: View) -> None:
        """Gives a whole output its value, without a copy if the bytes would be the same."""
        if source.has_layout_of(output):
            self.aliases[output.buffer] = source.buffer
        else:
            self.copy(output, source)

    def start_from(self, output: View, source: View) -> None:
        """Gives an output the value of which the operator then replaces a part.

        That takes no copy if the source is state, and nothing reads its old value afterwards.
        """
        if source.has_layout_of(output):
            self.copies[output.buffer] = source.buffer
        else:
            self.copy(output, source)


def in_memory_order(*views: View) -> list[View]:
    """Returns the views with as few axes as possible, in the first one's memory order."""
    order = sorted(range(views[0].rank), key=lambda axis: -abs(views[0].strides[axis]))
    return _merge_axes([view.permute(order) for view in views])


def _merge_axes(views: Sequence[View]) -> list[View]:
    """Drops axes of size 1, and merges neighbours that every view steps through evenly."""
    if any(view.shape != views[0].shape for view in views):
        raise ValueError(f"the shapes {[view.shape for view in views]} do not agree")
    if views[0].count and not all(view.fits() for view in views):
        raise ValueError("an operand is smaller than its operator needs")
    views = [view.squeeze() for view in views]
    shape: list[int] = []
    kept: list[int] = []  # the innermost axis of each merged one
    for axis, size in enumerate(views[0].shape):
        if kept and all(view.strides[kept[-1]] == view.strides[axis] * size for view in views):
            shape[-1], kept[-1] = shape[-1] * size, axis
        else:
            shape.append(size)
            kept.append(axis)
    return [replace(view.permute(kept), shape=tuple(shape)) for view in views]
