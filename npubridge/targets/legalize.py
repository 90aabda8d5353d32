"""Rewriting a float program until each op is one TFLite operator, and one the target takes."""

from collections.abc import Callable
from dataclasses import replace

from npubridge.fusions import FOLDS, in_force
from npubridge.fusions.movement import hoist_above_view
from npubridge.ir.builder import Builder
from npubridge.ir.ops import SPECS
from npubridge.ir.program import Program, upstream
from npubridge.ir.rewrite import Journal, Rule, RuleFunction, rewrite
from npubridge.ir.tensor import Tensor
from npubridge.layout.ranks import lower_rank
from npubridge.layout.views import depth_to_space, write_view
from npubridge.lowering import activations, attention, basics, clamps, norms, tunings, writes
from npubridge.lowering.batches import has_batch
from npubridge.targets.kernels import Kernels

_LOOK_AHEAD = 3  # rewrites that may be needed in turn
_LAST_RESORTS = (activations.gelu_as_cubic, attention.matmul_as_products)


def legalize(program: Program, kernels: Kernels, fusions: Journal, rewrites: Journal) -> None:
    judge = _Judge(kernels)
    alternatives = [judge.where_refused(each) for each in judge.alternatives]
    folds = [judge.where_accepted(r) if r is hoist_above_view else r for r in in_force(FOLDS)]
    late = judge.where_accepted(attention.late_division, _LOOK_AHEAD)
    wholes = (late, attention.two_level_softmax, norms.two_pass_norm, norms.decompose_normalize)
    pool = judge.where_accepted(tunings.large_average_as_means, 1)
    dense = _only_for(tunings.wide_dense_as_conv, lambda op: kernels.precision_of(op) == "int16")
    lowering = [*judge.usable((*wholes, pool, dense, *basics.RULES)), lower_rank, *alternatives]
    lowering.append(_only_for(activations.gelu_as_erf, judge.is_unusable_in_float))
    # TFLite Micro's files hold int32 in place of int64.
    lowering.append(
        basics.narrow_floor_div if kernels.target.cpu_runtime else basics.wide_floor_div
    )
    lowering.append(writes.write_in_place if kernels.target.is_cpu else writes.write_through_mask)
    journal = Journal()
    faster = judge.usable(kernels.target.tunings)
    rewrite(program, [*folds, *map(judge.where_accepted, faster), *lowering], journal)
    if kernels.quantized:
        depthwise = judge.usable((judge.where_accepted(clamps.affine_as_depthwise),))
        rewrite(program, [*depthwise, *folds], journal)
    joining = (judge.where_accepted(clamps.fuse_activation), clamps.clip_into_range)
    alone = (judge.where_refused(clamps.clip_as_add, late=True), clamps.clip_as_extremes)
    rewrite(program, judge.usable((*joining, *alone)), journal)
    rewrite(program, [basics.drop_reduced_axis], Journal())
    rewrite(program, [judge.where_accepted(depth_to_space)], journal)
    rewrite(program, [write_view], Journal())
    fusing = {each.name for each in (*FOLDS, *joining, clamps.affine_as_depthwise)} | {
        "common_subexpression"
    }
    for each, count in journal.counts.items():
        (fusions if each.name in fusing else rewrites).add(each, count, journal.notes[each])


def for_integer_ops(rule: Rule, kernels: Kernels) -> Rule:
    """Float ops stay exact, so they get no rule that trades on rounding."""
    if not (rule.quantized_only or rule.approximate):
        return rule
    return _only_for(rule, kernels.is_integer)


def _only_for(rule: Rule, applies: Callable[[Tensor], bool]) -> Rule:
    return _with_function(rule, lambda b, op: rule.function(b, op) if applies(op) else None)


def _with_function(rule: Rule, function: RuleFunction) -> Rule:
    function.__doc__ = rule.function.__doc__
    return replace(rule, function=function)


class _Judge:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.alternatives = self.usable((*kernels.target.rewrites, *_LAST_RESORTS))

    def usable(self, rules: tuple[Rule, ...]) -> list[Rule]:
        return [for_integer_ops(each, self.kernels) for each in rules]

    def is_unusable_in_float(self, op: Tensor) -> bool:
        return not self.kernels.is_integer(op) and self.kernels.fails_compiler(op)

    def where_refused(self, rule: Rule, late: bool = False) -> Rule:
        """The rule, for ops that the target refuses, and only if the target accepts the result."""

        def is_refused(op: Tensor) -> bool:
            return (
                clamps.is_activation(op) and not self.kernels.fits(op)
                if late
                else not self._fits(op)
            )

        return self._guarded(rule, is_refused, _LOOK_AHEAD)

    def where_accepted(self, rule: Rule, depth: int = 0) -> Rule:
        """The rule, unless it would move an op off the accelerator."""
        return self._guarded(rule, lambda _: True, depth)

    def _guarded(self, rule: Rule, applies: Callable[[Tensor], bool], depth: int) -> Rule:
        def function(b: Builder, op: Tensor) -> Tensor | None:
            new = rule.function(b, op) if applies(op) else None
            if new is None or self._resolves(op, new, depth):
                return new
            fails = self.kernels.fails_compiler
            if depth and fails(op) and not any(map(fails, _new_ops(op, new))):
                return new
            # A fusion is no loss where the op that it joins is refused anyway.
            joins_refused = rule is clamps.fuse_activation and not self._fits(op.inputs[0])
            return new if joins_refused else None

        return _with_function(rule, function)

    def _fits(self, op: Tensor) -> bool:
        if op.op == "view":
            written = write_view.function(_builder_for(op), op)
            assert written is not None
            return all(self.kernels.fits(t) or _reshapes_batch(t) for t in _new_ops(op, written))
        # Clips are fused later, and ops without a builtin have a rule that always lowers them.
        return op.op == "clip" or SPECS[op.op].encode is None or self.kernels.fits(op)

    def _resolves(self, old: Tensor, new: Tensor, depth: int) -> bool:
        return all(self._fits(op) or self._has_alternative(op, depth) for op in _new_ops(old, new))

    def _has_alternative(self, op: Tensor, depth: int) -> bool:
        results = (
            each.function(_builder_for(op), op) for each in self.alternatives if op.op in each.ops
        )
        return depth > 0 and any(new and self._resolves(op, new, depth - 1) for new in results)


def _reshapes_batch(op: Tensor) -> bool:
    """Such a reshape merges with the next one, once the ops between have a batch of 1 too."""
    return op.op == "reshape" and any(map(has_batch, (op, op.inputs[0])))


def _builder_for(op: Tensor) -> Builder:
    b = Builder()
    b.scheme = op.scheme
    return b


def _new_ops(old: Tensor, new: Tensor) -> list[Tensor]:
    return upstream([new], lambda t: t.is_constant or Program.holds(t) or t in old.inputs)
