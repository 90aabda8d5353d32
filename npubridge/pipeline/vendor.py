"""Running a target's vendor compiler, and setting its verdict beside the prediction."""

import csv
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from npubridge.errors import ConversionError
from npubridge.report import Report
from npubridge.report.data import CompilerVerdict
from npubridge.report.markup import visible
from npubridge.targets import Target
from npubridge.tflite.model import Operator
from npubridge.tflite.reader import read

_LAST_LINES = 8  # of a failed compiler's output


@dataclass(frozen=True)
class _Job:
    """The file's ops, by their predicted place."""

    folder: Path
    npu: list[Operator]
    cpu: list[Operator]
    boundary: list[Operator]
    withheld: list[Operator]  # on the CPU by choice, so the compiler must be told to leave them


@dataclass(frozen=True)
class _Outcome:
    on_cpu: Counter[str]  # by op type, the casts at the boundary included
    refusals: list[str]
    cycles: int | None = None


def _vela_flags(job: _Job) -> tuple[list[str], list[Operator]]:
    kinds = {op.name for op in job.withheld} - {op.name for op in job.npu}
    ignored = ["--ignore-ops", ",".join(sorted(kinds))] if kinds else []
    unmet = [op for op in job.withheld if op.name not in kinds]
    return ["--output-dir", str(job.folder), *ignored], unmet


def _vela_outcome(job: _Job, printed: str, compiled: bytes) -> _Outcome:
    remaining = Counter(op.name for op in read(compiled, "Vela's output").model.operators)
    del remaining["CUSTOM 'ethos-u'"]
    casts = {op.output.attrs["name"] for op in job.boundary}
    warnings = re.findall(r"operator: (\w+), ofm: '(.*)'\nReason: ((?:.+\n)+)", printed)
    refusals = [
        f"{kind} at {name!r}: {' '.join(reason.split())}"
        for kind, name, reason in warnings
        if name not in casts
    ]
    cycles = None
    for summary in job.folder.glob("*_summary_*.csv"):
        for row in csv.DictReader(summary.read_text().splitlines()):
            cycles = int(float(row["cycles_total"]))
    return _Outcome(remaining, refusals, cycles)


def _edgetpu_flags(job: _Job) -> tuple[list[str], list[Operator]]:
    flags = ["-s", "-o", str(job.folder)]
    if not job.withheld:
        return flags, []
    inside = {tensor for op in job.npu for tensor in op.operands}
    outside = {tensor for op in (*job.cpu, *job.boundary) for tensor in op.operands}
    made = [tensor for op in job.npu for tensor in op.outputs]
    cut = [tensor.attrs["name"] for tensor in made if tensor in outside or tensor not in inside]
    if not cut or any("," in name or "\0" in name for name in cut):
        return flags, job.withheld
    return [*flags, "-i", ",".join(cut)], []


def _edgetpu_outcome(job: _Job, printed: str, compiled: bytes) -> _Outcome:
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
    return _Outcome(on_cpu, refusals)


@dataclass(frozen=True)
class _Vendor:
    suffix: str
    advice: str
    flags: Callable[[_Job], tuple[list[str], list[Operator]]]  # and the ops they cannot withhold
    outcome: Callable[[_Job, str, bytes], _Outcome]


_VENDORS = {
    "vela": _Vendor("_vela", "Install it: pip install ethos-u-vela.", _vela_flags, _vela_outcome),
    "edgetpu_compiler": _Vendor(
        "_edgetpu",
        "Install Coral's edgetpu-compiler package, which runs on x86-64 Linux only.",
        _edgetpu_flags,
        _edgetpu_outcome,
    ),
}


