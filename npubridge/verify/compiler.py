"""Running a target's vendor compiler, and setting its verdict beside the prediction."""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from npubridge.errors import ConversionError
from npubridge.report import Report
from npubridge.report.data import CompilerVerdict, MemoryUse
from npubridge.report.fit import budget_warnings
from npubridge.report.markup import visible
from npubridge.targets import Target, toolchain_of
from npubridge.targets.toolchain import CompilerOutcome, Job
from npubridge.tflite.model import Operator
from npubridge.tflite.reader import read

_MEASURING_SECONDS = 120  # Nobody asked for this run, so it must not hold up the conversion.
_LAST_LINES = 8  # of a failed compiler's output
_NOT_WRITTEN = "Nothing was written. Leave out --compile to get the uncompiled file."
_NOT_MEASURED = "The memory figures are estimates, and the file may not compile."


def can_measure_memory(target: Target) -> bool:
    toolchain = toolchain_of(target)
    return bool(toolchain and toolchain.memory_flags is not None and toolchain.find())


def measure_memory(target: Target, content: bytes, report: Report) -> Report:
    """The report with the memory that the compiler plans, with all activations in SRAM."""
    compiler = Compiler(target, for_memory=True)
    return _with_memory(report, compiler.run(content, report)[1])


def _with_memory(report: Report, outcome: CompilerOutcome) -> Report:
    if not outcome.memory or not (old := report.memory):
        return report
    sram, flash, dram = outcome.memory
    memory = MemoryUse(sram, flash, False, old.sram_budget, dram, old.peak_tensors)
    outdated = set(budget_warnings(old))
    kept = (warning for warning in report.warnings if warning not in outdated)
    return replace(report, memory=memory, warnings=(*kept, *budget_warnings(memory)))


class Compiler:
    """A target's compiler. Making one fails at once if it is missing or refuses the arguments."""

    def __init__(
        self,
        target: Target,
        accelerator: str | None = None,
        arguments: Sequence[str] = (),
        *,
        for_memory: bool = False,
    ) -> None:
        if not (toolchain := toolchain_of(target)):
            raise ConversionError(
                f"{target.name} has no compiler that npubridge can run. Leave out --compile; a "
                "delegate loads the file as it is."
            )
        if (program := toolchain.find()) is None:
            raise ConversionError(f"{toolchain.name} {toolchain.if_missing}")
        self._target = target
        self._tool = toolchain(accelerator and accelerator.lower(), target.accelerator, arguments)
        self._consequence = _NOT_MEASURED if for_memory else _NOT_WRITTEN
        self._seconds = _MEASURING_SECONDS if for_memory else None
        self._command = [*program, *self._tool.accelerator_flags(), *arguments]
        if for_memory:
            self._command += toolchain.memory_flags or ()
        if accelerator is not None or arguments:
            self._tool.check(self._call)

    def output_for(self, model: Path) -> Path:
        """The name that the compiler itself would give the compiled file."""
        return model.with_name(f"{model.stem}{self._tool.suffix}.tflite")

    def compile(self, content: bytes, report: Report, output: Path) -> tuple[bytes, Report]:
        """The compiled file, to be saved as `output`, and the report with the verdict."""
        compiled, outcome, unmet = self.run(content, report)
        predicted = Counter(op.op for op in report.cpu_ops)
        casts = Counter(op.op for op in report.ops if op.device == "boundary")
        on_cpu = Counter(outcome.on_cpu) - casts
        inner = sum(op.device != "boundary" for op in report.ops)
        verdict = CompilerVerdict(
            self._tool.name,
            max(inner - on_cpu.total(), 0),
            on_cpu.total(),
            on_cpu == predicted,
            str(output),
            outcome.cycles,
            tuple(map(visible, outcome.refusals)) if on_cpu else (),
            outcome.accelerator or self._tool.accelerator,
            (version := outcome.version or self._version) and visible(version),
        )
        report = _with_memory(report, outcome)
        warnings = report.warnings
        if unmet:
            kinds = ", ".join(sorted({op.name for op in unmet}))
            name = self._tool.name
            warnings += (f"No flag of {name} keeps just the chosen {kinds} ops on the CPU.",)
        return compiled, replace(report, compiler=verdict, warnings=warnings)

    def run(self, content: bytes, report: Report) -> tuple[bytes, CompilerOutcome, list[Operator]]:
        """The compiled file, what the compiler said, and the ops that it could not withhold."""
        entry_points = read(content, "the converted model").signatures.values()
        operators = [op for model in entry_points for op in model.operators]
        npu, cpu, boundary = (
            [op for op, entry in zip(operators, report.ops, strict=True) if entry.device == device]
            for device in ("npu", "cpu", "boundary")
        )
        withheld = [op for op in cpu if not self._target.verdict(op)]
        budget = report.memory.sram_budget if report.memory else None
        with tempfile.TemporaryDirectory(prefix="npubridge-") as folder:
            source = Path(folder, "model.tflite")
            source.write_bytes(content)
            job = Job(source, self.output_for(source), npu, cpu, boundary, withheld, budget)
            printed = self._call(self._tool.flags(job))
            if not job.output.is_file():
                raise self._failure("wrote no .tflite file", printed)
            try:
                outcome = self._tool.read(job, printed)
            except (LookupError, ValueError) as error:
                raise self._failure("gave its verdict in an unknown form", printed) from error
            return job.output.read_bytes(), outcome, self._tool.cannot_withhold(job)

    @cached_property
    def _version(self) -> str | None:
        return self._tool.version(self._call)

    def _call(self, arguments: Sequence[str]) -> str:
        try:
            finished = subprocess.run(
                [*self._command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                timeout=self._seconds,
            )
        except subprocess.TimeoutExpired as error:
            raise self._failure(f"did not finish in {self._seconds} s", "") from error
        except OSError as error:
            raise ConversionError(f"cannot start {self._command[0]}: {error.strerror}.") from error
        if finished.returncode:
            raise self._failure(f"failed with status {finished.returncode}", finished.stdout)
        return finished.stdout

    def _failure(self, what: str, printed: str) -> ConversionError:
        # A Python program prints its whole usage before an error in the arguments.
        lines = re.sub(r"(?ms)^usage: .*?^(?=\S)", "", printed).strip().splitlines()
        quoted = "".join(f"  {visible(line)}\n" for line in lines[-_LAST_LINES:])
        return ConversionError(f"{self._tool.name} {what}:\n{quoted}{self._consequence}")
