"""A whole graph: named inputs and outputs, and who reads what."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from npubridge.ir.tensor import Tensor, is_linked, link, redirect, release, unlink

# Bounds the cost of folding a very long chain into one op.
_MAX_SOURCES = 256


def upstream(
    roots: Iterable[Tensor], known: Callable[[Tensor], bool] = lambda _: False
) -> list[Tensor]:
    """The roots and all that they read, inputs first. The walk stops at known tensors."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack: list[tuple[Tensor | None, Iterator[Tensor]]] = [(None, iter(roots))]
    while stack:
        for tensor in stack[-1][1]:
            if tensor not in seen and not known(tensor):
                seen.add(tensor)
                stack.append((tensor, iter(tensor.inputs)))
                break
        else:
            if (finished := stack.pop()[0]) is not None:
                order.append(finished)
    return order


def joined_sources(tensors: Iterable[Tensor]) -> tuple[str, ...]:
    names = dict.fromkeys(name for tensor in tensors for name in tensor.sources)
    return tuple(names)[:_MAX_SOURCES]


def is_op(tensor: Tensor) -> bool:
    return tensor.op not in ("input", "constant", "output")


class Program:
    """Owns its tensors. What no output depends on is not part of it."""

    def __init__(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        self.inputs = dict(inputs)
        self._sinks = {
            name: Tensor("output", tensor.shape, tensor.dtype, (tensor,), {"name": name})
            for name, tensor in outputs.items()
        }
        self.relinked()

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {name: sink.inputs[0] for name, sink in self._sinks.items()}

    def tensors(self) -> list[Tensor]:
        """Inputs and ops, in an order in which they can run."""
        return upstream([*self.inputs.values(), *self.outputs.values()], lambda t: t.is_constant)

    def ops(self, inputs: Iterable[str] | None = None) -> list[Tensor]:
        """All ops, or those that follow from some inputs, such as one signature's."""
        ops = [tensor for tensor in self.tensors() if is_op(tensor)]
        if inputs is None:
            return ops
        reached = {self.inputs[name] for name in inputs}
        for op in ops:
            if not reached.isdisjoint(op.inputs):
                reached.add(op)
        return [op for op in ops if op in reached]

    @staticmethod
    def holds(tensor: Tensor) -> bool:
        return is_linked(tensor)

    def replace(self, old: Tensor, new: Tensor) -> list[Tensor]:
        """Make all readers of `old` read `new`, and return the ops that this brings in.

        They inherit the source nodes of the ops that it makes dead.
        """
        readers, new.headroom = old.readers, max(old.headroom, new.headroom)
        added = upstream([new], self.holds)
        link(added)
        for reader in readers:
            redirect(reader, old, new)
        added = [tensor for tensor in added if is_op(tensor)]
        for tensor in added:
            tensor.origin = old.origin if tensor.origin is None else tensor.origin
        dead = joined_sources(reversed(release(old)))
        claimed = set(joined_sources(added))
        orphans = tuple(name for name in dead if name not in claimed)
        heirs = [tensor for tensor in added if not tensor.sources] or added[-1:]
        for tensor in heirs:
            tensor.sources = (tensor.sources + orphans)[:_MAX_SOURCES] or old.sources
        return added

    def copy(self) -> tuple["Program", dict[Tensor, Tensor]]:
        """An independent program that shares the arrays, and each tensor's copy in it."""
        copies: dict[Tensor, Tensor] = {}
        for tensor in upstream([*self.inputs.values(), *self.outputs.values()]):
            copies[tensor] = replace(tensor, inputs=tuple(copies[t] for t in tensor.inputs))
        return self.mapped(copies), copies

    def mapped(self, copies: Mapping[Tensor, Tensor]) -> "Program":
        """The program with the same interface over other tensors."""
        return Program(
            {name: copies[tensor] for name, tensor in self.inputs.items()},
            {name: copies[tensor] for name, tensor in self.outputs.items()},
        )

    def relinked(self) -> "Program":
        """The program itself, after some of its ops were given other inputs in place."""
        link(upstream([*self.inputs.values(), *self._sinks.values()]))
        return self

    def dismantle(self) -> None:
        """Drop the links back to readers, whose cycles would keep the weights in memory."""
        unlink(upstream([*self.inputs.values(), *self.outputs.values()]))
