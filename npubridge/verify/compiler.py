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
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

from npubridge.errors import ConversionError
from npubridge.report import Report
from npubridge.report.data import CompilerVerdict, MemoryUse
from npubridge.report.fit import budget_warnings
from npubridge.report.markup import visible
from npubridge.targets import Target, mediatek
from npubridge.tflite.model import Operator
from npubridge.tflite.reader import read

_MEDIATEK = "MediaTek's LiteRT plugin"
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
    accelerator: str | None = None
    version: str | None = None
    memory: MemoryUse | None = None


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
    (summary,) = job.folder.glob("*_summary_*.csv")
    *_, row = csv.DictReader(summary.read_text().splitlines())
    sram, dram, on_chip, off_chip = (
        round(1024 * float(row[f"{area}_memory_used"]))
        for area in ("sram", "dram", "on_chip_flash", "off_chip_flash")
    )
    # Where Vela's system has DRAM instead of flash, the weights are stored there.
    stored = on_chip + off_chip or len(compiled)
    in_dram = dram if row["feature_map_storage_area"] == "DRAM" else 0
    return _Outcome(
        remaining,
        refusals,
        int(float(row["cycles_total"])),
        row["accelerator_configuration"].lower().replace("_", "-"),
        memory=MemoryUse(sram, stored, estimated=False, dram_bytes=in_dram),
    )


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
    version = re.search(r"Compiler version (\S+)", printed)
    return _Outcome(on_cpu, refusals, version=version[1] if version else None)


def _mediatek_flags(job: _Job) -> tuple[list[str], list[Operator]]:
    return ["--output", str(job.folder / "model_mediatek.tflite")], job.withheld


def _mediatek_outcome(job: _Job, printed: str, compiled: bytes) -> _Outcome:
    operators = read(compiled, "the plugin's output").model.operators
    on_cpu = Counter(op.name for op in operators if op.name != "CUSTOM 'DISPATCH_OP'")
    return _Outcome(on_cpu, [f"{count} {kind}: not selected" for kind, count in on_cpu.items()])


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
    _MEDIATEK: _Vendor(
        "_mediatek",
        "Install it: pip install ai-edge-litert-sdk-mediatek.",
        _mediatek_flags,
        _mediatek_outcome,
    ),
}
# Where Vela's own default puts the activations in DRAM, a microcontroller has only SRAM for them.
_IN_SRAM = ("--memory-mode", "Shared_Sram")


def _program(compiler: str) -> list[str] | None:
    """The command that starts a compiler, if it is installed."""
    if compiler == _MEDIATEK:
        has_sdk = find_spec("ai_edge_litert_sdk_mediatek")
        return (
            [sys.executable, "-P", str(Path(mediatek.__file__).with_name("aot.py"))]
            if has_sdk
            else None
        )
    if path := shutil.which(compiler):
        return [path]
    if compiler == "vela" and find_spec("ethosu") and find_spec("ethosu.vela"):
        return [sys.executable, "-P", "-m", "ethosu.vela"]
    return None


def can_measure_memory(target: Target) -> bool:
    return target.compiler == "vela" and _program("vela") is not None


def measure_memory(target: Target, content: bytes, report: Report) -> Report:
    """The report with the memory that Vela plans for the file, with all activations in SRAM."""
    compiler = Compiler(target)
    compiler._command += _IN_SRAM
    compiler._consequence = "The memory figures are estimates, and the file may not compile."
    return _with_memory(report, compiler._compiled(content, report)[1].memory)


def _with_memory(report: Report, measured: MemoryUse | None) -> Report:
    if not measured or not (old := report.memory):
        return report
    memory = replace(measured, sram_budget=old.sram_budget, peak_tensors=old.peak_tensors)
    outdated = set(budget_warnings(old))
    kept = (warning for warning in report.warnings if warning not in outdated)
    return replace(report, memory=memory, warnings=(*kept, *budget_warnings(memory)))


