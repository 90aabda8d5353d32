"""The one score: a file's quality and its cost, and what they are worth together."""

import math
from dataclasses import dataclass

from npubridge.ir.ops import is_move
from npubridge.ir.program import Program
from npubridge.ir.tensor import QUANTIZED, Tensor
from npubridge.quantize.graph import is_gate
from npubridge.quantize.recipe import Recipe
from npubridge.targets.kernels import FLOAT, Kernels
from npubridge.targets.target import Target

POOR_DB = 15.0  # below this, the report warns
USABLE_DB = 20.0  # most tasks lose less than a point here
# What one more dB is worth below each of these, added up: little where a file is nearly exact,
# most where it is too poor to ship, and nothing where no task can tell it from float.
_SLOPES = ((POOR_DB, 6.0), (USABLE_DB, 1.0), (35.0, 0.8), (60.0, 0.2))
_PRICE_OF_DOUBLE_TIME = 15.0
_SLOPE_BELOW_AIM, _SLOPE_BELOW_GOAL = 8.0, 1000.0  # the aim is the goal with its margin
_DEPTHWISE_OVER_ADD = 1.5  # the time of a 1x1 depthwise op, over that of adding a constant
_OFF_THE_NPU = 20  # the time of a trip to the CPU and back, over that of a cast on the NPU
_LEAST_GAIN_DB = 0.2  # a smaller difference is a tie


@dataclass(frozen=True)
class Score:
    quality: float  # dB: halfway between the worst of all probes and their mean
    worst_db: float
    cost: float  # the target's estimate of the time
    metric: float | None = None  # the user's own
    uncertainty_db: float = 0.0  # the standard error of `worst_db`


@dataclass(frozen=True)
class Objective:
    goal_db: float | None = None  # for the worst output
    is_enough: bool = False  # the goal must be met, and nothing is paid for passing it
    discount_db: float = 0.0  # what a file will lose that the samples do not show
    enough_metric: float = math.inf

    def worth(self, score: Score, less_db: float = 0.0) -> float:
        quality = score.quality - self.discount_db - less_db
        total = sum(slope * min(quality, knee) for knee, slope in _SLOPES)
        total *= _SLOPES[-1][1] if self.is_enough else 1
        if self.goal_db is not None:
            total -= _SLOPE_BELOW_AIM * max(0, self.shortfall_db(score))
            total -= _SLOPE_BELOW_GOAL * max(0, self.goal_db - score.worst_db) * self.is_enough
        return total - _PRICE_OF_DOUBLE_TIME * math.log2(score.cost)

    def shortfall_db(self, score: Score) -> float:
        """The goal gets a margin, since other samples will give another figure."""
        margin = 0.5 + min(3.0, score.uncertainty_db)
        return (self.goal_db or 0.0) + margin - score.worst_db

    def rank(self, score: Score, doubt_db: float | None = None) -> tuple[float, float]:
        """Higher is better. The user's metric comes first, and dB and cost break its ties.

        With `doubt_db`, the score loses any tie, and differences within that doubt.
        """
        metric = 0.0 if score.metric is None else min(score.metric, self.enough_metric)
        less_db = 0.0 if doubt_db is None else max(doubt_db, _LEAST_GAIN_DB)
        return metric, self.worth(score, less_db)


def cast_cost(x: Tensor, target: Target) -> float:
    return target.cost(Tensor("requantize", x.shape, x.dtype, (x,)), "int8")


def gate_cost(gate: Tensor, dtype: str, target: Target) -> float:
    """What it adds that factors pass this gate, which QuantizedGraph then writes otherwise."""
    x = gate.inputs[0]

    def apart(op: str, *inputs: Tensor) -> float:
        return target.cost(Tensor(op, x.shape, x.dtype, inputs), dtype)

    opened = apart("add", x) * _DEPTHWISE_OVER_ADD + apart("mul", x, gate)
    opened += apart("sigmoid", x) if gate.op == "sigmoid" else 0.0
    closed = [gate] if gate.op == "hard_swish" else [gate, *gate.readers]
    return opened - sum(target.cost(op, dtype) for op in closed)


def cost(
    program: Program, recipe: Recipe, kernels: Kernels, inputs: list[str] | None = None
) -> float:
    """Of all signatures, or of the one with these inputs. Casts at the ports do not count."""
    total, types, target = 1.0, recipe.types, kernels.target
    for op in program.ops(inputs):
        dtype = types[op]
        total += target.cost(op, "int8" if op in recipe.formats and dtype == FLOAT else dtype)
        if op.op != "pin" and not target.is_cpu and not kernels.runs_in(op, dtype):
            total += _OFF_THE_NPU * cast_cost(op, target)
        if op.inputs[0] in recipe.factors and dtype in QUANTIZED and is_gate(op):
            total += gate_cost(op, dtype, target)
        if op.dtype == FLOAT and not (is_move(op) and op.inputs[0].op == "input"):
            others = {types[reader] for reader in op.readers if reader in types} - {dtype}
            total += len(others) * cast_cost(op, target) if others else 0.0
    return total
