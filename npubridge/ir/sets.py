"""Union-find."""

from collections.abc import Iterable

import numpy as np

from npubridge.ir.tensor import Array


class DisjointSets:
    """Sets of numbers. Each is known by its lowest member."""

    def __init__(self, count: int = 0) -> None:
        self._parents = list(range(count))

    def new(self, count: int = 1) -> range:
        """More numbers, each in a set of its own."""
        added = range(len(self._parents), len(self._parents) + count)
        self._parents += added
        return added

    def find(self, member: int) -> int:
        parents = self._parents
        while parents[member] != member:
            parents[member] = member = parents[parents[member]]
        return member

    def join(self, members: Iterable[int]) -> None:
        roots = [self.find(member) for member in members]
        lowest = min(roots, default=0)
        for root in roots:
            self._parents[root] = lowest

    def roots(self) -> Array:
        roots = np.array(self._parents, int)
        while (roots != (grand := roots[roots])).any():
            roots = grand
        return roots
