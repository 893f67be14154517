"""Bar charts as inline SVG, with one bar for each module or layer in the order that they run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from html import escape

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 1000, 200, 76, 10, 24
_WIDEST_BAR, _RIGHT = 48, 12


def _ticks(low: float, high: float) -> list[float]:
    """Returns at most six round numbers that span the range."""
    span = (high - low) or 1.0
    unit = 10 ** math.floor(math.log10(span / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if span / (unit * factor) <= 4)
    first = math.floor(low / step)
    return [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def bars(
    title: str,
    values: Sequence[float],
    names: Sequence[str],
    label: Callable[[float], str],
    marked: Sequence[bool] = (),
) -> str:
    """Draws a bar chart. Marked bars get another colour, and each has a tooltip."""
    ticks = _ticks(min(0, *values), max(0, *values))
    floor = _HEIGHT - _BOTTOM

    def y(value: float) -> float:
        return floor - (value - ticks[0]) / (ticks[-1] - ticks[0]) * (floor - _TOP)

    shapes = []
    for tick in ticks:
        shapes.append(f'<path d="M{_LEFT} {y(tick):.1f}H{_WIDTH}"/>')
        shapes.append(f'<text x="{_LEFT - 8}" y="{y(tick) + 4:.1f}">{label(tick)}</text>')
    slot = (_WIDTH - _LEFT - _RIGHT) / len(values)
    width, numbered = min(slot * 0.82, _WIDEST_BAR), math.ceil(len(values) / 25)
    marks = itertools.chain(marked, itertools.repeat(False))
    for index, (value, name, mark) in enumerate(zip(values, names, marks, strict=False)):
        middle, top = _LEFT + slot * (index + 0.5), min(y(value), y(0))
        shapes.append(
            f'<rect class="{"marked" if mark else "plain"}" x="{middle - width / 2:.1f}" '
            f'y="{top:.1f}" width="{width:.2f}" height="{abs(y(value) - y(0)):.1f}">'
            f"<title>{index + 1}. {escape(name)}: {label(value)}</title></rect>"
        )
        if index % numbered == 0:
            shapes.append(f'<text class="x" x="{middle:.1f}" y="{_HEIGHT - 6}">{index + 1}</text>')
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(shapes)}</svg></figure>"
    )
