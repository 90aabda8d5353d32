"""All that the search decides, as one value."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

Rounding = Literal["nearest", "compensated", "refitted"]


@dataclass(frozen=True)
class FormChoices:
    """What decides the ops of the lowered program."""

    rewrites: frozenset[str] = frozenset()  # among `balance.STEPS`
    rough_gelu: bool = False
    integer_scores: bool = False
    even_neurons: bool = False
    # Ops that leave the default precision, by their position in the program before lowering.
    precisions: frozenset[tuple[int, str]] = frozenset()


@dataclass(frozen=True)
class Choices:
    form: FormChoices = FormChoices()
    # None for no equalization. Otherwise, how much more clipping a peak harms than rounding does.
    peak_weight: float | None = None
    gates: frozenset[str] = frozenset()  # that factors pass, by the names of their source nodes
    clip_penalty: float | None = None
    rounding: Rounding = "nearest"


class Scope(Enum):
    """Which samples set the ranges."""

    # A few validation samples, which also give the score. Forms are compared so, since ranges
    # from a few other samples would clip, and hide what a rewrite changes.
    FEW = auto()
    FIT = auto()  # those for fitting, so that the score shows whether the ranges hold
    TUNING = auto()  # all but the test samples
    ALL = auto()  # for the written file; factors and weights stay those of TUNING
