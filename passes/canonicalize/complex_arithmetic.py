"""Complex operators, written on pairs of real tensors in plain PyTorch.

Each function takes the operator's own arguments, with a ``Pair`` for every complex tensor. It
returns a ``Pair`` for a complex result, or ``NotImplemented``.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ethosu._support.compat import OpOverload, name_of, tree_map


class Pair(NamedTuple):
    """A complex tensor. Within a formula, a part may also be a number."""

    real: Any
    imag: Any


def as_pair(x: Any) -> Pair:
    """Returns a complex or real tensor, or a number, as its two parts."""
    if isinstance(x, Pair):
        return x
    return Pair(x.real, x.imag) if isinstance(x, complex) else Pair(x, 0)


def is_zero(part: Any) -> bool:
    return not isinstance(part, Tensor) and part == 0


def as_tensors(x: Any) -> Pair:
    """Returns both parts as float tensors of one shape."""
    parts = as_pair(x)
    like = next(part for part in parts if isinstance(part, Tensor))
    tensors = (
        part.float() if isinstance(part, Tensor) else torch.full_like(like, part, dtype=torch.float)
        for part in parts
    )
    return Pair(*torch.broadcast_tensors(*tensors))


def _plus(a: Any, b: Any) -> Any:
    if is_zero(a) or is_zero(b):
        return b if is_zero(a) else a
    return a + b


def _minus(a: Any, b: Any) -> Any:
    if is_zero(a) or is_zero(b):
        return -b if is_zero(a) else a
    return a - b


def product(x: Any, y: Any, multiply: Callable[[Any, Any], Any] = operator.mul) -> Pair:
    """Returns ``(a + bi)(c + di)`` for any bilinear ``multiply``, leaving out terms that are 0."""
    (a, b), (c, d) = as_pair(x), as_pair(y)

    def times(left: Any, right: Any) -> Any:
        return 0 if is_zero(left) or is_zero(right) else multiply(left, right)

    return Pair(_minus(times(a, c), times(b, d)), _plus(times(a, d), times(b, c)))


def power(x: Pair) -> Tensor:
    """Returns ``abs(x) ** 2``."""
    return x.real**2 + x.imag**2


def _add(x: Any, y: Any, alpha: complex = 1) -> Pair:
    return Pair(*map(_plus, as_pair(x), as_pair(y) if alpha == 1 else product(y, alpha)))


def _subtract(x: Any, y: Any, alpha: complex = 1) -> Pair:
    return Pair(*map(_minus, as_pair(x), as_pair(y) if alpha == 1 else product(y, alpha)))


def _conjugate(x: Pair) -> Pair:
    return Pair(x.real, -x.imag)


def _divide(x: Any, y: Any, rounding_mode: None = None) -> Pair:
    if isinstance(y, Pair):
        x, y = product(x, _conjugate(y)), power(y)
    elif isinstance(y, complex):
        return product(x, 1 / y)
    return Pair(*(part if is_zero(part) else part / y for part in as_pair(x)))


def _polar(magnitude: Tensor, angle: Tensor) -> Pair:
    return Pair(magnitude * angle.cos(), magnitude * angle.sin())


def _where(mask: Tensor, x: Any, y: Any) -> Pair:
    parts = zip(as_pair(x), as_pair(y), strict=True)
    return Pair(*(torch.where(mask, a, b) for a, b in parts))


def _cast(x: Any, *args: Any, **kwargs: Any) -> Any:
    """Converts a real tensor to complex64, or copies a complex one. It never drops a part."""
    dtypes = {each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)}
    return as_pair(x) if dtypes <= {torch.complex64} else NotImplemented


_FORMULAS: dict[str, Callable[..., Any]] = {
    "complex": Pair,
    "polar": _polar,
    "view_as_complex": lambda x: Pair(x.select(-1, 0), x.select(-1, 1)),
    "view_as_real": lambda x: torch.stack(x, -1),
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "abs": lambda x: power(x).sqrt(),
    "angle": lambda x: torch.atan2(x.imag, x.real),
    **dict.fromkeys(("conj", "_conj", "conj_physical"), _conjugate),
    **dict.fromkeys(("to", "_to_copy"), _cast),
    "add": _add,
    "sub": _subtract,
    "rsub": lambda x, y, alpha=1: _subtract(y, x, alpha),
    "mul": product,
    "div": _divide,
    "reciprocal": lambda x: _divide(1, x),
    "square": lambda x: product(x, x),
    "pow": lambda x, y: product(x, x) if isinstance(y, int | float) and y == 2 else NotImplemented,
    "exp": lambda x: _polar(x.real.exp(), x.imag),
    "where": _where,
    **dict.fromkeys(("matmul", "mm", "bmm"), lambda x, y: product(x, y, torch.matmul)),
}

# These are linear in their first argument with real coefficients, so they treat both parts alike.
_LINEAR = """
    view reshape _unsafe_view flatten unflatten squeeze unsqueeze expand repeat contiguous clone
    permute transpose t mT numpy_T movedim swapaxes alias detach resolve_conj resolve_neg
    slice select narrow index index_select flip roll split split_with_sizes chunk unbind
    cat concat stack sum mean cumsum neg fft_fftshift fft_ifftshift pad constant_pad_nd
"""


def _on_each_part(op: OpOverload, x: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
        return NotImplemented
    if "pad" in name_of(op) and args[-1]:  # the imaginary part is not padded with the same value
        return NotImplemented
    operands = x if isinstance(x, Pair) else zip(*map(as_tensors, x), strict=True)
    real, imag = (op(part, *args, **kwargs) for part in operands)
    return tree_map(Pair, real, imag)


def formula_for(op: OpOverload) -> Callable[..., Any] | None:
    """Returns the function that computes an ATen operator on pairs, if there is one."""
    if name_of(op) in _LINEAR.split():
        return lambda *args, **kwargs: _on_each_part(op, *args, **kwargs)
    return _FORMULAS.get(name_of(op))
