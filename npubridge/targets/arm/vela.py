"""Vela, Arm's compiler for the Ethos-U."""

import csv
import re
import sys
from collections import Counter
from importlib.util import find_spec

from npubridge.errors import ConversionError
from npubridge.targets.toolchain import CompilerOutcome, Job, Run, Toolchain, left_on_cpu
from npubridge.tflite.model import Operator


class Vela(Toolchain):
    name = "vela"
    suffix = "_vela"
    if_missing = "is not on the PATH. Install it: pip install ethos-u-vela."
    # Vela's own default puts the activations in DRAM, but a microcontroller has only SRAM.
    memory_flags = ("--memory-mode", "Shared_Sram")

    @classmethod
    def find(cls) -> list[str] | None:
        is_importable = find_spec("ethosu") and find_spec("ethosu.vela")
        as_module = [sys.executable, "-P", "-m", "ethosu.vela"] if is_importable else None
        return super().find() or as_module

    def accelerator_flags(self) -> list[str]:
        chosen, default = self.accelerator or "", self.default or ""
        # Files for ethos-u, and for the U55 and U65, which have the same ops, suit all three.
        if default.startswith("ethos-u85") and chosen.startswith(("ethos-u55", "ethos-u65")):
            raise ConversionError(
                f"a file for the U85 may hold ops that {chosen} lacks. Use the target "
                f"{chosen.rpartition('-')[0]}, or an accelerator such as {default}."
            )
        return ["--accelerator-config", config] if (config := chosen or default) else []

    def check(self, run: Run) -> None:
        run(["--version"])  # It checks the values before this flag, and stops there.

    def flags(self, job: Job) -> list[str]:
        flags = ["--output-dir", str(job.output.parent)]
        if kinds := _ignored_kinds(job):
            flags += ["--ignore-ops", ",".join(sorted(kinds))]
        is_set = any(each.startswith("--arena-cache-size") for each in self.arguments)
        if job.sram_budget and not is_set:
            flags += ["--arena-cache-size", str(job.sram_budget)]
        return [*flags, str(job.model)]

    def cannot_withhold(self, job: Job) -> list[Operator]:
        kinds = _ignored_kinds(job)
        return [op for op in job.withheld if op.name not in kinds]

    def read(self, job: Job, printed: str) -> CompilerOutcome:
        casts = {op.output.attrs["name"] for op in job.boundary}
        warnings = re.findall(r"operator: (\w+), ofm: '(.*)'\nReason: ((?:.+\n)+)", printed)
        refusals = [
            f"{kind} at {name!r}: {' '.join(reason.split())}"
            for kind, name, reason in warnings
            if name not in casts
        ]
        (summary,) = job.output.parent.glob("*_summary_*.csv")
        *_, row = csv.DictReader(summary.read_text().splitlines())
        sram, dram, on_chip, off_chip = (
            round(1024 * float(row[f"{area}_memory_used"]))
            for area in ("sram", "dram", "on_chip_flash", "off_chip_flash")
        )
        # Where Vela's system has DRAM instead of flash, the weights are stored there.
        stored = on_chip + off_chip or job.output.stat().st_size
        return CompilerOutcome(
            Counter(op.name for op in left_on_cpu(job)),
            refusals,
            int(float(row["cycles_total"])),
            row["accelerator_configuration"].lower().replace("_", "-"),
            memory=(sram, stored, dram if row["feature_map_storage_area"] == "DRAM" else 0),
        )

    def version(self, run: Run) -> str:
        return run(["--version"]).strip()


def _ignored_kinds(job: Job) -> set[str]:
    """Its flag takes op types, so it serves only where all ops of a type are withheld."""
    return {op.name for op in job.withheld} - {op.name for op in job.npu}
