"""Connected components of a graph, by union-find."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def components(vertices: Iterable[T], edges: Iterable[tuple[T, T]]) -> list[list[T]]:
    """Returns the connected components, each with its vertices in the order given."""
    parent = {vertex: vertex for vertex in vertices}

    def root(vertex: T) -> T:
        while parent[vertex] is not vertex:
            parent[vertex] = parent[parent[vertex]]
            vertex = parent[vertex]
        return vertex

    for a, b in edges:
        parent[root(a)] = root(b)
    found: dict[T, list[T]] = {}
    for vertex in parent:
        found.setdefault(root(vertex), []).append(vertex)
    return list(found.values())
