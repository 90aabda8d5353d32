"""Finding the built-in rewrite, if any, that has changed a model's float result."""

from npubridge import fusions, progress
from npubridge.execute.samples import Feed
from npubridge.interface.module import Entry, Module
from npubridge.ir.interpret import interpret
from npubridge.pipeline.prepare import FREE_ROTATION, may_rotate_freely, prepare
from npubridge.quantize.figure import SAME_DB
from npubridge.verify.reference import Outputs, is_built_in, part_for, worst_agreement_db


def faulty_rule(module: Module, entry: Entry, feed: Feed, wanted: Outputs) -> str | None:
    """The name of the one without which the fused program gives what the source does."""

    def agrees(each: Module) -> bool:
        got = interpret(part_for(entry, each.program), feed)
        return worst_agreement_db(wanted, got) >= SAME_DB

    if agrees(module):
        return None
    fired = [rule for rule in module.fusions.counts if is_built_in(rule)]
    # Those for integers differ on purpose, in what integers cannot hold.
    suspects = [rule.name for rule in fired if not rule.quantized_only]
    for name in [FREE_ROTATION] * may_rotate_freely(module.kernels) + suspects:
        with fusions.withholding(name), progress.paused():
            if agrees(prepare(module.entries)):
                return name
    return None