class Compiler:
    """A target's compiler. Making one fails at once if it is missing or refuses the arguments."""

    def __init__(
        self, target: Target, accelerator: str | None = None, arguments: Sequence[str] = ()
    ) -> None:
        if target.compiler not in _VENDORS:
            raise ConversionError(
                f"{target.name} has no compiler that npubridge can run. Leave out --compile; a "
                "delegate loads the file as it is."
            )
        self._target, self._name, self._vendor = target, target.compiler, _VENDORS[target.compiler]
        self._accelerator = accelerator and accelerator.lower()
        self._consequence = "Nothing was written. Leave out --compile to get the uncompiled file."
        if (program := _program(self._name)) is None:
            missing = "needs MediaTek's SDK" if self._name == _MEDIATEK else "is not on the PATH"
            raise ConversionError(f"{self._name} {missing}. {self._vendor.advice}")
        self._command = [*program, *self._flags_for_accelerator(), *arguments]
        if self._name != "edgetpu_compiler" and (accelerator is not None or arguments):
            self._run(["--version"])  # It checks the values before this flag, and stops there.

    def _flags_for_accelerator(self) -> list[str]:
        chosen, default = self._accelerator, self._target.accelerator
        if self._name == "vela":
            family = (default or "").rpartition("-")[0]
            # Files for ethos-u, and for the U55 and U65, which have the same ops, suit all three.
            if chosen and family == "ethos-u85" and chosen.startswith(("ethos-u55", "ethos-u65")):
                raise ConversionError(
                    f"{self._target.name} may write ops that {chosen} lacks. Use the target "
                    f"{chosen.rpartition('-')[0]}, or an accelerator such as {default}."
                )
            return ["--accelerator-config", config] if (config := chosen or default) else []
        if self._name == _MEDIATEK:
            if not chosen:
                raise ConversionError(f"{self._name} needs the chip, as in --accelerator mt8188.")
            return ["--soc", chosen]
        if chosen:
            raise ConversionError(f"{self._name} has one accelerator. Leave out --accelerator.")
        return []

    def output_for(self, model: Path) -> Path:
        """The name that the compiler itself would give the compiled file."""
        return model.with_name(f"{model.stem}{self._vendor.suffix}.tflite")

    def compile(self, content: bytes, report: Report, output: Path) -> tuple[bytes, Report]:
        """The compiled file, to be saved as `output`, and the report with the verdict."""
        compiled, outcome, unmet = self._compiled(content, report)
        predicted = Counter(op.op for op in report.cpu_ops)
        on_cpu = outcome.on_cpu - Counter(op.op for op in report.ops if op.device == "boundary")
        inner = sum(op.device != "boundary" for op in report.ops)
        verdict = CompilerVerdict(
            self._name,
            max(inner - on_cpu.total(), 0),
            on_cpu.total(),
            on_cpu == predicted,
            str(output),
            outcome.cycles,
            tuple(map(visible, outcome.refusals)) if on_cpu else (),
            outcome.accelerator or self._accelerator,
            self._vela_version if self._name == "vela" else outcome.version,
        )
        report = _with_memory(report, outcome.memory)
        warnings = report.warnings
        if unmet:
            kinds = ", ".join(sorted({op.name for op in unmet}))
            warnings += (f"No flag of {self._name} keeps just the chosen {kinds} ops on the CPU.",)
        return compiled, replace(report, compiler=verdict, warnings=warnings)

    @cached_property
    def _vela_version(self) -> str:
        return visible(self._run(["--version"]).strip())

    def _compiled(self, content: bytes, report: Report) -> tuple[bytes, _Outcome, list[Operator]]:
        """The compiled file, what the compiler said, and the ops that it could not withhold."""
        operators = read(content, "the converted model").model.operators
        npu, cpu, boundary = (
            [op for op, entry in zip(operators, report.ops, strict=True) if entry.device == device]
            for device in ("npu", "cpu", "boundary")
        )
        withheld = [op for op in cpu if not self._target.refusal(op)]
        with tempfile.TemporaryDirectory(prefix="npubridge-") as folder:
            job = _Job(Path(folder), npu, cpu, boundary, withheld)
            flags, unmet = self._vendor.flags(job)
            budget = report.memory and report.memory.sram_budget
            is_set = any(each.startswith("--arena-cache-size") for each in self._command)
            if self._name == "vela" and budget and not is_set:
                flags += ["--arena-cache-size", str(budget)]
            source = job.folder / "model.tflite"
            source.write_bytes(content)
            printed = self._run([*flags, str(source)])
            if not self.output_for(source).is_file():
                raise self._failure("wrote no .tflite file", printed)
            compiled = self.output_for(source).read_bytes()
            try:
                return compiled, self._vendor.outcome(job, printed, compiled), unmet
            except (LookupError, ValueError) as error:
                raise self._failure("gave its verdict in an unknown form", printed) from error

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
        return ConversionError(f"{self._name} {what}:\n{quoted}{self._consequence}")
