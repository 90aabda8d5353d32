"""Running an exported program, op by op, for the recorder.

Unlike a module, a program can say that a Python number comes from a tensor, and that a shape
depends on values. Where the shapes are fixed in the end, both become plain ops on tensors.
"""

import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from npubridge.errors import ConversionError
from npubridge.frontend.readers.aten import callers
from npubridge.frontend.readers.aten.attributes import private_copy
from npubridge.frontend.readers.aten.recorder import VARYING_SHAPE, Recorder, with_containers
from npubridge.frontend.readers.aten.recording import Feed
from npubridge.frontend.readers.aten.schemas import schema_of, tensors_in
from npubridge.frontend.readers.aten.writer import Site

_aten = torch.ops.aten
_ITEMS = (_aten.item.default, _aten._local_scalar_dense.default)
_ON_TENSORS: dict[Any, Callable[..., Any]] = {
    torch.sym_max: torch.maximum,
    torch.sym_min: torch.minimum,
    torch.sym_not: torch.logical_not,
    torch.sym_ite: torch.where,
    torch.sym_float: lambda x: x.float(),
    torch.sym_int: lambda x: x.long(),
}
_ROUNDINGS = ("floor", "ceil", "trunc", "round")
# Besides the pointwise ops, these treat each row by itself.
_BY_ROW = ("linear", "to", "_to_copy", "clone", "layer_norm")
# Depending on their arguments, these return their operand or write to one.
_MAY_NOT_COMPUTE = ("dropout", "batch_norm", "clone", "_to_copy")
_UNFIXED_NUMBER = (
    "It needs a constant where it gets a number from a tensor. Index with the tensor itself, or "
    "compute a slice's end as its start plus a constant."
)


@dataclass(frozen=True)
class _Number:
    """A Python number that is only known at run time."""

    tensor: Any
    expression: Any = None  # in torch's symbols


@dataclass(frozen=True)
class _Rows:
    """`x[mask]`, held as all rows of x, in case it is only written back under the same mask."""

    rows: Any
    mask: Any


def _name(target: Any) -> str:
    return str(schema_of(target).name.partition("::")[2]) if hasattr(target, "_schema") else ""


def all_nodes(module: Any) -> list[Any]:
    """With those in the branches of torch.cond."""
    return [n for part in module.modules() if hasattr(part, "graph") for n in part.graph.nodes]


def is_mutating(program: Any) -> bool:
    targets = [node.target for node in all_nodes(program.graph_module)]
    return any(schema_of(target).is_mutable for target in targets if _name(target))


def input_nodes(program: Any) -> list[Any]:
    pairs = zip(
        program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True
    )
    return [
        n for spec, n in pairs if not spec.target and isinstance(n.meta.get("val"), torch.Tensor)
    ]


def output_names(program: Any) -> list[str]:
    """As in the program's functional form, which are also the names in its ONNX export."""
    in_place = {_name(node.target)[:-1] for node in program.graph.nodes}

    def keeps_name(target: Any) -> bool:
        if not (name := _name(target)) or name in in_place or name.endswith(_MAY_NOT_COMPUTE):
            return False
        return not any(each.alias_info for each in schema_of(target).returns)

    if not all(keeps_name(node.target) for node in _output_nodes(program)):
        program = _functional(program)
    return [node.name for node in _output_nodes(program)]


def _functional(program: Any) -> Any:
    try:
        return program.run_decompositions({})
    except Exception as error:  # torch's errors have no common base.
        line = callers.line_of_error(error)
        raise ConversionError(
            f"torch cannot take the writes and views out of the program{line and f', at {line}'}: "
            f"{error}\nCall .clone() before writing in place, or export the model again."
        ) from error


def _output_nodes(program: Any) -> list[Any]:
    results = zip(
        program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True
    )
    return [
        node
        for spec, node in results
        if spec.kind.name == "USER_OUTPUT" and isinstance(node, torch.fx.Node)
    ]


def without_moving_views(program: Any) -> Any:
    """A slice at a run-time start is read as a copy, so nothing may be written through one."""
    has_numbers = any(node.target in _ITEMS for node in all_nodes(program.graph_module))
    return _functional(program) if has_numbers and is_mutating(program) else program


class ProgramSubject:
    def __init__(
        self, program: Any, inputs: Sequence[str], outputs: Sequence[str], prefix: str = ""
    ) -> None:
        """`prefix` is left out of the modules' paths."""
        self._program, self._inputs, self._outputs, self._prefix = program, inputs, outputs, prefix
        self.root = private_copy({**program.constants, **program.state_dict})

    def call(self, feed: Feed, recorder: Recorder) -> dict[str, Any]:
        program, signature = self._program, self._program.graph_signature
        given = {n.name: feed[k] for n, k in zip(input_nodes(program), self._inputs, strict=True)}
        arguments = [
            self.root[spec.target] if spec.target else given.get(node.name, node.meta.get("val"))
            for spec, node in zip(
                signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True
            )
        ]
        results = _Run(recorder, self._prefix).graph(program.graph_module, arguments)
        updates, outputs = [], []
        for spec, node, value in zip(
            signature.output_specs, program.graph.output_node().args[0], results, strict=True
        ):
            if spec.kind.name.endswith("MUTATION"):
                updates.append(((self.root | given)[spec.target], value.clone()))
            elif spec.kind.name == "USER_OUTPUT" and isinstance(node, torch.fx.Node):
                outputs.append(torch.as_tensor(value).clone())
        for target, value in updates:
            target.copy_(value)
        return dict(zip(self._outputs, outputs, strict=True))


