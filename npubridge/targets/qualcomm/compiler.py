"""LiteRT's plugin for Qualcomm, which compiles through Qualcomm's QNN libraries."""

import os
import re
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from npubridge.targets.toolchain import CompilerOutcome, Job, Run, Toolchain, left_on_cpu

# The libraries on PyPI need an older LiteRT than npubridge does, and so a Python of their own.
PYTHON_VARIABLE = "NPUBRIDGE_QUALCOMM_PYTHON"


class QualcommPlugin(Toolchain):
    name = "Qualcomm's LiteRT plugin"
    suffix = "_qualcomm"
    if_missing = (
        "needs Qualcomm's libraries, which have a licence of their own. Set QAIRT_SDK_ROOT to the "
        "folder of its SDK. Or, in a separate environment, run `pip install onnxruntime-qnn==2.7.0 "
        f"ai-edge-litert==2.2.0`, and set {PYTHON_VARIABLE} to that Python."
    )

    @classmethod
    def find(cls) -> list[str] | None:
        has_sdk = os.environ.get("QAIRT_SDK_ROOT") or find_spec("ai_edge_litert_sdk_qualcomm")
        python = os.environ.get(PYTHON_VARIABLE) or (has_sdk and sys.executable)
        return [python, "-I", str(Path(__file__).with_name("aot.py"))] if python else None

    def accelerator_flags(self) -> list[str]:
        return ["--soc", str(self.accelerator or self.default)]

    def check(self, run: Run) -> None:
        run(["--version"])  # It checks the values before this flag, and stops there.

    def flags(self, job: Job) -> list[str]:
        return ["--output", str(job.output), "--model", str(job.model)]

    def read(self, job: Job, printed: str) -> CompilerOutcome:
        left = left_on_cpu(job)
        casts = {op.output.attrs["name"] for op in job.boundary}
        refusals = [
            f"{op.name} at {op.output.attrs['name']!r}: not supported from "
            f"{', '.join(f'{x.dtype}{list(x.shape)}' for x in op.operands)} to {op.output.dtype}"
            for op in left
            if op.output.attrs["name"] not in casts
        ]
        version = re.search(r"SDK version: v(\d+\.\d+\.\d+)", printed)
        return CompilerOutcome(
            Counter(op.name for op in left),
            refusals,
            accelerator=self.accelerator or self.default,
            version=version[1] if version else None,
        )
