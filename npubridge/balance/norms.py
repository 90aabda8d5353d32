"""Telling each norm how much its rows differ in size."""

import math

import numpy as np

from npubridge.balance.observe import Observations
from npubridge.ir.program import Program

# Up to this ratio of the largest row to the smallest, one pass holds every row's variance.
_ONE_PASS_SPAN = 1.7
_BLANK = 1e-3  # of the largest row


def mark_spreads(program: Program, seen: Observations) -> bool:
    marked = False
    for op, each in seen.sizes.items():
        sizes = np.concatenate(each)
        sizes = np.hypot(sizes[sizes > _BLANK * sizes.max()], math.sqrt(op.attrs["epsilon"]))
        if sizes.size and sizes.max() > _ONE_PASS_SPAN * sizes.min():
            op.attrs = {**op.attrs, "spread": (float(sizes.min()), float(sizes.max()))}
            marked = True
    return marked
