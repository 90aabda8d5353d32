"""Which kernel an op of the float graph will get, and what the target will say of it."""

from collections.abc import Collection
from dataclasses import replace

from npubridge.ir.ops import SPECS, Scales, is_weighted
from npubridge.ir.ops.spec import ACTIVATIONS
from npubridge.ir.tensor import MAX_RANK, QUANTIZED, UNBOUNDED, Interval, Quant, Tensor
from npubridge.targets.target import Target
from npubridge.tflite.model import Operator, operator_of

FLOAT = "float32"
_PRESET_DEFAULTS = {"mixed": "int8", "dynamic": FLOAT}
_FALLBACKS = {"int8": ("int8",), "uint8": ("uint8", "int8"), "int16": ("int16", "int8")}


def reads_reals(op: Tensor) -> bool:
    return op.inputs[op.op == "where"].dtype == FLOAT


def written_clamp(op: Tensor, dtype: str) -> Interval:
    """The tightest fused activation that holds the op's clamp. The range must do the rest."""
    low, high = op.attrs.get("clamp", UNBOUNDED)
    # With an activation, TRANSPOSE_CONV is too new for most compilers.
    if SPECS[op.op].saturates or (op.op == "conv_transpose" and dtype in ("int8", "uint8")):
        return UNBOUNDED
    holding = [each for each in ACTIVATIONS if each[0] <= low and high <= each[1]]
    return min(holding, key=lambda each: (each[0] != low, each[1] - each[0]), default=UNBOUNDED)


class Kernels:
    """One target, and the precision of the ops that have no scheme of their own.

    Scales are not known yet, so harmless ones stand in.
    """

    def __init__(self, target: Target, precision: str, others: Collection[str] = ()) -> None:
        """`precision` may be a preset. `others` are the precisions that single ops were given."""
        self.target, self.precision = target, precision
        self.default = _PRESET_DEFAULTS.get(precision, precision)
        self.quantized = any(each in QUANTIZED for each in (self.default, *others))
        self._verdicts: dict[tuple[Tensor, str], bool] = {}
        self._sum = Tensor("add", (1, 1, 1, 1), FLOAT, (Tensor("input", (1, 1, 1, 1)),) * 2)

    @property
    def wider(self) -> str | None:
        """The type that mixed precision raises ops to."""
        usable = (t for t in (FLOAT, "int16") if t in self.target.precisions and self.runs(t))
        return next((dtype for dtype in usable if dtype != self.default), None)

    def runs(self, dtype: str) -> bool:
        """XNNPACK, for one, leaves all of int16 to the builtin kernels; no rewrite changes that."""
        return self._accepts(self._sum, dtype)

    def precision_of(self, op: Tensor) -> str:
        return op.scheme.precision if op.scheme else self.default

    def is_integer(self, op: Tensor) -> bool:
        return self.precision_of(op) in QUANTIZED

    def compute_type(self, op: Tensor) -> str:
        """The op's precision where there is a kernel for it, or else the next best type."""
        if not self.is_integer(op) or not reads_reals(op):
            return FLOAT
        precision = self.precision_of(op)
        if op.op == "gather" and op.inputs[0].is_constant and precision == "int16":
            # TFLite Micro has no int16 GATHER.
            return (
                precision if self.runs_in(op, precision) or not self.target.cpu_runtime else "int8"
            )
        types = [dtype for dtype in _FALLBACKS[precision] if self._has_kernel(op, dtype)]
        if self.runs(precision) and (accepted := [t for t in types if self._accepts(op, t)]):
            return accepted[0]
        return next((t for t in types if precision != "int16" or t == "int16"), FLOAT)

    def fits(self, op: Tensor) -> bool:
        """Whether the op runs on the accelerator, at the width asked for."""
        if max(op.rank, op.inputs[0].rank) > MAX_RANK and op.op != "reshape":
            return False
        if not self.is_integer(op) or not reads_reals(op):
            return self._accepts(op, FLOAT)
        precision = self.precision_of(op)
        return any(
            self._has_kernel(op, dtype) and (not self.runs(precision) or self._accepts(op, dtype))
            for dtype in _FALLBACKS[precision]
            # A product of two activations has no other form, so it may be narrower than asked.
            if (dtype == "int16") == (precision == "int16") or op.op == "matmul"
        )

    def runs_in(self, op: Tensor, dtype: str) -> bool:
        """Whether the accelerator runs the op in this type, or is not known to refuse it."""
        if dtype != FLOAT and not self._has_kernel(op, dtype):
            return False
        refusal = None if self._accepts(op, dtype) else self.target.refusal(_probe(op, dtype))
        return refusal is None or refusal.uncertain

    def fails_compiler(self, op: Tensor) -> bool:
        """Whether the target's compiler would reject the file even with the op on the CPU."""
        return SPECS[op.op].encode is not None and op.op != "clip" and self._cannot_run(op, FLOAT)

    def _has_kernel(self, op: Tensor, dtype: str) -> bool:
        if dtype == "int16" and op.op == "clip" and op.attrs["low"] < 0:
            return False  # RELU_N1_TO_1 exists in int16 only as a fused activation
        return dtype in SPECS[op.op].kernels and not self._cannot_run(op, dtype)

    def _cannot_run(self, op: Tensor, dtype: str) -> bool:
        target = self.target
        return bool(target.newest_runtime or target.cpu_runtime) and not target.can_run(
            _probe(op, dtype)
        )

    def _accepts(self, op: Tensor, dtype: str) -> bool:
        if (op, dtype) not in self._verdicts:
            self._verdicts[op, dtype] = self.target.refusal(_probe(op, dtype)) is None
        return self._verdicts[op, dtype]


def _probe(op: Tensor, dtype: str) -> Operator:
    def typed(tensor: Tensor, scale: float) -> Tensor:
        if tensor.dtype != FLOAT or dtype == FLOAT:
            return tensor
        return replace(tensor, dtype=dtype, quant=Quant(dtype, scale))

    if op.op == "blend":  # Finishing writes it as arithmetic.
        op = replace(op, op="add", inputs=op.inputs[:2])
    inputs = [typed(tensor, 0.25) for tensor in op.inputs]
    if is_weighted(op) and dtype in ("int8", "int16") and op.shape[-1] > 1:
        inputs[1].channel_scales = inputs[2].value
    result = typed(op, 0.25 if SPECS[op.op].scales is Scales.SAME else 0.5)
    attrs = {**op.attrs, "clamp": written_clamp(op, dtype)} if "clamp" in op.attrs else op.attrs
    return operator_of(replace(result, inputs=tuple(inputs), attrs=attrs))
