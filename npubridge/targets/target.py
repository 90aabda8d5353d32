"""A target is data: what it runs, why it refuses the rest, and how to rewrite that."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from npubridge.errors import ConversionError
from npubridge.ir.rewrite import Rule
from npubridge.ir.tensor import Tensor
from npubridge.targets.cost import Throughput
from npubridge.targets.toolchain import Toolchain
from npubridge.tflite.model import FileModel, Operator
from npubridge.tflite.versions import Runtime, needed_runtime

PRECISIONS = ("int8", "uint8", "int16", "float16", "float32")
# Presets choose a type for each op, so no target lists them among its precisions.
PRESETS = ("mixed", "dynamic")
ANY_VERSION = 1000
# The report replaces these two where they would not help at an op's place in the graph.
DEFAULT_ADVICE = "Cut the graph before it with `outputs`, or accept that it runs on the CPU."
BATCH_OF_ONE = "Use a batch of 1."
FinishingStep = Callable[[FileModel, "Target"], FileModel]


@dataclass(frozen=True)
class Constraint:
    """A condition that operators of some kinds must meet. No kinds means all."""

    ops: str  # TFLite's names, separated by spaces
    reason: str
    holds: Callable[[Operator], object]
    remedy: str = DEFAULT_ADVICE
    # The evidence ends here. Conversion avoids such an op, and the report marks one that remains.
    uncertain: bool = False

    def is_broken_by(self, operator: Operator) -> bool:
        return (not self.ops or operator.name in self.ops.split()) and not self.holds(operator)


@dataclass(frozen=True)
class Refusal:
    reason: str
    remedy: str
    uncertain: bool = False


@dataclass(frozen=True)
class CpuRuntime:
    name: str
    has_kernel: Callable[[Operator], bool]
    # For an op of a conversion under way, whose types the finished file may yet change.
    will_have_kernel: Callable[[Operator], bool] | None = None
    on_microcontroller: bool = False  # so every report gives the SRAM and flash


@dataclass(frozen=True)
class WeightFormats:
    """What a target takes besides 8-bit weights in ops with fixed scales."""

    four_bits_with: tuple[str, ...] = ()  # the activation types with which 4 bits save anything
    packed: bool = False  # two 4-bit values in a byte; otherwise its compiler compresses them
    dynamic: bool = False  # integer weights in float ops, which scale each row as it comes


@dataclass(frozen=True, kw_only=True)
class Target:
    """An accelerator. Make your own with `get_target(name).derive(...)`."""

    name: str
    precisions: tuple[str, ...]
    ops: Mapping[str, int]  # the highest version of each operator that it runs
    constraints: tuple[Constraint, ...] = ()
    # Tried in order on each op that the target refuses; the first that helps is kept.
    rewrites: tuple[Rule, ...] = ()
    # A newer operator makes its compiler reject the file, even one meant for the CPU.
    newest_runtime: Runtime | None = None
    max_subgraphs: int | None = None
    # Whether all that follows the first CPU op stays on the CPU.
    first_subgraph_only: bool = False
    # What entering or leaving the accelerator costs for each element, in multiply-accumulates.
    crossing_cost: float = 0.0
    # The most that s_in * s_weight, or a MUL's s_1 * s_2, may be as a multiple of s_out.
    max_product_ratio: float | None = None
    symmetric_matmul: bool = False  # BATCH_MATMUL's right operand needs zero point 0
    # A Toolchain, or the name of a built-in one. It reads back as the name.
    compiler: str | type[Toolchain] | None = None
    # Last changes to the file, once it has its types and scales.
    finishing: tuple[FinishingStep, ...] = ()
    is_cpu: bool = False  # what it refuses runs on the same processor, so a split costs nothing
    _toolchain: type[Toolchain] | None = None
    # Rules that make an accepted op faster.
    _tunings: tuple[Rule, ...] = ()
    # Conditions whose failure is only reported as uncertain, since no other form would be safer.
    _caveats: tuple[Constraint, ...] = ()
    # Conditions that its finishing steps meet, so a conversion plans as if they were not there.
    _mended: tuple[Constraint, ...] = ()
    # The runtime that runs what the accelerator leaves, if it has fewer kernels than LiteRT.
    _cpu: CpuRuntime | None = None
    _mean_keeps_scale: bool = False  # a quantized MEAN is computed at its input's scale
    _ranks_by_op_count: bool = False  # `max_subgraphs` keeps those with most ops, not most work
    _accelerator: str | None = None  # what the compiler builds for, unless told otherwise
    _rules_from: str | None = None  # the compiler whose behaviour the rules describe
    _bases: tuple[str, ...] = ()  # the targets that it derives from, whose converters it shares
    # The time of an op of the lowered graph in a type, in any unit. It is weighed against dB.
    cost: Callable[[Tensor, str], float] = field(default_factory=Throughput)
    weight_formats: WeightFormats = WeightFormats()

    def __post_init__(self) -> None:
        if unknown := [each for each in self.precisions if each not in PRECISIONS]:
            raise ConversionError(f"target {self.name!r}: {unknown} are not among {PRECISIONS}.")
        if not all(isinstance(each, Rule) for each in self.rewrites):
            raise ConversionError(f"target {self.name!r}: decorate each rewrite with @rule(...).")
        if isinstance(self.compiler, type) and issubclass(self.compiler, Toolchain):
            object.__setattr__(self, "_toolchain", self.compiler)
            object.__setattr__(self, "compiler", self.compiler.name)
        elif not isinstance(self.compiler, str | None):
            raise ConversionError(f"target {self.name!r}: `compiler` must subclass Toolchain.")

    def derive(
        self,
        name: str,
        *,
        without_ops: Iterable[str] = (),
        constraints: Sequence[Constraint] = (),
        rewrites: Sequence[Rule] = (),
        finishing: Sequence[FinishingStep] = (),
        **fields: Any,
    ) -> "Target":
        """A target like this one, with fewer ops, more rules or finishing, or new fields."""
        dropped = set(without_ops.split() if isinstance(without_ops, str) else without_ops)
        named = dropped | {op for each in constraints for op in each.ops.split()}
        if unknown := sorted(named - set(fields.get("ops", self.ops))):
            raise ConversionError(f"{self.name} has no ops {unknown}. It has {sorted(self.ops)}.")
        known = [key for key in vars(self) if not key.startswith("_")]
        if unknown := sorted(set(fields) - set(vars(self))):
            raise ConversionError(f"a target has no fields {unknown}. It has {known}.")
        derived = replace(
            self,
            name=name.lower(),
            constraints=(*self.constraints, *constraints),
            rewrites=(*rewrites, *self.rewrites),
            finishing=(*self.finishing, *finishing),
            _bases=self.lineage,
            **fields,
        )
        return replace(derived, ops={op: n for op, n in derived.ops.items() if op not in dropped})

    @property
    def lineage(self) -> tuple[str, ...]:
        return self.name, *self._bases

    @property
    def toolchain(self) -> type[Toolchain] | None:
        return self._toolchain

    @property
    def caveats(self) -> tuple[Constraint, ...]:
        return self._caveats

    @property
    def mended(self) -> tuple[Constraint, ...]:
        return self._mended

    @property
    def tunings(self) -> tuple[Rule, ...]:
        return self._tunings

    @property
    def cpu_runtime(self) -> CpuRuntime | None:
        return self._cpu

    @property
    def mean_keeps_scale(self) -> bool:
        return self._mean_keeps_scale

    @property
    def ranks_by_op_count(self) -> bool:
        return self._ranks_by_op_count

    @property
    def accelerator(self) -> str | None:
        return self._accelerator

    @property
    def rules_from(self) -> str | None:
        return self._rules_from

    def is_too_new(self, operator: Operator) -> bool:
        newest = self.newest_runtime
        return newest is not None and needed_runtime(operator.name, operator.version) > newest

    def can_run(self, operator: Operator) -> bool:
        """Whether a file with the operator compiles, and runs on the accelerator or the CPU."""
        if self.is_too_new(operator):
            return False
        has_kernel = self.cpu_runtime and (
            self.cpu_runtime.will_have_kernel or self.cpu_runtime.has_kernel
        )
        return not has_kernel or has_kernel(operator) or not self.refusal(operator)

    def refusal(self, operator: Operator) -> Refusal | None:
        """Why the operator cannot, or may not, run on the accelerator; None if it can."""
        if operator.name not in self.ops:
            return Refusal(f"{self.name} has no {operator.name}", DEFAULT_ADVICE)
        for each in self.constraints:
            if not each.uncertain and each.is_broken_by(operator):
                return Refusal(each.reason, each.remedy)
        if operator.version > self.ops[operator.name] or self.is_too_new(operator):
            reason = f"version {operator.version} of {operator.name} is too new for {self.name}"
            return Refusal(reason, DEFAULT_ADVICE)
        return _first_doubt((each for each in self.constraints if each.uncertain), operator)

    def verdict(self, operator: Operator) -> Refusal | None:
        """For an operator of a finished file: why it does not run, or else a caveat."""
        refusal = self.refusal(operator)
        if not refusal or refusal.uncertain:
            for each in self._mended:
                if each.is_broken_by(operator):
                    return Refusal(each.reason, each.remedy)
        return refusal or _first_doubt(self._caveats, operator)

    def takes(self, operator: Operator) -> bool:
        """Whether the accelerator runs an operator of a finished file, as far as is known."""
        verdict = self.verdict(operator)
        return verdict is None or verdict.uncertain


def _first_doubt(constraints: Iterable[Constraint], operator: Operator) -> Refusal | None:
    broken = (each for each in constraints if each.is_broken_by(operator))
    return next((Refusal(each.reason, each.remedy, uncertain=True) for each in broken), None)


def any_version(names: str) -> dict[str, int]:
    return dict.fromkeys(names.split(), ANY_VERSION)
