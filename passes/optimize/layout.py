"""Chooses the order of the axes wherever the operators work in any order.

Legalization puts transposes around each convolution. The operators between them form connected
components. Each component gets the order that leaves the fewest bytes to transpose at its boundary,
and ``simplify`` then cancels the pairs:

    conv(to_nhwc(add(to_nchw(a), to_nchw(b)))) -> conv(add(a, b))

Any permutation is allowed, and a transpose is found even behind reshapes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch_ethosu.passes.ir import DType, Graph, Layout, Shape, Value, build, ops
from torch_ethosu.passes.ir.target import MICROBLOCK_CHANNELS, Profile, Target
from torch_ethosu.passes.optimize.predicates import (
    ACTIVATIONS,
    SHUFFLE_OPS,
    is_per_channel,
    is_pointwise_convolution,
    is_widening,
)
from torch_ethosu.passes.optimize.rewrite import Readers, connected, substitute
from torch_ethosu.passes.optimize.shuffle import Shuffle, shuffle_of
from torch_ethosu.passes.optimize.simplify import simplify

_ROUNDS = 3  # a search budget: every layout is correct, so it need not converge
_PER_AXIS = ("start", "shape", "before", "after", "multiples")


def layout_free_values(readers: Readers) -> dict[Value, None]:
    """Returns the values that work in any order of the axes, as an ordered set.

    An activation or RESCALE that Vela fuses into an operator with a fixed layout is left out.
    """
    free: dict[Value, None] = {}
    for value in readers:
        if value.op.layout is Layout.FIXED or is_per_channel(value):
            continue
        x = value.inputs[0]
        computed = x not in free and x.inputs and x.op not in SHUFFLE_OPS and len(readers[x]) == 1
        output_stage = value.op in ACTIVATIONS or (
            value.op is ops.RESCALE and not is_widening(value)
        )
        if not (computed and output_stage):
            free[value] = None
    return free


def _transpose_cost(shuffle: Shuffle | None, value: Value, reader: Value | None = None) -> float:
    """Returns the cost of shuffling a value, in bytes moved.

    A ``shuffle`` of None stands for one that takes several transposes.
    """
    if shuffle is None:
        return 4 * value.nbytes
    if reader is not None and is_pointwise_convolution(reader) and (axes := shuffle.axes()):
        # The order within its channels can be folded into the weights.
        shuffle = Shuffle.of_axes(
            [*axes[:-1], sorted(axes[-1], key=lambda f: -f[1])], shuffle.shape
        )
    if shuffle.is_reshape:
        return 0
    return 2 * value.nbytes if shuffle.moves_innermost else value.nbytes


class _Component:
    """Connected layout-free values, which all get the same permutation."""

    def __init__(self, members: list[Value], readers: Readers) -> None:
        self.members, self.readers, self.inside = members, readers, set(members)
        operands = dict.fromkeys(x for v in members for x in v.inputs)
        self.entries = [x for x in operands if x not in self.inside and x.op is not ops.CONST]
        self.exits = {v: list(self._ends(v, [])) for v in members}

    def _ends(self, value: Value, chain: list[Value]) -> Iterator[tuple[list[Value], Value | None]]:
        """Yields each chain of reshapes and transposes that leaves the component, and its
        reader.
        """
        for reader in self.readers[value]:
            if reader is not None and reader.op in SHUFFLE_OPS and not reader.attrs.get("pinned"):
                yield from self._ends(reader, [*chain, reader])
            elif chain or reader not in self.inside:
                yield chain, reader

    def _leaving(self, value: Value, chain: list[Value], perm: Shape) -> Shuffle | None:
        """Returns the shuffle from a member, permuted by ``perm``, to the end of a chain."""
        shuffle = Shuffle.keeping(tuple(value.shape[axis] for axis in perm)).transposed(
            build.inverse(perm)
        )
        for move in chain:
            shuffle = shuffle and shuffle.then(move)
        return shuffle

    def cost(self, perm: Shape) -> float:
        """Returns the cost of the transposes and idle channels that this permutation leaves."""
        total = 0.0
        for entry in self.entries:
            arriving = shuffle_of(entry)[1]
            moved = arriving.transposed(perm)
            shared = any(reader not in self.inside for reader in self.readers[entry])
            if not (shared and moved and moved.factors == arriving.factors):
                total += _transpose_cost(moved, entry)
        for value, ends in self.exits.items():
            costs = {}
            for chain, reader in ends:
                shuffle = self._leaving(value, chain, perm)
                costs[shuffle and shuffle.factors] = _transpose_cost(shuffle, value, reader)
            total += sum(costs.values())
            if value.op is ops.SLICE and any(costs.values()):
                total += value.nbytes  # Vela fuses a slice into any reader but a transpose
            # A last axis shorter than a microblock leaves part of the NPU idle.
            depth = value.shape[perm[-1]]
            total += 0.1 * value.size * max(MICROBLOCK_CHANNELS / depth - 1, 0)
        return total

    def best(self) -> Shape | None:
        """Returns the cheapest permutation, or None if the present order is the cheapest."""
        widest = max(self.members, key=lambda value: value.size)
        unchanged = tuple(range(widest.rank))
        options = [unchanged, tuple(sorted(unchanged, key=lambda axis: widest.shape[axis] > 1))]
        options += filter(None, (shuffle_of(entry)[1].source_order() for entry in self.entries))
        for value, ends in self.exits.items():
            shuffles = filter(None, (self._leaving(value, chain, unchanged) for chain, _ in ends))
            options += filter(None, (shuffle.perm_of(value.shape) for shuffle in shuffles))
        chosen = min(dict.fromkeys(options), key=self.cost)
        return None if chosen == unchanged else chosen


def _permuted(value: Value, operands: Sequence[Value], perm: Shape) -> Value:
    """Returns the value's operator on permuted operands, with its attributes permuted too."""
    changes = {
        key: [value.attrs[key][axis] for axis in perm] for key in _PER_AXIS if key in value.attrs
    }
    axis = {"axis": perm.index(value.axis)} if "axis" in value.attrs else {}
    return value.rebuilt(*operands, **changes, **axis)


def _components_to_permute(graph: Graph, target: Target) -> dict[Value, Shape]:
    """Returns the permutation for each value whose component should change."""
    readers = graph.readers()
    perms: dict[Value, Shape] = {}
    free = layout_free_values(readers)
    if target.profile is Profile.FP:  # which cannot transpose integers
        kinds = (DType.FP32, DType.BOOL)
        free = {v: None for v in free if all(x.dtype in kinds for x in (v, *v.inputs))}
    for members in connected(free):
        component = _Component(members, readers)
        # Two neighbours that were both permuted to suit each other would only swap their orders.
        busy = any(shuffle_of(entry)[0] in perms for entry in component.entries)
        busy |= any(reader in perms for ends in component.exits.values() for _, reader in ends)
        if members[0].rank > 1 and not busy and (perm := component.best()):
            perms |= dict.fromkeys(members, perm)
    return perms


def assign_layouts(graph: Graph, target: Target) -> Graph:
    """Permutes each component into its cheapest order, and cancels the transposes."""
    for _ in range(_ROUNDS):
        if not (perms := _components_to_permute(graph, target)):
            break

        def permute(old: Value, new: Value, perms: dict[Value, Shape] = perms) -> Value:
            if (perm := perms.get(old)) is None:
                return new
            operands = [build.transpose(x, perm) for x in new.inputs]
            return build.transpose(_permuted(new, operands, perm), build.inverse(perm))

        graph = simplify(substitute(graph, permute), target)
    return graph
