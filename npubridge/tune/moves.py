"""What the search may propose. An effort is a list of these moves."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

from npubridge.balance import COSTLY_STEPS, STEPS, can_balance
from npubridge.balance.neurons import gated_layers
from npubridge.balance.structure import attentions
from npubridge.lowering.activations import gelu_as_cubic
from npubridge.quantize.figure import SAME_DB
from npubridge.tune.choices import Choices, Rounding, Scope
from npubridge.tune.forms import is_long
from npubridge.tune.proposal import Move, Position, Proposal
from npubridge.tune.score import POOR_DB, gate_cost
from npubridge.tune.widening import widen

# Above this, no rewrite of a transformer is worth the ops that it adds.
_GOOD_DB = {"int8": 25.0, "uint8": 25.0, "int16": 35.0}
_LEAST_SHARE = 0.3  # of the noise; to remove all of less would gain under 1.5 dB
_NOISE_DB = 10.0  # below this, even a fast conversion equalizes
_CLEAR_GAIN_DB = 1.5  # An expected gain below this may be lost again to the clipping of peaks.
_ROUNDINGS = {
    "compensated": "compensated rounding and bias correction",
    "refitted": "refitting to earlier error",
}
_GATE_NAMES = {"sigmoid": "swish"}


def _with_rewrites(choices: Choices, names: frozenset[str]) -> Choices:
    return replace(choices, form=replace(choices.form, rewrites=names))


def balance(at: Position, *, doubted: Collection[str]) -> Iterator[Proposal]:
    """All rewrites are made, since few help on their own. Each doubted one is then left out."""
    module = at.module
    if not module.kernels.quantized or not can_balance(module.program):
        return
    if at.best.peak_weight and at.effort != "best" and _balanced_share(at) < _LEAST_SHARE:
        return
    enough = max(_GOOD_DB.get(module.kernels.default, 0.0), module.options.mixed_precision_db or 0)
    if at.score(Scope.FEW).worst_db >= enough:
        return
    # The costly rewrites mend what 8 bits do to attention.
    skipped = COSTLY_STEPS if at.is_wide and at.effort != "best" else ()
    names = _exact_rewrites(at, frozenset(STEPS).difference(skipped))
    at.notes += dict.fromkeys(at.builds.balancer.seen.notes)
    if names:
        whole = f"rewrites for a transformer ({', '.join(names)})"
        rewritten = _with_rewrites(at.best, frozenset(names))
        yield Proposal(whole, [rewritten], Scope.FEW)
        is_blind = not at.best.form.rewrites and at.score(Scope.FEW).worst_db < _NOISE_DB
        if is_blind and module.kernels.precision == "mixed":
            at.notes.append("All rewrites are kept, since 8 bits are too few to judge them.")
            yield Proposal(whole, [rewritten], is_needed=True)
            return
    if at.effort != "best" and at.score(Scope.FEW).worst_db < POOR_DB:
        return  # Such a file has no accuracy to trade for time.
    for name in names:
        if name in doubted and at.best.form.rewrites > {name}:
            fewer = _with_rewrites(at.best, at.best.form.rewrites - {name})
            yield Proposal(name, [fewer], Scope.FEW, undoes=True)


def _balanced_share(at: Position) -> float:
    """Of the expected noise: what arises from the first norm, attention or GELU to the last."""
    ops = at.builds.rewritten(at.best.form)[0].ops()
    places = [n for n, op in enumerate(ops) if op.op in ("normalize", "matmul", "gelu")]
    noise = at.builds.equalization(at.best, Scope.FIT).noise
    # A norm's input is the result of the op before it.
    span = range(min(places) - 1, max(places) + 2)
    inside = sum(own.sum() for x, own in noise.items() if x.origin in span)
    return float(inside / (sum(own.sum() for own in noise.values()) + 1e-30))


def _exact_rewrites(at: Position, offered: frozenset[str]) -> list[str]:
    """Those that find any work, and do keep the float result."""

    def is_exact(names: Sequence[str]) -> bool:
        form = replace(at.best.form, rewrites=frozenset(names))
        return not names or at.evaluator.float_agreement_db(form) >= SAME_DB

    names = at.builds.rewritten(replace(at.best.form, rewrites=offered))[1]
    if is_exact(names):
        return names
    sound: list[str] = []
    for name in names:
        if is_exact([*sound, name]):
            sound.append(name)
        else:
            at.notes.append(f"The rewrite {name!r} is left out, since it changed the float result.")
    return sound


def cheapen_gelu(at: Position) -> Iterator[Proposal]:
    """Where the target lacks GELU, there is a rougher form with fewer ops."""
    has_gelu = any(op.op == "gelu" for op in at.module.program.ops())
    if (
        has_gelu
        and at.module.kernels.quantized
        and gelu_as_cubic in at.builds.calibrated(at.best.form, Scope.FEW).form.rewrites.counts
    ):
        rough = replace(at.best, form=replace(at.best.form, rough_gelu=True))
        yield Proposal("GELU with a cubic", [rough], Scope.FEW, undoes=True, is_favoured=True)


def quantize_scores(at: Position) -> Iterator[Proposal]:
    """XNNPACK cannot quantize queries and keys at run time, and their product is slow in float."""
    module = at.module
    is_dynamic = module.kernels.precision == "dynamic" and not module.kernels.quantized
    # A guide's score says nothing of the attention in the other signatures.
    if (
        is_dynamic
        and module.written == module.entries
        and any(map(is_long, attentions(module.program)))
    ):
        faster = replace(at.best, form=replace(at.best.form, integer_scores=True))
        yield Proposal("attention scores in int8, for speed", [faster], Scope.FEW)


def scale_neurons(at: Position) -> Iterator[Proposal]:
    """A dynamic layer rounds each row on one grid, which a few large neurons would set."""
    if at.module.kernels.precision == "dynamic" and gated_layers(at.module.program):
        even = replace(at.best, form=replace(at.best.form, even_neurons=True))
        yield Proposal("scales for each neuron", [even])


def equalize(at: Position, *, peak_weights: Sequence[float]) -> Iterator[Proposal]:
    """Gates are opened along with it, since one narrow gate can hide what all else gains."""
    if not at.module.kernels.quantized or at.best.peak_weight:
        return
    plain = replace(at.best, peak_weight=peak_weights[0])
    scope = Scope.FIT if plain.rounding == "nearest" else Scope.TUNING  # in which they were fitted
    if (found := at.builds.equalization(plain, Scope.FIT)).factors:
        yield Proposal("equalization", [plain], scope, is_favoured=found.gain_db > _CLEAR_GAIN_DB)
    if offers := _worthwhile_gates(at, plain):
        gates = at.builds.gates(plain.form, Scope.FIT)
        kinds = sorted(
            {_GATE_NAMES.get(op.op, "hard-swish") for op in gates if op.label in offers[0]}
        )
        name = f"equalization through {' and '.join(kinds)}"
        yield Proposal(name, [replace(plain, gates=each) for each in offers], scope)
    # Where equalization has lost, more room for unseen values may yet save it.
    is_open = at.effort == "best" if at.best.peak_weight else found.factors
    if is_open and (others := [replace(at.best, peak_weight=w) for w in peak_weights[1:]]):
        yield Proposal("ranges for each channel", others)


def _worthwhile_gates(at: Position, closed: Choices) -> list[frozenset[str]]:
    """The best set by the expected noise, and the best that costs half as much."""
    builds, target = at.builds, at.module.options.target
    if not (gates := builds.gates(closed.form, Scope.FIT)):
        return []
    opened = replace(closed, gates=frozenset(gate.label for gate in gates))
    before, after = (builds.equalization(each, Scope.FIT).noise for each in (closed, opened))
    types = builds.calibrated(closed.form, Scope.FIT).planner.types
    gains, costs = dict.fromkeys(opened.gates, 0.0), dict.fromkeys(opened.gates, 1.0)
    for gate in gates:
        x = gate.inputs[0]
        near = {x, *x.readers, *(t for op in x.readers for t in op.readers if t.op == "mul")}
        gains[gate.label] += sum((before[t] - after[t]).sum() for t in before if t in near)
        costs[gate.label] += max(0.0, gate_cost(gate, types[gate], target))
    order = sorted(gains, key=lambda label: (-gains[label] / costs[label], label))
    now, total = at.score(Scope.FIT), sum(each.sum() for each in before.values()) + 1e-30
    worths, spent, left = [at.objective.worth(now)], [0.0], total
    for label in order:
        left = max(left - gains[label], 1e-6 * total)
        spent.append(spent[-1] + costs[label])
        quality = now.quality + 10 * math.log10(total / left)
        worths.append(at.objective.worth(replace(now, quality=quality, cost=now.cost + spent[-1])))
    best = worths.index(max(worths))
    half = max(count for count, cost in enumerate(spent) if cost <= spent[best] / 2)
    return [frozenset(order[:count]) for count in dict.fromkeys((best, half)) if count]


def clip(at: Position, *, penalties: Sequence[float]) -> Iterator[Proposal]:
    """Equalization has cut the ranges of a convolutional network already."""
    is_cut = at.best.peak_weight and not at.is_transformer and at.effort != "best"
    if at.module.kernels.quantized and not is_cut and not at.is_wide:
        options = [replace(at.best, clip_penalty=each) for each in penalties]
        yield Proposal("range clipping", options, is_favoured=at.is_transformer)


def round_weights(at: Position, *, try_both: bool) -> Iterator[Proposal]:
    module = at.module
    if not module.kernels.quantized and module.kernels.precision != "dynamic":
        return
    # Widening tries its plans with fitted weights, so they may be fitted already.
    first, is_fitted = at.usual_rounding, at.best.rounding != "nearest"
    other = replace(at.best, rounding="nearest" if is_fitted else first)
    yield Proposal(
        _ROUNDINGS[first], [other], Scope.TUNING, undoes=is_fitted, is_favoured=not is_fitted
    )
    if at.best.clip_penalty and module.kernels.quantized and not at.is_transformer:
        unclipped = replace(at.best, clip_penalty=None, rounding="refitted")
        yield Proposal(_ROUNDINGS["refitted"], [unclipped], Scope.TUNING)
    elif (
        try_both
        or module.options.weight_bits < 8
        or (first, at.best.rounding) == ("refitted", "nearest")
    ):
        second: Rounding = "compensated" if first == "refitted" else "refitted"
        option, is_plain = replace(at.best, rounding=second), at.best.rounding == "nearest"
        yield Proposal(_ROUNDINGS[second], [option], Scope.TUNING, is_favoured=is_plain)


def equalize_again(at: Position) -> Iterator[Proposal]:
    """Equalization burdens the weights, so it may win only once those are fitted."""
    if at.best.rounding != "nearest":
        yield from equalize(at, peak_weights=(1.0,))


def rescue(at: Position) -> Iterator[Proposal]:
    is_tested = len(at.builds.samples) > len(at.module.entries)
    if at.module.kernels.quantized and is_tested and at.score(Scope.FIT).worst_db < _NOISE_DB:
        yield from equalize(at, peak_weights=(1.0,))


def _unless_transformer(move: Move) -> Move:
    return lambda at: iter(()) if at.is_transformer else move(at)


def _searching(
    peak_weights: Sequence[float], penalties: Sequence[float], is_thorough: bool
) -> list[tuple[Move, float]]:
    equalizing = partial(equalize, peak_weights=peak_weights)
    return [
        (_unless_transformer(equalizing), 2),
        (partial(balance, doubted=STEPS if is_thorough else COSTLY_STEPS), 3),
        (cheapen_gelu, 0.5),
        (quantize_scores, 0.5),
        (scale_neurons, 0.5),
        (lambda at: equalizing(at) if at.is_transformer and not at.is_wide else iter(()), 2),
        (partial(clip, penalties=penalties), 1),
        (widen, 1),
        (partial(round_weights, try_both=is_thorough), 4),
        (_unless_transformer(equalize_again), 1),
    ]


# Each move comes with its usual share of the time.
EFFORTS: dict[str, list[tuple[Move, float]]] = {
    "fast": [(partial(balance, doubted=()), 3), (rescue, 2), (widen, 1)],
    "balanced": _searching((1.0, 300.0), (16.0,), is_thorough=False),
    "best": _searching((1.0, 5.0, 30.0, 300.0, 3000.0), (64.0, 16.0, 4.0, 1.0), is_thorough=True),
}
