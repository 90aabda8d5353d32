"""Einstein summation as transposes, sums and matrix products."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor

_TERM = r"[A-Za-z]*(?:\.\.\.[A-Za-z]*)?"
_EQUATION = re.compile(f"{_TERM}(?:,{_TERM})*(?:->{_TERM})?")
# Stand for the axes of an ellipsis, which align from the right.
_UNNAMED = "9876543210"


@dataclass(frozen=True)
class _Labelled:
    """A tensor with one distinct label for each axis. Axes of extent 1 are left out."""

    tensor: Tensor
    labels: str

    def extents(self, labels: Iterable[str]) -> list[int]:
        known = dict(zip(self.labels, self.tensor.shape, strict=True))
        return [known.get(label, 1) for label in labels]

    def grouped(self, b: Builder, *groups: str) -> Tensor:
        """The tensor with one axis for each group of labels."""
        order = [self.labels.index(label) for label in "".join(groups) if label in self.labels]
        shape = [math.prod(self.extents(group)) for group in groups]
        return b.reshape(b.transpose(self.tensor, order), shape)

    def summed(self, b: Builder, wanted: str) -> "_Labelled":
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        tensor = b.reduce("sum", self.tensor, axes, keepdims=False)
        return _Labelled(tensor, _among(self.labels, wanted))


def einsum(b: Builder, equation: str, operands: Sequence[Tensor]) -> Tensor:
    terms, output = _parsed(equation.replace(" ", ""), operands)
    result, *others = (_labelled(b, x, term) for x, term in zip(operands, terms, strict=True))
    for index, other in enumerate(others, 1):
        wanted = output + "".join(later.labels for later in others[index:])
        result, other = (
            result.summed(b, wanted + other.labels),
            other.summed(b, wanted + result.labels),
        )
        result = _product(b, result, other, wanted)
    return result.summed(b, output).grouped(b, *output)


def _parsed(equation: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    left, arrow, output = equation.partition("->")
    fits = _EQUATION.fullmatch(equation) and left.count(",") + 1 == len(operands)
    require(fits, f"{equation!r} is no equation of {len(operands)} operands")
    terms = []
    for term, x in zip(left.split(","), operands, strict=True):
        unnamed = x.rank - len(term.replace("...", ""))
        terms.append(term.replace("...", _UNNAMED[len(_UNNAMED) - unnamed :]))
        require(len(terms[-1]) == x.rank, f"{term!r} does not fit the shape {list(x.shape)}")
    used = "".join(terms)
    if not arrow:
        output = "..." + "".join(sorted(c for c in used if c.isalpha() and used.count(c) == 1))
    output = output.replace("...", _among(_UNNAMED, used))
    fits_output = len(set(output) & set(used)) == len(output)
    require(fits_output, f"the result of {equation!r} repeats a label, or has one of its own")
    return terms, output


def _labelled(b: Builder, x: Tensor, labels: str) -> _Labelled:
    """A repeated label selects the diagonal."""
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        pair = labels.index(repeated), labels.rindex(repeated)
        extent, others = x.shape[pair[0]], [axis for axis in range(x.rank) if axis not in pair]
        require(x.shape[pair[1]] == extent, f"label {repeated!r} stands for unequal axes")
        x = b.transpose(x, [*others, *pair])
        x = b.slice(b.reshape(x, (*x.shape[:-2], -1)), {-1: slice(None, None, extent + 1)})
        labels = "".join(labels[axis] for axis in others) + repeated
    units = [axis for axis, extent in enumerate(x.shape) if extent == 1]
    kept = "".join(label for axis, label in enumerate(labels) if axis not in units)
    return _Labelled(b.squeeze(x, units), kept)


def _product(b: Builder, x: _Labelled, y: _Labelled, wanted: str) -> _Labelled:
    shared = _among(x.labels, y.labels)
    require(x.extents(shared) == y.extents(shared), f"the axes {shared!r} differ between operands")
    batch, inner = _among(shared, wanted), _without(shared, wanted)
    rows, columns = _without(x.labels, shared), _without(y.labels, shared)
    left, right = x.grouped(b, batch, rows, inner), y.grouped(b, batch, inner, columns)
    product = b.matmul(left, right) if inner else b.mul(left, right)
    shape = x.extents(batch + rows) + y.extents(columns)
    return _Labelled(b.reshape(product, shape), batch + rows + columns)


def _among(labels: str, others: str) -> str:
    return "".join(label for label in labels if label in others)


def _without(labels: str, others: str) -> str:
    return "".join(label for label in labels if label not in others)
