"""What a move offers, and what it may look at."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from npubridge.balance import can_balance
from npubridge.interface.module import Module
from npubridge.ir.ops.linear import is_depthwise
from npubridge.tune.build import Builds
from npubridge.tune.choices import Choices, Rounding, Scope
from npubridge.tune.evaluate import Evaluator
from npubridge.tune.score import Objective, Score


@dataclass(frozen=True)
class Proposal:
    """Choices that may replace the best so far. The name is that of a step in the report."""

    name: str
    options: Sequence[Choices]
    scope: Scope = Scope.FIT
    objective: Objective | None = None  # if not the search's own
    undoes: bool = False  # the options lack the step that is named, and the best so far has it
    is_favoured: bool = False  # the options win a tie
    is_needed: bool = False  # the first option is taken without a score


@dataclass
class Position:
    """Where the search stands. Only the loop changes `best`."""

    module: Module
    builds: Builds
    evaluator: Evaluator
    objective: Objective
    effort: str
    best: Choices = field(default_factory=Choices)
    notes: list[str] = field(default_factory=list)

    @property
    def is_transformer(self) -> bool:
        """Its noise comes from norms and attention, so those go first."""
        program = self.module.program
        return can_balance(program) and not any(map(is_depthwise, program.ops()))

    @property
    def is_wide(self) -> bool:
        """With 16-bit activations, the weights cause most of the error."""
        return self.module.kernels.default == "int16"

    @property
    def usual_rounding(self) -> Rounding:
        """A transformer is too wide for refitting, and clipping gives it rare, large errors."""
        is_narrow = self.module.kernels.quantized and not self.is_transformer
        return "refitted" if is_narrow and not self.best.clip_penalty else "compensated"

    def score(self, scope: Scope, objective: Objective | None = None) -> Score:
        return self.evaluator.scores([self.best], scope, objective or self.objective)[0]


# It is resumed after each proposal has been judged, and then sees the new best.
Move = Callable[[Position], Iterator[Proposal]]
