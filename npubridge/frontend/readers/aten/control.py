"""Ops that take functions. Branches and loops are resolved, so the file has no control flow."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from npubridge.errors import ConversionError
from npubridge.frontend.readers.aten import callers
from npubridge.limits import MAX_STEPS


def unrolled(func: Any, args: Any, kwargs: Any, is_constant: Callable[[Any], bool]) -> Any:
    name = func.name()
    if name == "wrap_with_set_grad_enabled":
        return args[1](*args[2:])
    if name == "wrap_with_autocast":
        return args[4](*args[5:])
    if name == "cond":
        test, chosen, otherwise, operands = args
        if not isinstance(test, torch.Tensor) or is_constant(test):
            return (chosen if test else otherwise)(*operands)
        return _either(test.reshape(()).bool(), chosen(*operands), otherwise(*operands))
    if name == "map_impl":
        body, mapped, others = args
        steps = [body(*row, *others) for row in zip(*mapped, strict=True)]
        return [torch.stack(parts) for parts in zip(*steps, strict=True)]
    if name == "scan":
        body, carried, scanned, others = args
        count, steps = len(carried), []
        for row in zip(*scanned, strict=True):
            results = body(*carried, *row, *others)
            carried, steps = results[:count], [*steps, results[count:]]
        return [*carried, *(torch.stack(parts) for parts in zip(*steps, strict=True))]
    if name == "while_loop":
        test, body, carried, others = args
        for _ in range(MAX_STEPS):
            goes_on = test(*carried, *others)
            if isinstance(goes_on, torch.Tensor) and not is_constant(goes_on):
                break
            if not goes_on:
                return tuple(carried)
            carried = body(*carried, *others)
        raise _refusal(f"a while_loop with no fixed number of steps up to {MAX_STEPS:,}")
    raise _refusal(f"the higher-order op {name}")


def _either(test: Any, chosen: Any, otherwise: Any) -> Any:
    """Both branches are computed."""

    def select(a: Any, b: Any) -> Any:
        if a.shape != b.shape:
            raise _refusal("a cond whose branches give different shapes")
        return torch.where(test, a, b)

    return tree_map(select, chosen, otherwise)


def _refusal(what: str) -> ConversionError:
    return ConversionError(
        f"{callers.current_line() or 'the model'} uses {what}, which a .tflite file cannot hold. "
        "Write it with plain ops, and Python loops of a fixed length."
    )
