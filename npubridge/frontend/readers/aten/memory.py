"""Which tensor of the graph each torch tensor holds, though views share memory and ops write to it.

Nothing is kept by tensor. Each storage has the value that was last put into it, and a tensor is a
way to look at that. A storage that has no such value holds constants.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch

from npubridge.errors import ConversionError
from npubridge.frontend.readers.aten.writer import Writer
from npubridge.ir.tensor import Array, Shape

# Larger constants are weights, and are not searched for a mask's minus infinity.
_LARGEST_MASK = 2**16


class View(NamedTuple):
    """A tensor's place in its storage. A complex number is a last axis of two reals."""

    offset: int
    shape: Shape
    strides: Shape  # 0 for an axis of extent 1
    dtype: Any
    signs: tuple[bool, bool] = (False, False)  # whether it is lazily conjugated, and negated

    @staticmethod
    def of(x: Any) -> "View":
        shape, signs = tuple(x.shape), (x.is_conj(), x.is_neg())
        strides = tuple(step * (n != 1) for n, step in zip(shape, x.stride(), strict=True))
        if not x.is_complex():
            return View(x.storage_offset(), shape, strides, x.dtype, signs)
        doubled = (*(2 * step for step in strides), 1)
        return View(2 * x.storage_offset(), (*shape, 2), doubled, x.dtype.to_real(), signs)

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost. Those of extent 1 stay put."""
        moving = iter(sorted(np.flatnonzero(self.strides), key=lambda axis: -self.strides[axis]))
        return [int(next(moving)) if step else axis for axis, step in enumerate(self.strides)]

    def covers(self, size: int) -> bool:
        step = 1
        for axis in reversed(self.order):
            if self.shape[axis] != 1 and self.strides[axis] != step:
                return False
            step *= self.shape[axis]
        return step == size

    def places(self) -> Array:
        grids = np.indices(self.shape, sparse=True)
        return np.asarray(sum(map(np.multiply, grids, self.strides), self.offset), np.int64)


class _Box(NamedTuple):
    """A view as one range along each axis of some shape of the whole storage."""

    shape: Shape
    starts: Shape
    sizes: Shape

    @staticmethod
    def of(view: View, whole: View, size: int) -> "_Box | None":
        extents = {step: n for n, step in zip(view.shape, view.strides, strict=True) if step}
        steps = sorted({size, 1, *extents, *filter(None, whole.strides)}, reverse=True)
        if math.prod(extents.values()) != math.prod(view.shape) or size in extents:
            return None
        if steps[0] != size or any(outer % inner for outer, inner in pairwise(steps)):
            return None
        shape = tuple(outer // inner for outer, inner in pairwise(steps))
        starts = tuple(view.offset // step % n for step, n in zip(steps[1:], shape, strict=True))
        sizes = tuple(extents.get(step, 1) for step in steps[1:])
        fits = all(start + n <= most for start, n, most in zip(starts, sizes, shape, strict=True))
        return _Box(shape, starts, sizes) if fits else None


@dataclass
class _Content:
    view: View
    name: str
    known: dict[View, str] = field(default_factory=dict)  # views read since the last write


def storage(x: Any) -> Any:
    """A sparse tensor has none, and stands for its own."""
    return x.untyped_storage() if x.layout == torch.strided else _Sparse()


class _Sparse:
    pass


def as_array(x: Any) -> Array:
    """Float32 and integers share the tensor's memory."""
    x = x.detach().to_dense().resolve_conj().resolve_neg()
    x = x.dequantize() if x.is_quantized else x
    x = torch.view_as_real(x) if x.is_complex() else x
    return np.asarray((x.float() if x.is_floating_point() else x).numpy())


def _bytes(memory: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8).set_(memory)


