"""Random ops. Each rests on uniform or normal numbers, which become an input of the file."""

from typing import Any

import torch

from npubridge.frontend.readers.aten.rules import TRAINING, Call, UnsupportedError, rule


@rule("rand", "rand_like", "randn", "randn_like")
def draw(c: Call, *_: Any, **__: Any) -> str:
    op_type = "RandomNormal" if c.name.startswith("randn") else "RandomUniform"
    name = c.op(op_type, shape=list(c.result.shape))
    c.recording.draws[name] = c.recording.array(c.result).copy()
    return name


@rule("normal", "normal_functional")
def normal(c: Call, *given: Any, **_: Any) -> Any:
    given = given[c.name == "normal_functional" :]
    mean, deviation = (*given, *(0.0, 1.0)[len(given) :])[:2]
    return torch.randn_like(c.result) * deviation + mean


@rule("uniform")
def uniform(c: Call, x: Any, low: float = 0, high: float = 1, *, generator: Any = None) -> Any:
    return torch.rand_like(c.result) * (high - low) + low


@rule("exponential")
def exponential(c: Call, x: Any, rate: float = 1, *, generator: Any = None) -> Any:
    return (1 - torch.rand_like(c.result)).log() / -rate


@rule("bernoulli")
def bernoulli(c: Call, x: Any, chance: Any = None, *, generator: Any = None) -> Any:
    return (torch.rand(x.shape) < (x if chance is None else chance)).to(x.dtype)


@rule("randint", "randint_like")
def whole_numbers(c: Call, *given: Any, **_: Any) -> Any:
    low, high = (0, *(given[:-1] if c.name == "randint" else given[1:]))[-2:]
    steps = (torch.rand(c.result.shape) * (high - low)).floor().clamp(0, high - low - 1)
    return (steps + low).to(c.result.dtype)


@rule("randperm")
def permutation(c: Call, count: int, **_: Any) -> Any:
    return torch.rand(count).argsort().to(c.result.dtype)


@rule("multinomial")
def multinomial(c: Call, weights: Any, count: int, replaces: bool = False, **_: Any) -> Any:
    """The first class whose running sum passes a uniform number."""
    if count > 1 and not replaces:
        return (weights / -torch.rand_like(weights).log()).topk(count).indices
    sums = weights.cumsum(-1).unsqueeze(-2)
    passed = sums <= torch.rand(*c.result.shape, 1) * sums[..., -1:]
    return passed.sum(-1).clamp_max(weights.shape[-1] - 1)


@rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "native_dropout")
def dropout(c: Call, x: Any, chance: float, training: bool | None) -> Any:
    if training is not False and chance:
        raise UnsupportedError(TRAINING)
    return x, torch.ones(x.shape, dtype=torch.bool)
