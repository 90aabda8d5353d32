"""Applying a recipe: each op of the float program gets its types, scales and constants."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from npubridge.execute.taps import tap
from npubridge.ir.bounds import bounds
from npubridge.ir.builder import Builder
from npubridge.ir.ops import SPECS, Scales, is_weighted
from npubridge.ir.ops.linear import is_depthwise
from npubridge.ir.program import Program
from npubridge.ir.tensor import QUANTIZED, UNBOUNDED, Array, Interval, Quant, Tensor, constant
from npubridge.ir.values import HIDDEN, Analysis
from npubridge.layout.boundary import Casts, Port
from npubridge.lowering.clamps import channel_affine
from npubridge.quantize import weights
from npubridge.quantize.dynamic import hybrid
from npubridge.quantize.guards import guarded, guarded_index
from npubridge.quantize.recipe import Format, Recipe, Weights
from npubridge.quantize.scales import is_negligible_addend
from npubridge.quantize.weights import at_least, covering
from npubridge.targets.kernels import FLOAT, written_clamp
from npubridge.tflite.aliasing import without_overwrites
from npubridge.tflite.model import FileModel, file_model

# Past these multiples of the output's scale, some kernel gives wrong results or does not load.
_MAX_ADDEND_RATIO = 128.0
_MAX_MUL_RATIO = 4.0
_MAX_UINT8_MUL_RATIO = 0.5  # the builtin kernel wraps a result that 16 bits cannot hold
_MAX_CONV_RATIO = 256.0
_MIN_ADDEND_RATIO = 2.0**-9
_MARGIN = 1.01
_SLOW_IN_INT16, _SLOW_IN_8_BITS = ("matmul",), ("matmul", "softmax", "hard_swish")


class QuantizedGraph:
    """Each tensor of a float program, in the type that a recipe gives it."""

    def __init__(
        self,
        program: Program,
        recipe: Recipe,
        ports: Mapping[str, Port] = {},
        ops: Iterable[Tensor] | None = None,
        *,
        simulate: bool = False,
    ) -> None:
        """Inputs that `ports` does not name keep their type. With `ops`, `add` does the rest.

        `simulate` computes some ops in float between the same roundings, where LiteRT is faster:
        by 50 times for int16 products, and by a few times for the 8-bit ops that XNNPACK lacks.
        """
        self.program, self.recipe, self.simulate = program, recipe, simulate
        self._rounded: set[Tensor] = set()  # the tensors that have any integer op before them
        self.casts, self._known = Casts(), Analysis()
        self.typed: dict[Tensor, Tensor] = {}
        self.inputs: dict[str, Tensor] = {}
        self._halves: dict[Tensor, Tensor] = {}
        self._floored: dict[Tensor, Tensor] = {}
        for name, tensor in program.inputs.items():
            dtype = ports[name].dtype if name in ports else tensor.dtype
            quant = None
            if tensor.dtype == FLOAT and dtype in QUANTIZED:
                quant = recipe.quants[tensor].as_type(dtype)
            typed = Tensor("input", tensor.shape, dtype, attrs=tensor.attrs, quant=quant)
            self.inputs[name] = self.typed[tensor] = typed
        for op in program.ops() if ops is None else ops:
            self.add(op)

    def add(self, op: Tensor) -> None:
        self.typed[op] = stored = self._typed(op)
        if stored.quant or any(t in self._rounded or self.typed[t].quant for t in op.operands):
            self._rounded.add(op)

    def real(self, tensor: Tensor) -> Tensor:
        """The stored tensor in float32, unless it holds indices or truth values."""
        stored = self.typed.get(tensor, tensor)
        return self.casts.to(stored, FLOAT, tensor.sources) if tensor.dtype == FLOAT else stored

    def model(
        self,
        inputs: Mapping[str, Port],
        outputs: Mapping[str, Port],
        prefix: str = "",
        handovers: Mapping[str, str] = {},
    ) -> FileModel:
        """The file for these ports, whose names in the program start with the prefix."""
        given = {name: self.inputs[prefix + name] for name in inputs}
        states = {port.state: given[name] for name, port in inputs.items() if port.state}
        states |= {
            giver.removeprefix(prefix): self.inputs[taker]
            for taker, giver in handovers.items()
            if giver.startswith(prefix)
        }
        tensors, results = self.program.outputs, {}
        for name, port in outputs.items():
            tensor, dtype = tensors[prefix + name], port.dtype
            if tensor.dtype == FLOAT and dtype in QUANTIZED:
                results[name] = self.operand(tensor, dtype)
                if name in states:  # A device copies its bytes to the input.
                    form = states[name].quant or dtype
                    results[name] = self.casts.to(results[name], form, (name,))
            elif dtype == "float16":
                results[name] = self.casts.to(self.real(tensor), dtype, (name,))
            else:
                results[name] = self.real(tensor)
        return without_overwrites(file_model(given, results))

    def operand(self, tensor: Tensor, dtype: str, reader: Tensor | None = None) -> Tensor:
        """A real tensor in an integer type, at whichever scale is nearest to hand."""
        if tensor.is_constant:
            return _encoded(tensor.value, covering((tensor.value.min(), tensor.value.max()), dtype))
        stored = self.typed[tensor]
        if stored.quant is None or (stored.dtype == "int16" and dtype != "int16"):
            planned = self.recipe.quants[tensor]
            is_planned = (planned.dtype == "int16") == (dtype == "int16")
            quant = planned.as_type(dtype) if is_planned else self._own(tensor, dtype)
        else:
            quant = stored.quant.as_type(dtype)
        return self._quantized(tensor, quant, reader.sources if reader else ())

    def _quantized(self, tensor: Tensor, quant: Quant, sources: tuple[str, ...]) -> Tensor:
        stored = self.typed[tensor]
        # The builtin QUANTIZE adds the zero point in int32, where minus infinity would wrap around.
        if stored.dtype == FLOAT and quant.zero < 0 and self._may_be_vast(tensor):
            floor = constant(np.full((1,) * tensor.rank, HIDDEN, np.float32))
            floored = Tensor("maximum", stored.shape, FLOAT, (stored, floor), {}, stored.sources)
            stored = self._floored.setdefault(tensor, floored)
        return self.casts.to(stored, quant, sources)

    def _may_be_vast(self, x: Tensor) -> bool:
        if x.op == "input":
            return False
        values = self._known[x]
        is_scores = any(op.op not in ("max_pool", "sigmoid") for op in x.readers)
        fills = values.switch.fills if values.switch else values.fills
        return fills[0] < 16 * HIDDEN or (
            is_scores and not values.is_finite and self._known.absorption(x) > 0
        )

    def _own(self, tensor: Tensor, dtype: str) -> Quant:
        return covering(self.recipe.ranges[tensor], dtype)

    def _exactly(self, tensor: Tensor, quant: Quant, reader: Tensor) -> Tensor:
        if tensor.dtype != FLOAT:
            return self.typed.get(tensor, tensor)
        if tensor.is_constant:
            return self.recipe.remembered(tensor, quant, lambda: _encoded(tensor.value, quant))
        return self._quantized(tensor, quant, reader.sources)

    def _typed(self, op: Tensor) -> Tensor:
        dtype = self.recipe.types.get(op, FLOAT)
        if op.op == "pin":
            quant = self.recipe.quants.get(op, op.attrs["quant"])
            return self._exactly(op.inputs[0], quant, op)
        if dtype == FLOAT:
            return self._in_float(op)
        if op.dtype != FLOAT:
            return _typed_like(op, [self.operand(op.inputs[0], dtype, op)], None)
        quant = self.recipe.quants[op]
        if is_negligible_addend(op, self.recipe.ranges, dtype):
            return self.operand(op.inputs[0], dtype, op)
        if op in self.recipe.tied_tables:
            return self._tied_lookup(op, dtype, quant)
        if SPECS[op.op].scales is Scales.SAME or op in self.recipe.tied:
            if len(op.inputs) == 1 and not op.attrs.get("value"):
                x = self.operand(op.inputs[0], dtype, op)
                return _typed_like(op, [x], x.quant)
            return _typed_like(
                op, [self._exactly(tensor, quant, op) for tensor in op.inputs], quant
            )
        if is_weighted(op):
            x = self.operand(op.inputs[0], dtype, op)
            assert x.quant is not None
            given = self.recipe.weights.get(op) or weights.rounded(op, self.recipe, x.quant, quant)
            return self._weighted(op, x, given, quant)
        if op.inputs[0] in self.recipe.factors and is_gate(op):
            return self._gate(op, dtype, quant)
        return self._free(op, dtype, quant)

    def _in_float(self, op: Tensor) -> Tensor:
        if op in self.recipe.formats:
            return self._clamped(op, hybrid(op, self.real(op.operands[0]), self.recipe))
        inputs = [self.real(tensor) for tensor in op.inputs]
        if (index := guarded_index(op)) is not None and not (x := op.inputs[index]).is_constant:
            quant = self.typed[x].quant
            if self.recipe.types and (quant or (x in self._rounded and bounds(x)[0] <= 0)):
                inputs[index] = guarded(op, x, inputs[index], quant)
        if op.op == "sigmoid" and self._known[op.inputs[0]].fills[0] < 16 * HIDDEN:
            inputs = [_bounded(inputs[0], (HIDDEN, math.inf), op)]  # XNNPACK's gives NaN far below.
        # Depthwise weights are few, and change their order as they are written.
        if op in self.recipe.halved and not is_depthwise(op):
            inputs = [self._halved(tensor) for tensor in inputs]
        if is_weighted(op) and (op in self.recipe.factors or op.inputs[0] in self.recipe.factors):
            rows, bias = weights.stored_weights(op, self.recipe)
            inputs[1:] = constant(rows.reshape(op.inputs[1].shape)), constant(bias)
        return self._clamped(op, _typed_like(op, inputs, None))

    def _halved(self, tensor: Tensor) -> Tensor:
        """A constant as float16 behind a DEQUANTIZE, if that can hold it."""
        if not tensor.is_constant or tensor.dtype != FLOAT or tensor.size == 1:
            return tensor
        if tensor not in self._halves:
            with np.errstate(over="ignore"):
                half = constant(tensor.value.astype(np.float16))
            fits = (np.isfinite(half.value) == np.isfinite(tensor.value)).all()
            self._halves[tensor] = (
                Tensor("requantize", half.shape, FLOAT, (half,)) if fits else tensor
            )
        return self._halves[tensor]

    def _weighted(self, op: Tensor, x: Tensor, given: Weights, quant: Quant) -> Tensor:
        assert x.quant is not None
        limit = self.recipe.max_product_ratio if x.dtype == "uint8" else None
        floor = _MARGIN * x.quant.scale * float(given.scales.max()) / (limit or _MAX_CONV_RATIO)
        constants = weights.constants_of(
            given, op.inputs[1].shape, x.quant, self.recipe.formats.get(op, Format())
        )
        quant = at_least(quant, floor)
        if self.simulate and x.dtype == "int16":
            rows = given.real()
            real = (
                constant(rows.reshape(op.inputs[1].shape)),
                constant(given.bias.astype(np.float32)),
            )
            result = _typed_like(op, [self.casts.to(x, FLOAT), *real], None)
            return self.casts.to(self._clamped(op, result), quant)
        return self._clamped(op, _typed_like(op, [x, *constants], quant))

    def _tied_lookup(self, op: Tensor, dtype: str, quant: Quant) -> Tensor:
        """A layer has a scale for each row, and GATHER has one, so a second lookup gives them."""
        table, ids = op.inputs[0], self.real(op.inputs[1])
        rows = self.recipe.remembered(op, dtype, lambda: weights.table_as_weights(table, dtype))
        narrow = rows.quantized.dtype.name
        scales = np.broadcast_to(rows.scales, table.shape[:1])[:, None]
        tables = (
            constant(rows.quantized, Quant(narrow, 1.0, rows.zero)),
            _encoded(scales, covering((0.0, float(scales.max())), narrow)),
        )
        parts = [replace(tap("gather", t, ids, axis=0), quant=t.quant) for t in tables]
        for part in parts:
            part.sources = op.sources
        factors = [self.casts.to(t, t.quant.as_type(dtype)) for t in parts if t.quant]
        quant = at_least(quant, _MARGIN * _product_scale(factors) / self._mul_limit(dtype))
        return Tensor("mul", op.shape, dtype, tuple(factors), {}, op.sources, quant=quant)

    def _gate(self, op: Tensor, dtype: str, quant: Quant) -> Tensor:
        """A gate needs the real value of its equalized input, which a depthwise op restores."""
        source, x = op.inputs[0], self.operand(op.inputs[0], dtype, op)
        slope, addend, limits, inner = 1.0, np.zeros(1), op.attrs.get("clamp"), quant
        if op.op == "add":
            addend = op.inputs[1].value.reshape(-1)
        elif op.op == "sigmoid":
            inner = covering(SPECS[op.op].responds, dtype)
        else:
            slope, addend, limits = 1 / 6, np.full(1, 0.5), (0.0, 1.0)
            inner = covering(limits, dtype)
        clamp = {"clamp": limits} if limits else {}
        factors = slope / self.recipe.factors[source]
        affine = channel_affine(Builder(), source, factors, addend, **clamp)
        affine.sources = op.sources
        assert x.quant is not None
        given = weights.rounded(affine, Recipe(), x.quant, inner)
        restored = self._weighted(affine, x, given, inner)
        if op.op != "hard_swish":
            return restored if op.op == "add" else _typed_like(op, [restored], quant)
        quant = at_least(quant, _MARGIN * _product_scale([x, restored]) / self._mul_limit(dtype))
        return Tensor("mul", op.shape, dtype, (x, restored), {}, op.sources, quant=quant)

    def _mul_limit(self, dtype: str) -> float:
        limit = self.recipe.max_product_ratio or _MAX_MUL_RATIO
        return min(limit, _MAX_UINT8_MUL_RATIO) if dtype == "uint8" else limit

    def _free(self, op: Tensor, dtype: str, quant: Quant) -> Tensor:
        inputs = [
            self._constant(op, index, dtype)
            if tensor.is_constant
            else self.operand(tensor, dtype, op)
            for index, tensor in enumerate(op.inputs)
        ]
        scales = [tensor.quant.scale for tensor in inputs if tensor.quant]
        if op.op in ("add", "sub"):
            quant = at_least(quant, max(scales) / _MAX_ADDEND_RATIO)
        elif op.op == "mul":
            quant = at_least(quant, _MARGIN * math.prod(scales) / self._mul_limit(dtype))
        elif op.op == "matmul":
            quant = at_least(quant, _MARGIN * math.prod(scales) / _MAX_CONV_RATIO)
        elif op.op == "rsqrt":
            # The kernels abort on a value below zero, and some on zero itself.
            inputs = [_bounded(inputs[0], (scales[0], math.inf), op)]
        if self.simulate and op.op in (_SLOW_IN_INT16 if dtype == "int16" else _SLOW_IN_8_BITS):
            reals = [self.casts.to(tensor, FLOAT) for tensor in inputs]
            return self.casts.to(self._clamped(op, _typed_like(op, reals, None)), quant)
        return self._clamped(op, _typed_like(op, inputs, quant))

    def _constant(self, op: Tensor, index: int, dtype: str) -> Tensor:
        tensor = op.inputs[index]
        values, is_sum = tensor.value, op.op in ("add", "sub")
        if op.op == "add":
            values = values * self.recipe.factors.get(op, np.float32(1))
        if is_sum:
            # A mask's huge addend only has to push the sum out of its range.
            spans = (np.abs(self.recipe.ranges[t]).max() for t in (op, *op.operands))
            reach = _MARGIN * sum(spans)
            values = np.clip(values, -reach, reach)
        elif op.op == "mul" and tensor.size == 1:
            # Past this factor, one step of the other operand fills the output's range anyway.
            x = self.operand(op.operands[0], dtype, op)
            assert x.quant is not None
            reach = _MARGIN * np.abs(self.recipe.quants[op].interval).max() / x.quant.scale
            values = np.clip(values, -reach, reach)
        quant = weights.constant_quant(tensor, values, dtype, symmetric=op.op == "matmul")
        floor = self.recipe.quants[op].scale * _MIN_ADDEND_RATIO if is_sum else 0.0
        return _encoded(values, at_least(quant, floor))

    def _clamped(self, op: Tensor, stored: Tensor) -> Tensor:
        """Finish whatever part of a clamp the fused activation and the range leave open."""
        if "clamp" not in op.attrs:
            return stored
        (low, high), fused = op.attrs["clamp"], written_clamp(op, stored.dtype)
        stored.attrs = {**op.attrs, "clamp": fused}
        first, last = stored.quant.interval if stored.quant else UNBOUNDED
        slack = stored.quant.scale * 0.51 if stored.quant else 0.0
        low = low if max(first, fused[0]) < low - slack else -math.inf
        high = high if min(last, fused[1]) > high + slack else math.inf
        return _bounded(stored, (low, high), op)


def is_gate(op: Tensor) -> bool:
    """Whether an op turns x into the g of a gated activation x * g, or is a whole hard-swish."""
    if op.op == "hard_swish":
        return op.rank == 4
    is_ramp = op.op == "add" and op.inputs[1].is_constant and "clamp" in op.attrs
    if not (is_ramp or op.op == "sigmoid") or op.rank != 4 or not op.has_one_reader:
        return False
    (product,) = op.readers
    return "responds" in product.attrs and product.inputs == (op.inputs[0], op)


def _product_scale(factors: Iterable[Tensor]) -> float:
    return math.prod(x.quant.scale for x in factors if x.quant)


def _typed_like(op: Tensor, inputs: list[Tensor], quant: Quant | None) -> Tensor:
    dtype = quant.dtype if quant else op.dtype
    return replace(op, dtype=dtype, inputs=tuple(inputs), quant=quant, _readers=None)


def _encoded(values: Array, quant: Quant) -> Tensor:
    return constant(quant.encode(values), quant)


def _bounded(x: Tensor, limits: Interval, origin: Tensor) -> Tensor:
    for name, limit in zip(("maximum", "minimum"), limits, strict=True):
        if math.isfinite(limit):
            value = np.full((1,) * x.rank, limit, np.float32)
            bound = _encoded(value, x.quant) if x.quant else constant(value)
            x = Tensor(name, x.shape, x.dtype, (x, bound), {}, origin.sources, quant=x.quant)
    return x
