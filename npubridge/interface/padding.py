"""Extra calibration samples for a mask that the user's samples never vary.

Attention over a few tokens gives larger values than over many, so the ranges must have seen it.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from npubridge.execute.samples import Role, Sample, picked, stored
from npubridge.ir.interpret import interpret
from npubridge.ir.program import Program
from npubridge.ir.tensor import Array, Tensor
from npubridge.ir.values import HIDDEN, Analysis
from npubridge.report.text import counted

_PADDED_FEEDS = 12
_HIDING = 50.0  # a score that is lowered by this much has no weight left

# From an input's value and a number of tokens, the value that hides all later tokens.
Shorten = Callable[[Array, int], Array]


def masks_by_input(program: Program) -> dict[str, list[Tensor]]:
    """For each input, the last tensors that it alone decides, where they hide or select."""
    known, found = Analysis(), dict[str, list[Tensor]]()
    for x in program.tensors():
        names, switch = known[x].inputs or frozenset(), known[x].switch
        is_last = len(names) == 1 and any(known[op].inputs != names for op in x.readers)
        if is_last and (known.absorption(x) or (switch and not switch.is_assumed)):
            found.setdefault(min(names), []).append(x)
    return found


def padded_samples(program: Program, samples: Sequence[Sample], notes: list[str]) -> list[Sample]:
    """More samples for one signature."""
    added, found = list[Sample](), masks_by_input(program)
    for name, x in program.inputs.items():
        if name not in samples[0]:
            continue
        # Nothing but ones is a mask, whatever the graph does with it.
        usual = samples[0][name]
        if not (masks := found.get(name) or [x] * bool(x.size > 1 and (usual == 1).all())):
            continue
        mask_for = _evaluator(program, name, masks)
        unpadded = mask_for(usual)
        if not all(np.array_equal(mask_for(sample[name]), unpadded) for sample in samples):
            continue
        hiding = (
            each
            for each in _ways_to_shorten(usual)
            if (mask_for(each(usual, 1)) < unpadded - _HIDING).any()
        )
        if (shorten := next(hiding, None)) is None:
            continue
        # A mean over few tokens varies far more than attention over them, so it gets more samples.
        is_pooled = not any(map(Analysis().absorption, masks))
        few = picked(samples, _PADDED_FEEDS * (1 + 2 * is_pooled), Role.FIT, Role.VALIDATION)
        single = max(1, len(few) // 2 * is_pooled)
        tokens = max(usual.shape[-1:] + masks[0].shape[-1:])
        lengths = [1] * single + _lengths(tokens, len(few) - single)
        feeds = ({**s, name: shorten(s[name], n)} for s, n in zip(few, lengths, strict=True))
        added += stored(feeds, few[0].file, few[0].signature)
        notes.append(
            f"All samples give the same mask from {name!r}, so calibration added "
            f"{counted(len(few), 'padded sample')}. Real ones would be better."
        )
    return added


def _evaluator(program: Program, name: str, masks: list[Tensor]) -> Callable[[Array], Array]:
    """The values of all these masks, as a function of the one input that decides them."""
    part, copies = program.copy()
    alone = Program({name: part.inputs[name]}, {str(i): copies[x] for i, x in enumerate(masks)})
    known = Analysis()
    gains = [known.absorption(x) for x in masks]

    def values(value: Array) -> Array:
        results = zip(gains, interpret(alone, {name: value}).values(), strict=True)
        # A selection by zeros and ones has no direction, so any change from the first counts.
        return np.concatenate(
            [gain * x if gain else -2 * _HIDING * (x != x.flat[0]) for gain, x in results], None
        )

    return values


def _ways_to_shorten(usual: Array) -> list[Shorten]:
    """An input holds either a length, or a value for each token that can mark it as padding."""
    if not usual.ndim or usual.shape[-1] == 1:
        return [np.full_like] if usual.dtype.kind == "i" else []
    marks = [0, 1, HIDDEN] if usual.dtype.kind == "f" else [0, 1]
    return [partial(_marked, mark=mark) for mark in marks]


def _marked(value: Array, length: int, mark: float) -> Array:
    padded = value.copy()
    padded[..., length:] = mark
    return padded


def _lengths(tokens: int, count: int) -> list[int]:
    """They rise from two by equal ratios, since short rows differ most from full ones."""
    rising = (round(2 * (tokens / 2) ** (place / count)) for place in range(count))
    return [max(1, min(length, tokens - 1)) for length in rising]
