"""Which CPU ops make a model leave the accelerator."""

from collections.abc import Sequence

from npubridge.report.data import OpEntry


def split_causes(ops: Sequence[OpEntry]) -> list[int]:
    """The positions of the CPU ops that read from the accelerator.

    Those after which the model returns to it come first, and otherwise the earliest.
    """
    returning: set[int] = set()
    for index, op in reversed(list(enumerate(ops))):
        if op.device == "npu" or index in returning:
            returning.update(op.reads)
    leaving = (
        index
        for index, op in enumerate(ops)
        if op.device == "cpu" and any(ops[source].device == "npu" for source in op.reads)
    )
    return sorted(leaving, key=lambda index: index not in returning)