class Compiler:
    """A target's compiler. Making one fails at once if it is missing or refuses the arguments."""

    def __init__(
        self, target: Target, accelerator: str | None = None, arguments: Sequence[str] = ()
    ) -> None:
        if target.compiler not in _VENDORS:
            raise ConversionError(
                f"{target.name} has no compiler that npubridge can run: it knows "
                f"{' and '.join(_VENDORS)}. Leave out --compile; a delegate loads the file as is."
            )
        self._target, self._name, self._vendor = target, target.compiler, _VENDORS[target.compiler]
        self._command = [*self._program(), *arguments]
        if accelerator is not None:
            if self._name != "vela":
                raise ConversionError(f"only Vela takes --accelerator, not {self._name}.")
            self._command += ["--accelerator-config", accelerator.lower()]
        if self._name == "vela" and (accelerator is not None or arguments):
            self._run(["--version"])  # It checks the values before this flag, and stops there.

    def _program(self) -> list[str]:
        if path := shutil.which(self._name):
            return [path]
        if self._name == "vela" and find_spec("ethosu") and find_spec("ethosu.vela"):
            return [sys.executable, "-P", "-m", "ethosu.vela"]
        raise ConversionError(f"{self._name} is not on the PATH. {self._vendor.advice}")

    def output_for(self, model: Path) -> Path:
        """The name that the compiler itself would give the compiled file."""
        return model.with_name(f"{model.stem}{self._vendor.suffix}.tflite")

    def compile(self, content: bytes, report: Report, output: Path) -> tuple[bytes, Report]:
        """The compiled file, to be saved as `output`, and the report with the verdict."""
        operators = read(content, "the converted model").model.operators
        npu, cpu, boundary = (
            [op for op, entry in zip(operators, report.ops, strict=True) if entry.device == device]
            for device in ("npu", "cpu", "boundary")
        )
        withheld = [op for op in cpu if not self._target._refusal(op)]
        with tempfile.TemporaryDirectory(prefix="npubridge-") as folder:
            job = _Job(Path(folder), npu, cpu, boundary, withheld)
            flags, unmet = self._vendor.flags(job)
            source = job.folder / "model.tflite"
            source.write_bytes(content)
            printed = self._run([*flags, str(source)])
            if not self.output_for(source).is_file():
                raise self._failure("wrote no .tflite file", printed)
            compiled = self.output_for(source).read_bytes()
            try:
                outcome = self._vendor.outcome(job, printed, compiled)
            except (LookupError, ValueError) as error:
                raise self._failure("gave its verdict in an unknown form", printed) from error

        on_cpu = outcome.on_cpu - Counter(op.name for op in boundary)
        verdict = CompilerVerdict(
            self._name,
            max(len(npu) + len(cpu) - on_cpu.total(), 0),
            on_cpu.total(),
            on_cpu == Counter(op.name for op in cpu),
            str(output),
            outcome.cycles,
            tuple(map(visible, outcome.refusals)) if on_cpu else (),
        )
        warnings = report.warnings
        if unmet:
            kinds = ", ".join(sorted({op.name for op in unmet}))
            warnings += (f"No flag of {self._name} keeps just the chosen {kinds} ops on the CPU.",)
        return compiled, replace(report, compiler=verdict, warnings=warnings)

    def _run(self, arguments: Sequence[str]) -> str:
        try:
            finished = subprocess.run(
                [*self._command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
        except OSError as error:
            raise ConversionError(f"cannot start {self._command[0]}: {error.strerror}.") from error
        if finished.returncode:
            raise self._failure(f"failed with status {finished.returncode}", finished.stdout)
        return finished.stdout

    def _failure(self, what: str, printed: str) -> ConversionError:
        # Vela prints its whole usage before an error in the arguments.
        lines = re.sub(r"(?ms)^usage: .*?^(?=\S)", "", printed).strip().splitlines()
        quoted = "".join(f"  {visible(line)}\n" for line in lines[-_LAST_LINES:])
        return ConversionError(
            f"{self._name} {what}:\n{quoted}Nothing was written. Leave out --compile to get the "
            "uncompiled file."
        )
