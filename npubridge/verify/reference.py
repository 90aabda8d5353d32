"""What the file should compute: the results of the graph as it was read, before any rule."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from npubridge import fusions
from npubridge.ir.interpret import interpret, work
from npubridge.ir.ops import SPECS, Layout, evaluate
from npubridge.ir.program import Program, upstream
from npubridge.ir.rewrite import Journal, Rule, rewrite
from npubridge.ir.tensor import Array, Interval, Tensor
from npubridge.layout.boundary import apply_layouts
from npubridge.pipeline.prepare import Prepared
from npubridge.quantize.calibrate import Sample
from npubridge.quantize.measure import decibels, energy
from npubridge.quantize.taps import Feed

# numpy is slow, so it gets about this many multiply-accumulates.
_WORK = 2e9
_AGREES_DB = 70.0
_DOUBTFUL_SAMPLES = 6
_UNLIKE = 16.0  # parts of an output that differ this much are judged separately


def by_source(model: Prepared, feed: Feed) -> Sample:
    given = {p.name: p.from_file(x) for p, x in zip(model.inputs.values(), feed, strict=True)}
    results = interpret(model.source, given)
    return Sample(feed, [port.to_file(results[port.name]) for port in model.outputs.values()])


def references(model: Prepared, checks: Sequence[Sample]) -> list[Sample]:
    """The source's results for the checks.

    numpy computes the first few. If the lowered float program agrees with it on those, its results
    serve for the rest. If not, only a few samples are returned, all by numpy.
    """
    count = max(1, int(_WORK / work(model.source)))
    exact = [by_source(model, each.feed) for each in checks[:count]]
    if min(map(agreement_db, exact, checks)) >= _AGREES_DB:
        return [*exact, *checks[count:]]
    return [*exact, *(by_source(model, each.feed) for each in checks[count:_DOUBTFUL_SAMPLES])]


def agreement_db(wanted: Sample, got: Sample) -> float:
    pairs = (compared(*pair) for pair in zip(wanted.expected, got.expected, strict=False))
    return min(decibels(energy(signal), energy(error)) for signal, error in pairs)


def compared(wanted: Array, got: Array) -> tuple[Array, Array]:
    """The finite part of the signal, and the error there. A lost finite value is a vast error."""
    finite = np.isfinite(wanted)
    signal = wanted[finite].astype(np.float64)
    return signal, np.nan_to_num(got[finite] - signal, nan=3e38, posinf=3e38, neginf=3e38)


def rule_errors(model: Prepared, sample: Sample) -> dict[Rule, float]:
    """What each approximate rule, and each of the user's, alone leaves of the float result."""
    fired = [*model.fusions.counts, *model.rewrites.counts]
    own = {
        each.name
        for each in (*fusions.registered(), *model.kernels.target.rewrites)
        if not _is_built_in(each)
    }
    found = {}
    for each in fired:
        if each.name not in own and not each.approximate:
            continue
        is_fusion = each in model.whole_fusions.counts
        start = model.source.copy()[0] if is_fusion else model.whole.copy()[0]
        program = apply_layouts(start, model.inputs, model.outputs) if is_fusion else start
        feed = dict(zip(program.inputs, sample.feed, strict=True))
        before = interpret(program, feed)
        rewrite(
            program, [each, *fusions.in_force(fusions.PATTERNS)] if is_fusion else [each], Journal()
        )
        after = interpret(program, feed)
        found[each] = agreement_db(*(Sample(sample.feed, [*r.values()]) for r in (before, after)))
    return found


def _is_built_in(rule: Rule) -> bool:
    return rule.function.__module__.startswith("npubridge.")


def made_up_feed(program: Program, ranges: Mapping[Tensor, Interval]) -> Feed:
    """Noise within each input's range, or 0 to 1. Integers suit indices, masks and divisors."""
    generator = np.random.default_rng(0)
    indexes = any(
        op.op == "gather" and op.inputs[0].shape[op.attrs["axis"]] == 1 for op in program.ops()
    )
    return [
        np.asarray(generator.uniform(*ranges.get(x, (0, 1)), x.shape), x.dtype)
        if x.dtype == "float32"
        else np.full(x.shape, not indexes, x.dtype)
        for x in program.inputs.values()
    ]


def unlike_parts(model: Prepared, samples: Sequence[Sample]) -> Iterator[list[Array]]:
    """For each output, where its parts lie if they differ in size, as boxes and scores do."""
    for index, (name, tensor) in enumerate(model.source.outputs.items()):
        if (labels := _origins(tensor)) is None:
            yield []
            continue
        labels = model.outputs[name].to_file(labels)
        values = np.max(
            [np.abs(np.nan_to_num(each.expected[index], posinf=0, neginf=0)) for each in samples],
            axis=0,
        )
        peaks = np.zeros(labels.max() + 1)
        np.maximum.at(peaks, labels.ravel(), values.ravel())
        small = (peaks * _UNLIKE <= peaks.max())[labels]
        yield [~small, small] if values[small].any() else []


def _origins(output: Tensor) -> Array | None:
    """For each element, the number of the computed tensor from which joins and moves bring it."""

    def passes(op: Tensor) -> bool:
        spec = SPECS.get(op.op)
        is_unary = spec and spec.layout is Layout.ELEMENTWISE and len(op.operands) == 1
        return bool(spec and (spec.moves_only or (is_unary and op.operands[0].shape == op.shape)))

    steps = upstream([output], lambda t: not passes(t))
    if output.dtype != "float32" or not any(op.op == "concat" for op in steps):
        return None
    labels: dict[Tensor, Array] = {}
    for op in steps:
        for x in op.inputs:
            if x not in labels:
                labels[x] = np.full(x.shape, len(labels) + 1, np.int32)
        if SPECS[op.op].moves_only:
            attrs = {**op.attrs, "value": 0} if op.op == "pad" else op.attrs
            labels[op] = evaluate(op.op, [labels[x] for x in op.inputs], attrs, "int32")
        else:
            labels[op] = labels[op.operands[0]]
    return labels[output]