class _Run:
    def __init__(self, recorder: Recorder, prefix: str) -> None:
        self._recorder, self._prefix = recorder, prefix
        self._varying: set[Any] = set()  # the nodes whose shapes depend on the input's values

    def graph(self, module: Any, arguments: Sequence[Any]) -> Any:
        nodes, given = list(module.graph.nodes), iter(arguments)
        uses = Counter(operand for node in nodes for operand in node.all_input_nodes)
        values: dict[Any, Any] = {}
        for node in nodes:
            args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            args, kwargs = [list(a) if isinstance(a, list) else a for a in args], dict(kwargs)
            if node.op == "output":
                return tree_map(
                    lambda x: x.tensor if isinstance(x, _Number) else self._cut(x), args[0]
                )
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "get_attr":
                values[node] = self._attribute(operator.attrgetter(node.target)(module))
            elif node.op == "call_function":
                values[node] = self._node(node, args, kwargs)
            for operand in node.all_input_nodes:
                uses[operand] -= 1
                if not uses[operand]:
                    values.pop(operand, None)
        return None

    def _attribute(self, value: Any) -> Any:
        is_graph = isinstance(value, torch.fx.GraphModule)
        return (lambda *arguments: self.graph(value, arguments)) if is_graph else value

    def _node(self, node: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        recorder, target = self._recorder, node.target
        if _name(target).startswith(("_assert", "sym_constrain")):
            return None
        stack = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        paths = [f"{path}.".removeprefix(self._prefix).rstrip(".") for path in stack]
        line = node.meta.get("custom", {}).get("line")
        line = line or callers.line_in_trace(node.meta.get("stack_trace") or "")
        recorder.site, escapes = (
            Site(node.name, with_containers(paths), line),
            len(recorder.escapes),
        )
        try:
            result = self._value(node, args, kwargs)
        except ConversionError:
            raise
        except Exception as error:  # torch's errors have no common base.
            raise ConversionError(
                f"the program does not run at node {node.name!r} ({line or target}): {error}\n"
                "Give samples or `shapes` like the example that it was exported with."
            ) from error
        varying = [x for x in node.all_input_nodes if x in self._varying]
        if len(recorder.escapes) > escapes or (varying and _has_open_shape(node)):
            self._varying.add(node)
        # What only looks at such a shape, as `ones_like` does, is no constant.
        if varying and any(map(recorder.is_constant, tensors_in(result))):
            result = self._refused(target, self._plain(args), kwargs, VARYING_SHAPE)
        return result

    def _value(self, node: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        recorder, target, name = self._recorder, node.target, _name(node.target)
        if isinstance(target, torch._ops.HigherOrderOperator):
            args[0] = args[0].tensor if isinstance(args[0], _Number) else args[0]
            return recorder.higher_order(target, args, kwargs)
        if (rows := self._on_rows(target, args, kwargs)) is not None:
            if isinstance(rows, _Rows):
                self._varying.add(node)
            return rows
        args, kwargs = tree_map(self._cut, (args, kwargs))
        expression = getattr(getattr(node.meta.get("val"), "node", None), "expr", None)
        if target in _ITEMS and not recorder.is_constant(args[0]):
            return _Number(args[0].reshape(()), expression)
        if name.startswith("sym_") and node.args[0] in self._varying and _has_open_shape(node):
            return _Number(self._refused(target, args, kwargs, VARYING_SHAPE), expression)
        if not any(isinstance(x, _Number) for x in tree_leaves((args, kwargs))):
            return target(*args, **kwargs)
        if not name:
            return _Number(_arithmetic(target, args), expression)
        if (result := _at_run_time(name, target, args, kwargs)) is not None:
            return result
        self._varying.add(node)
        numbers = [x.tensor for x in tree_leaves(args) if isinstance(x, _Number)]
        return self._refused(target, self._plain(args), kwargs, _UNFIXED_NUMBER, numbers)

    def _plain(self, args: Any) -> Any:
        args = tree_map(self._cut, args)
        with self._recorder.paused():
            return tree_map_only(_Number, lambda number: number.tensor.item(), args)

    def _refused(self, target: Any, args: Any, kwargs: Any, advice: str, more: Any = ()) -> Any:
        """The op's result, from a node that is refused unless a cut leaves it out."""
        recorder = self._recorder
        with recorder.paused():
            result = target(*args, **kwargs)
            result = tree_map(lambda x: torch.as_tensor(x).clone(), result)
            names = [recorder.read(x) for x in tensors_in([args, kwargs, more])]
            assert recorder.site is not None
            recorder.writer.site = recorder.site
            for x in tensors_in(result):
                op_type = f"{_name(target)} of a varying size"
                (name,) = recorder.writer.node(op_type, names, domain="aten", advice=advice)
                recorder.memory.bind(x, name)
        return result

    def _cut(self, value: Any) -> Any:
        return value.rows[value.mask.flatten()] if isinstance(value, _Rows) else value

    def _on_rows(self, target: Any, args: list[Any], kwargs: Mapping[str, Any]) -> Any:
        """The result of an op that selects rows by a mask, works on them, or writes them back."""
        recorder, name = self._recorder, _name(target)
        is_masked = name in ("index", "index_put", "index_put_") and len(args[1]) == 1
        mask = args[1][0] if is_masked and isinstance(args[0], torch.Tensor) else None
        if isinstance(mask, torch.Tensor) and mask.dtype == torch.bool:
            x, rest = args[0], args[0].shape[mask.ndim :]
            if name == "index":
                is_fixed = recorder.is_constant(mask)
                return None if is_fixed else _Rows(x.reshape(-1, *rest).clone(), mask.clone())
            if isinstance(new := args[2], _Rows) and self._is_same(mask, new.mask):
                rows = new.rows.expand(-1, *rest).reshape(x.shape)
                rows = x + rows if args[3:] == [True] else rows
                result = torch.where(mask.reshape(mask.shape + (1,) * len(rest)), rows, x)
                return x.copy_(result) if name == "index_put_" else result
        selections = [x for x in args if isinstance(x, _Rows)]
        if not selections or not name:
            return None
        first = selections[0]
        is_by_row = name in _BY_ROW and first is args[0] and len(selections) == 1
        if not is_by_row and not _is_pointwise(name):
            return None
        for x in args if not is_by_row else ():
            if isinstance(x, _Rows):
                fits = x.rows.ndim == first.rows.ndim and self._is_same(x.mask, first.mask)
            else:
                shape: Any = getattr(x, "shape", ())
                fits = len(shape) < first.rows.ndim or (len(shape), shape[0]) == (
                    first.rows.ndim,
                    1,
                )
            if not fits or isinstance(x, _Number):
                return None
        operands = [x.rows if isinstance(x, _Rows) else x for x in args]
        return _Rows(target(*operands, **kwargs), first.mask)

    def _is_same(self, a: Any, b: Any) -> bool:
        recorder = self._recorder
        return recorder.writer.is_same(recorder.read(a), recorder.read(b))


def _is_pointwise(name: str) -> bool:
    packet = getattr(_aten, name.removesuffix("_"), None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


def _has_open_shape(node: Any) -> bool:
    value = node.meta.get("val")
    return value is not None and bool(free_unbacked_symbols(value))


def _arithmetic(function: Any, args: Sequence[Any]) -> Any:
    operands = [x.tensor if isinstance(x, _Number) else torch.tensor(x) for x in args]
    if function.__name__ in _ROUNDINGS:
        return getattr(operands[0], function.__name__)().long()
    return _ON_TENSORS.get(function, function)(*operands)


def _at_run_time(name: str, target: Any, args: list[Any], kwargs: Mapping[str, Any]) -> Any:
    """An op on numbers that come from tensors, if its shapes do not depend on them."""
    if name == "arange":
        return _positions(*args[:3]) if len(args) > 1 else None
    if name in ("slice", "narrow", "select", "slice_scatter", "select_scatter"):
        x, *args = args
        values, (dim, start, *ends) = (args[0], args[1:]) if "scatter" in name else (None, args)
        if name == "narrow":
            is_fixed = not isinstance(ends[0], _Number)
            places = start.tensor + torch.arange(ends[0]) if is_fixed else None
        else:
            places = start.tensor if "select" in name else _positions(start, *ends)
        if places is None:
            return None
        indices = [*[None] * (dim % x.ndim), places.long().reshape(-1)]
        if values is None:
            return _aten.index(x, indices).squeeze(dim if "select" in name else ())
        return _aten.index_put(x, indices, values.unsqueeze(dim) if "select" in name else values)
    kinds = [str(argument.type) for argument in schema_of(target).arguments]
    places = [n for n, x in enumerate(args) if any(isinstance(i, _Number) for i in tree_leaves(x))]
    if not places or not all("number" in kinds[n] or kinds[n] == "Tensor" for n in places):
        return None
    args = [x.tensor if isinstance(x, _Number) else x for x in args]
    if name in ("scalar_tensor", "full", "full_like", "new_full"):
        return target(*args[:-1], 0, **kwargs).copy_(args[-1])
    if name == "clamp":
        args = [x if x is None else torch.as_tensor(x) for x in args]
    return target.overloadpacket(*args, **kwargs)


def _positions(start: Any, end: Any = None, step: Any = 1) -> Any:
    if not isinstance(start, _Number) or not isinstance(end, _Number) or isinstance(step, _Number):
        return None
    if None in (start.expression, end.expression):
        return None
    length = (end.expression - start.expression).expand()
    return start.tensor + torch.arange(0, int(length), step) if length.is_Integer else None
