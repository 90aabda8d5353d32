"""Random ops. The caller draws the numbers, so a `seed` has nothing left to decide."""

from npubridge.converters.common.noise import bernoulli, noise
from npubridge.converters.onnx.operands import onnx_op
from npubridge.frontend.readers.onnx_tensors import element_type
from npubridge.ir.arranger import Ints
from npubridge.ir.builder import Builder
from npubridge.ir.ops.spec import require
from npubridge.ir.tensor import Tensor


# `dtype` chooses among float types, all of which are computed as float32.
@onnx_op("RandomNormal", "RandomNormalLike")
def normal(
    b: Builder,
    like: Tensor | None = None,
    *,
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
    shape: Ints = (),
) -> Tensor:
    return b.add(b.mul(noise(b, "normal", like.shape if like else shape), scale), mean)


@onnx_op("RandomUniform", "RandomUniformLike")
def uniform(
    b: Builder,
    like: Tensor | None = None,
    *,
    dtype: int = 1,
    high: float = 1.0,
    low: float = 0.0,
    seed: float = 0.0,
    shape: Ints = (),
) -> Tensor:
    return b.add(b.mul(noise(b, "uniform", like.shape if like else shape), high - low), low)


@onnx_op("Bernoulli")
def coin(b: Builder, chance: Tensor, *, dtype: int = 1, seed: float = 0.0) -> Tensor:
    return b.cast(bernoulli(b, chance), element_type(dtype).name)


@onnx_op("Multinomial")
def multinomial(
    b: Builder, logits: Tensor, *, dtype: int = 6, sample_size: int = 1, seed: float = 0.0
) -> Tensor:
    """A draw is the number of classes whose running sum of chances it reaches."""
    require(logits.rank == 2, f"the input {list(logits.shape)} is no batch of logits")
    sums = b.slice(b.cumsum(b.softmax(logits), 1), {1: slice(-1)})
    draws = b.unsqueeze(noise(b, "uniform", (logits.shape[0], sample_size)), [2])
    reached = b.cast(b.binary("greater_equal", draws, b.unsqueeze(sums, [1])), "int32")
    return b.cast(b.reduce("sum", reached, [2], keepdims=False), element_type(dtype).name)
