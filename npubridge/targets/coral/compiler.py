"""Coral's compiler for the Edge TPU."""

import re
from collections import Counter

from npubridge.targets.toolchain import CompilerOutcome, Job, Toolchain
from npubridge.tflite.model import Operator


class EdgeTpuCompiler(Toolchain):
    name = "edgetpu_compiler"
    suffix = "_edgetpu"
    if_missing = (
        "is not on the PATH. Install Coral's edgetpu-compiler package, which runs on x86-64 "
        "Linux only."
    )

    def flags(self, job: Job) -> list[str]:
        stop = ["-i", ",".join(cut)] if (cut := _cut(job)) else []
        return ["-s", "-o", str(job.output.parent), *stop, str(job.model)]

    def cannot_withhold(self, job: Job) -> list[Operator]:
        return [] if _cut(job) else job.withheld

    def read(self, job: Job, printed: str) -> CompilerOutcome:
        table = re.split(r"(?m)^Operator +Count +Status *$", printed)[1]
        rows = re.findall(r"(?m)^([A-Z]\w*) +(\d+) +(\S.*?) *$", table)
        on_cpu: Counter[str] = Counter()
        refusals = []
        for kind, count, status in rows:
            if status != "Mapped to Edge TPU":
                on_cpu[kind] += int(count)
                refusals.append(f"{count} {kind}: {status}")
        if not rows:
            raise ValueError("the table of ops is empty")
        version = re.search(r"Compiler version (\S+)", printed)
        return CompilerOutcome(on_cpu, refusals, version=version[1] if version else None)


def _cut(job: Job) -> list[str]:
    """The tensors at which it must stop to leave the withheld ops, if its flag can name them."""
    if not job.withheld:
        return []
    inside = {tensor for op in job.npu for tensor in op.operands}
    outside = {tensor for op in (*job.cpu, *job.boundary) for tensor in op.operands}
    made = [tensor for op in job.npu for tensor in op.outputs]
    cut = [tensor.attrs["name"] for tensor in made if tensor in outside or tensor not in inside]
    return [] if any("," in name or "\0" in name for name in cut) else cut
