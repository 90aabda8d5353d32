"""What the file should compute: the results of the graph as it was read, before any rule."""

import math
from collections.abc import Mapping

import numpy as np

from npubridge import fusions
from npubridge.execute.samples import Feed
from npubridge.interface.module import Entry, Module
from npubridge.ir.interpret import affordable, interpret
from npubridge.ir.program import Program
from npubridge.ir.rewrite import Journal, Rule, rewrite
from npubridge.ir.tensor import Array, Interval, Tensor
from npubridge.layout.boundary import apply_layouts
from npubridge.quantize.figure import agreement_db
from npubridge.tune.forms import Form

_WORK = 2e9  # numpy is slow, so it gets about this many multiply-accumulates
_AGREES_DB = 70.0
_DOUBTFUL_SAMPLES = 6

Outputs = Mapping[str, Array]
Tests = list[tuple[Feed, Outputs]]


def references(entry: Entry, tests: Tests) -> tuple[Tests, bool]:
    """The source's results in place of the lowered float program's, and whether the two agree.

    numpy computes the first few. If they agree, the program's results serve for the rest. If not,
    only a few tests are returned, all by numpy.
    """
    count = affordable(entry.source.ops(), _WORK, 1, len(tests))
    exact: Tests = [(feed, entry.by_source(feed)) for feed, _ in tests[:count]]
    pairs = zip(exact, tests, strict=False)
    if all(worst_agreement_db(wanted, got) >= _AGREES_DB for (_, wanted), (_, got) in pairs):
        return [*exact, *tests[count:]], True
    more = tests[count:_DOUBTFUL_SAMPLES]
    return [*exact, *((feed, entry.by_source(feed)) for feed, _ in more)], False


def worst_agreement_db(wanted: Outputs, got: Outputs) -> float:
    return min((agreement_db(value, got[name]) for name, value in wanted.items()), default=math.inf)


def part_for(entry: Entry, program: Program) -> Program:
    """A copy of one signature's part of a module's program."""
    copy = program.copy()[0]
    inputs, outputs = (
        {entry.prefix + name: tensors[entry.prefix + name] for name in ports}
        for ports, tensors in ((entry.inputs, copy.inputs), (entry.outputs, copy.outputs))
    )
    return Program(inputs, outputs)


def rule_errors(module: Module, entry: Entry, form: Form, feed: Feed) -> dict[Rule, float]:
    """What each approximate rule, and each of the user's, alone leaves of the float result."""
    given = (*fusions.registered(), *form.kernels.target.rewrites)
    own, found = {each.name for each in given if not is_built_in(each)}, {}
    for each in [*form.fusions.counts, *form.rewrites.counts]:
        if each.name not in own and not each.approximate:
            continue
        if each in module.fusions.counts:
            program = apply_layouts(entry.source.copy()[0], entry.inputs, entry.outputs)
            rules = [each, *fusions.in_force(fusions.PATTERNS)]
            values: Feed = {name: feed[entry.prefix + name] for name in entry.inputs}
        else:
            program, rules, values = part_for(entry, form.fused), [each], feed
            for op in program.ops():  # A rough form is asked for only as the program is lowered.
                op.attrs = {**op.attrs, "rough": True} if op.op == "gelu" else op.attrs
        before = interpret(program, values)
        rewrite(program, rules, Journal())
        found[each] = worst_agreement_db(before, interpret(program, values))
    return found


def is_built_in(rule: Rule) -> bool:
    return rule.function.__module__.startswith("npubridge.")


def made_up_feed(entry: Entry, program: Program, ranges: Mapping[Tensor, Interval]) -> Feed:
    """Noise within the source's scale, or 0 to 1. Integers suit indices, masks and divisors."""
    generator, feed = np.random.default_rng(0), {}
    indexes = any(
        op.op == "gather" and op.inputs[0].shape[op.attrs["axis"]] == 1 for op in program.ops()
    )
    for name, port in entry.inputs.items():
        x = program.inputs[entry.prefix + name]
        low, high = ranges[x] if x in ranges and _has_source_scale(x) else (0, 1)
        value = generator.uniform(low, high, x.shape) if x.dtype == "float32" else not indexes
        feed[entry.prefix + name] = np.full(
            x.shape, np.round(value) if port.mean else value, x.dtype
        )
    return feed


def _has_source_scale(tensor: Tensor) -> bool:
    return any(
        reader.op == "pin" or (reader.op == "transpose" and _has_source_scale(reader))
        for reader in tensor.readers
    )