class Memory:
    def __init__(self, writer: Writer, paths: dict[tuple[Any, View], str]) -> None:
        self._writer, self._paths = writer, paths
        self._contents: WeakKeyDictionary[Any, _Content] = WeakKeyDictionary()
        self._constants: WeakKeyDictionary[Any, dict[View, str]] = WeakKeyDictionary()
        self.fresh: WeakSet[Any] = WeakSet()  # the storages that the recorded call made
        self.before: dict[Any, Any] = {}  # the first bytes of the others that it wrote to

    def is_constant(self, x: Any) -> bool:
        return storage(x) not in self._contents

    def bind(self, x: Any, name: str) -> None:
        """Say what an op's result holds."""
        view = View.of(x)
        content = self._contents.setdefault(storage(x), _Content(view, name))
        content.known.setdefault(view, name)

    def read(self, x: Any) -> str:
        if (content := self._contents.get(storage(x))) is None:
            return self._constant(x)
        if (view := View.of(x)) not in content.known:
            content.known[view] = self._looked_at(content, view, _size(x))
        return content.known[view]

    def prepare_write(self, x: Any) -> None:
        """Keep what must outlast a write: constants in the graph, and the model's own values."""
        memory = storage(x)
        self._detach(memory)
        if memory not in self.fresh and memory not in self.before:
            self.before[memory] = _bytes(memory).clone()

    def write(self, x: Any, name: str) -> None:
        """Put a value of x's shape and type where x lies."""
        view, size = View.of(x), _size(x)
        if view.covers(size):
            self._contents[storage(x)] = _Content(view, name, {view: name})
        elif x.numel():
            if (content := self._contents.get(storage(x))) is None:
                old = as_array(_bytes(storage(x)).view(view.dtype)).copy()
                content = _Content(View(0, (size,), (1,), view.dtype), self._writer.constant(old))
            whole, old_name = self._in_memory_order(content, view, size)
            new = self._inserted(old_name, whole, view, name)
            self._contents[storage(x)] = _Content(whole, new, {whole: new, view: name})

    def detach_written(self) -> None:
        """Later calls will write to the same memory again."""
        for memory in self.before:
            self._detach(memory)

    def _detach(self, memory: Any) -> None:
        for name in self._constants.pop(memory, {}).values():
            self._writer.constants[name] = self._writer.constants[name].copy()

    def restore(self) -> None:
        for memory, first in self.before.items():
            _bytes(memory).copy_(first)

    def first_value(self, x: Any) -> Any:
        """What a tensor held before the recorded call wrote to it."""
        first = self.before[storage(x)].view(x.dtype)
        return first.as_strided(x.shape, x.stride(), x.storage_offset())

    def _constant(self, x: Any) -> str:
        if x.layout != torch.strided:
            return self._writer.constant(as_array(x))
        known, view = self._constants.setdefault(storage(x), {}), View.of(x)
        if view not in known:
            array = as_array(x)
            path = self._paths.get((storage(x), view), "constant")
            known[view] = self._writer.constant(array, path)
            is_weight = path != "constant" and array.size > _LARGEST_MASK
            if array.dtype.kind == "f" and not is_weight and np.isneginf(array).any():
                self._writer.infinite.add(known[view])
        return known[view]

    def _in_memory_order(self, content: _Content, other: View, size: int) -> tuple[View, str]:
        """The whole storage, as a contiguous tensor."""
        view, writer = content.view, self._writer
        if view.dtype != other.dtype or any((*view.signs, *other.signs)):
            raise ConversionError(
                f"{writer.site.line} uses memory that was written through a view of another type "
                "or sign. Call .clone() on that view first."
            )
        if view.covers(size):
            shape, strides = (tuple(each[a] for a in view.order) for each in view[1:3])
            return View(0, shape, strides, view.dtype), writer.transpose(content.name, view.order)
        flat = View(0, (size,), (1,), view.dtype)
        zeros = writer.constant(as_array(torch.zeros(size, dtype=view.dtype)))
        return flat, self._inserted(zeros, flat, view, content.name)

    def _looked_at(self, content: _Content, view: View, size: int) -> str:
        writer = self._writer
        whole, name = self._in_memory_order(content, view, size)
        if not view.covers(size):
            if (box := _Box.of(view, whole, size)) is None:
                return writer.op("Gather", writer.reshape(name, [size]), view.places())
            stops = np.add(box.starts, box.sizes)
            name = writer.op("Slice", writer.reshape(name, box.shape), box.starts, stops)
        name = writer.reshape(name, [view.shape[axis] for axis in view.order])
        return writer.transpose(name, np.argsort(view.order).tolist())

    def _inserted(self, old: str, whole: View, view: View, new: str) -> str:
        writer, size = self._writer, math.prod(whole.shape)
        if (box := _Box.of(view, whole, size)) is None:
            old, new = writer.reshape(old, [size]), writer.reshape(new, [-1])
            result = writer.op("ScatterND", old, view.places().reshape(-1, 1), new)
            return writer.reshape(result, whole.shape)
        old = writer.reshape(old, box.shape)
        new = writer.reshape(writer.transpose(new, view.order), box.sizes)
        # The new part grows to the whole, one axis at a time.
        starts, stops = list(box.starts), np.add(box.starts, box.sizes).tolist()
        for axis, extent in reversed(list(enumerate(box.shape))):
            parts = [new]
            for place, first, last in ((0, 0, starts[axis]), (2, stops[axis], extent)):
                starts[axis], stops[axis] = first, last
                if first < last:
                    parts.insert(place, writer.op("Slice", old, starts, stops))
            starts[axis], stops[axis] = 0, extent
            new = writer.op("Concat", *parts, axis=axis) if len(parts) > 1 else new
        return writer.reshape(new, whole.shape)


def _size(x: Any) -> int:
    """Of the tensor's storage, in real numbers."""
    return int(storage(x).nbytes() // x.element_size() * (1 + x.is_complex()))
