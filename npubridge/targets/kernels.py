"""Which kernel an op of the float graph will get, and what the target will say of it."""

from dataclasses import replace

from npubridge.ir.ops import SPECS, Scales, is_weighted
from npubridge.ir.ops.spec import ACTIVATIONS
from npubridge.ir.tensor import MAX_RANK, QUANTIZED, UNBOUNDED, Interval, Quant, Tensor
from npubridge.targets.target import Target
from npubridge.tflite.model import Operator, operator_of

FLOAT = "float32"
_FALLBACKS = {"int8": ("int8",), "uint8": ("uint8", "int8"), "int16": ("int16", "int8")}


def reads_reals(op: Tensor) -> bool:
    return op.inputs[op.op == "where"].dtype == FLOAT


def written_clamp(op: Tensor, dtype: str) -> Interval:
    """The tightest fused activation that holds the op's clamp. The range must do the rest."""
    low, high = op.attrs.get("clamp", UNBOUNDED)
    # With an activation, TRANSPOSE_CONV is too new for most compilers.
    if op.op == "conv_transpose" and dtype in ("int8", "uint8"):
        return UNBOUNDED
    holding = [each for each in ACTIVATIONS if each[0] <= low and high <= each[1]]
    return min(holding, key=lambda each: (each[0] != low, each[1] - each[0]), default=UNBOUNDED)


class Kernels:
    """One target at one precision. Scales are not known yet, so harmless ones stand in."""

    def __init__(self, target: Target, precision: str) -> None:
        self.target, self.precision = target, precision
        self.quantized = precision in QUANTIZED
        self._verdicts: dict[tuple[Tensor, str], bool] = {}
        x = Tensor("input", (1, 1, 1, 1))
        # XNNPACK leaves all of int16 to the builtin kernels; no rewrite changes that.
        self._takes_precision = self._accepts(Tensor("add", x.shape, FLOAT, (x, x)), self._native)

    @property
    def _native(self) -> str:
        return self.precision if self.quantized else FLOAT

    def compute_type(self, op: Tensor) -> str:
        """The precision itself where there is a kernel for it, or else the next best type."""
        if not self.quantized or not reads_reals(op):
            return FLOAT
        types = [dtype for dtype in _FALLBACKS[self.precision] if self._has_kernel(op, dtype)]
        if self._takes_precision and (taken := [t for t in types if self._accepts(op, t)]):
            return taken[0]
        return next((t for t in types if self.precision != "int16" or t == "int16"), FLOAT)

    def fits(self, op: Tensor) -> bool:
        """Whether the op runs on the accelerator, at the width asked for."""
        if max(op.rank, op.inputs[0].rank) > MAX_RANK and op.op != "reshape":
            return False
        if not self.quantized or not reads_reals(op):
            return self._accepts(op, FLOAT)
        return any(
            self._has_kernel(op, dtype) and (not self._takes_precision or self._accepts(op, dtype))
            for dtype in _FALLBACKS[self.precision]
            if (dtype == "int16") == (self.precision == "int16")
        )

    def spoils_file(self, op: Tensor) -> bool:
        """Whether the target's compiler would reject the file even with the op on the CPU."""
        return SPECS[op.op].encode is not None and op.op != "clip" and self._is_too_new(op, FLOAT)

    def _has_kernel(self, op: Tensor, dtype: str) -> bool:
        if dtype == "int16" and op.op == "clip" and op.attrs["low"] < 0:
            return False  # RELU_N1_TO_1 exists in int16 only as a fused activation
        return dtype in SPECS[op.op].kernels and not self._is_too_new(op, dtype)

    def _is_too_new(self, op: Tensor, dtype: str) -> bool:
        return bool(self.target.newest_runtime) and self.target._is_too_new(_probe(op, dtype))

    def _accepts(self, op: Tensor, dtype: str) -> bool:
        if (op, dtype) not in self._verdicts:
            self._verdicts[op, dtype] = self.target._refusal(_probe(op, dtype)) is None
        return self._verdicts[op, dtype]


def _probe(op: Tensor, dtype: str) -> Operator:
    def typed(tensor: Tensor, scale: float) -> Tensor:
        if tensor.dtype != FLOAT or dtype == FLOAT:
            return tensor
        return replace(tensor, dtype=dtype, quant=Quant(dtype, scale))

    inputs = [typed(tensor, 0.25) for tensor in op.inputs]
    if is_weighted(op) and dtype in ("int8", "int16") and op.shape[-1] > 1:
        inputs[1].channel_scales = inputs[2].value
    result = typed(op, 0.25 if SPECS[op.op].scales is Scales.SAME else 0.5)
    attrs = {**op.attrs, "clamp": written_clamp(op, dtype)} if "clamp" in op.attrs else op.attrs
    return operator_of(replace(result, inputs=tuple(inputs), attrs=attrs))
